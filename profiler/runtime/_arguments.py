"""Gets a call's arguments onto their device, and refuses those that would fail it halfway."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from .. import _jax
from ..pool._pool import arena_of
from ._host_array import HostArray


class Arguments:
    """The leaves of one call. A step has thousands, so only those that are no plain array are
    looked at one by one."""

    def __init__(self, leaves: list[Any]) -> None:
        self.leaves = leaves
        self.unusual = [n for n, leaf in enumerate(leaves) if type(leaf) is not _jax.Array]
        self.absent = [n for n in self.unusual if not isinstance(leaves[n], jax.Array)]
        """The numbers of those that aren't on a device."""
        self.astray: list[int] = []

    def avals(self) -> list[Any]:
        return [x.aval if type(x) is _jax.Array else jax.typeof(traceable(x)) for x in self.leaves]

    def has_shapes(self) -> bool:
        """Whether any is only the shape of an array, as when a plan is asked for."""
        return any(isinstance(self.leaves[n], jax.ShapeDtypeStruct) for n in self.absent)

    def place(self) -> jax.Device | Mesh:
        """Where `jax.jit` would run: with the arrays that are committed to a device, if any are."""
        shardings = _jax.committed_shardings(self.leaves)
        shardings.update(filter(None, (_sharding(self.leaves[number]) for number in self.unusual)))
        if any(isinstance(sharding, NamedSharding) for sharding in shardings):
            return next(own.mesh for own in self.shardings() if isinstance(own, NamedSharding))
        devices = {device for sharding in shardings for device in sharding.device_set}
        if len(devices) > 1:
            raise ValueError(
                f"fit runs a step on one device or on a mesh, and these arguments lie on "
                f"{len(devices)} devices without one.\n"
                "Put them on one with jax.device_put, or give them a NamedSharding."
            )
        return _jax.context_mesh() or (devices.pop() if devices else _jax.default_device())

    def shardings(self) -> tuple[Any, ...]:
        """None for a leaf that isn't committed to its devices."""
        return tuple(map(_sharding, self.leaves))

    def expect_on_mesh(self) -> None:
        """There, an array that is committed to no device has yet to be copied to all."""
        self.astray = [
            number
            for number, leaf in enumerate(self.leaves)
            if isinstance(leaf, jax.Array) and not leaf.committed
        ]

    def check_alive_and_distinct(self, donated: Sequence[int]) -> None:
        leaves = self.leaves
        arrays = [x for x in leaves if hasattr(x, "is_deleted")] if self.absent else leaves
        if any([array.is_deleted() for array in arrays]):  # noqa: C419
            raise RuntimeError(
                "An argument has been deleted, probably because an earlier call was given it as a "
                "donation.\nPass that call's result in its place."
            )
        if len(set(map(id, arrays))) < len(arrays):
            uses = Counter(map(id, arrays))
            if any(uses[id(leaves[number])] > 1 for number in donated):
                raise ValueError(
                    "A donated array appears twice among the arguments, so it can't be "
                    "overwritten.\nGive one of the two places a copy, made with jnp.copy."
                )

    def delete_host_arrays(self, donated: Iterable[int]) -> None:
        for number in set(self.absent).intersection(donated) if self.absent else ():
            if isinstance(self.leaves[number], HostArray):
                self.leaves[number].delete()


def traceable(leaf: Any) -> Any:
    return _jax.abstract_argument(leaf._aval) if isinstance(leaf, HostArray) else leaf


def in_pool(leaf: Any, device: jax.Device) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    if device.platform == "cpu" and type(leaf) is np.ndarray and leaf.dtype.kind in "biuf":
        return _jax.copy_in(leaf, device)
    array = jax.device_put(
        np.asarray(leaf) if isinstance(leaf, HostArray) else leaf,
        None if device == _jax.default_device() else device,
    )
    if device.platform != "cpu" or not array.size:
        return array
    # The CPU uses an aligned NumPy array in place, where it can be neither counted nor donated.
    return array if arena_of(device).owns(array.unsafe_buffer_pointer()) else jnp.copy(array)


def _sharding(leaf: Any) -> Any:
    if isinstance(leaf, HostArray):
        return leaf._sharding
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.sharding if getattr(leaf, "committed", False) else None
    if not isinstance(getattr(leaf.sharding, "mesh", None), AbstractMesh):
        return leaf.sharding
    mesh = _jax.context_mesh()
    return mesh and NamedSharding(mesh, leaf.sharding.spec)
