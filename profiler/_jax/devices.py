"""JAX's back ends, arrays and processes."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
from jax._src import array as _jax_array
from jax._src import (
    config,
    distributed,
    dtypes,
    xla_bridge,
)
from jax._src import core as _jax_core
from jax._src.interpreters import mlir, pxla
from jax._src.lib import xla_client

Array = _jax_array.ArrayImpl
"""The type of a concrete `jax.Array`, which is far quicker to test for."""
_DAY_IN_MILLISECONDS = 86_400_000


def backends_have_started() -> bool:
    return xla_bridge.backends_are_initialized()


def ask_for_cpu_devices(total: int, most_each: int) -> None:
    """Asks for `total` CPU devices over all processes, unless JAX has started or the user has
    chosen a number."""
    each = -(-total // distributed.global_state.num_processes)
    is_chosen = jax.config.jax_num_cpu_devices >= 0  # type: ignore[attr-defined]
    is_chosen |= "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if each <= most_each and not is_chosen and not backends_have_started():
        jax.config.update("jax_num_cpu_devices", each)


def local_devices() -> list[jax.Device]:
    """As `jax.local_devices`, but uncached, so that it can be called while JAX starts."""
    return xla_bridge._get_backend_uncached(None).local_devices()


def raw_device_put(array: Any, device: jax.Device) -> jax.Array:
    """A `jax.device_put` that makes a real array under any transformation, and uses no cache."""
    aval = jax.core.ShapedArray(array.shape, array.dtype)
    return xla_client.batched_device_put(aval, sharding_on(device), [array], [device])


def cpu_library() -> Path:
    name = "jax_common.dll" if sys.platform == "win32" else "libjax_common.so"
    return Path(jaxlib.__file__).with_name(name)


def cuda_plugins() -> list[Path]:
    """The CUDA plugins that JAX is going to load."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    spec = find_spec("jax_plugins")
    if not spec or (platforms and not {"cuda", "gpu"} & set(platforms.split(","))):
        return []
    folders = map(Path, spec.submodule_search_locations or ())
    return [path for folder in folders for path in folder.glob("xla_cuda*/xla_cuda_plugin.so")]


def default_device() -> jax.Device:
    chosen = config.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def sharding_on(device: jax.Device) -> jax.sharding.Sharding:
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return make(device) if make else jax.sharding.SingleDeviceSharding(device)


def copy_in(array: Any, device: jax.Device) -> jax.Array:
    """As `jax.device_put` of a NumPy array, but without its Python, and never in place."""
    with config.explicit_device_put_scope():
        return xla_client.batched_device_put(
            jax.typeof(array),
            sharding_on(device),
            [array],
            [device],
            device != default_device(),
            host_buffer_semantics=xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
        )


def reallocate(array: Any) -> None:
    """Gives an array on the CPU new buffers with the same values. It stays the same object."""
    with jax.transfer_guard("allow"):
        views = [np.asarray(shard) for shard in array._arrays]
        new = xla_client.batched_device_put(
            array.aval,
            array.sharding,
            views,
            [shard.device for shard in array._arrays],
            array.committed,
            host_buffer_semantics=xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
        )
    array._replace_with(new)


def accept_as_array(kind: type, aval_of: Callable[[Any], Any], read: Callable[[Any], Any]) -> None:
    """Makes `jax.jit` take objects of that type, and `read` one only if its executable needs it."""

    def shard(objects: Sequence[Any], *how: Any) -> Any:
        return pxla.shard_args(*how, list(map(read, objects)))  # type: ignore[call-arg]

    _jax_core.pytype_aval_mappings[kind] = aval_of
    dtypes.register_canonicalize_value_handler(kind, lambda x: x)
    pxla.shard_arg_handlers[kind] = shard
    mlir.register_constant_handler(kind, lambda x, aval: mlir.ir_constant(np.asarray(x), aval=aval))


def around_each_backends_start(wrap: Callable[[Any], Any]) -> None:
    xla_bridge._init_backend = wrap(xla_bridge._init_backend)


def compilation_cache_folder() -> Path | None:
    """JAX's cache folder, unless it has none, or that is in a cloud bucket."""
    folder = config.enable_compilation_cache.value and config.compilation_cache_dir.value
    return Path(folder) if folder and "://" not in str(folder) else None


def caching_quick_compilations() -> AbstractContextManager[Any]:
    """Caches even quick compilations: JAX's threshold doesn't know of our planning and tuning."""
    return config.persistent_cache_min_compile_time_secs(0.0)


def compiler_version(device: jax.Device) -> tuple[str, ...]:
    return jax.__version__, jaxlib.__version__, device.client.platform_version


def store_for_peers(key: str, text: str) -> None:
    distributed.global_state.client.key_value_set(key, text)  # type: ignore[union-attr]


def wait_for_peer(key: str) -> str:
    """Blocks until the key is stored. `jax.distributed` ends the wait if that process dies."""
    client: Any = distributed.global_state.client
    return client.blocking_key_value_get(key, _DAY_IN_MILLISECONDS)


def buffers_of(array: Any) -> list[tuple[jax.Device, int]]:
    """The device and the address of each shard. Empty for anything but a concrete `jax.Array`."""
    shards = array._arrays if type(array) is Array else ()
    return [(shard.device, shard.unsafe_buffer_pointer()) for shard in shards]
