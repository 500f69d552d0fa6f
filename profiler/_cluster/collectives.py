"""Moves arrays between devices with XLA's collectives, whichever processes the devices are in.

The arrays of several devices go into a collective as the shards of one, along their first axis.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .. import _jax
from . import totals

Avals = tuple[jax.ShapeDtypeStruct, ...]

_AXIS = "peers"


def is_local(device: jax.Device) -> bool:
    return device.process_index == jax.process_index()


def send(
    arrays: Sequence[jax.Array], avals: Avals, source: jax.Device, target: jax.Device
) -> Sequence[jax.Array]:
    """Both sides call it. Only the source has the arrays, and only the target gets any."""
    if is_local(source) and is_local(target):
        return _finished(jax.device_put(list(arrays), target))
    own = {source: arrays} if is_local(source) else {target: _finished(_blanks(avals, target)())}
    return _collective(_passed_on, own, avals, (source, target)).get(target, ())


def add_up(
    arrays: Mapping[jax.Device, Sequence[jax.Array]],
    avals: Avals,
    reductions: tuple[str, ...],
    devices: Sequence[jax.Device],
) -> Mapping[jax.Device, Sequence[jax.Array]]:
    """Each process gives the arrays of its own devices, and gets the totals on them."""
    return _collective(_reducing(reductions), arrays, avals, tuple(devices))


def _passed_on(arrays: list[jax.Array]) -> list[jax.Array]:
    return jax.lax.ppermute(arrays, _AXIS, [(0, 1)])


@cache
def _reducing(reductions: tuple[str, ...]) -> Callable[..., list[jax.Array]]:
    def reduced(arrays: list[jax.Array]) -> list[jax.Array]:
        return list(map(partial(totals.over_replicas, axis_name=_AXIS), reductions, arrays))

    return reduced


def _collective(
    operation: Callable[..., Any],
    arrays: Mapping[jax.Device, Sequence[jax.Array]],
    avals: Avals,
    devices: tuple[jax.Device, ...],
) -> dict[jax.Device, Sequence[jax.Array]]:
    sharding, call = _across(operation, devices)
    wholes = [
        jax.make_array_from_single_device_arrays(
            (len(devices) * len(shards[0]), *shards[0].shape[1:]), sharding, list(shards)
        )
        for shards in zip(
            *(_converted(_to_wire, own, avals) for own in arrays.values()), strict=True
        )
    ]
    shards = [
        {s.device: s.data for s in whole.addressable_shards} for whole in _finished(call(wholes))
    ]
    return {d: _converted(_from_wire, [own[d] for own in shards], avals) for d in arrays}


@cache
def _across(
    operation: Callable[..., Any], devices: tuple[jax.Device, ...]
) -> tuple[NamedSharding, Callable[..., Any]]:
    mesh, spec = Mesh(np.array(devices), (_AXIS,)), PartitionSpec(_AXIS)
    mapped = jax.shard_map(operation, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return NamedSharding(mesh, spec), jax.jit(mapped)


@cache
def _blanks(avals: Avals, device: jax.Device) -> Callable[[], list[jax.Array]]:
    return jax.jit(lambda: list(map(jnp.zeros_like, avals)), out_shardings=_jax.sharding_on(device))


def _finished(arrays: list[jax.Array]) -> list[jax.Array]:
    """Waits on the CPU, where later work would allocate before this work has freed its memory."""
    return jax.block_until_ready(arrays) if jax.default_backend() == "cpu" else arrays


def _converted(convert: Callable[..., Any], arrays: Sequence[Any], avals: Avals) -> list[Any]:
    """Converts the scalars and keys, since a collective needs plain arrays with a first axis."""
    odd = [at for at, aval in enumerate(avals) if not aval.shape or is_key(aval)]
    converted = convert([arrays[at] for at in odd], tuple(avals[at] for at in odd)) if odd else ()
    return list((dict(enumerate(arrays)) | dict(zip(odd, converted, strict=True))).values())


@partial(jax.jit, static_argnums=1)
def _to_wire(arrays: list[Any], avals: Avals) -> list[jax.Array]:
    return [jax.random.key_data(array) if is_key(array) else array[None] for array in arrays]


@partial(jax.jit, static_argnums=1)
def _from_wire(arrays: list[jax.Array], avals: Avals) -> list[Any]:
    return [
        jax.random.wrap_key_data(array, dtype=aval.dtype) if is_key(aval) else array[0]
        for array, aval in zip(arrays, avals, strict=True)
    ]


def is_key(aval: Any) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


def in_pool(leaf: Any, device: jax.Device) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    array = np.asarray(leaf)
    if device.platform != "cpu":
        return jax.device_put(array, None if device == _jax.default_device() else device)
    # `device_put` uses an aligned array in place, where it can be neither counted nor donated.
    return _jax.copy_in(array, device)
