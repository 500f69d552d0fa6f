"""The devices that a step runs on, and each one's share of the pool."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .. import _jax
from ..pool._library import Stats
from ..pool._pool import arena_of, link_below
from ._arguments import in_pool
from ._host_array import HostArray
from ._peers import Peers

_MOST_SECONDS_TO_SETTLE = 0.2
_SECONDS_BETWEEN_LOOKS = 2e-5


class Devices:
    def __init__(self, place: jax.Device | Mesh) -> None:
        self.mesh = place if isinstance(place, Mesh) else None
        everyone: list[jax.Device] = list(self.mesh.devices.flat) if self.mesh else [place]
        self.everywhere = self.mesh and NamedSharding(self.mesh, PartitionSpec())
        self.count = len(everyone)
        self.local = list(self.mesh.local_devices) if self.mesh else everyone
        if not self.local:
            raise ValueError(
                "This process has none of the devices that the step runs on.\n"
                "Call the step only in those that have."
            )
        self.first = self.local[0]
        self.peers = Peers({device.process_index for device in everyone})
        self.arenas = Counter(map(arena_of, self.local))
        """With the number of devices in each, since the CPU's share one."""
        self.frees_late = self.count > 1 and self.first.platform == "cpu"
        """Whether XLA frees a call's blocks on other threads, after its results are ready."""
        self._arena = arena_of(self.first)
        self.sharers = self.arenas[self._arena]

    def stats(self) -> Stats:
        """Of one device, with the worst of each figure."""
        stats = self._arena.stats()
        if len(self.local) > 1:
            each = [arena.stats() for arena in self.arenas]
            stats.live = max(own.live for own in each) // self.sharers
            stats.held = -(-max(own.held for own in each) // self.sharers)
            stats.limit = min(own.limit for own in each) // self.sharers
        return stats

    def obtainable(self) -> int:
        return min(arena.obtainable() for arena in self.arenas) // self.sharers

    def lower_tier_bytes(self) -> int:
        return min(link_below(d).lower.stats().largest_free for d in self.local) // self.sharers

    def trim(self) -> None:
        for arena in self.arenas:
            arena.trim()

    def put(self, leaf: Any, form: Any) -> Any:
        """Into the pool, as a stage takes it."""
        with _jax.allowing_types([form.dtype]):
            return self._put(leaf, form)

    def _put(self, leaf: Any, form: Any) -> Any:
        if not self.mesh:
            return in_pool(leaf, self.first)
        if isinstance(leaf, jax.Array):
            return leaf if leaf.committed else jax.device_put(leaf, form.sharding, may_alias=False)
        if form.dtype == jax.dtypes.float0:
            return leaf
        shards = [
            jax.device_put(in_pool(shard_of(leaf, form, device), device), device)
            for device in form.sharding.addressable_devices_indices_map(form.shape)
        ]
        return jax.make_array_from_single_device_arrays(form.shape, form.sharding, shards)

    def live_bytes(self) -> int:
        return self._arena.stats().live

    def settle(self, before: int, change: int) -> None:
        """Waits for the late frees of a call that adds so many bytes to each device. A device that
        found its room still taken would fail, and leave the others waiting in a collective."""
        deadline = time.monotonic() + _MOST_SECONDS_TO_SETTLE
        while self.live_bytes() > before + self.sharers * change and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def run(self, call: Any, inputs: Sequence[Any], output_bytes: int) -> Any:
        if not self.frees_late:
            return call(*inputs)
        before = self.live_bytes()
        outputs = jax.block_until_ready(call(*inputs))
        self.settle(before, output_bytes)
        return outputs


def shard_of(leaf: Any, form: Any, device: jax.Device) -> Any:
    """That device's part of an argument, in NumPy."""
    if isinstance(leaf, HostArray) and leaf._is_held_as(form):
        return leaf._shard(device)
    if isinstance(leaf, jax.Array) and leaf.committed:
        return np.asarray(next(s.data for s in leaf.addressable_shards if s.device == device))
    index = form.sharding.addressable_devices_indices_map(form.shape)[device]
    return np.array(np.asarray(leaf, form.dtype)[index], copy=None, order="C")
