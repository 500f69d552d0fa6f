"""Puts the pool under XLA, starts JAX, and proves that its arrays now come from the pool."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import jax
import numpy as np

from ... import _jax
from .._bindings import Arena, check_pool, native

# No other request has this size, so the hook on the CPU knows XLA's call site by it.
_PROOF_BYTES = 12_347
_CUDA_SETTINGS = {
    "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def start_jax(*, may_be_late: bool) -> Arena:
    """Hooks XLA's allocators and starts JAX. Returns the CPU's arena. A GPU's appears with its
    first array."""
    if _jax.backends_have_started() and not (may_be_late and jax.default_backend() == "cpu"):
        raise RuntimeError(
            "JAX has already started with its own allocator, so the pool can't go under it.\n"
            "In a notebook, restart the kernel. Put these lines at the top of the program: after "
            "any jax.distributed.initialize, before the first array, random key or jax.devices()."
            "\n\n    from shoehorn.profiler import install\n    install()"
        )
    # With asynchronous dispatch, a step's blocks are freed at no fixed point after it returns.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if not _jax.cuda_plugins():
        # Only starting JAX shows its back end, and one that we don't know must get no hook and none
        # of CUDA's settings. The CPU's hook can come afterwards.
        check_pool("The pool", _jax.local_devices()[0])
    host, library = Arena.on_host(), _jax.cpu_library()
    if not native.shoehorn_hook_cpu(os.fsencode(library), host.handle, _PROOF_BYTES):
        raise _unsupported(f"{library} is missing, or doesn't import posix_memalign and free")
    # A plugin that can't be hooked matters only if JAX uses it, which `prove` finds out.
    for plugin in _jax.cuda_plugins():
        native.shoehorn_hook_cuda(os.fsencode(plugin))
    with _environment(_CUDA_SETTINGS):
        _jax.local_devices()
    # After `clear_backends`, JAX reads the settings again.
    _jax.around_each_backends_start(lambda start: _environment(_CUDA_SETTINGS)(start))
    return host


def prove(device: jax.Device, host: Arena) -> tuple[Arena, int | None]:
    """Makes an array, and raises unless the pool holds it. Returns the device's arena, and for a
    GPU its number in CUDA."""
    check_pool("The pool", device)
    is_cuda = _jax.backend_of(device) == "cuda"
    # One byte off, because the CPU would use an aligned NumPy array in place.
    with jax.transfer_guard("allow"):
        proof = _jax.raw_device_put(np.zeros(_PROOF_BYTES + 1, np.uint8)[1:], device)
    address = proof.block_until_ready().unsafe_buffer_pointer()
    gpu = device.local_hardware_id if is_cuda else None
    arena = Arena.on_device(gpu) if gpu is not None else host
    if not arena.owns(address):
        plugins = ", ".join(path.parent.name for path in _jax.cuda_plugins()) or "none"
        found = f" (CUDA plugins found: {plugins})" if is_cuda else ""
        raise _unsupported(f"an array on {device} didn't come from the pool{found}")
    return arena, gpu


def adopt_arrays(host: Arena) -> None:
    """Moves the arrays that JAX has already made on the CPU into the pool, so that they count."""
    for array in jax.live_arrays():
        # An array whose computation failed has no values, and raises for whoever uses it.
        with suppress(jax.errors.JaxRuntimeError):
            if not all(host.owns(address) for _, address in _jax.buffers_of(array)):
                _jax.reallocate(array)


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Sets variables only while JAX reads them, so that child processes keep the user's
    settings."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def _unsupported(cause: str) -> RuntimeError:
    return RuntimeError(
        f"The pool can't replace the allocator of JAX {jax.__version__}: {cause}.\n{_jax.SUPPORTED}"
    )
