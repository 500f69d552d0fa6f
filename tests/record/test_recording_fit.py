"""What a recording says about a fitted step."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recordings import buffer_labels, label_of, mark_of, opened
from steps import OVERHEAD, ROWS, WIDTH, layers, mlp_arguments, mlp_step

from shoehorn.profiler import fit, profile
from shoehorn.profiler._ir import HARDWARE
from shoehorn.profiler._record import LazyRequests
from shoehorn.profiler._report.analysis import Analysis
from shoehorn.profiler._report.plans import plan_of
from shoehorn.profiler._report.steps import find_steps
from shoehorn.profiler._report.tables import bytes_with_a_line
from shoehorn.profiler._report.text import report_text
from shoehorn.profiler._sizes import format_size

pytestmark = pytest.mark.usefixtures("whole_operations")


def recorded_steps(folder, step, *arguments):
    plan = step.plan(*arguments)
    with profile(folder):
        for _ in range(3):
            results = jax.block_until_ready(step(*arguments))
    return plan, opened(folder), results


@pytest.mark.parametrize(
    ("policy", "fates"), [("recompute", {"recomputed"}), ("offload", {"offloaded", "prefetched"})]
)
def test_blocks_have_their_fates(pool, tmp_path, policy, fates):
    before = pool.stats().live_bytes
    step = fit(mlp_step, layers(8), policy=policy)
    plan, analysis, (weights, _) = recorded_steps(tmp_path, step, *mlp_arguments())
    assert {label.fate for label in buffer_labels(analysis)} - {"", "dropped"} == {"kept", *fates}
    assert bytes_with_a_line(analysis.peak.holdings) >= analysis.peak.live_bytes - before
    labels = [label_of(analysis, weight.unsafe_buffer_pointer()) for weight in weights]
    assert [(x.role, x.name) for x in labels] == [("state", f"weights[{n}]") for n in range(12)]

    steps = find_steps(analysis)
    recorded = plan_of(analysis, steps)
    assert steps.numbers.tolist() == [1, 2, 3]
    # On a GPU, XLA may remember that it picked cuBLAS for these products, which has a workspace.
    slack = 0.2 * plan.peak_bytes + HARDWARE[jax.default_backend()].product_workspace_bytes
    assert abs(max(row.live_bytes for row in recorded.rows) - plan.peak_bytes) <= slack
    assert recorded.fates.get("offloaded", 0) == plan.offloaded_bytes
    # On the CPU a copy is over when it has started.
    waiting = {row.action for row in recorded.rows if row.waited}
    assert "run" not in waiting
    assert bool(waiting) == (policy == "offload")
    if policy == "offload":
        assert recorded.timed_steps in ({3} if jax.default_backend() == "cpu" else {2, 3})
        waits = analysis.waits["size"].sum() / 1e9
        assert recorded.waited == pytest.approx(waits / recorded.timed_steps)
        tier = max(analysis.tiers, key=lambda t: (t != analysis.peak.tier, analysis.live[t].max()))
        below = analysis.at(tier, analysis.live[tier].argmax()).holdings
        assert sum(h.size for h in below if h.label.fate == "offloaded") == plan.offloaded_bytes


@pytest.mark.parametrize(
    ("budget", "depth", "options"),
    [
        pytest.param("80%", 6, {}, id="against XLA's blocks"),
        pytest.param(layers(5) + OVERHEAD, 8, {"policy": "offload"}, id="against the estimate"),
    ],
)
def test_the_lines_changes_add_up_to_what_the_plan_saves(tmp_path, budget, depth, options):
    step = fit(mlp_step, budget, **options)
    plan, analysis, _ = recorded_steps(tmp_path, step, *mlp_arguments(depth))
    changes = plan_of(analysis, find_steps(analysis)).changes
    assert sum(change.saved_bytes for change in changes) == plan.jit_bytes - plan.peak_bytes
    assert changes[0].before.frame.text == "x = activation(x @ weight)"
    assert changes[0].how
    assert f"saves {format_size(plan.jit_bytes - plan.peak_bytes)}:" in report_text(analysis)


def test_the_plan_cache_can_keep_the_blocks_of_jax_jit():
    launcher = jax.jit(jnp.sin).lower(jnp.ones(256)).compile()._executable.unsafe_call
    (request,) = pickle.loads(pickle.dumps(LazyRequests(launcher)))
    assert (request.size, request.buffers[0].label.what) == (1024, "sin f32[256]")


def test_recomputed_values_have_their_own_lines(tmp_path):
    def loss(weights, x):
        for weight in weights[:6]:
            x = jnp.tanh(jnp.tanh(x @ weight) @ weight)  # early
        for weight in weights[6:]:
            with jax.named_scope("late"):
                x = jnp.tanh(jnp.tanh(x @ weight) @ weight)  # late
        return jnp.mean(x**2)

    step = fit(jax.grad(loss), layers(10), policy="recompute")
    _, analysis, _ = recorded_steps(tmp_path, step, *mlp_arguments())
    again = [label for label in buffer_labels(analysis) if label.fate == "recomputed"]
    found = {(mark_of(label), label.scope) for label in again}
    assert found == {("early", ""), ("late", "late")}


def test_waits_that_are_dear_to_time_are_timed_in_some_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("shoehorn.profiler._fit.facts._wait_period", lambda *_: 4)
    step, arguments = fit(mlp_step, layers(8), policy="offload"), mlp_arguments()
    with profile(tmp_path):
        for _ in range(7):
            step(*arguments)
    analysis = opened(tmp_path)
    steps = find_steps(analysis)
    starts = analysis.blocks.times[steps.firsts]
    assert set(np.searchsorted(starts, analysis.waits["time"]).tolist()) <= {1, 2, 5}
    assert plan_of(analysis, steps).timed_steps == 3
    assert "prefetched" in {label.fate for label in buffer_labels(analysis)}


def test_planning_counts_as_one_call(tmp_path):
    arguments = mlp_arguments(6)
    with profile(tmp_path):
        fit(mlp_step, "75%", policy="recompute")(*arguments)
    programs = {site.program for site in opened(tmp_path).recorded.sites.values()}
    assert "planning" in {program.name for program in programs}
    assert "kernel" not in {program.name for program in programs}


def test_a_step_that_runs_whole_and_takes_no_block_is_still_a_step(tmp_path):
    step, x = fit(lambda x: x + 1, "1GiB", donate_argnums=0), jnp.array(np.ones((ROWS, WIDTH)))
    with profile(tmp_path):
        step(step(x))
    analysis = opened(tmp_path)
    steps = find_steps(analysis)
    assert steps.site.program.facts["budget_bytes"] == 1 << 30
    assert [row.action for row in plan_of(analysis, steps).rows] == ["run"]


def test_what_a_scan_offloads_has_its_line_and_its_waits(tmp_path):
    def loss(stacked, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stacked)[0].sum()  # layers

    weights, x = mlp_arguments()
    step = fit(jax.grad(loss), layers(16), policy="offload")
    plan, analysis, _ = recorded_steps(tmp_path, step, jnp.stack(weights), x)
    tier = max(analysis.tiers, key=lambda t: (t != analysis.peak.tier, analysis.live[t].max()))
    on_host = analysis.at(tier, analysis.live[tier].argmax()).holdings
    assert sum(h.size for h in on_host if mark_of(h.label) == "layers") == plan.offloaded_bytes > 0
    last = plan_of(analysis, find_steps(analysis)).rows[-1]
    assert last.what == "the copies inside loops"
    assert last.waited or jax.default_backend() != "cpu"


def test_a_recording_of_format_1_keeps_its_stages_waits_and_offloaded_blocks():
    analysis = Analysis.of(Path(__file__).parents[1] / "data" / "recording-1")
    plan = plan_of(analysis, find_steps(analysis))
    assert (len(plan.rows), plan.timed_steps, analysis.peak.live_bytes) == (28, 2, 1351680)
    assert plan.fates == {"kept": 2908160, "offloaded": 786432, "prefetched": 786432}
    assert [row.action for row in plan.rows if row.waited] == 3 * ["release"] + 3 * ["await"]
    assert plan.waited == pytest.approx(0.12094, rel=1e-4)
    (file,) = (tier for tier in analysis.tiers if tier.memory == "file")
    offloaded = analysis.at(file, analysis.live[file].argmax()).holdings
    assert [(own.label.fate, own.size) for own in offloaded] == [("offloaded", 786432)]
