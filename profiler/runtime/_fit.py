"""`fit`: takes a call apart as `jax.jit` does, and keeps one `Step` for each set of shapes."""

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar, overload

import jax

from .. import _jax
from .._sizes import Size, parse_budget
from ..plan._planner import POLICIES, Policy
from ..plan._summary import Plan
from ..pool._pool import install, one_step_at_a_time
from ._arguments import device_of
from ._step import Step

_Result = TypeVar("_Result")
_Numbers = int | Sequence[int] | None
_Names = str | Iterable[str] | None


class Fitted(Generic[_Result]):
    def __init__(
        self, function: Callable[..., _Result], budget: Size | None, policy: Policy, **options: Any
    ) -> None:
        # Without the function's own attributes, which could shadow ours.
        functools.update_wrapper(self, function, updated=())
        if policy not in POLICIES:
            raise ValueError(f"The policy {policy!r} is not one of {', '.join(POLICIES)}.")
        self._budget, self._policy = None if budget is None else parse_budget(budget), policy
        self._jitted = jax.jit(function, **options)
        self._static_numbers, self._static_names = _jax.static_arguments(
            function, options["static_argnums"], options["static_argnames"]
        )
        self._steps: dict[Any, Step] = {}
        install()

    def __call__(self, /, *args: Any, **kwargs: Any) -> _Result:
        with one_step_at_a_time:
            step, leaves = self._step(args, kwargs)
            return step(leaves)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Compiles and times what a call would run. It also takes `jax.ShapeDtypeStruct`s."""
        with one_step_at_a_time:
            step, leaves = self._step(args, kwargs)
            return step.plan(leaves)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _step(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Step, list[Any]]:
        numbers = {n % len(args) for n in self._static_numbers if -len(args) <= n < len(args)}
        static: list[tuple[int | str, Any]] = [(number, args[number]) for number in sorted(numbers)]
        static += [(name, kwargs[name]) for name in self._static_names if name in kwargs]
        leaves, tree = jax.tree.flatten(
            (
                [arg for number, arg in enumerate(args) if number not in numbers],
                {name: arg for name, arg in kwargs.items() if name not in self._static_names},
            )
        )
        if _jax.is_under_jit():
            raise _not_outermost()
        _refuse_tracers(leaves)
        device = device_of(leaves)
        try:
            statics = tuple((place, type(arg), arg) for place, arg in static)
            key = (statics, tree, tuple(map(jax.typeof, leaves)), device, _jax.tracing_settings())
            step = self._steps.get(key)
        except TypeError:
            # An argument is neither an array nor hashable and static. JAX says which.
            self._jitted.trace(*args, **kwargs)
            raise
        if not step:
            traced = self._jitted.trace(*args, **kwargs)
            _refuse_tracers(_jax.closed_over(traced))
            step = self._steps[key] = Step(traced, device, self._budget, self._policy)
        return step, leaves


def _refuse_tracers(arrays: Iterable[Any]) -> None:
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        raise _not_outermost()


def _not_outermost() -> TypeError:
    return TypeError(
        "A fitted step was called under jit, grad, vmap or the like, where it can't manage memory."
        "\nWrap the outermost function in fit, as in fit(jax.grad(loss))."
    )


@overload
def fit(
    function: Callable[..., _Result],
    /,
    budget: Size | None = None,
    *,
    policy: Policy = "auto",
    static_argnums: _Numbers = None,
    static_argnames: _Names = None,
    donate_argnums: _Numbers = None,
    donate_argnames: _Names = None,
) -> Fitted[_Result]: ...


@overload
def fit(
    *,
    budget: Size | None = None,
    policy: Policy = "auto",
    static_argnums: _Numbers = None,
    static_argnames: _Names = None,
    donate_argnums: _Numbers = None,
    donate_argnames: _Names = None,
) -> Callable[[Callable[..., _Result]], Fitted[_Result]]: ...


def fit(
    function: Callable[..., Any] | None = None,
    /,
    budget: Size | None = None,
    *,
    policy: Policy = "auto",
    static_argnums: _Numbers = None,
    static_argnames: _Names = None,
    donate_argnums: _Numbers = None,
    donate_argnames: _Names = None,
) -> Any:
    """Like `jax.jit`, but a call takes no more memory than the budget. Also a decorator.

    Args:
        budget: Caps one call's arguments, results, intermediates and workspaces, and the holes
            between them. A size such as `"3GiB"`, or a share of what `jax.jit` would need, such as
            `"50%"`. Without it, the pool's limit or else the device's size.
        policy: What may be done to a value that there is no room for: `"recompute"`, `"offload"`,
            whichever is faster (`"auto"`), or nothing (`"none"`).

    The other options are those of `jax.jit`. A call raises `BudgetError` if the budget can't be
    met, and `.plan(*args)` says what a call would do.
    """
    wrap = functools.partial(
        Fitted,
        budget=budget,
        policy=policy,
        static_argnums=static_argnums,
        static_argnames=static_argnames,
        donate_argnums=donate_argnums,
        donate_argnames=donate_argnames,
    )
    return wrap if function is None else wrap(function)
