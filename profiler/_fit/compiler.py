"""Has XLA compile a candidate, and asks it what the executable needs."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from .. import _jax
from .._ir import Candidate
from .._passes import emit_jaxpr
from .._sizes import format_size
from .device import Devices, memory_analysis, register_transfers, working_bytes
from .offload import streams_of
from .scratch import scratch_bytes
from .xla_options import UNTUNED, compiler_options, launch_options

_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|[Oo]ut of memory|[Aa]utotun")
_EXCESS_FOR_TRIALS = 1.03


class Compiled(NamedTuple):
    candidate: Candidate
    computation: Any
    """None if the autotuner, or a TPU's compiler, ran out of memory."""
    options: dict[str, Any]
    need: int
    """The bytes on each device, including the arguments that the executable reads."""
    working: int
    """The need without the arguments."""
    scratch: int = 0
    """The part of `working` that libraries take, and XLA doesn't report."""

    @property
    def need_in_pool(self) -> int:
        return self.candidate.graph.resident_bytes + self.working


class Compiler:
    def __init__(
        self, lowering: _jax.Lowering, devices: Devices, report: Callable[[str], None]
    ) -> None:
        self._lowering, self._devices, self._report = lowering, devices, report
        self.most_live_bytes: int | None = None
        """The pool refuses a GPU's autotuner whatever would bring its live bytes above this."""

    def as_jit(self, unchanged: Candidate) -> Compiled:
        """Compiles exactly what `jax.jit` would."""
        self._report("compiling the step as it is")
        jaxpr, options = self._lowering.jaxpr, self._lowering.options
        return self._compiled(unchanged, jaxpr, self._lowering.lower(jaxpr, options), options)

    def planned(self, candidate: Candidate, *, tuned: bool = True) -> Compiled:
        self._report("compiling the plan")
        lowering, devices = self._lowering, self._devices
        options = launch_options(devices, candidate) | ({} if tuned else UNTUNED)
        options |= compiler_options(devices, candidate.costs.hardware, lowering.options)
        streams = streams_of(candidate.graph, lowering)
        if streams or candidate.offloaded_bytes:
            register_transfers(devices.first)
        unread, empty = (streams.avals, streams.results) if streams else ((), ())
        jaxpr = emit_jaxpr(candidate, lowering.jaxpr)
        computation = lowering.lower(jaxpr, options, unread, empty)
        return self._compiled(candidate, jaxpr, computation, options)

    def _compiled(
        self, candidate: Candidate, jaxpr: _jax.Jaxpr, computation: Any, options: dict[str, Any]
    ) -> Compiled:
        try:
            with self._devices.tuning_within(self.most_live_bytes):
                memory = memory_analysis(computation)
        except jax.errors.JaxRuntimeError as error:
            if self._devices.is_cpu or not is_out_of_memory(error):
                raise
            need = int(max(candidate.need_bytes, self.most_live_bytes or 0) * _EXCESS_FOR_TRIALS)
            return Compiled(candidate, None, options, need, need - candidate.graph.given_bytes)
        scratch = scratch_bytes(_jax.unpack_jaxpr(jaxpr)[0].eqns, self._devices)
        working = max(self._devices.peers.gather(working_bytes(memory))) + scratch
        need = memory.argument_size_in_bytes + working
        self._report(f"it needs {format_size(need)}, estimated {format_size(candidate.need_bytes)}")
        return Compiled(candidate, computation, options, need, working, scratch)


def is_out_of_memory(error: jax.errors.JaxRuntimeError) -> bool:
    """Whether a GPU's autotuner was refused its buffers, or a TPU's compiler the whole program."""
    return bool(_OUT_OF_MEMORY.search(str(error)))
