import errno
import itertools
import os
import resource
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from data_files import assert_refused, cifar10_files, contents, converted, run, write_all

from shoehorn.convert import DataError, read_images, read_labels
from shoehorn.convert._datasets.cifar import convert_cifar10
from shoehorn.convert._files.staging import staged, write_file


@pytest.fixture
def old(tmp_path):
    source = write_all(tmp_path / "old", cifar10_files(1))
    return converted("convert_cifar10", source, tmp_path / "out", 2, 1)


@pytest.fixture
def source(tmp_path):
    return write_all(tmp_path / "new", cifar10_files(2))


def before_each_rename(patch, action):
    for name, original in (("rename", Path.rename), ("replace", Path.replace)):

        def watched(path, target, original=original):
            action()
            return original(path, target)

        patch.setattr(Path, name, watched)


def states_during(work, folder, copies, monkeypatch):
    """The folder as a kill before each rename would leave it."""
    states = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        before_each_rename(
            patch, lambda: states.append(shutil.copytree(folder, copies / str(len(states))))
        )
        work()
    return states


def readable(folder):
    """The files that the readers accept."""
    accepted = {}
    for path in folder.glob("*.bin"):
        with suppress(DataError):
            (read_images if "image" in path.name else read_labels)(path)
            accepted[path.name] = path.read_bytes()
    return accepted


def assert_recovers(state, old):
    assert readable(state) in ({}, {name: old[name] for name in old if name.endswith(".bin")})
    write_file(state / "other", b"x")
    assert contents(state) == old | {"other": b"x"}


def test_a_kill_between_any_two_renames_mixes_nothing_and_loses_nothing(
    old, source, tmp_path, monkeypatch
):
    out = tmp_path / "out"
    states = states_during(lambda: convert_cifar10(source, out, 1, 2), out, tmp_path, monkeypatch)
    # The record changes places too.
    assert len(states) == 2 * (len(old) + 1) + 2
    assert_refused(run("inspect", states[5]), "was stopped", "Run it again")
    again = shutil.copytree(states[-3], tmp_path / "again")
    assert converted("convert_cifar10", source, again, 1, 2) == contents(out)
    for state in states:
        assert_recovers(state, old)


def test_a_kill_during_the_recovery_is_recovered_from(old, source, tmp_path, monkeypatch):
    out = tmp_path / "out"
    *_, killed = states_during(
        lambda: convert_cifar10(source, out, 1, 1), out, tmp_path / "first", monkeypatch
    )
    states = states_during(
        lambda: write_file(killed / "other", b"x"), killed, tmp_path / "second", monkeypatch
    )
    assert len(states) > len(old)
    for state in states:
        assert_recovers(state, old)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failure_at_any_rename_leaves_the_earlier_output(
    old, source, tmp_path, monkeypatch, error
):
    for failing in range(2 * len(old) + 1):
        renames = itertools.count()

        def fail(renames=renames, failing=failing):
            if next(renames) == failing:
                raise error

        with monkeypatch.context() as patch:
            before_each_rename(patch, fail)
            assert run("convert_cifar10", source, tmp_path / "out", 1, 2).exit_code == 1
        assert contents(tmp_path / "out") == old


def test_a_full_disk_leaves_the_earlier_output(old, source, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        result = run("convert_cifar10", source, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_refused(result, tmp_path / "out", "Make room")
    assert contents(tmp_path / "out") == old


def test_new_files_are_on_disk_before_earlier_ones_are_touched(old, source, tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    before_each_rename(monkeypatch, lambda: events.append("rename"))
    convert_cifar10(source, tmp_path / "out", 1, 1)
    written = {path.stat().st_ino for path in (tmp_path / "out").iterdir()}
    assert written < set(events[: events.index("rename")])


def test_a_running_command_is_not_taken_for_a_killed_one(tmp_path):
    with staged(tmp_path) as folder:
        (folder / "slow").write_bytes(b"1")
        write_file(tmp_path / "quick", b"2")
    assert contents(tmp_path) == {"slow": b"1", "quick": b"2"}


def test_a_folder_in_the_way_is_not_deleted(source, tmp_path):
    kept = write_all(tmp_path / "out/classes.txt", {"mine": b"1"})
    assert_refused(run("convert_cifar10", source, tmp_path / "out"), "classes.txt is a folder")
    assert contents(kept) == {"mine": b"1"}
