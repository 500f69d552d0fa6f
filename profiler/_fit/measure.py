"""Asks XLA for the workspaces of a convolution's algorithms, which no shape tells.

XLA takes the fastest algorithm whatever its workspace, but passes over one that the pool refuses.
So a convolution with a large workspace is tuned again under lower and lower ceilings. XLA remembers
each pick, and the whole program then gets it without tuning.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from .. import _jax
from .._ir import CONVOLUTION, Candidate, Graph, Op, evaluate_on_mesh, make_stage
from .._passes import OTHER_PICKS, convolution_key, ops_to_compile
from ..pool._pool import is_installed
from .device import Devices

# What each further pick may take, of the workspace of the one before.
_WORKSPACE_SHARES = (0.6, 0.3, 0)
_MOST_WORKSPACE_SHARE = 0.9
_TUNER_OWN_BYTES = 1 << 20
# A smaller workspace isn't worth the time that it takes to try the algorithms again.
_WORKSPACES_IN_FREE_BYTES = 8


def unmeasured(
    candidate: Candidate, known: Mapping[Hashable, Any]
) -> dict[Hashable, tuple[Graph, Op]]:
    """The distinct convolutions that the candidate runs on large values."""
    found = {}
    for graph, group in candidate.groups():
        op = group.ops[-1]
        if op.name == CONVOLUTION and (key := convolution_key(graph, op)) not in known:
            found[key] = graph, op
    return found


class Tuner:
    def __init__(self, devices: Devices, options: dict[str, Any], most_live_bytes: int) -> None:
        self._devices, self._options, self._most_live_bytes = devices, options, most_live_bytes

    def workspaces(self, graph: Graph, op: Op, free_bytes: int) -> Sequence[int]:
        """Of the fastest algorithm, and then of leaner ones if that is large."""
        fastest = self._workspace(graph, op, 0, self._most_live_bytes)
        if fastest is None:
            # Not even its operands fit, so no candidate should count on it.
            return [self._most_live_bytes]
        found = [fastest]
        can_pick = self._devices.is_gpu and is_installed()
        for pick, share in zip(OTHER_PICKS, _WORKSPACE_SHARES, strict=True):
            if not can_pick or found[-1] * _WORKSPACES_IN_FREE_BYTES <= free_bytes:
                break
            # XLA keeps the output of the first algorithm that runs, to check the others against.
            allowed = share * found[-1] + graph.bytes_of(op.outputs)
            most = int(min(allowed, _MOST_WORKSPACE_SHARE * found[-1])) + _TUNER_OWN_BYTES
            most += self._devices.live_bytes() + graph.bytes_of(op.inputs + op.outputs)
            leaner = self._workspace(graph, op, pick, min(most, self._most_live_bytes))
            if leaner is None or leaner >= found[-1]:
                break
            found.append(leaner)
        return found

    def _workspace(self, graph: Graph, op: Op, pick: int, live_bytes: int) -> int | None:
        # In a loop's body, the operation has the shapes that it has on one device.
        alone = op if graph.mesh else replace(op, callers=())
        group = make_stage(graph, [alone], [], [(alone, pick)] if pick else [])

        def convolution(*operands: Any) -> Any:
            env = dict(zip(group.reads, operands, strict=True))
            return evaluate_on_mesh(graph, ops_to_compile(group), env)[op.outputs[0]]

        forms = [_jax.abstract_argument(graph.form(value)) for value in group.reads]
        place = None if graph.mesh else _jax.sharding_on(self._devices.first)
        with _jax.allowing_types(_jax.types_of(forms)):
            lowered = jax.jit(convolution, out_shardings=place).lower(*forms)
        try:
            with self._devices.tuning_within(live_bytes), _jax.caching_quick_compilations():
                memory: Any = lowered.compile(self._options).memory_analysis()
        except jax.errors.JaxRuntimeError:
            if not self._devices.is_gpu:
                raise
            return None
        return memory.temp_size_in_bytes
