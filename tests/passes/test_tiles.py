"""Tile loops give what the whole operations give."""

from functools import partial

import jax
import jax.numpy as jnp
import large_steps
import numpy as np
import pytest
from graphs import graph_of
from jax import lax
from steps import assert_same
from test_tiling_numerics import random_program, under_jit
from tilings import assert_same_bits, results_of

from shoehorn.profiler._fit.lines import describe
from shoehorn.profiler._ir import bodies_of
from shoehorn.profiler._passes.tile import LoopOptions, tile_in_loops

ANY = 1 << 60


def run(graph, arguments):
    return jax.jit(lambda *tree: results_of(graph, jax.tree.leaves(tree)))(*arguments)


def largest_made(graph):
    inner = [largest_made(body) for op in graph.ops for body in bodies_of(op)]
    return max([*inner, *(graph.bytes_of(op.outputs[:1]) for op in graph.ops)])


@pytest.mark.parametrize(
    ("make", "tile_bytes"),
    [
        (large_steps.language_model, 1 << 20),
        (large_steps.attention, 1 << 20),
        (partial(large_steps.convolutions, rows=250), 1 << 18),
    ],
    ids=["language_model", "attention", "convolutions"],
)
def test_no_large_value_exists_whole(make, tile_bytes):
    step, arguments = make(scale=1)
    graph = graph_of(step, arguments, (0,))
    tiled = tile_in_loops(graph, LoopOptions(tile_bytes), ANY)
    assert largest_made(tiled) < 1.2 * tile_bytes < largest_made(graph) / 5
    assert_same(run(tiled, arguments()), jax.tree.leaves(jax.jit(step)(*arguments())), 1e-3)


def test_the_code_does_not_grow_with_the_tiles_and_logits_are_made_once():
    graph = graph_of(*large_steps.language_model(scale=1), (0,))
    coarse, fine = (tile_in_loops(graph, LoopOptions(size), ANY) for size in (4 << 20, 1 << 19))
    lengths = [
        [op.equation.params["length"] for op in form.ops if op.name == "scan"]
        for form in (coarse, fine)
    ]
    assert lengths == [[4], [64]]
    assert not any(saving.recomputed_ops for saving in fine.savings)


def test_a_tile_loop_and_its_operations_keep_the_users_lines():
    def entropies(x):
        logits = x @ x.T
        return jax.nn.log_softmax(logits).sum(1)

    x = np.ones((99, 2), np.float32)
    tiled = tile_in_loops(graph_of(entropies, lambda: [x], ()), LoopOptions(8000), ANY)
    (loop,) = (op for op in tiled.ops if op.name == "scan")
    inside = {describe(op) for op in bodies_of(loop)[0].ops}
    line = entropies.__code__.co_firstlineno
    assert {f"test_tiles.py:{line + 1}  dot_general", f"test_tiles.py:{line + 2}  exp"} <= inside
    assert describe(loop) == f"test_tiles.py:{line + 1}  tile loop of dot_general"


def test_a_matrix_that_is_reduced_both_ways_is_made_twice():
    def potentials(x):
        cost = x @ x[::-1].T
        return jax.nn.logsumexp(jax.nn.logsumexp(x[:, :1] - cost, 0) / 9 - cost, 1)

    x = np.random.default_rng(0).standard_normal((99, 2), np.float32)
    tiled = tile_in_loops(graph_of(potentials, lambda: [x], ()), LoopOptions(8000), ANY)
    assert sum(saving.recomputed_ops for saving in tiled.savings) == 1
    assert_same(run(tiled, [x]), [jax.jit(potentials)(x)])


@pytest.mark.parametrize("seed", [0, 3, 5, 11])
def test_a_random_program_of_any_type_has_jits_bits(seed):
    program, arguments = random_program(seed)
    graph = graph_of(program, lambda: arguments, ())
    tiled = tile_in_loops(graph, LoopOptions(400), ANY)
    assert tiled is not graph
    expected = under_jit(program, arguments)
    for ours, theirs in zip(run(tiled, arguments), expected, strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("rows", [60, 61, 97])
def test_halos_edges_and_a_short_last_tile(rows):
    def stencil(x, places):
        wide = x @ jnp.arange(64.0).reshape(2, 32)
        summed = lax.reduce_window(wide, 0.0, lax.add, (5, 1), (1, 1), "SAME")
        pooled = lax.reduce_window(summed - wide, -np.inf, lax.max, (3, 1), (2, 1), "VALID")
        scattered = jnp.ones((3, 32)).at[places].add(summed)
        return pooled.sum(1), pooled.min(0), wide[::3].max(1), summed[places[:3] * 20], scattered

    rng = np.random.default_rng(rows)
    arguments = rng.integers(-9, 0, (rows, 2)).astype("f"), rng.integers(0, 3, rows)
    graph = graph_of(stencil, lambda: arguments, ())
    tiled = tile_in_loops(graph, LoopOptions(2000), ANY)
    assert largest_made(tiled) <= 2000
    for ours, theirs in zip(run(tiled, arguments), jax.jit(stencil)(*arguments), strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize(
    "both_ways",
    [
        lambda cost: jnp.exp((cost + cost.T) / 9).sum(1),
        lambda cost: (lax.top_k(cost, 2)[0], lax.top_k(cost.T, 2)[0]),
        lambda cost: (jnp.median(cost, 0), jnp.median(cost, 1)),
    ],
)
def test_a_matrix_that_is_needed_along_both_axes_never_exists_whole(both_ways):
    def program(x):
        return both_ways(jnp.sin(x @ x[::-1].T) * x[:, :1])

    x = np.random.default_rng(0).standard_normal((99, 2), np.float32)
    tiled = tile_in_loops(graph_of(program, lambda: [x], ()), LoopOptions(8000), ANY)
    assert largest_made(tiled) <= 8000
    assert_same(run(tiled, [x]), jax.tree.leaves(jax.jit(program)(x)))


def test_a_rolled_value_is_cut_along_another_axis_or_left_whole():
    def rolled(axes, x):
        return jnp.tanh(jnp.roll(jnp.sin(x @ x.T), 3, axes)).mean()

    x = np.random.default_rng(0).standard_normal((99, 2), np.float32)
    for axis in (0, 1):
        graph = graph_of(partial(rolled, axis), lambda: [x], ())
        tiled = tile_in_loops(graph, LoopOptions(8000), ANY)
        assert largest_made(tiled) <= 8000
        assert_same(run(tiled, [x]), [jax.jit(partial(rolled, axis))(x)])
    # Such a loop's body would be tiled again and again.
    graph = graph_of(lambda x: jnp.tanh(jnp.roll(jnp.sin(x.sum(1)), 3)).mean(), lambda: [x], ())
    assert tile_in_loops(graph, LoopOptions(100), ANY) is graph
