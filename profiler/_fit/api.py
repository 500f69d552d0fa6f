"""`fit`: a `jax.jit` whose program is replaced where JAX lowers it.

JAX keeps its own handling of arguments, its caches and its dispatch in C++.
"""

import functools
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, TypeVar, overload

import jax

from .. import _jax
from .._nnx_form import fit_options
from .._passes import Policy, check_policy
from .._sizes import Share, Size, parse_budget
from ..pool._pool import install, one_step_at_a_time
from .dispatch import Request, executable_of, under
from .headroom import wait_for_pending_work
from .nesting import only_for_shapes
from .nnx import refuse_opaque_objects, refusing_lost_updates
from .plan import Plan
from .share import RisingShare

_Result = TypeVar("_Result")

_jax.hide_frames(__file__)


class _Traced:
    """`jax.stages.Traced`, but it lowers within the budget."""

    def __init__(self, traced: jax.stages.Traced, request: Request) -> None:
        self._traced, self._request = traced, request

    def lower(self, **options: Any) -> jax.stages.Lowered:
        return under(self._request.without_a_call(), _jax.lower_traced, self._traced, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._traced, name)


class Fitted(Generic[_Result]):
    def __init__(
        self,
        function: Callable[..., _Result],
        request: Request,
        advised: str = "",
        /,
        **options: Any,
    ) -> None:
        """`advised` is the user's own options as text, for the code that an error offers."""
        # Without the function's own attributes, which could shadow ours.
        functools.update_wrapper(self, function, updated=())

        @functools.wraps(function, updated=())
        def step(*args: Any, **kwargs: Any) -> Any:
            # What the function computes eagerly isn't the program that has the budget.
            return under(None, refusing_lost_updates(function, options=advised), *args, **kwargs)

        step.__name__ = request.name
        self._jitted: Any = jax.jit(step, **options)
        self._request, self._advised = request, advised

    def __call__(self, /, *args: Any, **kwargs: Any) -> _Result:
        if _jax.is_tracing():
            return only_for_shapes(self._jitted, args, kwargs)
        request, headroom = self._request, self._request.headroom
        try:
            if headroom.is_ample():
                return under(request, self._jitted, *args, **kwargs)
            with one_step_at_a_time:
                wait_for_pending_work((args, kwargs))
                if not headroom.is_enough():
                    # The call then goes through Python, where its plan is checked.
                    _jax.forget_executables(self._jitted)
                    headroom.forget()
                return headroom.run_to_the_end(
                    lambda: under(request, self._jitted, *args, **kwargs)
                )
        except TypeError:
            refuse_opaque_objects(jax.tree.leaves((args, kwargs)), self._advised)
            raise

    def trace(self, /, *args: Any, **kwargs: Any) -> _Traced:
        return _Traced(self._jitted.trace(*args, **kwargs), self._request)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """It compiles too, since only that shows whether the budget holds."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jitted.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self._jitted.clear_cache()

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Compiles and times what a call would run. It also takes `jax.ShapeDtypeStruct`s."""
        arrays = (leaf for leaf in jax.tree.leaves((args, kwargs)) if type(leaf) is _jax.Array)
        held = sum(array.addressable_data(0).nbytes for array in arrays)
        return executable_of(self.lower(*args, **kwargs)).timed_plan(held)

    def curve(self, /, *args: Any, **kwargs: Any) -> list[Plan]:
        """Plans for rising budgets, from the least one to what holds the whole step."""
        plans: list[Plan] = []
        _Traced(self._jitted.trace(*args, **kwargs), replace(self._request, curve=plans)).lower()
        return plans

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


@overload
def fit(
    function: Callable[..., _Result],
    /,
    budget: Size | None = None,
    *,
    policy: Policy = "auto",
    offload_state: bool = False,
    **options: Any,
) -> Fitted[_Result]: ...


@overload
def fit(
    *,
    budget: Size | None = None,
    policy: Policy = "auto",
    offload_state: bool = False,
    **options: Any,
) -> Callable[[Callable[..., _Result]], Fitted[_Result]]: ...


def fit(
    function: Callable[..., Any] | None = None,
    /,
    budget: Size | None = None,
    *,
    policy: Policy = "auto",
    offload_state: bool = False,
    **options: Any,
) -> Any:
    """Like `jax.jit`, but a call takes no more memory than the budget. Also a decorator.

    Args:
        budget: Caps one call's arguments, results, intermediates and workspaces, and the holes
            between them, on each device. A size such as `"3GiB"`, or a share of what `jax.jit`
            would need, such as `"50%"`. A share is of the largest need among the calls and plans
            so far. Without a budget, the pool's limit or else the device's size.
        policy: What may be done to a value that doesn't fit: `"recompute"`, `"offload"`,
            whichever is faster (`"auto"`), or nothing (`"none"`).
        offload_state: Lets donated state and NumPy arguments stay on the host, and count only
            while they are on the device. Donated state may then come back as `HostArray`s.

    The other options are all those of `jax.jit`. A call raises `BudgetError` if the budget can't
    be met, and `.plan(*args)` says what a call would do.
    """
    check_policy(policy)
    wanted = None if budget is None else parse_budget(budget)
    donates = any(options.get(name) is not None for name in ("donate_argnums", "donate_argnames"))

    def wrap(function: Callable[..., Any]) -> Fitted[Any]:
        own = RisingShare(wanted) if isinstance(wanted, Share) else wanted
        request = Request(_jax.function_name(function), own, policy, offload_state)
        advised = fit_options(budget, policy, offload_state, donates)
        fitted = Fitted(function, request, advised, **options)
        if not _jax.backends_have_started():
            install()
        return fitted

    return wrap if function is None else wrap(function)
