"""A recording's files: whole, thinned, cut and damaged."""

import json
import random
import shutil

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import opened, shoehorn
from steps import mlp_arguments, mlp_step

from shoehorn.profiler import profile
from shoehorn.profiler._record import recorder
from shoehorn.profiler._report.format import EVENT
from shoehorn.profiler.pool import Tier


def report(run, *options):
    return shoehorn("report", run, *options)


def churn(run, seed, count, monkeypatch):
    """Returns the live bytes after each event, the last live sizes, and what was recorded."""
    monkeypatch.setattr(recorder, "SEGMENT_EVENTS", 256)
    rng, tier, live, levels = random.Random(seed), Tier.file(run), [], []
    with profile(run):
        for number in range(count):
            if live and rng.random() < len(live) / 20:
                live.pop(rng.randrange(len(live))).free()
            else:
                live.append(tier.allocate(rng.randint(1, 5000)))
            levels.append(sum(block.size for block in live))
            if number == count // 3:
                tier.allocate(1 << 26).free()
                levels += [levels[-1] + (1 << 26), levels[-1]]
    analysis = opened(run)
    return levels, sorted(block.size for block in live), analysis, analysis.tiers[-1]


@pytest.mark.parametrize("seed", range(3))
def test_every_event_is_read_back_across_segments(tmp_path, monkeypatch, seed):
    levels, _, analysis, tier = churn(tmp_path, seed, 1000, monkeypatch)
    assert len(list(tmp_path.glob("recording/events-*"))) > 1
    assert analysis.live[tier][-len(levels) :].tolist() == levels


def test_a_long_run_keeps_its_start_its_peak_and_its_end(tmp_path, monkeypatch):
    levels, sizes, analysis, tier = churn(tmp_path, 0, 20_000, monkeypatch)
    live, blocks = analysis.live[tier], analysis.blocks
    (shorter := tmp_path / "shorter").mkdir()
    churn(shorter, 0, 10_000, monkeypatch)
    assert len(list(tmp_path.glob("recording/*"))) == len(list(shorter.glob("recording/*")))
    assert live[live.nonzero()[0][0] :][:20].tolist() == levels[:20]
    assert (live.max(), live.min()) == (max(levels), 0)
    assert sorted(blocks.events["size"][blocks.live_at(tier.number, len(live) - 1)]) == sizes
    assert "too long to keep whole" in report(tmp_path).output


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run, step = tmp_path_factory.mktemp("whole"), jax.jit(mlp_step)
    with profile(run):
        weights, x = mlp_arguments(3)
        for _ in range(5):
            weights, _ = step(weights, x)
    (run / "summary.json").unlink()
    return run


def changed(whole, tmp_path_factory, name, change):
    run = shutil.copytree(whole, tmp_path_factory.mktemp("changed") / "run")
    path = run / "recording" / name
    path.write_bytes(change(path.read_bytes()))
    return run


@settings(max_examples=15)
@given(st.floats(0, 1))
def test_cut_events_open_up_to_the_cut(whole, tmp_path_factory, share):
    run = changed(whole, tmp_path_factory, "events-0.bin", lambda b: b[: int(share * len(b))])
    assert report(run, "--trace", run / "trace.json").exit_code == 0
    cut, full = opened(run), opened(whole)
    assert len(cut.recorded.events) == int(share * len(full.recorded.events))
    for tier, live in cut.live.items():
        assert live.tolist() == full.live[tier][: len(live)].tolist()


@settings(max_examples=15)
@given(st.floats(0, 1))
def test_cut_labels_lose_only_lines(whole, tmp_path_factory, share):
    run = changed(whole, tmp_path_factory, "labels.jsonl", lambda b: b[: int(share * len(b))])
    assert report(run).exit_code == 0
    peak = opened(run).peak
    assert sum(held.size for held in peak.holdings) == opened(whole).peak.live_bytes


@settings(max_examples=20)
@given(st.sampled_from(["events-0.bin", "labels.jsonl"]), st.randoms(use_true_random=False))
def test_damage_is_no_crash(whole, tmp_path_factory, name, rng):
    def damaged(data):
        at = rng.randrange(EVENT.itemsize, len(data))
        return data[:at] + rng.randbytes(40) + data[at + 40 :]

    run = changed(whole, tmp_path_factory, name, damaged)
    assert report(run, "--trace", run / "trace.json").exit_code == 0


def test_labels_with_windows_line_ends_read_the_same(whole, tmp_path_factory):
    run = changed(whole, tmp_path_factory, "labels.jsonl", lambda b: b.replace(b"\n", b"\r\n"))
    assert opened(run).peak.holdings == opened(whole).peak.holdings


@pytest.mark.parametrize(
    ("heading", "cause"), [(b'["shoehorn recording",3]', "Upgrade"), (b"<html>", "not part of")]
)
def test_another_format_is_refused(whole, tmp_path_factory, heading, cause):
    result = report(changed(whole, tmp_path_factory, "labels.jsonl", lambda _: heading + b"\n"))
    assert result.exit_code == 1
    assert cause in result.output


def test_a_summary_alone_still_gets_its_page(tmp_path):
    summary = {"format": 1, "peak_bytes": 2048, "live_bytes": [0, 2048], "budget_bytes": None}
    assert "holds no run" in report(tmp_path).output
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    assert "Peak: 2.00 KiB" in report(tmp_path).output
    assert "Memory over the run" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    for text, cause in {"{": "damaged", json.dumps(summary | {"format": 2}): "Upgrade"}.items():
        (tmp_path / "summary.json").write_text(text)
        assert cause in report(tmp_path).output


def test_the_trace_has_every_level_and_ends_every_block(whole, tmp_path):
    report(shutil.copytree(whole, tmp_path / "run"), "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    live = [e["args"]["bytes"] for e in events if e["ph"] == "C" and e["name"] == "live"]
    assert max(live) == opened(whole).peak.live_bytes
    assert sum(e["name"].startswith("mlp_step at test_recording_files") for e in events) == 5
    starts, ends = ({e["id2"]["local"]: e["ts"] for e in events if e["ph"] == p} for p in "be")
    assert starts.keys() == ends.keys()
    assert all(starts[key] <= ends[key] for key in starts)
