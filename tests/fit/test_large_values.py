"""Steps whose largest operation, parameter or update is larger than the budget."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import large_steps
import numpy as np
import optax
import pytest
from graphs import graph_of, replay
from large_steps import CLIPPED_ADAM, SCALE, normal
from recordings import all_labels, opened
from settling import settle
from steps import ROWS, WIDTH, assert_fits, assert_same, on_host, random_step
from tilings import compiled_results_of, results_of, unrolled

from shoehorn.profiler import BudgetError, HostArray, fit, profile
from shoehorn.profiler._fit import compiler
from shoehorn.profiler._ir import HARDWARE
from shoehorn.profiler._passes import Planner
from shoehorn.profiler._passes.simplify import inline_branches

MIB = SCALE << 20


@pytest.mark.parametrize("seed", range(6))
def test_a_random_graph_in_tiles_gives_the_same_results(seed):
    step, arguments = random_step(seed)
    graph = graph_of(step, arguments, (0,) if seed % 3 else ())
    tiles = unrolled(graph, ROWS * WIDTH * 2)
    assert len(tiles.ops) > 1.5 * len(graph.ops)
    actual = compiled_results_of(tiles, jax.tree.leaves(arguments()))
    assert_same(actual, jax.tree.leaves(jax.jit(step)(*arguments())))


@pytest.mark.parametrize(
    ("name", "streams"),
    [
        ("language_model", False),
        ("convolutions", False),
        ("attention", False),
        ("dense", True),
        ("embedding", True),
    ],
)
def test_no_large_value_exists_whole(name, streams):
    graph = graph_of(*getattr(large_steps, name)(scale=1), (0,))
    large = frozenset(value for value in graph.arguments if graph.sizes[value] > 1 << 20)
    tiles = unrolled(replace(graph, streamed=large if streams else frozenset()), 1 << 20)
    assert max(graph.sizes) > 7 << 20
    assert max(tiles.sizes[v] for op in tiles.ops for v in op.inputs + op.outputs) < 1.2 * 2**20


def test_logits_are_made_once_and_never_leave_the_device():
    graph = graph_of(*large_steps.language_model(scale=1), (0,))
    candidate = Planner(HARDWARE["cpu"], "auto", 2**40).plan(graph, graph.given_bytes + (8 << 20))
    replay(candidate)
    assert candidate.peak_bytes <= 8 << 20 < max(graph.sizes)
    assert {saving.how for saving in candidate.savings} == {"tile"}


@pytest.mark.parametrize("batch", [8, 11, 12])
def test_shifted_and_flattened_logits_are_cut_between_sequences(batch):
    def loss(words, x, tokens):
        logits = (x @ words)[:, :-1].reshape(-1, 512)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:].ravel()).mean()

    arguments = normal(4, 512), normal(batch, 100, 4), large_steps.integers(512, batch, 100)
    graph = graph_of(jax.grad(loss), lambda: arguments, ())
    tiles = unrolled(graph, max(graph.sizes) // 4 + 1)
    joined = (op.outputs[0] for op in tiles.ops if op.name == "concatenate")
    assert max((tiles.sizes[value] for value in joined), default=0) < 4 * 512 * 99
    assert 4 * max(tiles.bytes_of(op.outputs) for op in tiles.ops) <= max(graph.sizes)
    assert_same(compiled_results_of(tiles, arguments), compiled_results_of(graph, arguments))


def test_nothing_is_tiled_where_whole_operations_fit_or_the_policy_forbids_it():
    graph = graph_of(*large_steps.language_model(scale=1), (0,))
    assert Planner(HARDWARE["cpu"], "auto", 0).plan(graph, 8 * max(graph.sizes)).is_unchanged
    assert not Planner(HARDWARE["cpu"], "none", 0).plan(graph, graph.given_bytes + (8 << 20))


def test_a_tile_that_is_still_too_large_is_tiled_along_another_axis():
    x = normal(3, 3, 3)
    graph = graph_of(lambda x: jnp.cumsum(jnp.tensordot(x, x, 1), 3).max(), lambda: (x,), ())
    tiles = unrolled(graph, 4 * 9)
    made = (tiles.sizes[v] for op in tiles.ops if op.name == "cumsum" for v in op.outputs)
    assert max(made) <= 4 * 9 < max(graph.sizes) / 3
    assert_same(compiled_results_of(tiles, [x]), compiled_results_of(graph, [x]))


@pytest.mark.parametrize(("name", "budget"), [("language_model", 7), ("attention", 7)])
def test_a_step_trains_in_less_than_its_largest_value(name, budget, pool):
    plan = assert_fits(*getattr(large_steps, name)(), budget * MIB, 1e-3)
    assert " tiled " in str(plan)


def test_one_image_is_convolved_in_strips(pool, least_tile):
    rows = 1000
    if jax.default_backend() == "cpu":
        # It is slow at a strided convolution's gradient, so all is a quarter as large.
        rows //= 4
        least_tile(HARDWARE["cpu"].least_tile_bytes // 4)
    budget = 12 * MIB * rows // 1000
    plan = assert_fits(*large_steps.convolutions(rows=rows), budget, 1e-3, policy="recompute")
    assert " tiled " in str(plan)


@pytest.mark.parametrize("name", ["embedding", "stacked_layers", "wide_kernel"])
def test_a_parameter_larger_than_the_budget_is_updated_in_slices(name, pool):
    assert_fits(*getattr(large_steps, name)(), 5 * MIB, offload_state=True)


def test_an_update_under_a_cond_is_tiled_and_still_skipped(pool):
    step, arguments = large_steps.dense(optimizer=optax.apply_if_finite(large_steps.MOMENTUM, 3))
    fitted = fit(step, 7 * MIB, offload_state=True, donate_argnums=0)
    state, x = arguments()
    state, _ = fitted(state, x)
    assert_same(state, expected := on_host(jax.jit(step)(*arguments())[0]))
    (weights, guard), _ = fitted(state, x * np.nan)
    assert_same((weights, guard.inner_state), (expected[0], expected[1].inner_state))
    assert guard.total_notfinite == 1


def test_only_light_branches_without_effects_are_inlined():
    def loud(x):
        jax.debug.print("taken")
        return x

    def inlines(branch):
        def step(x):
            return jax.lax.switch(x.argmax() % 3, [jnp.sin, branch, jnp.negative], x)

        graph = graph_of(step, lambda: (normal(8, 8),), ())
        inlined = inline_branches(graph, 255)
        both = jax.jit(lambda x: (results_of(inlined, [x]), results_of(graph, [x])))
        for place in range(3):
            x = normal(8, 8)
            x[0, place] = 9
            assert_same(*both(x))
        assert inline_branches(graph, 256) is graph
        return all(op.name != "cond" for op in inlined.ops)

    assert inlines(lambda x: jax.lax.cond(x.sum() > 0, jnp.exp, lambda x: x / x.max(), x))
    assert not inlines(lambda x: x @ x)
    assert not inlines(loud)


@pytest.mark.slow
def test_the_least_budget_of_a_tiled_step_works(pool):
    step, arguments = large_steps.dense(optimizer=CLIPPED_ADAM)
    with pytest.raises(BudgetError) as refusal:
        fit(step, 1, offload_state=True, donate_argnums=0)(*arguments())
    assert refusal.value.minimum_bytes < 4 * MIB
    assert_fits(step, arguments, refusal.value.minimum_bytes, offload_state=True)


@pytest.mark.skipif(SCALE > 1, reason="Its sizes leave nothing for a GPU's own buffers.")
def test_finer_tiles_make_up_for_buffers_that_xla_adds(monkeypatch):
    def sums(x):
        # Only the first matrix is large enough for the usual tiles.
        return [jnp.cumsum(jnp.sin(y @ y.T), 1).max(1) for y in (x, x[:1200])]

    def fitted(finest_tile_bytes):
        backend = jax.default_backend()
        sizes = {"least_tile_bytes": 8 * MIB, "finest_tile_bytes": finest_tile_bytes}
        monkeypatch.setitem(HARDWARE, backend, replace(HARDWARE[backend], **sizes))
        return fit(partial(sums), 24 * MIB)

    working_bytes = compiler.working_bytes
    monkeypatch.setattr(compiler, "working_bytes", lambda memory: working_bytes(memory) + 19 * MIB)
    x = normal(3000, 4)
    with pytest.raises(BudgetError):
        fitted(None)(x)
    assert_same(fitted(MIB)(x), jax.jit(sums)(x))


def test_state_on_the_device_is_overwritten_in_slices(pool):
    step, arguments = large_steps.dense()
    plan = assert_fits(step, arguments, 20 * MIB)
    assert " tiled " in str(plan)

    state, x = jax.tree.map(jnp.array, arguments())
    address = state[0][1].unsafe_buffer_pointer()
    new, _ = fit(step, 20 * MIB, donate_argnums=0)(state, x)
    assert state[0][1].is_deleted()
    assert new[0][1].unsafe_buffer_pointer() == address


def test_a_result_is_put_together_from_slices(pool):
    def outer(x, y):
        return jnp.cumsum(jnp.sin(jnp.cumsum(x @ y, 1)) @ y.T @ y, 1) + x @ y

    x, y = normal(2048 * SCALE, 8), normal(8, 1024)
    expected = on_host(jax.jit(outer)(x, y))
    settle()
    others = pool.stats().live_bytes
    with profile() as recording:
        assert_same(fit(outer, 12 * MIB)(x, y), expected)
    assert recording.peak_bytes - others <= 12 * MIB


def test_weights_larger_than_the_budget_stream_in_inference(pool):
    def layer(weight, x):
        return jnp.tanh(x @ weight)

    weight, x = np.asfortranarray(normal(4001 * SCALE, 512)), normal(4, 4001 * SCALE)
    expected = on_host(jax.jit(layer)(weight, x))
    assert_same(fit(layer, 3 * MIB, offload_state=True)(weight, x), expected)


def test_state_in_slices_comes_back_whole_and_is_recorded(pool, tmp_path, command):
    step, arguments = large_steps.dense()
    with profile(tmp_path / "run"):
        state, _ = fit(step, 5 * MIB, offload_state=True, donate_argnums=0)(*arguments())
    assert isinstance(state[0][1], HostArray)
    assert_same(state, jax.jit(step)(*arguments())[0])
    report = command("shoehorn", "report", "run")
    assert report.returncode == 0, report.stderr
    assert "from the argument state[0]" in (tmp_path / "run" / "report.html").read_text()
    named = {(label.name, label.fate) for label in all_labels(opened(tmp_path / "run"))}
    assert ("state[0][1]", "offloaded") in named
