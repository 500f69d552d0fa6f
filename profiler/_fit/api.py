"""`fit` as a `jax.jit` whose program is replaced where JAX lowers it.

JAX keeps its own handling of arguments, its caches and its dispatch in C++.
"""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import jax

from .. import _jax
from .._nnx_form import fit_options
from .._passes import Policy, check_policy
from .._sizes import Share, Size, parse_budget
from .errors import BudgetError
from .nesting import only_for_shapes
from .nnx import refusing_lost_updates
from .plan import Plan
from .progress import progress
from .verify import Program

_Result = TypeVar("_Result")

# Where a curve has its points between the least budget and jax.jit's need.
_CURVE_STEPS = (0, 0.1, 0.25, 0.45, 0.7)

_jax.hide_frames(__file__)


@dataclass(eq=False)
class _Request:
    name: str
    budget: int | Share | None
    policy: Policy


_plans: WeakKeyDictionary[Any, Plan] = WeakKeyDictionary()


def _lower_within_budget(request: _Request, lowering: _jax.Lowering) -> Any:
    with progress(request.name) as report:
        computation, plan = Program(lowering, request.policy, report).fit(request.budget)
    if isinstance(request.budget, Share):
        # A short batch has all of the state, and a share of its own need may not even hold that.
        request.budget = replace(request.budget, least=plan.budget_bytes)
    _plans[computation] = plan
    return computation


@functools.cache
def _hook() -> _jax.LoweringHook:
    return _jax.LoweringHook(_lower_within_budget)


def _under(
    request: _Request | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    current = _hook().request
    token = current.set(request)
    try:
        return function(*args, **kwargs)
    finally:
        current.reset(token)


class _Traced:
    """`jax.stages.Traced`, but it lowers within the budget."""

    def __init__(self, traced: jax.stages.Traced, request: _Request) -> None:
        self._traced, self._request = traced, request

    def lower(self, **options: Any) -> jax.stages.Lowered:
        return _under(self._request, self._traced.lower, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._traced, name)


class Fitted(Generic[_Result]):
    def __init__(
        self,
        function: Callable[..., _Result],
        /,
        budget: Size | None,
        policy: Policy,
        **options: Any,
    ) -> None:
        # Without the function's own attributes, which could shadow ours.
        functools.update_wrapper(self, function, updated=())
        check_policy(policy)
        donates = any(
            options.get(name) is not None for name in ("donate_argnums", "donate_argnames")
        )
        advised = fit_options(budget, policy, False, donates)

        @functools.wraps(function, updated=())
        def step(*args: Any, **kwargs: Any) -> Any:
            # What the function computes eagerly isn't the program that has the budget.
            return _under(None, refusing_lost_updates(function, options=advised), *args, **kwargs)

        step.__name__ = _jax.function_name(function)
        self._jitted: Any = jax.jit(step, **options)
        self._request = _Request(
            step.__name__, None if budget is None else parse_budget(budget), policy
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> _Result:
        if _jax.is_tracing():
            return only_for_shapes(self._jitted, args, kwargs)
        return _under(self._request, self._jitted, *args, **kwargs)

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
        """Compiles what a call would run. It also takes `jax.ShapeDtypeStruct`s."""
        return _plans[_jax.computation_of(self.lower(*args, **kwargs))]

    def curve(self, /, *args: Any, **kwargs: Any) -> list[Plan]:
        """Plans for rising budgets, from the least one to what holds the whole step."""
        traced = self._jitted.trace(*args, **kwargs)

        def plan_for(budget: int | Share) -> Plan:
            lowered = _Traced(traced, replace(self._request, budget=budget)).lower()
            return _plans[_jax.computation_of(lowered)]

        whole = plan_for(parse_budget("100%"))
        try:
            return [plan_for(1)]
        except BudgetError as refusal:
            least = refusal.minimum_bytes
        budgets = [int(least + step * (whole.jit_bytes - least)) for step in _CURVE_STEPS]
        return [*(plan_for(budget) for budget in budgets if budget < whole.jit_bytes), whole]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def fit(
    function: Callable[..., Any] | None = None,
    /,
    budget: Size | None = None,
    *,
    policy: Policy = "auto",
    **options: Any,
) -> Any:
    """`shoehorn.profiler.fit`, as one program. The options are all those of `jax.jit`."""
    wrap = functools.partial(Fitted, budget=budget, policy=policy, **options)
    return wrap if function is None else wrap(function)
