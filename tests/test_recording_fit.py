"""What a recording says about a fitted step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recordings import all_labels, label_of, mark_of, opened, slow_copies
from steps import ROWS, WIDTH, layers, mlp_arguments, mlp_step

from shoehorn.profiler import fit, profile
from shoehorn.profiler.report._plans import plan_of
from shoehorn.profiler.report._steps import find_steps
from shoehorn.profiler.report._tables import bytes_with_a_line


def recorded_steps(folder, step, *arguments):
    plan = step.plan(*arguments)
    with profile(folder), slow_copies():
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
    assert {label.fate for label in all_labels(analysis)} - {"", "dropped"} == {"kept", *fates}
    assert bytes_with_a_line(analysis.peak.holdings) >= analysis.peak.live_bytes - before
    labels = [label_of(analysis, weight.unsafe_buffer_pointer()) for weight in weights]
    assert [(x.role, x.name) for x in labels] == [("state", f"weights[{n}]") for n in range(12)]

    steps = find_steps(analysis)
    recorded = plan_of(analysis, steps)
    assert steps.numbers.tolist() == [1, 2, 3]
    assert max(row.live_bytes for row in recorded.rows) == plan.peak_bytes
    assert recorded.fates.get("offloaded", 0) == plan.offloaded_bytes
    # Each stage is quicker than the copy that it needs.
    waiting = {row.action for row in recorded.rows if row.waited}
    assert waiting <= {"release", "await"}
    assert bool(waiting) == (policy == "offload")
    if policy == "offload":
        assert recorded.timed_steps in ({3} if jax.default_backend() == "cpu" else {2, 3})
        waits = analysis.waits["size"].sum() / 1e9
        assert recorded.waited == pytest.approx(waits / recorded.timed_steps)
        tier = max(analysis.tiers, key=lambda t: (t != analysis.peak.tier, analysis.live[t].max()))
        below = analysis.at(tier, analysis.live[tier].argmax()).holdings
        assert sum(h.size for h in below if h.label.fate == "offloaded") == plan.offloaded_bytes


def test_stages_that_share_an_executable_have_their_own_lines(tmp_path):
    def loss(weights, x):
        for weight in weights[:6]:
            x = jnp.tanh(jnp.tanh(x @ weight) @ weight)  # early
        for weight in weights[6:]:
            with jax.named_scope("late"):
                x = jnp.tanh(jnp.tanh(x @ weight) @ weight)  # late
        return jnp.mean(x**2)

    step = fit(jax.grad(loss), layers(10), policy="recompute")
    _, analysis, _ = recorded_steps(tmp_path, step, *mlp_arguments())
    for is_temporary in (True, False):
        found = {
            (mark_of(part.label), part.label.scope)
            for tag in analysis.tags
            for part in tag.parts
            if tag.request and (tag.request.result < 0) == is_temporary and mark_of(part.label)
        }
        assert found == {("early", ""), ("late", "late")}


def test_waits_that_are_dear_to_time_are_timed_in_some_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("shoehorn.profiler.record._steps._wait_period", lambda *_: 4)
    step, arguments = fit(mlp_step, layers(8), policy="offload"), mlp_arguments()
    with profile(tmp_path):
        for _ in range(7):
            step(*arguments)
    analysis = opened(tmp_path)
    steps = find_steps(analysis)
    starts = analysis.blocks.times[steps.firsts]
    assert set(np.searchsorted(starts, analysis.waits["time"]).tolist()) <= {1, 2, 5}
    assert plan_of(analysis, steps).timed_steps == 3
    assert "prefetched" in {label.fate for label in all_labels(analysis)}


def test_planning_counts_as_one_call(tmp_path):
    arguments = mlp_arguments(6)
    with profile(tmp_path):
        fit(mlp_step, "75%", policy="recompute")(*arguments)
    programs = {site.program for site in opened(tmp_path).recorded.sites.values()}
    assert "planning" in {program.name for program in programs}
    assert "shoehorn_stage" not in {program.name for program in programs}


def test_a_step_that_runs_whole_and_takes_no_block_is_still_a_step(tmp_path):
    step, x = fit(lambda x: x + 1, "1GiB", donate_argnums=0), jnp.array(np.ones((ROWS, WIDTH)))
    with profile(tmp_path):
        step(step(x))
    analysis = opened(tmp_path)
    steps = find_steps(analysis)
    assert steps.site.program.facts["budget_bytes"] == 1 << 30
    assert [row.action for row in plan_of(analysis, steps).rows] == ["run"]
