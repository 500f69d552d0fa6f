"""Measures what cuFFT and cuSOLVER take from the pool as they run. XLA's figures leave that out.

Each call frees its own as it ends, while XLA holds its block throughout. So a program needs the
largest on top of what XLA reports.
"""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

import jax
from jax.extend import core

from .. import _jax
from .._ir import size_of
from ..pool._bindings import Watch
from .device import Devices, working_bytes

_PRIMITIVES = {
    "gpu": frozenset(
        """
        cholesky eigh fft geqrf householder_product lu ormqr qr svd tridiagonal tridiagonal_solve
        """.split()  # noqa: SIM905
    )
}

_measured: dict[Hashable, int] = {}


def calls_with_scratch(
    equations: Iterable[core.JaxprEqn], devices: Devices
) -> dict[Hashable, core.JaxprEqn]:
    """The distinct equations that may take scratch memory, at any depth. Empty without the pool, or
    on a mesh, where it can't be measured."""
    names, found = _PRIMITIVES.get(devices.first.platform), {}
    if not names or not devices.arenas or devices.mesh:
        return {}
    for equation in _jax.all_equations(equations):
        if equation.primitive.name in names:
            types = tuple(var.aval for var in equation.invars)
            key: Hashable = devices.first, equation.primitive, types, repr(equation.params)
            found[key] = equation
    return found


def scratch_bytes(equations: Iterable[core.JaxprEqn], devices: Devices) -> int:
    """The most scratch memory that any equation takes. One that the pool has no memory to try
    counts as too large for what is free."""
    most = 0
    for key, equation in calls_with_scratch(equations, devices).items():
        arrays = sum(size_of(var.aval) for var in (*equation.invars, *equation.outvars))
        if key not in _measured and arrays <= devices.free_bytes():
            with suppress(jax.errors.JaxRuntimeError, MemoryError), devices.tuning_within(None):
                _measured[key] = _run_on_zeros(_alone(equation, devices), devices)
        most = max(most, _measured.get(key, max(arrays, devices.free_bytes())))
    return most


def _alone(equation: core.JaxprEqn, devices: Devices) -> Any:
    def call(*operands: Any) -> Any:
        return _jax.bind(equation, operands)

    avals = [_jax.abstract_argument(var.aval) for var in equation.invars]
    jitted = jax.jit(call, out_shardings=_jax.sharding_on(devices.first))
    with _jax.x64_if_needed(_jax.dtypes_of(v.aval for v in (*equation.invars, *equation.outvars))):
        return _jax.computation_of(jitted.lower(*avals))


def _run_on_zeros(computation: Any, devices: Devices) -> int:
    """The bytes that a run takes beyond XLA's figure."""
    memory, (arena,) = computation.compile().memory_analysis(), devices.arenas
    working = working_bytes(memory)
    # A launch that is refused one of XLA's own blocks would leak the others.
    if devices.with_spare(memory.argument_size_in_bytes + working) > devices.free_bytes():
        raise MemoryError
    zeros = jax.block_until_ready(_jax.zero_arguments(computation))
    before, watch = arena.stats().live, Watch(arena)
    try:
        jax.block_until_ready(_jax.launcher_for(computation)(*zeros))
    finally:
        peak = watch.read(close=True)
    return max(0, peak - before - working)
