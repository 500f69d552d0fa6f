"""What is asked of the programs that a thread lowers, and the two settings that carry it there."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from .. import _jax
from .._ir import Value
from .._passes import Policy
from ..pool._xla import one_step_at_a_time
from .executable import Executable
from .headroom import Headroom, wait_for_pending_work
from .plan import Plan
from .share import RisingShare

_jax.hide_frames(__file__)

current_request = _jax.dispatch_setting("shoehorn_request")
"""The `Request` of the fitted function that is being called."""
block_constraints = _jax.dispatch_setting("shoehorn_block")
"""The `Constraint` of each `fit_every_jit` that is open, the innermost first."""


class Constraint(NamedTuple):
    """The budget and the policy of one `fit` or `fit_every_jit`."""

    budget: int | RisingShare | None
    policy: Policy


@dataclass(frozen=True, eq=False)
class Request:
    """What one fitted function asks of its programs."""

    name: str
    constraints: tuple[Constraint, ...]
    offload_state: bool = False
    always_streamed: frozenset[Value] = frozenset()
    """Arguments that stay on the host whatever is free, since other programs count on it."""
    is_wrapped: bool = False
    """Whether the `jit` was the user's or a library's, whose program may have another name."""
    purpose: Literal["call", "nest", "lower", "plan", "curve", "other"] = "call"
    """`"other"` is for a program that somebody else's `jit` calls, with no `Caller` around it."""
    headroom: Headroom = field(default_factory=Headroom)
    executables: list[Executable] = field(default_factory=list)
    """Lowering fills this for the purpose "plan", and `curve` for "curve"."""
    curve: list[Plan] = field(default_factory=list)

    def to(self, purpose: Literal["nest", "lower", "plan", "curve"]) -> "Request":
        return replace(self, purpose=purpose, executables=[], curve=[])

    def is_for(self, lowering: _jax.Lowering) -> bool:
        """Whether this is the function's program, and not one that JAX runs for it, as to shard an
        argument."""
        is_named = lowering.name == self.name
        return is_named or (self.is_wrapped and not _jax.is_jax_internal(lowering.jaxpr))


def with_request(
    request: Request | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls the function. If that lowers the request's program, it gets the budget."""
    before = current_request.swap_local(request)
    try:
        return function(*args, **kwargs)
    finally:
        current_request.set_local(before)


class Caller:
    """Makes a request's calls, each only once the pool is seen to have its plan's memory."""

    def __init__(self, request: Request) -> None:
        self.request = request

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        headroom = self.request.headroom
        if headroom.is_ample():
            return headroom.run_to_the_end(with_request, self.request, function, *args, **kwargs)
        with one_step_at_a_time:
            wait_for_pending_work((args, kwargs))
            if not headroom.is_enough():
                # JAX has no executable for a new request, so it lowers, where the plan is checked.
                self.request = replace(self.request)
                headroom.forget()
            return headroom.run_to_the_end(with_request, self.request, function, *args, **kwargs)
