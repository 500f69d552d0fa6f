"""What becomes of the files in a run's folder: the user's, an earlier run's, and other runs'."""

import errno
import itertools
import json
import os
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from recordings import files_of, full_disk, opened, shoehorn, summary_of

from shoehorn.profiler import profile
from shoehorn.profiler._record import recorder
from shoehorn.profiler.pool import Tier

RUN = ["recording", "report.html", "summary.json"]


def record(run, **notes):
    with profile(run) as recording:
        Tier.host().allocate(1).free()
        recording.note(**notes)


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    record(run := tmp_path_factory.mktemp("earlier"), name="earlier")
    return run


@pytest.fixture
def run(earlier, tmp_path):
    return shutil.copytree(earlier, tmp_path / "run")


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(recorder, "SEGMENT_EVENTS", 256)


def assert_refused(folder, name):
    before = files_of(folder), sorted(folder.rglob("*"))
    with pytest.raises(ValueError, match=f"{name} .* won't be replaced"), profile(folder):
        pytest.fail("The work has started.")
    for force in [], ["--force"]:
        result = shoehorn("run", *force, "--out", folder, "-m", "site")
        assert (result.exit_code, f"{folder / name} " in result.stderr) == (1, True)
    assert (files_of(folder), sorted(folder.rglob("*"))) == before


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("summary.json", '{"format": 1, "peak_bytes": 5}'),
        ("summary.json", ""),
        ("summary.json/part", "{}"),
        ("report.html", "<!doctype html><title>My notes · Shoehorn</title><style>"),
        ("recording", "a file"),
        ("recording/talk.wav", "RIFF"),
        ("recording/events-0.bin", "mine"),
        ("recording/labels.jsonl", '\n["cat"]'),
    ],
)
def test_a_file_of_the_users_is_refused_before_the_work(tmp_path, name, text):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    assert_refused(tmp_path, name.partition("/")[0])


@pytest.mark.parametrize("name", [*RUN, "recording/labels.jsonl"])
@pytest.mark.parametrize("dangles", [True, False])
def test_a_link_is_refused(earlier, run, name, dangles):
    (run / name).rename(run.with_name("moved"))
    (run / name).symlink_to("nowhere" if dangles else earlier / name)
    assert_refused(run, name.partition("/")[0])


def test_an_earlier_run_stays_until_the_new_one_is_whole_and_other_files_for_good(run):
    own = run / "notes.txt", run / "recording/events-of-mine.bin", run / "pending-run-1/notes.txt"
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (run / "recording/events-7.bin").touch()
    before = files_of(run)
    with profile(run) as recording:
        recording.note(name="new")
        assert files_of(run).items() > before.items()
    assert summary_of(run)["name"] == "new"
    assert "<h1>run</h1>" in (run / "report.html").read_text()
    assert files_of(run).keys() == before.keys() - {run / "recording/events-7.bin"}
    assert [path.read_text() for path in own] == ["mine"] * 3


@pytest.mark.parametrize("failing", range(6))
def test_whichever_move_fails_no_summary_is_lost(run, monkeypatch, failing):
    turns = itertools.count()

    def move(source, target):
        if next(turns) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        os.rename(source, target)

    before = files_of(run)
    monkeypatch.setattr(Path, "rename", move)
    monkeypatch.setattr(Path, "replace", move)
    with pytest.warns(UserWarning, match="No space left"):
        record(run, name="new")
    if summary_of(run)["name"] == "earlier":
        assert files_of(run).items() > before.items()
    else:
        assert not (run / "recording").exists()
        assert (run / "pending-run-1/recording/labels.jsonl").exists()


@pytest.mark.parametrize("folder", ["run", "fresh"])
@pytest.mark.parametrize("name", ["summary.json", "report.html"])
def test_a_file_that_the_block_itself_writes_is_kept(run, folder, name):
    run = run.with_name(folder)
    with pytest.warns(UserWarning, match="pending-run-1"), profile(run) as recording:  # noqa: PT031
        (run / name).write_text("mine")
        recording.note(name="new")
    assert (run / name).read_text() == "mine"
    assert summary_of(run / "pending-run-1")["name"] == "new"
    assert opened(run / "pending-run-1").notes["backend"]


def test_a_block_that_empties_its_folder_keeps_its_notes(run):
    with pytest.warns(UserWarning, match="deleted"), profile(run) as recording:  # noqa: PT031
        shutil.rmtree(run)
        recording.note(name="new")
    assert summary_of(run)["name"] == "new"


