"""`fit_every_jit`: a budget for each program that a block of code calls, whoever jitted it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from .. import _jax
from .._passes import Policy, check_policy
from .._sizes import Size, parse_process_budget
from ..pool._xla import install_where_supported
from .dispatch import hook_into_jit, thread
from .policy import check_can_offload
from .request import Caller, Constraint, Request, block_constraints, current_request

_jax.hide_frames(__file__)

_callers: WeakKeyDictionary[Any, Caller] = WeakKeyDictionary()
"""A `Caller` for each function whose plan depends on the pool's free memory."""
_for_good = ExitStack()


@contextmanager
def fit_every_jit(budget: Size | None = None, *, policy: Policy = "auto") -> Iterator[None]:
    """Gives the budget to each program that this thread calls in the block, as `fit` would.

    It is for a library that calls `jax.jit` where you can't reach it, such as Keras or NumPyro.
    A program that fits is left as it is. Where blocks nest, the least budget holds.

    Args:
        budget: A size such as `"12GiB"`. Without one, what the device has free.
        policy: As for `fit`.
    """
    check_policy(policy)
    check_can_offload(policy, offload_state=False)
    constraints = Constraint(None if budget is None else parse_process_budget(budget), policy)
    if not _jax.backends_have_started():
        install_where_supported()
    hook_into_jit()
    before = block_constraints.swap_local((constraints, *(block_constraints.value or ())))
    try:
        with _jax.around_jitted_calls(_watching):
            yield
    finally:
        block_constraints.set_local(before)


def fit_whole_process() -> None:
    """Fits every later program, on every thread, within the pool's limit."""
    hook_into_jit()
    block_constraints.set_global((Constraint(None, "auto"),))
    _for_good.enter_context(_jax.around_jitted_calls(_watching))


def _watching(call: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(jitted: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not block_constraints.value or current_request.value:
            return call(jitted, *args, **kwargs)
        function = _jax.function_in(jitted)
        if function in _callers and not _jax.is_tracing():
            return _callers[function].call(call, jitted, *args, **kwargs)
        thread.is_worth_watching = False
        results = call(jitted, *args, **kwargs)
        if thread.is_worth_watching:
            thread.is_worth_watching = False
            _callers[function] = Caller(Request(_jax.jitted_name(jitted), ()))
        return results

    return __call__
