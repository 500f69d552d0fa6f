"""Which line, operation and role a recording gives to each byte."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recordings import MIB, all_labels, bytes_at, label_of, mark_of, marked, opened
from settling import settle
from steps import mlp_arguments, mlp_loss, mlp_step, random_step

from shoehorn.profiler import install, profile
from shoehorn.profiler._record.assignment import describe
from shoehorn.profiler._report.steps import find_growth, find_steps
from shoehorn.profiler._report.tables import by_role, bytes_with_a_line
from shoehorn.profiler._report.tags import fullest_position
from shoehorn.profiler.pool import Tier


def filled(*shape):
    return jnp.array(np.full(shape, 0.01, np.float32)).block_until_ready()


def running_peak(run):
    analysis = opened(run)
    return analysis.running_peak or analysis.peak


def two_layers(weights, x):
    with jax.named_scope("encoder"):
        x = x @ weights[0]  # wide
    x = jnp.sin(x) @ weights[1]  # narrow
    return jnp.sum(jnp.sin(x) @ weights[2])


@pytest.mark.parametrize("is_warm", [False, True])
def test_xlas_block_is_opened_to_its_lines(tmp_path, is_warm):
    weights, x = [filled(8, 1024), filled(1024, 64), filled(64, 64)], filled(4096, 8)
    gradient = jax.jit(jax.grad(two_layers))
    if is_warm:
        gradient(weights, x)
    with profile(tmp_path) as recording:
        for _ in range(2):
            jax.block_until_ready(gradient(weights, x))  # call
    assert opened(tmp_path).peak.live_bytes == recording.peak_bytes
    peak = running_peak(tmp_path)
    assert sum(held.size for held in peak.holdings) == peak.live_bytes
    labels = [held.label for held in marked(peak.holdings, "wide") if held.size == 16 * MIB]
    label = next(label for label in labels if label.role == "activation")
    assert label[:3] == ("dot_general", "f32[4096,1024]", "encoder")
    assert [frame.function.split(".")[-1] for frame in label.stack[-2:]] == [
        "test_xlas_block_is_opened_to_its_lines",
        "two_layers",
    ]
    # Arrays from before the recording get the line of the call that takes them.
    taken = {held.label.name: held.label.role for held in marked(peak.holdings, "call")}
    assert (taken["weights[1]"], taken["x"]) == ("state", "input")


def test_a_flax_transformer_has_the_users_lines_and_its_modules_names(pool, tmp_path):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))  # attention
            return x + nn.Dense(32)(nn.gelu(nn.Dense(128)(x)))  # dense

    before, model = pool.stats().live_bytes, nn.Sequential([Block(), Block()])
    with profile(tmp_path):
        x = filled(4, 256, 32)
        shapes = jax.eval_shape(model.init, jax.random.key(0), x)
        parameters = jax.tree.map(lambda leaf: filled(*leaf.shape), shapes)
        jax.jit(jax.grad(lambda p, x: model.apply(p, x).var()))(parameters, x)
    peak = running_peak(tmp_path)
    held = bytes_at(peak.holdings, "attention") + bytes_at(peak.holdings, "dense")
    assert held > 0.9 * (peak.live_bytes - before)
    assert bytes_with_a_line(peak.holdings) >= peak.live_bytes - before
    scopes = {held.label.scope for held in marked(peak.holdings, "attention")}
    assert any("layers_0/MultiHeadDotProductAttention_0" in scope for scope in scopes)


def test_results_of_one_size_are_told_apart(tmp_path):
    @jax.jit
    def three(x):
        a = jnp.sin(x)  # a
        b = jnp.cos(x.reshape(64, -1))  # b
        c = (x > 0).astype(jnp.int32)  # c
        return {"z": a, "y": b, "x": c}

    with profile(tmp_path):
        for x in (filled(4096), np.ones(4096, np.float32), np.ones(4097, np.float32)[1:]):
            results = jax.block_until_ready(three(x))
    labels = [label_of(opened(tmp_path), results[key].unsafe_buffer_pointer()) for key in "zyx"]
    assert list(map(mark_of, labels)) == ["a", "b", "c"]
    assert [label.shape for label in labels] == ["f32[4096]", "f32[64,64]", "i32[4096]"]


def test_each_call_gets_the_executable_that_it_ran(tmp_path):
    @jax.jit
    def either(x):
        if x.ndim == 1:
            return jnp.sin(x)  # vector
        return jnp.cos(x)  # matrix

    with profile(tmp_path):
        results = [either(x) for x in [filled(256), filled(16, 16)] * 3]
    analysis = opened(tmp_path)
    marks = [mark_of(label_of(analysis, x.unsafe_buffer_pointer())) for x in results]
    assert marks == ["vector", "matrix"] * 3


def test_calls_that_wait_for_a_numpy_batch_keep_their_lines(tmp_path):
    batch = np.ones(4 * MIB + 1, np.float32)[1:]
    with profile(tmp_path):
        for _ in range(4):
            first = jnp.sin(batch)  # first
            second = jnp.cos(first)  # second
        addresses = [x.block_until_ready().unsafe_buffer_pointer() for x in (first, second)]
    assert [mark_of(label_of(opened(tmp_path), a)) for a in addresses] == ["first", "second"]


def test_threads_keep_their_own_lines(tmp_path):
    def sines(x):
        return [jnp.sin(x) for _ in range(200)]  # sines

    def cosines(x):
        return [jnp.cos(x) for _ in range(200)]  # cosines

    with profile(tmp_path), ThreadPoolExecutor(2) as threads:
        made = list(threads.map(lambda make: make(filled(64)), (sines, cosines)))
    analysis = opened(tmp_path)
    for arrays, mark in zip(made, ("sines", "cosines"), strict=True):
        assert {mark_of(label_of(analysis, x.unsafe_buffer_pointer())) for x in arrays} == {mark}


def test_what_a_scan_stacks_has_the_line_in_its_body(tmp_path):
    def loss(weight, x):
        def cell(x, _):
            return jnp.sin(x @ weight), None  # cell

        return jax.lax.scan(cell, x, length=64)[0].sum()  # scan

    with profile(tmp_path):
        jax.jit(jax.grad(loss))(filled(64, 64), filled(1024, 64))
    stacked = [h for h in running_peak(tmp_path).holdings if h.label.shape == "f32[64,1024,64]"]
    assert bytes_at(stacked, "cell") >= 16 * MIB
    assert bytes_at(stacked, "cell") + bytes_at(stacked, "scan") == 32 * MIB
    assert by_role(stacked).keys() == {"activation"}


def test_outside_jit_each_operation_has_its_line_and_its_role(tmp_path):
    weights, x = [filled(8, 1024), filled(1024, 64), filled(64, 64)], filled(1024, 8)
    with profile(tmp_path):
        jax.grad(two_layers)(weights, x)
    labels = [label for label in all_labels(opened(tmp_path)) if mark_of(label) == "wide"]
    found = {(x.role, x.scope) for x in labels if x.op in ("dot_general", "transpose")}
    assert found == {("activation", "encoder"), ("gradient", "encoder")}


@pytest.mark.parametrize("donated", [(), 0])
def test_state_stays_state_from_step_to_step(tmp_path, donated):
    step = jax.jit(mlp_step, donate_argnums=donated)
    with profile(tmp_path):
        weights, x = mlp_arguments()
        for _ in range(3):
            weights, _ = step(weights, x)
    analysis = opened(tmp_path)
    labels = [label_of(analysis, array.unsafe_buffer_pointer()) for array in (*weights, x)]
    expected = [("state", f"weights[{n}]") for n in range(12)] + [("input", "x")]
    assert [(label.role, label.name) for label in labels] == expected
    assert {"activation", "gradient"} <= {label.role for label in all_labels(analysis)}


def test_a_gradient_steps_results_are_state_only_if_they_replace_an_argument(tmp_path):
    @jax.jit
    def step(x, weight, running_mean, key):
        def loss(weight):
            y = jnp.tanh(x @ weight) + jax.random.normal(key, x.shape)
            return jnp.mean((y - x) ** 2), y

        gradient, y = jax.grad(loss, has_aux=True)(weight)
        return y, weight - gradient, 0.9 * running_mean + 0.1 * y.mean(0), jax.random.split(key)[0]

    state = filled(32, 32), filled(32), jax.random.PRNGKey(0)
    with profile(tmp_path):
        # The batch has the shape of the weight, and of the output.
        y, *state = jax.block_until_ready(step(filled(32, 32), *state))
    analysis = opened(tmp_path)
    labels = [label_of(analysis, array.unsafe_buffer_pointer()) for array in (y, *state)]
    assert [label.role for label in labels] == ["output", "state", "state", "state"]
    assert [label.name for label in labels] == ["", "weight", "running_mean", "key"]


@pytest.mark.parametrize("function", [mlp_step, mlp_loss])
def test_batches_that_are_kept_all_count_as_growth(tmp_path, function):
    step, (weights, _), batches = jax.jit(function), mlp_arguments(1), []
    with profile(tmp_path):
        for _ in range(10):
            batches.append(jnp.ones((64, 32)))  # batch
            step(weights, batches[-1])
    analysis = opened(tmp_path)
    (growth,) = find_growth(analysis, find_steps(analysis))
    assert (mark_of(growth), growth.levels[-1]) == ("batch", 10 * batches[0].nbytes)


@pytest.mark.parametrize("seed", range(3))
def test_buffers_that_share_bytes_are_never_live_together(seed):
    step, arguments = random_step(seed)
    compiled = jax.jit(step).lower(*arguments()).compile()
    *_, block = (r for r in describe(compiled._executable.unsafe_call).requests if r.result < 0)
    assert block.size == compiled.memory_analysis().temp_size_in_bytes
    for a, b in itertools.combinations(block.buffers, 2):
        is_apart = a.offset + a.size <= b.offset or b.offset + b.size <= a.offset
        assert is_apart or a.end <= b.first or b.end <= a.first
    fullest, starts = fullest_position(block.buffers), [b.first for b in block.buffers]
    live = [sum(b.size for b in block.buffers if b.first <= at < b.end) for at in starts]
    assert live[starts.index(fullest)] == max(live) <= block.size
    assert max(b.offset + b.size for b in block.buffers) == block.size


def test_growth_is_found_and_a_bounded_history_is_not(tmp_path):
    step, (weights, x), kept, recent = jax.jit(mlp_step), mlp_arguments(2), [], []
    with profile(tmp_path):
        for _ in range(40):
            weights, _ = step(weights, x)
            kept.append(jnp.sin(weights[0]))  # kept
            recent = [*recent[-4:], jnp.cos(weights[0])]
    analysis = opened(tmp_path)
    steps = find_steps(analysis)
    (growth,) = find_growth(analysis, steps)
    assert (steps.site.program.name, steps.numbers[-1]) == ("mlp_step", 40)
    assert (mark_of(growth), growth.bytes_per_step) == ("kept", kept[0].nbytes)


@pytest.mark.parametrize("function", [mlp_step, mlp_loss])
def test_making_the_weights_is_no_growth(tmp_path, function):
    with profile(tmp_path):
        weights = [jnp.full((32, 32), 0.1) for _ in range(20)]
        jax.jit(function)(weights, filled(8, 32))
    analysis = opened(tmp_path)
    assert find_growth(analysis, find_steps(analysis)) == []


def test_blocks_of_other_tiers_have_their_lines(tmp_path):
    with profile(tmp_path):
        block = Tier.file(tmp_path).allocate(12345)  # block
    analysis = opened(tmp_path)
    (tier,) = (t for t in analysis.tiers if t.memory == "file" and analysis.live[t].max() == 12345)
    holdings = analysis.at(tier, len(analysis.blocks.times) - 1).holdings
    assert bytes_at(holdings, "block") == block.size


def test_a_nested_recording_knows_the_lines_of_the_outer_ones_blocks(tmp_path):
    with profile(tmp_path / "outer"):
        kept = jnp.ones(MIB, np.uint8)  # outer
        with profile(tmp_path / "inner"):
            jnp.sin(kept)
    for run in ("outer", "inner"):
        assert bytes_at(running_peak(tmp_path / run).holdings, "outer") == MIB


def test_recording_traces_nothing_again_and_leaves_jax_as_it_was(tmp_path):
    traces = []

    @jax.jit
    def counted(key, x):
        traces.append(1)
        return {"key": jax.random.split(key)[0], "x": (x + 1, None)}

    arguments = jax.random.key(0), filled(4)
    expected, call = counted(*arguments), type(counted).__call__
    with profile(tmp_path):
        results = [counted(*arguments) for _ in range(2)]
    for result in (*results, counted(*arguments)):
        assert jax.tree.all(jax.tree.map(jnp.array_equal, result, expected))
    assert (len(traces), type(counted).__call__) == (1, call)


def test_a_function_with_effects_is_opened_too(tmp_path, capsys):
    @jax.jit
    def noisy(x):
        jax.debug.print("once", ordered=True)
        return jnp.sin(x)  # sine

    with profile(tmp_path):
        result = noisy(filled(1024))
        jax.effects_barrier()
    assert capsys.readouterr().out == "once\n"
    assert mark_of(label_of(opened(tmp_path), result.unsafe_buffer_pointer())) == "sine"


def test_an_executable_that_cannot_be_read_still_runs_and_has_its_call(tmp_path, monkeypatch):
    def unreadable(*_):
        raise ValueError("a later XLA")

    monkeypatch.setattr("shoehorn.profiler._record.assignment._Reader", unreadable)
    with profile(tmp_path):
        result = jax.jit(lambda: jnp.arange(1024))()  # call
    label = label_of(opened(tmp_path), result.unsafe_buffer_pointer())
    assert (mark_of(label), result[5]) == ("call", 5)
    assert "a later XLA" in label.op


def test_running_out_of_memory_adds_the_lines_to_the_exception(pool, tmp_path):
    weights, x = mlp_arguments()
    step = jax.jit(mlp_step).lower(weights, x).compile()
    settle()
    pool.trim()
    install(limit=pool.stats().reserved_bytes + step.memory_analysis().temp_size_in_bytes * 3 // 4)
    with pytest.raises(jax.errors.JaxRuntimeError) as raised, profile(tmp_path):
        jax.block_until_ready(step(weights, x))
    (note,) = raised.value.__notes__
    assert "Out of memory in mlp_step at test_recording.py:" in note
    assert "steps.py:" in note
    assert "fit(mlp_step)" in note
