"""Where JAX lowers a program: finds the budgets that hold for it, and an executable within them."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from .. import _jax
from .._ir import size_of
from .._record import is_recording, planning
from ..pool._xla import one_step_at_a_time
from .cache import PlanCache
from .device import Devices
from .errors import BudgetError
from .executable import Executable
from .fast_path import compile_if_it_fits, is_worth_planning
from .headroom import run_one_by_one
from .nesting import constraints_within, marked
from .policy import policy_on
from .progress import progress
from .request import Constraint, Request, block_constraints, current_request, with_request
from .share import SHORT_CALL_FIRST, RisingShare
from .verify import FitOptions, Program

_MOST_SMALL_BYTES = 64 << 10

_jax.hide_frames(__file__)


class _Thread(threading.local):
    is_planning = False
    is_worth_watching = False
    """Whether a program under `fit_every_jit` may have to be planned again."""


thread = _Thread()


@functools.cache
def hook_into_jit() -> None:
    _jax.note_vmapped_calls()
    _jax.around_tracing(_trace)
    _jax.around_lowering(_is_wanted, _lower_within_budget)


def _trace(trace: Callable[[], _jax.Jaxpr]) -> _jax.Jaxpr:
    if not (request := current_request.value):
        return trace()
    # Programs that the function runs while it is traced don't get its budget.
    jaxpr = with_request(None, trace)
    return (
        with_request(None, marked, jaxpr, request.constraints)
        if request.purpose == "nest"
        else jaxpr
    )


def _is_wanted(jaxpr: _jax.Jaxpr) -> bool:
    is_asked = current_request.value or block_constraints.value or constraints_within(jaxpr)
    return bool(is_asked) and not thread.is_planning


def _lower_within_budget(lowering: _jax.Lowering) -> Any:
    request = current_request.value
    if not (request and request.purpose != "nest" and request.is_for(lowering)):
        if lowering.is_for_elsewhere:
            return lowering.lower(lowering.jaxpr, lowering.options)
        request = Request(lowering.name, (), purpose="other")
    own_constraints = (*request.constraints, *constraints_within(lowering.jaxpr))
    request = replace(request, constraints=(*own_constraints, *(block_constraints.value or ())))
    if own_constraints:
        # The same function may be called without `fit` too, and is then no fitted step.
        lowering = lowering.with_separate_executables()
    with outside_any_budget():
        if request.purpose == "curve":
            _fill_curve(request, lowering)
        if request.purpose == "curve" or not request.constraints:
            return lowering.lower(lowering.jaxpr, lowering.options)
        executable = _executable(request, lowering, is_named=bool(own_constraints))
    if request.purpose == "lower":
        return executable.reserving_when_run()
    if request.purpose != "plan":
        executable.reserve_on_host()
    if request.purpose == "call":
        follows_limit = not any(budget for budget, _ in request.constraints)
        request.headroom.note(executable, lowering, follows_limit=follows_limit)
    elif request.purpose == "plan":
        request.executables.append(executable)
    thread.is_worth_watching = is_worth_planning(executable, request.offload_state)
    if request.purpose == "other" and thread.is_worth_watching:
        return run_one_by_one(executable, lowering)
    return executable.computation


@contextmanager
def outside_any_budget() -> Iterator[None]:
    """Lifts all budgets, for the programs that planning itself compiles and runs."""
    before = current_request.swap_local(None), block_constraints.swap_local(None)
    thread.is_planning = True
    try:
        yield
    finally:
        thread.is_planning = False
        current_request.set_local(before[0])
        block_constraints.set_local(before[1])


def _fill_curve(request: Request, lowering: _jax.Lowering) -> None:
    devices = Devices(lowering)
    with one_step_at_a_time, progress(request.name) as report, planning():
        program = Program(lowering, devices, _options(request, devices), report)
        request.curve.extend(program.curve())


def _executable(request: Request, lowering: _jax.Lowering, *, is_named: bool) -> Executable:
    """A cached or a new executable. `is_named` says that the user gave this function to `fit`."""
    memo = lowering.memo(request.constraints, request.offload_state, request.always_streamed)
    key = _streamable_absent(request, lowering)
    known: Executable | None = memo.get(key)
    if known and _still_fits(known, request, lowering):
        return known
    devices = Devices(lowering)
    options = _options(request, devices)
    cache = PlanCache(lowering, devices, options)
    made = None if cache.has_entry() else compile_if_it_fits(lowering, devices, options)
    if not made or request.purpose == "plan":
        # A report compares with jax.jit's need, whose estimate can be off by half on the CPU.
        is_reported = is_recording() and not (is_named or devices.is_cuda or devices.peers)
        with one_step_at_a_time, _naming_refusals(request, is_named=is_named):
            # Another thread may have made it meanwhile.
            if memo.get(key) is not known and _still_fits(memo[key], request, lowering):
                return memo[key]
            made = memo[key] = _planned(request, lowering, cache, bool(made) or is_reported)
    if is_named or not made.summary.is_unchanged:
        made.prepare()
    for share in _shares(request.constraints):
        if share.give(devices.peers, share.now(devices.peers).of(made.plan.jit_bytes)):
            request.headroom.doubt()
    memo[key] = made
    return made


def _planned(
    request: Request, lowering: _jax.Lowering, cache: PlanCache, with_jit_bytes: bool
) -> Executable:
    devices = Devices(lowering)
    with progress(lowering.name) as report, planning():
        if not (executable := cache.read()):
            program = Program(lowering, devices, _options(request, devices), report)
            executable = program.fit(with_jit_bytes=with_jit_bytes)
            cache.write(executable)
    return executable


@contextmanager
def _naming_refusals(request: Request, *, is_named: bool) -> Iterator[None]:
    try:
        yield
    except BudgetError as refusal:
        if _shares(request.constraints):
            refusal.add_note(SHORT_CALL_FIRST)
        if not is_named:
            refusal.add_note(f"That step is the program {request.name}, which JAX compiles here.")
        raise


def _streamable_absent(request: Request, lowering: _jax.Lowering) -> frozenset[int]:
    """The large arguments that aren't donated and lie on the host. Only these change the plan,
    since donated state is streamed wherever it lies."""
    if not request.offload_state:
        return frozenset()
    avals = lowering.jaxpr.in_avals
    large = (number for number in lowering.absent if size_of(avals[number]) > _MOST_SMALL_BYTES)
    return frozenset(number for number in large if not lowering.donated[number])


def _still_fits(executable: Executable, request: Request, lowering: _jax.Lowering) -> bool:
    devices, plan = executable.devices, executable.plan
    if request.purpose == "plan" and not executable.has_estimate:
        return False
    budget = _options(request, devices).budget(plan.jit_bytes, devices)
    if budget != plan.budget_bytes and (_shares(request.constraints) or not devices.peers):
        return False
    # Mere shapes stand for arrays that may well be in the pool already.
    is_exact = request.purpose == "call" and is_worth_planning(executable, request.offload_state)
    return not is_exact or executable.has_memory_for(lowering)


def _shares(constraints: tuple[Constraint, ...]) -> list[RisingShare]:
    return [budget for budget, _ in constraints if isinstance(budget, RisingShare)]


def _options(request: Request, devices: Devices) -> FitOptions:
    """Merges the request's constraints: the least budget holds, and the nearest `fit`'s policy."""
    sizes = [budget for budget, _ in request.constraints if isinstance(budget, int)]
    shares = [share.now(devices.peers) for share in _shares(request.constraints)]
    streams = request.offload_state or bool(request.always_streamed)
    return FitOptions(
        min(sizes, default=None),
        tuple(shares),
        policy_on(devices.first, request.constraints[0].policy, streams),
        request.offload_state,
        request.always_streamed,
    )
