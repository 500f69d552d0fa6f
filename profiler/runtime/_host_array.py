"""State that lies in the tier below its device."""

import math
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..pool._links import LowerBlock
from ..pool._pool import one_step_at_a_time


class HostArray:
    """An array that a step with `offload_state=True` left in pinned memory, or in a file.

    Pass it to the next call as it is, or read it with `np.asarray`. Like a `jax.Array`, it is
    deleted by the call that it is donated to.
    """

    def __init__(self, aval: Any, block: LowerBlock) -> None:
        self._aval = aval
        self._block: LowerBlock | None = block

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
        return not self._block

    def delete(self) -> None:
        with one_step_at_a_time:
            self._block = None

    def block_until_ready(self) -> "HostArray":
        self._live_block().link.synchronize()
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A HostArray can't be read without a copy.")
        array = np.empty(self.shape, self.dtype)
        with one_step_at_a_time:
            self._live_block().read(array)
        return np.asarray(array, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled and copied as a NumPy array."""
        return np.asarray, (np.asarray(self),)

    def __repr__(self) -> str:
        where = self._block.link.name if self._block else "deleted"
        return f"HostArray({jax.core.ShapedArray(self.shape, self.dtype).str_short()}, {where})"

    def _live_block(self) -> LowerBlock:
        if not self._block:
            raise RuntimeError(
                "This HostArray has been deleted, probably because a call was given it as a "
                "donation.\nUse that call's result in its place."
            )
        return self._block
