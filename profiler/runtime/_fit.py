"""`fit`: takes a call apart as `jax.jit` does, and keeps one `Step` for each set of shapes."""

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar, overload

import jax

from .. import _jax
from .._fit import refuse_opaque_objects, refusing_lost_updates
from .._nnx_form import fit_options
from .._passes import Policy, check_policy
from .._sizes import Share, Size, parse_budget
from ..plan._summary import Plan
from ..pool._pool import install, one_step_at_a_time
from ._arguments import Arguments, traceable
from ._chooser import Wishes
from ._share import RisingShare
from ._step import Step

_Result = TypeVar("_Result")
_Numbers = int | Sequence[int] | None
_Names = str | Iterable[str] | None


class Fitted(Generic[_Result]):
    def __init__(
        self,
        function: Callable[..., _Result],
        budget: Size | None,
        policy: Policy,
        offload_state: bool,
        **options: Any,
    ) -> None:
        # Without the function's own attributes, which could shadow ours.
        functools.update_wrapper(self, function, updated=())
        check_policy(policy)
        wanted = None if budget is None else parse_budget(budget)
        self._wishes = Wishes(
            RisingShare(wanted) if isinstance(wanted, Share) else wanted, policy, offload_state
        )
        # It checks the options now, and not at the first call.
        jax.jit(function, **options)
        self._function, self._options = function, options
        donates = any(options[name] is not None for name in ("donate_argnums", "donate_argnames"))
        self._nnx_options = fit_options(budget, policy, offload_state, donates)
        self._static_numbers, self._static_names = _jax.static_arguments(
            function, options["static_argnums"], options["static_argnames"]
        )
        self._steps: dict[Any, Step] = {}
        self._latest: tuple[Any, Step] | None = None
        install()

    def __call__(self, /, *args: Any, **kwargs: Any) -> _Result:
        with one_step_at_a_time:
            step, arguments = self._step(args, kwargs)
            return step(arguments)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Compiles and times what a call would run. It also takes `jax.ShapeDtypeStruct`s."""
        with one_step_at_a_time:
            step, arguments = self._step(args, kwargs)
            return step.plan(arguments)

    def curve(self, /, *args: Any, **kwargs: Any) -> list[Plan]:
        """Plans for rising budgets, from the least one to what holds the whole step."""
        with one_step_at_a_time:
            step, arguments = self._step(args, kwargs)
            return step.curve(arguments)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _step(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Step, Arguments]:
        numbers = {n % len(args) for n in self._static_numbers if -len(args) <= n < len(args)}
        static: list[tuple[int | str, Any]] = [(number, args[number]) for number in sorted(numbers)]
        static += [(name, kwargs[name]) for name in self._static_names if name in kwargs]
        leaves, tree = jax.tree.flatten(
            (
                [None if number in numbers else arg for number, arg in enumerate(args)],
                {name: arg for name, arg in kwargs.items() if name not in self._static_names},
            )
        )
        if _jax.is_under_jit():
            raise _not_outermost()
        arguments = Arguments(leaves)
        _refuse_tracers(leaves[number] for number in arguments.unusual)
        place = arguments.place()
        shardings = arguments.shardings() if isinstance(place, jax.sharding.Mesh) else ()

        def trace() -> jax.stages.Traced:
            positional, named = jax.tree.unflatten(tree, map(traceable, leaves))
            positional = [args[n] if n in numbers else arg for n, arg in enumerate(positional)]
            checked = refusing_lost_updates(self._function, options=self._nnx_options)
            return jax.jit(checked, **self._options).trace(*positional, **kwargs | named)

        try:
            statics = tuple((name, type(arg), arg) for name, arg in static)
            key = (
                statics,
                tree,
                tuple(arguments.avals()),
                place,
                shardings,
                _jax.tracing_settings(),
            )
            # Comparing is far quicker than hashing.
            hash(statics)
            step = (
                self._latest[1] if self._latest and self._latest[0] == key else self._steps.get(key)
            )
        except TypeError:
            refuse_opaque_objects(leaves, self._nnx_options)
            # An argument is neither an array nor hashable and static. JAX says which.
            trace()
            raise
        if not step:
            traced = trace()
            _refuse_tracers(_jax.closed_over(traced))
            step = self._steps[key] = Step(traced, arguments, place, self._wishes)
        self._latest = key, step
        return step, arguments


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
    offload_state: bool = False,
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
    offload_state: bool = False,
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
    offload_state: bool = False,
    static_argnums: _Numbers = None,
    static_argnames: _Names = None,
    donate_argnums: _Numbers = None,
    donate_argnames: _Names = None,
) -> Any:
    """Like `jax.jit`, but a call takes no more memory than the budget. Also a decorator.

    Args:
        budget: Caps one call's arguments, results, intermediates and workspaces, and the holes
            between them, on each device. A size such as `"3GiB"`, or a share of what `jax.jit`
            would need, such as `"50%"`. A share is of the largest need among the calls and plans
            so far. Without a budget, the pool's limit or else the device's size.
        policy: What may be done to a value that there is no room for: `"recompute"`, `"offload"`,
            whichever is faster (`"auto"`), or nothing (`"none"`).
        offload_state: Lets donated state and NumPy arguments stay below the device, and count only
            while a stage holds them. Donated state may then come back as `HostArray`s.

    The other options are those of `jax.jit`. A call raises `BudgetError` if the budget can't be
    met, and `.plan(*args)` says what a call would do.
    """
    wrap = functools.partial(
        Fitted,
        budget=budget,
        policy=policy,
        offload_state=offload_state,
        static_argnums=static_argnums,
        static_argnames=static_argnames,
        donate_argnums=donate_argnums,
        donate_argnames=donate_argnames,
    )
    return wrap if function is None else wrap(function)
