"""The rates of a real device. The planner weighs copies against computing by them."""

import ctypes
import math
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from .. import _jax
from .._ir import HARDWARE, Hardware
from ..pool._bindings import Allocation, Arena, Place, check, native
from .device import Devices

_SHORT_COPY_BYTES, _LONG_COPY_BYTES, _COPY_TRIALS = 64 << 10, 8 << 20, 10

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
# CUDA's `CUdevice_attribute`. Clocks are in kHz.
_CLOCK, _MULTIPROCESSORS, _MEMORY_CLOCK, _BUS_BITS, _MAJOR, _MINOR = 13, 16, 36, 37, 75, 76
# By compute capability: what a multiprocessor multiplies and adds in a cycle, in 32 and in 16 bits.
_OPERATIONS = {(7, 0): (128, 1024), (7, 5): (128, 1024), (8, 0): (1024, 2048), (9, 0): (2048, 4096)}
_OPERATIONS |= {(10, 0): (4096, 8192), (10, 3): (4096, 8192)}
_OTHER_OPERATIONS = 256, 512
# The shares of the peak rates that ResNet-50's and GPT-2's kernels reach on an H200.
_COMPUTE_EFFICIENCY, _MEMORY_EFFICIENCY = 0.7, 0.85


def hardware_of(devices: Devices, *, offloads: bool) -> Hardware:
    """The devices' rates. All processes take the first one's, so that they plan alike."""
    if not devices.is_cuda:
        return HARDWARE["cpu" if devices.is_cpu else "other"]
    rates = _rates(devices.first.local_hardware_id)
    if offloads and (copy_rate := _copy_bytes_per_second(devices.first.local_hardware_id)):
        rates = rates | {"copy_bytes_per_second": copy_rate}
    return replace(HARDWARE["gpu"], **devices.peers.gather(rates)[0])


def attention_support(devices: Devices) -> Callable[[_jax.AttentionKernel], bool] | None:
    """Tells which of cuDNN's kernels the device runs. None if it isn't one CUDA GPU."""
    is_one_gpu = devices.is_cuda and len(devices.local) == 1 and not devices.peers
    return partial(_jax.cudnn_runs, devices.first) if is_one_gpu else None


@cache
def _rates(gpu: int) -> dict[str, float]:
    def attribute(number: int) -> int:
        answer = ctypes.c_int()
        ctypes.CDLL(_DRIVER).cuDeviceGetAttribute(ctypes.byref(answer), number, gpu)
        return answer.value

    wide, narrow = _OPERATIONS.get((attribute(_MAJOR), attribute(_MINOR)), _OTHER_OPERATIONS)
    cycles = 1e3 * attribute(_CLOCK) * attribute(_MULTIPROCESSORS)
    bits = 2e3 * attribute(_MEMORY_CLOCK) * attribute(_BUS_BITS)
    rates = {
        "flops_per_second": _COMPUTE_EFFICIENCY * wide * cycles,
        "narrow_speedup": narrow / wide,
        "bytes_per_second": _MEMORY_EFFICIENCY * bits / 8,
    }
    # A GPU that shares the host's memory has no clock for it.
    return {name: rate for name, rate in rates.items() if rate}


@cache
def _copy_bytes_per_second(gpu: int) -> float | None:
    """Measures copies to and from the host. The rate is rounded, so that later processes make the
    same plan, and find it in JAX's cache."""
    try:
        arenas = Arena.on_device(gpu), Arena.pinned(gpu)
        blocks = [Allocation(arena, _LONG_COPY_BYTES, 0) for arena in arenas]
    except MemoryError:
        return None
    on_device, on_host = (Place(block.arena.handle, block.address, 0) for block in blocks)

    def there_and_back(size: int) -> float:
        start = time.perf_counter()
        check(native.shoehorn_copy(on_host, on_device, size))
        check(native.shoehorn_copy(on_device, on_host, size))
        return time.perf_counter() - start

    long = min(there_and_back(_LONG_COPY_BYTES) for _ in range(_COPY_TRIALS))
    latency = min(there_and_back(_SHORT_COPY_BYTES) for _ in range(_COPY_TRIALS))
    for block in blocks:
        block.free()
        block.arena.trim()
    rate = 2 * _LONG_COPY_BYTES / (long - min(latency, long / 2))
    return 2 ** (round(2 * math.log2(rate)) / 2)
