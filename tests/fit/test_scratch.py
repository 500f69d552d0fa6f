"""The budget holds for a library call that takes memory from the pool as it runs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.callback import emit_python_callback
from jax._src.interpreters import mlir
from jax._src.lax.fft import fft_p
from settling import settle
from steps import assert_same, need_of, peak_of

from shoehorn.profiler import BudgetError, fit, fit_every_jit, install
from shoehorn.profiler._fit import scratch
from shoehorn.profiler.pool._bindings.arena import Allocation
from shoehorn.profiler.pool._xla.pool import arena_of

ON_CPU = jax.default_backend() == "cpu"
# cuFFT takes most for a prime length.
LENGTH = 1009 if ON_CPU else 8009


@pytest.fixture(scope="module", autouse=True)
def fft_with_scratch():
    """On the CPU, an FFT gets a kernel that takes twice its result from the pool."""
    if not ON_CPU:
        yield
        return

    def kernel(x):
        Allocation(arena_of(jax.devices()[0]), 16 * x.size, 0).free()
        return (np.fft.fft(x).astype(x.dtype),)

    def lowered(context, x, **_):
        types = context.avals_in, context.avals_out
        return emit_python_callback(context, kernel, None, [x], *types, has_side_effect=False)[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(mlir._platform_specific_lowerings["cpu"], fft_p, None)
        mlir.register_lowering(fft_p, lowered, platform="cpu")
        patch.setitem(scratch._PRIMITIVES, "cpu", {"fft"})
        yield


def spectra(x):
    return abs(jnp.fft.fft(jnp.sin(x @ x.T))).max(1)


def in_a_loop(x):
    return jax.lax.fori_loop(0, 2, lambda _, x: x + spectra(x)[:, None] / len(x), x)


@pytest.fixture(scope="module")
def points():
    return jnp.array(np.random.default_rng(0).standard_normal((LENGTH, 4), np.float32))


@pytest.mark.parametrize("program", [spectra, in_a_loop])
@pytest.mark.parametrize("is_limited", [False, True])
def test_tiles_leave_room_for_it(program, is_limited, points, pool, capfd):
    scratch._measured.clear()
    expected, budget = np.array(jax.jit(program)(points)), need_of(jax.jit(program), points) // 2
    if is_limited:
        settle()
        pool.trim()
        install(limit=pool.stats().reserved_bytes + budget)
    fitted = fit(partial(program), budget, policy="recompute")
    assert_same(fitted(points), expected, 1e-3)
    # cuFFT takes four times its result. Tiles halve, so they may fall well short after that miss.
    assert budget / (4 if ON_CPU else 16) < peak_of(fitted, points) <= budget
    assert "cuFFT" not in capfd.readouterr().err


def test_a_program_that_fits_by_xlas_figure_alone_is_planned(points):
    plain = jax.jit(spectra)
    budget = int(1.1 * need_of(plain, points))
    assert peak_of(plain, points) > budget
    with fit_every_jit(budget):
        plain(points)
        assert peak_of(plain, points) <= budget


def test_the_least_budget_and_a_share_count_it():
    def spectrum(x):
        return jnp.fft.fft(x)

    signal = jnp.ones(1_000_003, jnp.complex64)
    peak = peak_of(jax.jit(spectrum), signal)
    assert peak > 1.2 * need_of(jax.jit(spectrum), signal)
    with pytest.raises(BudgetError) as refusal:
        fit(spectrum, int(0.9 * peak))(signal)
    assert peak <= refusal.value.minimum_bytes < 1.5 * peak
    assert fit(spectrum, "100%").plan(signal).peak_bytes == pytest.approx(peak, rel=0.01)


@pytest.mark.skipif(ON_CPU, reason="only cuSOLVER takes its memory from the pool")
@pytest.mark.parametrize("decompose", [jnp.linalg.eigh, jnp.linalg.svd, jnp.linalg.qr])
def test_a_decompositions_plan_counts_it(decompose):
    matrix = jnp.array(np.random.default_rng(0).standard_normal((2048, 2048), np.float32))
    fitted = fit(lambda x: decompose(x + x.T), "100%")
    planned = fitted.plan(matrix).peak_bytes
    assert peak_of(fitted, matrix) == pytest.approx(planned, rel=0.01)
