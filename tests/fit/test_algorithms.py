"""A convolution gets the fastest algorithm whose workspace fits."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import graph_of, replay
from steps import assert_same, on_host

from shoehorn.profiler import fit, install, profile
from shoehorn.profiler._ir import CONVOLUTION, HARDWARE
from shoehorn.profiler._passes import Kernel, Planner, kernel_key

IMAGES, KERNEL = (64, 56, 56, 128), (5, 5, 128, 128)
ACTIVATION = 4 * int(np.prod(IMAGES))


def convolved(x, kernel):
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )


def loss(kernels, x):
    for kernel in kernels:
        x = jnp.tanh(convolved(x, kernel))
    return jnp.mean(x**2)


def test_the_lean_algorithm_is_taken_only_where_memory_is_short():
    graph = graph_of(jax.grad(loss), lambda: ([jnp.zeros(KERNEL)] * 8, jnp.zeros(IMAGES)), ())
    convolutions = [op for op in graph.ops if op.name == CONVOLUTION]
    planner = Planner(replace(HARDWARE["gpu"], least_tile_bytes=2**40), "recompute", 0)
    kernels = Kernel(6 * ACTIVATION, 1e-3), Kernel(0, 1.2e-3)
    planner.learn({kernel_key(graph, op): kernels for op in convolutions})

    def lean_and_all(activations):
        candidate = planner.plan(graph, graph.given_bytes + activations * ACTIVATION)
        replay(candidate)
        assert candidate.peak_bytes <= activations * ACTIVATION
        picks = [own.algorithm for _, own in candidate.groups() if own.main.name == CONVOLUTION]
        return sum(picks), len(picks)

    assert lean_and_all(40)[0] == 0
    lean, every = lean_and_all(13)
    assert 0 < lean < every


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="Only cuDNN has algorithms to pick.")
@pytest.mark.parametrize("activations", [6, 3.5])
def test_a_workspace_larger_than_the_budget_gives_way(pool, recwarn, capfd, activations):
    rng = np.random.default_rng(0)
    x, kernel = (jnp.array(rng.standard_normal(shape, np.float32)) for shape in (IMAGES, KERNEL))
    plain = jax.jit(convolved).lower(x, kernel).compile()
    expected, budget = on_host(plain(x, kernel)), int(activations * ACTIVATION)
    assert plain.memory_analysis().temp_size_in_bytes > budget

    pool.trim()
    install(limit=budget + pool.stats().reserved_bytes)
    others = pool.stats().live_bytes - x.nbytes - kernel.nbytes
    with profile() as recording:
        assert_same(fit(convolved, budget)(x, kernel), expected)
    assert recording.peak_bytes - others <= budget
    # The algorithms that were refused have left no block behind.
    assert pool.stats().live_bytes == others + x.nbytes + kernel.nbytes
    assert not [warning for warning in recwarn if "algorithms" in str(warning.message)]
    assert "failed to allocate" not in capfd.readouterr().err


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="Only a GPU's XLA tunes as it compiles.")
@pytest.mark.parametrize("budget", ["200MiB", "400MiB"])
def test_a_step_with_no_room_to_be_tuned_whole_compiles_in_silence(pool, capfd, budget):
    def largest_products(x, y):
        return jnp.tanh(x @ y).max(1)

    x, y = jnp.eye(8192, 256), jnp.ones((256, 8192))
    assert_same(fit(largest_products, budget)(x, y), jnp.tanh(x.sum(1)))
    assert "RESOURCE_EXHAUSTED" not in capfd.readouterr().err
