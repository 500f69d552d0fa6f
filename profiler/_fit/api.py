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
from .._passes import Policy, check_policy
from .._sizes import Share, Size, parse_budget
from ..pool._xla import install_where_supported
from .dispatch import hook_into_jit, outside_any_budget
from .executable import Executable
from .nnx import refuse_opaque_objects, refusing_lost_updates
from .plan import Plan
from .policy import check_can_offload
from .request import Caller, Constraint, Request, with_request
from .share import RisingShare
from .wrapped import Jit, jit_in

_Result = TypeVar("_Result")

_jax.hide_frames(__file__)


class _Traced:
    """Wraps what a `jit`'s `trace` returns, so that it lowers within the budget."""

    def __init__(self, traced: Any, request: Request) -> None:
        self._traced, self._request = traced, request

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return with_request(self._request.to("lower"), self._traced.lower, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._traced, name)


class Fitted(Generic[_Result]):
    """What `fit` returns: a jitted function that keeps to a budget."""

    def __init__(
        self, function: Callable[..., _Result], request: Request, /, **options: Any
    ) -> None:
        # Without the function's own attributes, which could shadow ours.
        functools.update_wrapper(self, function, updated=())
        hook_into_jit()
        if not options and (jit := jit_in(function)):
            request = replace(request, name=_jax.jitted_name(jit.jitted), is_wrapped=True)
            if isinstance(inner := jit.jitted, Fitted):
                request = _together(request, inner._caller.request)
                jit = jit.around(inner._jit)
        else:

            @functools.wraps(function, updated=())
            def step(*args: Any, **kwargs: Any) -> Any:
                return refusing_lost_updates(function)(*args, **kwargs)

            step.__name__ = request.name
            jit = Jit(jax.jit(step, **options))
        self._jit: Jit = jit
        self._caller: Caller = Caller(request)
        self._call, self._nested = jit.method("__call__"), request.to("nest")

    def __call__(self, /, *args: Any, **kwargs: Any) -> _Result:
        try:
            if _jax.is_tracing():
                return with_request(self._nested, self._call, *args, **kwargs)
            return self._caller.call(self._call, *args, **kwargs)
        except TypeError:
            if not self._caller.request.is_wrapped:
                refuse_opaque_objects(jax.tree.leaves((args, kwargs)))
            raise

    def trace(self, /, *args: Any, **kwargs: Any) -> _Traced:
        return _Traced(self._jit.method("trace")(*args, **kwargs), self._caller.request)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `jax.jit`'s, but it compiles too, since only that shows whether the budget holds."""
        return with_request(
            self._caller.request.to("lower"), self._jit.method("lower"), *args, **kwargs
        )

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jit.method("eval_shape")(*args, **kwargs)

    def clear_cache(self) -> None:
        self._jit.jitted.clear_cache()

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Compiles and times what a call would run. It also takes `jax.ShapeDtypeStruct`s."""
        leaves = jax.tree.leaves((self._jit.args, self._jit.kwargs, args, kwargs))
        held = sum(x.addressable_data(0).nbytes for x in leaves if type(x) is _jax.Array)
        executable = executable_of(self, *args, **kwargs)
        with outside_any_budget():
            return executable.timed_plan(held)

    def curve(self, /, *args: Any, **kwargs: Any) -> list[Plan]:
        """Plans for rising budgets, from the least one to what holds the whole step."""
        request = self._caller.request.to("curve")
        with_request(request, self._jit.method("lower"), *args, **kwargs)
        return request.curve

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def executable_of(step: Fitted[Any], /, *args: Any, **kwargs: Any) -> Executable:
    request = step._caller.request.to("plan")
    with_request(request, step._jit.method("lower"), *args, **kwargs)
    return request.executables[-1]


def _together(outer: Request, inner: Request) -> Request:
    """The request for a `fit` of a function that is fitted already."""
    return replace(
        inner,
        constraints=(*inner.constraints, *outer.constraints),
        offload_state=inner.offload_state or outer.offload_state,
        headroom=outer.headroom,
    )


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

    The other options are all those of `jax.jit`. Without any, a function that is jitted already,
    as by `nnx.jit` or `eqx.filter_jit`, keeps that `jit` and gets the budget. A call raises
    `BudgetError` if the budget can't be met, and `.plan(*args)` says what a call would do.
    """
    check_policy(policy)
    check_can_offload(policy, offload_state)
    wanted = None if budget is None else parse_budget(budget)

    def wrap(function: Callable[..., Any]) -> Fitted[Any]:
        limit = RisingShare(wanted) if isinstance(wanted, Share) else wanted
        request = Request(_jax.function_name(function), (Constraint(limit, policy),), offload_state)
        fitted = Fitted(function, request, **options)
        if not _jax.backends_have_started():
            install_where_supported()
        return fitted

    return wrap if function is None else wrap(function)
