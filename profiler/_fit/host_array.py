"""State that lies on the host, in blocks of the pool."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _jax
from .._imports import after_import
from .._ir import shape_on_device
from .._sizes import format_size
from ..pool._bindings import Allocation, Arena, check, native
from ..pool._xla import one_step_at_a_time


def host_is_full(size: int) -> MemoryError:
    return MemoryError(
        f"The host has no memory for {format_size(size)} that this step offloads.\n"
        "Raise host_limit, free some space, or raise the budget."
    )


class HostBlock(Allocation):
    def __init__(self, arena: Arena, size: int) -> None:
        try:
            super().__init__(arena, size, 0)
        except MemoryError as refusal:
            raise host_is_full(size) from refusal

    def read(self, into: NDArray[Any]) -> None:
        self._move(False, into)

    def write(self, array: NDArray[Any]) -> None:
        self._move(True, array)

    def _move(self, to_block: bool, array: NDArray[Any]) -> None:
        tier, memory = self.arena.handle, array.ctypes.data
        check(native.shoehorn_move(tier, to_block, memory, self.address, array.nbytes))


class HostArray:
    """An array that a step with `offload_state=True` left in pinned memory, or in a file.

    Pass it to the next call as it is. Anywhere else it works as a read-only NumPy array, which
    each use reads anew. Like a `jax.Array`, it is deleted by the call that it is donated to. That
    call overwrites its memory, so it hands out only copies, and is no real `np.ndarray`.
    """

    # Libraries tell arrays from static values by `isinstance`, which asks for this.
    __class__: Any = property(lambda _: np.ndarray)
    __hash__: Any = None

    def __init__(self, aval: Any, blocks: Mapping[jax.Device, HostBlock]) -> None:
        self._aval, self._blocks = aval, blocks
        self.sharding = aval.sharding if isinstance(aval, jax.ShapeDtypeStruct) else None
        """On a mesh, how its blocks are divided among the devices."""
        self._lent: NDArray[Any] | None = None
        _tell_orbax()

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
            self._blocks, self._lent = {}, None

    def block_until_ready(self) -> "HostArray":
        self._live_blocks()
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A HostArray can't be read without a copy.")
        with one_step_at_a_time:
            if not self.sharding or self.sharding.is_fully_replicated:
                return np.asarray(self._shard(next(iter(self._live_blocks()))), dtype)
            if not self.sharding.is_fully_addressable:
                raise ValueError(
                    "Other processes hold parts of this HostArray, so it can't be read here.\n"
                    "Return it from a fitted step without offload_state, to get a jax.Array."
                )
            array = np.empty(self.shape, self.dtype)
            for device, index in self.sharding.devices_indices_map(self.shape).items():
                array[index] = self._shard(device)
        return np.asarray(array, dtype)

    def __getattr__(self, name: str) -> Any:
        """NumPy's other attributes, but not its private protocols, which would point into a
        copy."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'HostArray' object has no attribute {name!r}")
        array = self._read()
        if name == "ctypes":
            # The caller keeps only the address, so the copy must stay alive.
            array = self._lent = array if self._lent is None else self._lent
        return getattr(array, name)

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled and copied as a NumPy array."""
        return np.asarray, (np.asarray(self),)

    def __repr__(self) -> str:
        where = "on the host" if self._blocks else "deleted"
        return f"HostArray({jax.core.ShapedArray(self.shape, self.dtype).str_short()}, {where})"

    def _read(self) -> NDArray[Any]:
        """A copy that is read-only, since a change to it would be lost."""
        array = np.asarray(self)
        array.flags.writeable = False
        return array

    def _blocks_as(
        self, aval: Any, devices: Sequence[jax.Device]
    ) -> Mapping[jax.Device, HostBlock] | None:
        """The blocks, if they are the shards of such an array on these devices."""
        theirs = aval.sharding if isinstance(aval, jax.ShapeDtypeStruct) else None
        if self.sharding and theirs:
            is_alike = self.sharding.is_equivalent_to(theirs, self.ndim)
        else:
            is_alike = not self.sharding and not theirs
        return self._blocks if is_alike and self._live_blocks().keys() >= set(devices) else None

    def _for_jax(self) -> Any:
        if not self.sharding:
            return np.asarray(self)
        shards = [jax.device_put(self._shard(device), device) for device in self._live_blocks()]
        return jax.make_array_from_single_device_arrays(self.shape, self.sharding, shards)

    def _shard(self, device: jax.Device) -> NDArray[Any]:
        shard = np.empty(shape_on_device(self._aval), self.dtype)
        self._live_blocks()[device].read(shard)
        return shard

    def _live_blocks(self) -> Mapping[jax.Device, HostBlock]:
        if not self._blocks:
            raise RuntimeError(
                "This HostArray has been deleted, probably because a call was given it as a "
                "donation.\nUse that call's result in its place."
            )
        return self._blocks


def _as_numpy_does(name: str) -> Callable[..., Any]:
    def method(self: HostArray, *arguments: Any) -> Any:
        return getattr(self._read(), name)(*arguments)

    return method


# No in-place operators: as for a `jax.Array`, `x += 1` makes a new array.
_BINARY = "add and divmod floordiv lshift matmul mod mul or pow rshift sub truediv xor"
_OTHERS = "abs bool contains eq ge getitem gt invert iter le lt ne neg pos"
for _name in (*_BINARY.split(), *(f"r{name}" for name in _BINARY.split()), *_OTHERS.split()):
    setattr(HostArray, f"__{_name}__", _as_numpy_does(f"__{_name}__"))


@cache
def _tell_orbax() -> None:
    """Has Orbax save a `HostArray` as it does a NumPy array. It picks handlers by the real type,
    and NumPy's are safe, since they copy before they return."""

    def register() -> None:
        serialization = "orbax.checkpoint._src.serialization"
        # These are private, and a later Orbax must still be importable.
        with suppress(AttributeError, ImportError, TypeError):
            old = import_module(
                f"{serialization}.type_handler_registry"
            ).GLOBAL_TYPE_HANDLER_REGISTRY
            old.add(HostArray, old.get(np.ndarray), override=True, ignore_warnings=True)
            v1 = import_module(
                serialization.replace("._src", ".experimental.v1._src") + ".registry"
            )
            rows = v1.STANDARD_TYPE_AND_ABSTRACT_TYPE_AND_TYPESTR_TO_HANDLER
            rows += [(HostArray, *rest) for kind, *rest in rows if kind is np.ndarray]

    after_import("orbax.checkpoint", register)


def shard_of(leaf: Any, aval: Any, device: jax.Device) -> NDArray[Any]:
    """That device's part of an argument."""
    if isinstance(aval, jax.ShapeDtypeStruct):
        if isinstance(leaf, jax.Array) and leaf.committed:
            leaf = next(shard.data for shard in leaf.addressable_shards if shard.device == device)
        else:
            leaf = np.asarray(leaf)[
                aval.sharding.addressable_devices_indices_map(aval.shape)[device]
            ]
    return np.asarray(leaf, aval.dtype, order="C")


_jax.accept_as_array(HostArray, lambda x: _jax.aval_of_struct(x._aval), HostArray._for_jax)