@pytest.mark.filterwarnings("ignore:This run is in")
@pytest.mark.parametrize("folder", ["run", "fresh"])
def test_runs_that_name_one_folder_at_once_are_all_kept(run, folder):
    run, barrier = run.with_name(folder), threading.Barrier(4, timeout=60)

    def one(number):
        barrier.wait()
        with profile(run) as recording:
            recording.note(name=number)
            barrier.wait()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(one, range(4)))
    others = [f"concurrent-run-{number}" for number in (1, 2, 3)]
    assert sorted(os.listdir(run)) == others + RUN
    assert sorted(summary_of(run / name)["name"] for name in [".", *others]) == [0, 1, 2, 3]
    assert all(sorted(os.listdir(run / name)) == RUN for name in others)


@pytest.mark.filterwarnings("ignore:This run is in")
def test_a_late_run_replaces_none_while_another_still_records(tmp_path):
    with ExitStack() as second:
        with profile(tmp_path) as recording:
            recording.note(name="first")
            second.enter_context(profile(tmp_path)).note(name="second")
        record(tmp_path, name="late")
    names = [summary_of(path.parent)["name"] for path in sorted(tmp_path.rglob("summary.json"))]
    assert names == ["second", "late", "first"]


def record_on_a_full_disk(run, when, free_bytes, failure=None):
    with ExitStack() as disk:
        if when in ("the start", "throughout"):
            disk.enter_context(full_disk(free_bytes))
        with profile(run) as recording:
            recording.note(name="new")
            if when in ("the end", "inside"):
                disk.enter_context(full_disk(free_bytes))
            for _ in range(1000 if when == "inside" else 1):
                Tier.host().allocate(1).free()
            if when in ("the start", "inside"):
                disk.close()
            if failure:
                raise failure


@pytest.mark.parametrize("free_bytes", [0, 4096])
@pytest.mark.parametrize("when", ["the start", "inside", "the end", "throughout"])
def test_a_full_disk_is_a_warning_and_leaves_the_earlier_run(run, when, free_bytes):
    before = files_of(run)
    with pytest.warns(UserWarning, match="File too large"):
        record_on_a_full_disk(run, when, free_bytes)
    assert files_of(run).items() >= before.items()
    if when in ("the start", "inside"):
        assert summary_of(run / "pending-run-1")["name"] == "new"
        assert "stops early: File too large" in shoehorn("report", run / "pending-run-1").stdout
    record(run)
    assert sorted(os.listdir(run)) == RUN


def test_what_was_recorded_before_the_disk_filled_is_kept(tmp_path):
    with pytest.warns(UserWarning, match=f"The recording in {tmp_path}/recording stops early"):
        record_on_a_full_disk(tmp_path, "inside", 4096)
    assert 50 < len(opened(tmp_path).blocks.born) < 1000
    assert summary_of(tmp_path)["name"] == "new"


@pytest.mark.parametrize("when", ["the end", "throughout"])
def test_a_full_disk_never_hides_the_blocks_own_error(run, when):
    with warnings.catch_warnings(action="error"), pytest.raises(KeyError) as raised:
        record_on_a_full_disk(run, when, 0, KeyError("own"))
    assert "File too large" in raised.value.__notes__[0]


def test_a_block_that_a_full_disk_ends_replaces_no_run(run):
    warned = pytest.warns(UserWarning, match="cut short")
    with warned, pytest.raises(OSError, match="No space"), profile(run):
        Path("/dev/full").write_text("weights")
    assert summary_of(run)["name"] == "earlier"


@pytest.mark.parametrize("name", ["report.html", "trace.json"])
def test_report_replaces_no_file_of_the_users(run, name):
    (run / name).write_text('{"traceEvents": []}')
    before = files_of(run)
    result = shoehorn("report", run, "--trace", run / "trace.json")
    assert (result.exit_code, files_of(run)) == (1, before)
    assert f"{run / name} wasn't written by Shoehorn" in result.stderr


def test_report_replaces_its_own_trace_whole_or_not_at_all(run):
    (trace := run / "trace.json").touch()
    for _ in range(2):
        assert shoehorn("report", run, "--trace", trace).exit_code == 0
    assert json.loads(trace.read_text())["traceEvents"]
    before = files_of(run)
    with full_disk(100):
        assert "report.html: File too large" in shoehorn("report", run, "--trace", trace).stderr
    assert shoehorn("report", run, "--trace", run / "summary.json").exit_code == 1
    assert files_of(run) == before
