"""State that lies in the tier below its device."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._ir import shape_on_device
from ..pool._links import LowerBlock
from ..pool._pool import one_step_at_a_time


class HostArray:
    """An array that a step with `offload_state=True` left in pinned memory, or in a file.

    Pass it to the next call as it is, or read it with `np.asarray`. Like a `jax.Array`, it is
    deleted by the call that it is donated to.
    """

    def __init__(self, aval: Any, blocks: Mapping[jax.Device, LowerBlock]) -> None:
        self._aval, self._blocks = aval, blocks
        self._sharding = aval.sharding if isinstance(aval, jax.ShapeDtypeStruct) else None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._aval.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._aval.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def is_deleted(self) -> bool:
        return not self._blocks

    def delete(self) -> None:
        with one_step_at_a_time:
            self._blocks = {}

    def block_until_ready(self) -> "HostArray":
        for block in self._live_blocks().values():
            block.link.synchronize()
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A HostArray can't be read without a copy.")
        with one_step_at_a_time:
            if not self._sharding or self._sharding.is_fully_replicated:
                return np.asarray(self._shard(next(iter(self._live_blocks()))), dtype)
            if not self._sharding.is_fully_addressable:
                raise ValueError(
                    "Other processes hold parts of this HostArray, so it can't be read here.\n"
                    "Return it from a fitted step without offload_state, to get a jax.Array."
                )
            array = np.empty(self.shape, self.dtype)
            for device, index in self._sharding.devices_indices_map(self.shape).items():
                array[index] = self._shard(device)
        return np.asarray(array, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled and copied as a NumPy array."""
        return np.asarray, (np.asarray(self),)

    def __repr__(self) -> str:
        where = next((block.link.name for block in self._blocks.values()), "deleted")
        return f"HostArray({jax.core.ShapedArray(self.shape, self.dtype).str_short()}, {where})"

    def _is_held_as(self, form: Any) -> bool:
        """Whether its blocks are the shards of such an array."""
        if not self._sharding or not isinstance(form, jax.ShapeDtypeStruct):
            return not self._sharding and not isinstance(form, jax.ShapeDtypeStruct)
        return self._sharding.is_equivalent_to(form.sharding, self.ndim)

    def _shard(self, device: jax.Device) -> NDArray[Any]:
        shard = np.empty(shape_on_device(self._aval), self.dtype)
        self._live_blocks()[device].read(shard)
        return shard

    def _live_blocks(self) -> Mapping[jax.Device, LowerBlock]:
        if not self._blocks:
            raise RuntimeError(
                "This HostArray has been deleted, probably because a call was given it as a "
                "donation.\nUse that call's result in its place."
            )
        return self._blocks
