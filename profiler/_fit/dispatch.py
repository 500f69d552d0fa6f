"""Where JAX lowers a fitted function: finds its executable, or has one made."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from .. import _jax
from .._ir import Value, size_of
from .._passes import Policy
from .._sizes import Share
from ..pool._pool import one_step_at_a_time
from ..record._recorder import planning
from .cache import PlanCache
from .device import Devices
from .errors import BudgetError
from .executable import Executable
from .headroom import Headroom
from .plan import Plan
from .progress import progress
from .share import SHORT_CALL_FIRST, RisingShare
from .verify import Options, Program

_MOST_SMALL_BYTES = 64 << 10

_jax.hide_frames(__file__)


@dataclass(frozen=True, eq=False)
class Request:
    """What one fitted function asks of its programs."""

    name: str
    budget: int | RisingShare | None
    policy: Policy
    offload_state: bool = False
    always_streamed: frozenset[Value] = frozenset()
    """Arguments that stay on the host whatever is free, since other programs count on it."""
    headroom: Headroom = field(default_factory=Headroom)
    """It also stands for the function, in JAX's caches."""
    is_call: bool = True
    curve: list[Plan] | None = None
    """If it is given, it is filled, and the program stays as it is."""

    def without_a_call(self) -> "Request":
        return replace(self, is_call=False)


def under(
    request: Request | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls the function. If that lowers the request's program, it gets the budget."""
    current = _hook().request
    token = current.set(request)
    try:
        return function(*args, **kwargs)
    finally:
        current.reset(token)


def executable_of(lowered: jax.stages.Lowered) -> Executable:
    return _jax.computation_of(lowered).fitted


@functools.cache
def _hook() -> _jax.LoweringHook:
    return _jax.LoweringHook(_lower_within_budget)


def _lower_within_budget(request: Request, lowering: _jax.Lowering) -> Any:
    if request.curve is not None:
        devices = Devices(lowering)
        with one_step_at_a_time, progress(request.name) as report, planning():
            request.curve.extend(
                Program(lowering, devices, _options(request, devices), report).curve()
            )
        return lowering.lower(lowering.jaxpr, lowering.options)
    memo, key = lowering.memo(request.headroom), _streamable_absent(request, lowering)
    executable: Executable | None = memo.get(key)
    if not executable or not _still_fits(executable, request, lowering):
        with one_step_at_a_time:
            # Another thread may have made it meanwhile.
            if memo.get(key) is executable:
                memo[key] = _make(request, lowering)
            executable = memo[key]
    assert executable
    if request.is_call:
        request.headroom.note(executable, lowering, follows_limit=request.budget is None)
    return executable.computation


def _streamable_absent(request: Request, lowering: _jax.Lowering) -> frozenset[int]:
    """State is streamed wherever it lies now, and other arguments if they lie on the host."""
    if not request.offload_state:
        return frozenset()
    avals = lowering.jaxpr.in_avals
    large = (number for number in lowering.absent if size_of(avals[number]) > _MOST_SMALL_BYTES)
    return frozenset(number for number in large if not lowering.donated[number])


def _still_fits(executable: Executable, request: Request, lowering: _jax.Lowering) -> bool:
    devices, plan = executable.devices, executable.plan
    wanted = _wanted(request, devices)
    budget = wanted.of(plan.jit_bytes) if isinstance(wanted, Share) else wanted or devices.limit()
    if budget != plan.budget_bytes and (isinstance(wanted, Share) or not devices.peers):
        return False
    # Mere shapes stand for arrays that may well be in the pool already.
    return not request.is_call or executable.has_memory_for(lowering)


def _wanted(request: Request, devices: Devices) -> int | Share | None:
    budget = request.budget
    return budget.now(devices.peers) if isinstance(budget, RisingShare) else budget


def _options(request: Request, devices: Devices) -> Options:
    wanted = _wanted(request, devices)
    return Options(wanted, request.policy, request.offload_state, request.always_streamed)


def _make(request: Request, lowering: _jax.Lowering) -> Executable:
    devices = Devices(lowering)
    options = _options(request, devices)
    try:
        with progress(request.name) as report, planning():
            cache = PlanCache(lowering, devices, options)
            if not (executable := cache.read()):
                executable = Program(lowering, devices, options, report).fit()
                cache.write(executable)
            executable.prepare()
    except BudgetError as refusal:
        if isinstance(request.budget, RisingShare):
            refusal.add_note(SHORT_CALL_FIRST)
        raise
    if isinstance(request.budget, RisingShare) and request.budget.give(
        devices.peers, executable.plan.budget_bytes
    ):
        request.headroom.doubt()
    return executable
