"""Makes CuPy and PyTorch take their GPU memory from the pool, as `install` does for JAX."""

import ctypes
import functools
import importlib
from typing import Any

from ._bindings import PATH, Allocation, Arena, check_library, native


def share_with_cupy() -> None:
    """CuPy's new arrays come from the pool, each for the stream that is current as it is made."""
    check_library("share_with_cupy")
    cuda: Any = importlib.import_module("cupy.cuda")
    arena_on = functools.cache(Arena.on_device)

    def allocate(size: int) -> Any:
        gpu, stream = cuda.get_device_id(), cuda.get_current_stream()
        try:
            owner = Allocation(arena_on(gpu), size, stream.ptr, stream)
        except MemoryError as refusal:
            stats = arena_on(gpu).stats()
            raise cuda.memory.OutOfMemoryError(size, stats.live, stats.limit) from refusal
        return cuda.MemoryPointer(cuda.UnownedMemory(owner.address, size, owner, gpu), 0)

    cuda.set_allocator(allocate)


@functools.cache
def share_with_torch() -> None:
    """PyTorch's CUDA tensors come from the pool. Call it before PyTorch first uses a GPU."""
    check_library("share_with_torch")
    cuda: Any = importlib.import_module("torch.cuda")
    if cuda.is_initialized():
        raise RuntimeError(
            "PyTorch has already started with its own allocator, so the pool can't go under it.\n"
            "Call share_with_torch() at the top of the program, before the first CUDA tensor."
        )
    Arena.on_device(0)  # Without a GPU, this says so.
    plugged = cuda.memory.CUDAPluggableAllocator(
        str(PATH), "shoehorn_torch_allocate", "shoehorn_torch_free"
    )
    plugged.allocator().set_record_stream_fn(_address(native.shoehorn_torch_record_stream))
    plugged.allocator().set_reset_fn(_address(native.shoehorn_torch_empty_cache))
    cuda.memory.change_current_allocator(plugged)


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value
