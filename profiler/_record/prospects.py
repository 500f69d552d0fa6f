"""Asks the planner whether `fit` would have got a call that ran out of memory through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax

from .. import _jax
from .._ir import HARDWARE, LOOPS, Graph, flatten
from .._passes import Planner
from ..pool._xla import arena_of, host_arena_of

_SHARE_FOR_PLAN = 0.85
"""Of the free bytes. Nothing is compiled here, so this leaves more than `fit` would."""
_SPARE_PAGES = 4
_LEAST_SHARE_OF_STATE = 0.05
"""Less isn't worth two more searches."""


@dataclass(frozen=True, eq=False)
class RefusedCall:
    name: str
    jaxpr: _jax.Jaxpr
    donated: Sequence[bool]
    device: jax.Device
    available_bytes: int
    """With its arguments."""

    def mend(self) -> Literal["fit", "donation", "offload_state"] | None:
        """The least change under which there is a plan."""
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
    """None for a program on several devices, and for a part of eager code."""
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
    own = set(map(id, [*arrays, *jax.tree.leaves(results)]))
    others = [x for x in jax.live_arrays() if id(x) not in own and device in x.sharding.device_set]
    stats = arena.stats()
    present = sum(array.nbytes for array in arrays if not array.is_deleted())
    taken = min(stats.held - present, sum(array.nbytes for array in others))
    available = arena.most_held() - taken - _SPARE_PAGES * stats.page
    return RefusedCall(traced.fun_name, traced.jaxpr, _jax.donations_of(traced), device, available)
