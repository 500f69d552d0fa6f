"""The fast path for a program that fits anyway: XLA compiles it, and no pass looks at it."""

import math
from contextlib import ExitStack

import jax

from .. import _jax
from .._ir import size_of, unfused_peak
from ..pool._xla import one_step_at_a_time
from .compiler import is_out_of_memory
from .device import Devices, memory_analysis, working_bytes
from .executable import Executable, Summary
from .facts import facts_as_jit
from .plan import Plan
from .scratch import calls_with_scratch
from .verify import FitOptions

_MOST_FUSED_AWAY = 1.5
"""If the unfused peak is over so many times the budget, the fast path isn't tried."""
_TRIALS_IN_NEED = 16
"""With so many times the program's need to spare, the autotuner isn't held to the budget, and no
scratch memory is measured."""
_LEAST_BYTES_TO_PLAN = 256 << 10


def compile_if_it_fits(
    lowering: _jax.Lowering, devices: Devices, options: FitOptions
) -> Executable | None:
    """`jax.jit`'s own executable, or None unless the program plainly fits."""
    unfused = unfused_peak(lowering.jaxpr, lowering.donated)
    peak = unfused // (devices.mesh.size if devices.mesh else 1)
    sizes = [size_of(aval) for aval in lowering.jaxpr.in_avals]
    present = sum(sizes[number] for number in devices.present(lowering))
    most = min(options.budget(peak, devices), devices.free_bytes() + present)
    may_fit = peak <= max(_MOST_FUSED_AWAY * most, _LEAST_BYTES_TO_PLAN)
    if options.always_streamed:
        return None
    # Every process must have traced the same program, and expect it to fit.
    if set(devices.peers.gather(unfused if may_fit else -1)) != {unfused}:
        return None
    is_tight = _TRIALS_IN_NEED * peak > most
    if is_tight and calls_with_scratch(_jax.unpack_jaxpr(lowering.jaxpr)[0].eqns, devices):
        return None

    computation = lowering.lower(lowering.jaxpr, lowering.options)
    try:
        with ExitStack() as tuning:
            if is_tight:
                tuning.enter_context(one_step_at_a_time)
                tuning.enter_context(devices.tuning_within(devices.live_bytes() - present + most))
            memory = memory_analysis(computation)
    except jax.errors.JaxRuntimeError as error:
        if not devices.is_cpu and is_out_of_memory(error):
            return None
        raise
    working = max(devices.peers.gather(working_bytes(memory)))
    need = memory.argument_size_in_bytes + working
    plan = Plan(
        budget_bytes=min(devices.peers.gather(options.budget(need, devices))),
        jit_bytes=need,
        peak_bytes=need,
        seconds=math.nan,
        offloaded_bytes=0,
        recomputed_ops=0,
        _savings=(),
    )
    summary = Summary(
        plan=plan,
        facts=facts_as_jit(plan),
        options=lowering.options,
        working_bytes=working,
        temporary_bytes=memory.temp_size_in_bytes,
        argument_sizes=_jax.argument_sizes(computation) if devices.mesh else sizes,
    )
    executable = Executable(computation, devices, summary)
    has_memory = executable.pool_bytes(lowering) <= devices.free_bytes()
    is_hopeless = not is_worth_planning(executable, options.offload_state)
    fits = need <= plan.budget_bytes and (has_memory or is_hopeless)
    return executable if min(devices.peers.gather(fits)) else None


def is_worth_planning(executable: Executable, offload_state: bool) -> bool:
    """Whether it has state to stream, or intermediate values. Most eager operations have none."""
    summary = executable.summary
    has_intermediates = summary.temporary_bytes >= _LEAST_BYTES_TO_PLAN
    return offload_state or has_intermediates or not summary.is_unchanged
