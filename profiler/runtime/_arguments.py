"""Gets a call's arguments onto their device, and refuses those that would fail it halfway."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .. import _jax
from ..pool._pool import arena_of


def device_of(leaves: Sequence[Any]) -> jax.Device:
    """Where `jax.jit` would run: with the arrays that are committed to a device, if any are."""
    shardings = {leaf.sharding for leaf in leaves if _is_committed(leaf)}
    devices = {device for sharding in shardings for device in sharding.device_set}
    if len(devices) > 1:
        raise ValueError(
            f"fit runs a step on one device, and these arguments lie on {len(devices)}.\n"
            "Put them on one with jax.device_put."
        )
    return devices.pop() if devices else _jax.default_device()


def in_pool(leaf: Any, device: jax.Device) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    array = jax.device_put(leaf, None if device == _jax.default_device() else device)
    if device.platform != "cpu" or not array.size:
        return array
    # The CPU uses an aligned NumPy array in place, where it can be neither counted nor donated.
    return array if arena_of(device).owns(array.unsafe_buffer_pointer()) else jnp.copy(array)


def check_alive_and_distinct(arguments: Sequence[Any], donated: Sequence[int]) -> None:
    if any(array.is_deleted() for array in arguments):
        raise RuntimeError(
            "An argument has been deleted, probably because an earlier call was given it as a "
            "donation.\nPass that call's result in its place."
        )
    uses = Counter(map(id, arguments))
    if any(uses[id(arguments[number])] > 1 for number in donated):
        raise ValueError(
            "A donated array appears twice among the arguments, so it can't be overwritten.\n"
            "Give one of the two places a copy, made with jnp.copy."
        )


def _is_committed(leaf: Any) -> bool:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        mesh = getattr(leaf.sharding, "mesh", None)
        return leaf.sharding is not None and not isinstance(mesh, jax.sharding.AbstractMesh)
    return getattr(leaf, "committed", False)
