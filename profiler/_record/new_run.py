"""Chooses where a new run is written, so that nothing in its folder is lost.

In a folder without a run, it is written in place. Beside an earlier run it is written in
`pending-run-N`, and replaces that run once it is complete. While another run records there, it
stays in `concurrent-run-N`. Each of these is a run folder, so `shoehorn report` reads it after a
kill.
"""

import itertools
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from .._report import (
    CONCURRENT,
    FORMAT,
    FULL_DISK,
    HEADING,
    LABELS,
    PAGE,
    PENDING,
    RECORDING,
    SUMMARY,
    UNFINISHED,
    ForeignFileError,
    check_run,
    has_run,
    note,
    pending_runs,
    record,
    recorded_files,
)
from .lock import joining

if TYPE_CHECKING:
    from .._report import Analysis


class NewRun:
    """Entering it raises if the folder can't take the run. A full disk only adds a warning."""

    def __init__(self, named: Path, *, may_replace: bool = True) -> None:
        self._named, self._may_replace = named, may_replace
        self._lock, self._is_first = ExitStack(), False
        self._stopped: str | None = None
        self.folder = named
        """Where the run is."""
        self.recording: Path | None = None
        """The folder for the recorder, unless the disk was too full to make it."""
        self.analysis: Analysis | None = None
        self.is_written = False
        self.warnings: list[str] = []

    def __enter__(self) -> Self:
        try:
            self._start()
        except OSError as error:
            if error.errno not in FULL_DISK:
                raise
            self._stopped = error.strerror
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def finish(
        self,
        ending: Mapping[str, Any],
        notes: Mapping[str, Any],
        peak_bytes: int | None = None,
        *,
        was_killed: bool = False,
    ) -> None:
        """Writes the summary and the page. An error from the files only adds to `warnings`."""
        # Imported late: NumPy starts threads, which would take signals meant for the script.
        from .._report import write_run

        try:
            analysis = self._analyse(ending)
            in_the_way = self._step_aside()
            write_run(self.folder, analysis, notes, peak_bytes, title=self._named.absolute().name)
            is_cut = was_killed or analysis.notes.get("stopped") or analysis.notes.get("full_disk")
            if self.folder != self._named and self._is_first and not (is_cut or in_the_way):
                self._replace_earlier_run()
            self.is_written = True
            if self.folder != self._named:
                cause = "it was cut short." if self._is_first else "another was recording there."
                self.warnings.append(
                    f"This run is in {self.folder}, and not in {self._named}: {in_the_way or cause}"
                )
        except (OSError, ValueError) as error:
            self.warnings.append(f"Shoehorn couldn't write the run in {self._named}: {error}")
            self._clean_up_after_failure()
        if self._stopped and self.recording:
            stop = f"The recording in {self.folder / RECORDING} stops early: {self._stopped}."
            self.warnings.insert(0, stop)

    def finish_unrecorded(self, about: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
        """Finishes a run that had no pool. It leaves a summary and a page, and no recording."""
        self.finish({**about, "unrecorded": True}, notes)
        if self.is_written:
            with suppress(OSError):
                _remove_files(recorded_files(self.folder / RECORDING))
                (self.folder / RECORDING).rmdir()

    def _start(self) -> None:
        named = self._named
        named.mkdir(parents=True, exist_ok=True)
        with ExitStack() as lock:
            self._is_first = lock.enter_context(joining(named, self._admit))
            if not self._is_first:
                self.folder = _new_folder(named, CONCURRENT)
            elif has_run(named):
                self.folder = _new_folder(named, PENDING)
            try:
                self.recording = start_recording(self.folder)
            except OSError:
                self._remove()
                raise
            self._lock = lock.pop_all()

    def _admit(self) -> None:
        check_run(self._named)
        if has_run(self._named) and not self._may_replace:
            raise ValueError(
                f"{self._named} already holds a run.\nName another --out, or add --force."
            )

    def _analyse(self, ending: Mapping[str, Any]) -> "Analysis":
        from .._report import Analysis

        if self.recording and not (self.recording / LABELS).exists():
            # Scripts empty their output folders.
            self._lock.close()
            self.folder, self.recording, self._stopped = self._named, None, "it was deleted"
        if not self.recording:
            # By now there may be space for the summary and its notes.
            self._start()
        assert self.recording
        if self._stopped:
            ending = {**ending, "stopped": self._stopped}
        with suppress(OSError):
            note(self.recording, **ending)
        self.analysis = Analysis.of(self.recording)
        self.analysis.notes.update(ending)
        self._stopped = self.analysis.notes.get("stopped")
        return self.analysis

    def _step_aside(self) -> str | None:
        """Moves the run to a pending folder if the program wrote a file under one of the run's
        names. Returns the reason, if so."""
        try:
            if self._is_first:
                check_run(self._named)
        except ForeignFileError as error:
            if self.folder == self._named:
                self.folder = _new_folder(self._named, PENDING)
                self.recording = start_recording(self.folder)
                for path in recorded_files(self._named / RECORDING):
                    path.replace(self.recording / path.name)
                with suppress(OSError):
                    (self._named / RECORDING).rmdir()
            return str(error)
        return None

    def _replace_earlier_run(self) -> None:
        """Replaces the earlier run with the pending one. The order of the moves keeps a summary in
        the folder throughout, and never beside another run's recording."""
        named, pending = self._named, self.folder
        earlier = pending / "earlier-recording"
        check_run(named)
        try:
            with suppress(FileNotFoundError):
                (named / RECORDING).rename(earlier)
            (pending / SUMMARY).replace(named / SUMMARY)
        finally:
            if (pending / SUMMARY).exists():
                with suppress(FileNotFoundError):
                    earlier.rename(named / RECORDING)
            else:
                (pending / PAGE).replace(named / PAGE)
                (pending / RECORDING).rename(named / RECORDING)
                self.folder = named
        with suppress(OSError):
            _remove_files(recorded_files(earlier))
            for users_own in earlier.glob("*"):
                users_own.rename(named / RECORDING / users_own.name)
            earlier.rmdir()
        # Those that were cut short are earlier runs too.
        for folder in (pending, *pending_runs(named)):
            _remove_run(folder)

    def _clean_up_after_failure(self) -> None:
        """After a failure to write: removes an empty recording, which would block the next run, or
        else says how to read it."""
        if self.analysis and not len(self.analysis.recorded.events):
            if not (self.folder / SUMMARY).exists():
                self._remove()
        elif self.analysis:
            self.warnings.append(f"shoehorn report {self.folder} reads what was recorded.")

    def _remove(self) -> None:
        """Removes this run, which has only a recording so far."""
        with suppress(OSError):
            _remove_files(recorded_files(self.folder / RECORDING))
            (self.folder / RECORDING).rmdir()
        if self.folder != self._named:
            with suppress(OSError):
                self.folder.rmdir()
        self.folder, self.recording = self._named, None


def start_recording(run: Path) -> Path:
    """Makes the recording's folder, with the heading of its labels, and returns it."""
    folder = run / RECORDING
    folder.mkdir(exist_ok=True)
    with (folder / LABELS).open("xb") as labels:
        labels.write(record(HEADING, FORMAT))
    return folder


def _new_folder(run: Path, prefix: str) -> Path:
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (folder := run / f"{prefix}{number}").mkdir()
            break
    return folder


def _remove_run(folder: Path) -> None:
    """Removes a run's folder, but none of the user's files in it."""
    with suppress(OSError, ForeignFileError):
        check_run(folder)
        _remove_files([folder / PAGE, folder / SUMMARY, *folder.glob(f"{UNFINISHED}*")])
        _remove_files(recorded_files(folder / RECORDING))
        with suppress(FileNotFoundError):
            (folder / RECORDING).rmdir()
        folder.rmdir()


def _remove_files(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
