"""Asks the planner whether `fit` would have helped a call that ran out of memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax

from .. import _jax
from .._ir import HARDWARE, LOOPS, Graph, flatten
from .._passes import Planner
from ..pool._xla import arena_of, host_arena_of

_SHARE_FOR_PLAN = 0.85
"""The share of the free bytes to plan for. Nothing is compiled, so the margin is wider than
fit's."""
_SPARE_PAGES = 4
_LEAST_SHARE_OF_STATE = 0.05
"""State that is a smaller share of the memory isn't worth two more searches."""


@dataclass(frozen=True, eq=False)
class RefusedCall:
    name: str
    jaxpr: _jax.Jaxpr
    donated: Sequence[bool]
    device: jax.Device
    available_bytes: int
    """The memory that the call had, including its arguments."""

    def least_change(self) -> Literal["fit", "donation", "offload_state"] | None:
        """The least change under which the planner finds a plan, or None."""
        platform = _jax.lowering_platform(self.device)
        given = flatten(self.jaxpr, self.donated, platform=platform)
        # XLA took more than there was, whatever the estimate says. So a plan must save something.
        most = min(self.available_bytes, self._planner().unchanged(given).need_bytes)
        if self._has_plan(given, most):
            return "fit"
        donating = flatten(self.jaxpr, [True] * len(self.donated), platform=platform)
        if donating.bytes_of(donating.aliases) < _LEAST_SHARE_OF_STATE * most:
            return None
        if len(donating.aliases) > len(given.aliases) and self._has_plan(donating, most):
            return "donation"
        state = (v for v in donating.aliases.values() if not donating.is_small(v))
        streamed = frozenset(filter(donating.can_offload, state))
        if streamed and self._has_plan(replace(donating, streamed=streamed), most):
            return "offload_state"
        return None

    def _has_plan(self, graph: Graph, most_bytes: int) -> bool:
        aim = graph.given_bytes + int(_SHARE_FOR_PLAN * (most_bytes - graph.given_bytes))
        return bool(self._planner().first_plan(graph, aim))

    def _planner(self) -> Planner:
        host_bytes = host_arena_of(self.device).most_held()
        return Planner(HARDWARE[self.device.platform], "auto", host_bytes)


def refused_call(
    jitted: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any
) -> RefusedCall | None:
    """Traces the call for the planner. None if it spans several devices, or is an eager
    operation."""
    arrays = [x for x in jax.tree.leaves((args, kwargs)) if type(x) is _jax.Array]
    devices = {device for array in arrays for device in array.sharding.device_set}
    device = next(iter(devices), _jax.default_device())
    is_served = len(devices) <= 1 and device.platform == jax.default_backend()
    if not is_served or not hasattr(jitted, "_fun"):
        return None
    traced, arena = jitted.trace(*args, **kwargs), arena_of(device)
    is_eager = _jax.is_jax_internal(traced.jaxpr) and traced.fun_name not in LOOPS
    if is_eager or _jax.mesh_within(traced.jaxpr):
        return None
    # Not by the pool's count: on a GPU, XLA keeps the blocks that a refused launch has got.
    of_call = set(map(id, [*arrays, *jax.tree.leaves(results)]))
    others = []
    for array in jax.live_arrays():
        if id(array) not in of_call and device in array.sharding.device_set:
            others.append(array)
    stats = arena.stats()
    present = sum(array.nbytes for array in arrays if not array.is_deleted())
    taken = min(stats.held - present, sum(array.nbytes for array in others))
    available = arena.most_held() - taken - _SPARE_PAGES * stats.page
    return RefusedCall(traced.fun_name, traced.jaxpr, _jax.donations_of(traced), device, available)
