import json
import re
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recordings import shoehorn, summary_of
from settling import settle
from steps import mlp_arguments, mlp_step

from shoehorn.profiler import fit, profile

MIB = 1 << 20


def test_the_peak_is_of_the_block_alone_with_what_was_alive(pool):
    jnp.ones(64 * MIB, np.uint8).block_until_ready()
    alive = jnp.ones(4 * MIB, np.uint8).block_until_ready()
    settle()
    before = pool.stats().live_bytes
    with profile() as outer:
        jnp.ones(16 * MIB, np.uint8).block_until_ready()
        with profile() as inner:
            (alive + 1).block_until_ready()
    jnp.ones(64 * MIB, np.uint8).block_until_ready()
    assert outer.peak_bytes == pytest.approx(before + 16 * MIB, abs=1024)
    assert inner.peak_bytes == pytest.approx(before + 4 * MIB, abs=1024)


def test_a_folder_gets_the_summary_and_the_page(tmp_path):
    step, arguments = fit(mlp_step, "60%", policy="recompute"), mlp_arguments()
    plan = step.plan(*arguments)
    with profile(tmp_path / "runs" / "first") as recording:
        step(*arguments)
        recording.note(losses=[1.0, float("nan"), 0.5])
    summary = json.loads((tmp_path / "runs/first/summary.json").read_text())
    assert summary["format"] == 1
    assert summary["peak_bytes"] == recording.peak_bytes == max(summary["live_bytes"])
    assert summary["losses"] == [1.0, None, 0.5]
    for name in ("budget_bytes", "offloaded_bytes", "recomputed_ops"):
        assert summary[name] == getattr(plan, name)
    page = (tmp_path / "runs/first/report.html").read_text()
    assert "The plan of mlp_step" in page
    assert 'id="loss"' in page
    assert not re.search(r"""(src|href)=["'](?!data:)|url\(|@import""", page)


def test_a_block_that_fails_still_leaves_its_report(tmp_path):
    with pytest.raises(ZeroDivisionError), profile(tmp_path):
        print(1 / 0)
    assert json.loads((tmp_path / "summary.json").read_text())["budget_bytes"] is None
    assert "ended with ZeroDivisionError" in (tmp_path / "report.html").read_text()


def test_users_text_stays_text(tmp_path):
    with profile(tmp_path / "<b>") as recording:
        recording.note(classes=["<script>"], confusion_matrix=np.ones((1, 1), int))
    page = (tmp_path / "<b>" / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert page.count("<script") == 3
    assert "<h1>&lt;b&gt;</h1>" in page


@dataclass
class Settings:
    data: Path


class Unprintable:
    def __str__(self):
        raise RuntimeError


def test_any_note_is_kept_as_well_as_json_can(tmp_path):
    deleted, cycle, deep = jnp.ones(2), [1], []
    deleted.delete()
    cycle.append(cycle)
    for _ in range(5000):
        deep = [deep]
    notes = {
        "path": (Path("a/b"), "a/b"),
        "dtypes": ([np.dtype("f4"), np.int8, jnp.bfloat16], ["float32", "int8", "bfloat16"]),
        "sets": ([{10, 9}, frozenset("ba")], [[9, 10], ["a", "b"]]),
        "scalars": ([np.bool_(1), np.int8(2), np.longdouble(3), jnp.float16(4)], [True, 2, 3, 4]),
        "narrow": ([jnp.full(1, 1.5, jnp.bfloat16), jnp.bfloat16.dtype.type(2)], [[1.5], 2]),
        "complex": ([jnp.array([1 + 2j]), np.clongdouble(1j)], [["(1+2j)"], "1j"]),
        "infinite": (np.array([np.inf, 1]), [None, 1]),
        "keys": ({np.int8(1): 0, "1": 1, (2, 3): 2}, {"1": 0, "1_": 1, "[2, 3]": 2}),
        "settings": (Settings(Path("a")), {"data": "a"}),
        "cycle": (cycle, [1, "..."]),
        "network": ("\ud800", "\ud800"),
        "self": (Unprintable(), "<Unprintable that can't be read>"),
    }
    with profile(tmp_path) as recording:
        recording.note(**{name: given for name, (given, _) in notes.items()})
        recording.note(deleted=deleted, deep=deep, long=10**5000, key=jax.random.key(0))
    summary = summary_of(tmp_path)
    assert {name: summary[name] for name in notes} == {n: kept for n, (_, kept) in notes.items()}
    assert all(isinstance(summary[name], str) for name in ("deleted", "long", "key"))
    assert '["..."]' in json.dumps(summary["deep"])
    assert shoehorn("report", tmp_path).exit_code == 0


@pytest.mark.parametrize(
    "notes",
    [
        {"losses": 0.5, "confusion_matrix": [1, 2]},
        {"losses": {"train": [1]}, "confusion_matrix": [["a"]], "step_seconds": 10**400},
        {"classes": 10, "test_accuracy": "high"},
    ],
)
def test_a_note_that_cannot_be_drawn_stays_in_the_summary(tmp_path, notes):
    with profile(tmp_path) as recording:
        recording.note(**notes)
    assert summary_of(tmp_path).items() >= notes.items()
    (named,) = re.findall(r"left out here: (.*)\.", (tmp_path / "report.html").read_text())
    assert set(named.split(", ")) == notes.keys()


def test_a_note_under_one_of_our_names_is_kept_beside_ours(tmp_path):
    theirs = {"format": "png", "device": "mine", "peak_bytes": None, "budget_bytes": "3GiB"}
    with profile(tmp_path) as recording:
        recording.note(**theirs, noted_format="other", jit_bytes=np.int32(5))
    summary = summary_of(tmp_path)
    assert (summary["format"], summary["peak_bytes"]) == (1, recording.peak_bytes)
    assert (summary["budget_bytes"], summary["jit_bytes"]) == (None, 5)
    assert (summary["noted_format"], summary["noted_format_"]) == ("other", "png")
    assert (summary["noted_device"], summary["noted_budget_bytes"]) == ("mine", "3GiB")
