"""What a test does before it reads the pool, so that timing can't change the figure."""

import gc
import time
from contextlib import suppress

import jax

from shoehorn.profiler import _jax
from shoehorn.profiler.pool._xla.pool import arena_of

# A block that a test holds itself, or that a failed one has left, is never freed.
TIMEOUT_SECONDS = 5


def bytes_of_arrays(arena):
    sizes = {}
    for array in jax.live_arrays():
        # One that was refused its memory has no buffers.
        with suppress(RuntimeError, ValueError):
            for _, address in _jax.buffers_of(array.block_until_ready()):
                if arena.owns(address):
                    sizes[address] = array.addressable_data(0).nbytes
    return sum(sizes.values())


def settle():
    """Waits until only arrays hold memory. On the CPU, XLA may free a call's working memory and
    its arguments on another thread, some time after the results are ready."""
    gc.collect()
    if jax.default_backend() == "cpu":
        arena, deadline = arena_of(), time.monotonic() + TIMEOUT_SECONDS
        # The arrays come first, since one that isn't ready may not have its memory yet.
        while bytes_of_arrays(arena) < arena.stats().live and time.monotonic() < deadline:
            time.sleep(0.001)
