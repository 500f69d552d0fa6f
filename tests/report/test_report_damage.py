"""`shoehorn report` and `diff` on summaries and label lines that are damaged."""

import json
import random
import shutil

import jax
import jax.numpy as jnp
import pytest
from mutations import mutated
from recordings import opened, shoehorn, summary_of
from steps import mlp_arguments, mlp_step

from shoehorn.profiler import fit, profile
from shoehorn.profiler.pool import Tier


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """With a plan, waits for copies, a plain call and a refusal."""
    run, step = tmp_path_factory.mktemp("whole"), fit(mlp_step, "70%", policy="offload")
    weights, x = mlp_arguments()
    step.plan(weights, x)
    with profile(run) as recording:
        for _ in range(2):
            weights, _ = step(weights, x)
        jax.jit(lambda x: jnp.sin(x.T @ x).sum())(x)
        with pytest.raises(MemoryError):
            Tier.host().allocate(1 << 60)
        recording.note(losses=[2, 1], confusion_matrix=[[1, 2], [3, 4]], classes=["a", "b"])
        recording.note(network="mlp", batch_size=8, step_seconds=0.1, test_accuracy=0.5)
    return run


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def test_no_sound_line_is_passed_over(whole):
    lines = (whole / "recording/labels.jsonl").read_text().splitlines()
    assert len(opened(whole).recorded.sites) == sum(line.startswith('["site"') for line in lines)


@pytest.mark.parametrize("with_recording", [True, False])
def test_a_damaged_summary_is_drawn_or_refused_by_name(run, with_recording):
    summary, rng = summary_of(run), random.Random(with_recording)
    if not with_recording:
        shutil.rmtree(run / "recording")
    for name in list(summary) * 2:
        (run / "summary.json").write_text(text := mutated(summary, rng, within=name))
        result = shoehorn("report", run)
        assert not result.exit_code or str(run / "summary.json") in result.stderr, text
        assert (run / "summary.json").read_text() == text


def test_a_damaged_label_line_loses_no_bytes(whole, run):
    labels, rng, peak = run / "recording/labels.jsonl", random.Random(0), opened(whole).peak
    lines = list(filter(None, labels.read_text().splitlines()))
    kinds = [json.loads(line)[0] for line in lines]
    for kind in ["note", "frame", "stack", "label", "site", *["program"] * 5] * 2:
        damaged = list(lines)
        places = [place for place in range(len(lines)) if kinds[place] == kind]
        for place in rng.sample(places, 1 + len(places) // 8):
            damaged[place] = mutated(json.loads(lines[place]), rng)
        labels.write_text("\n".join(damaged))
        (run / "summary.json").unlink()
        for command in ("report", run, "--trace", run / "trace.json"), ("diff", whole, run):
            assert (result := shoehorn(*command)).exit_code == 0, result.stderr
        assert summary_of(run)["peak_bytes"] == peak.live_bytes


@pytest.mark.parametrize("damage", ['"peak_bytes": 1e999', '"x": ' + "[" * 100_000], ids=len)
def test_a_summary_that_cannot_be_read_is_refused_and_diff_needs_none(whole, run, damage):
    (run / "summary.json").write_text(f'{{"format": 1, {damage}}}')
    assert "summary.json is damaged" in shoehorn("report", run).stderr
    assert "Every line holds what it held" in shoehorn("diff", whole, run).stdout


def test_text_in_the_matrix_costs_only_the_matrix(run):
    (run / "summary.json").write_text(json.dumps(summary_of(run) | {"confusion_matrix": [["1"]]}))
    assert "leaves out confusion_matrix" in shoehorn("report", run).stderr
    page = (run / "report.html").read_text()
    assert 'id="loss"' in page
    assert 'id="confusion"' not in page
