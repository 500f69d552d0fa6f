"""`profile`: what the pool really held during a block of code."""

import html
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from .. import _jax
from .._errors import UnsupportedError
from .._report import PAGE, check_run, closing_text, ending_of, refusal_text
from .._sizes import format_size
from ..pool._bindings import Watch
from ..pool._xla import arenas, check_pool_is_possible, install_even_if_late
from .new_run import NewRun
from .recorder import note_device, open_recorder


class Recording:
    def __init__(self, unsupported: UnsupportedError | None = None) -> None:
        self._unsupported = unsupported
        self._watches = [] if unsupported else [Watch(arena) for arena in arenas()]
        self._peak_bytes = 0
        self._notes: dict[str, Any] = {}
        self._run: NewRun | None = None
        """Set once the run's files are written."""

    @property
    def peak_bytes(self) -> int | None:
        """The most bytes live at once on a device, with the arrays that were already alive.

        It is None only under `needs_pool=False`, where there is no pool.
        """
        self._read()
        return None if self._unsupported else self._peak_bytes

    def note(self, /, **values: Any) -> None:
        """Adds values to `summary.json`. The report draws `losses` and `confusion_matrix`."""
        self._notes |= values

    def __repr__(self) -> str:
        if self._unsupported:
            return f"This run has no memory recording. {self._unsupported}"
        if self._run and self._run.analysis:
            return closing_text(self._run.analysis, self._run.folder)
        self._read()
        return f"Peak: {format_size(self._peak_bytes)}"

    def _repr_html_(self) -> str:
        """For notebooks: the report's page if there is one, in a frame of its own."""
        if self._run:
            with suppress(OSError):
                page = html.escape((self._run.folder / PAGE).read_text("utf-8"))
                style = "width: 100%; height: 48em; border: 0"
                return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
        return f"<pre>{html.escape(repr(self))}</pre>"

    def _read(self, *, close: bool = False) -> None:
        if self._watches:
            self._peak_bytes = max(watch.read(close=close) for watch in self._watches)
        if close:
            self._watches = []


@contextmanager
def profile(
    folder: str | os.PathLike[str] | None = None, *, needs_pool: bool = True
) -> Iterator[Recording]:
    """Records a block of code. However it ends, a folder gets `summary.json` and `report.html`.

    Args:
        needs_pool: Where there can be no pool, it raises `UnsupportedError`. With False, it records
            no memory there, and the summary and the page have only the notes.
    """
    run = None if folder is None else Path(folder).absolute()
    try:
        check_pool_is_possible("Recording memory")
        install_even_if_late()
        recording, reporting = Recording(), _reporting
    except UnsupportedError as unsupported:
        if needs_pool:
            raise
        recording, reporting = Recording(unsupported), _reporting_notes
    try:
        with ExitStack() as stack:
            if run:
                stack.enter_context(reporting(run, recording))
            yield recording
    finally:
        recording._read(close=True)


@contextmanager
def _reporting(run: Path, recording: Recording) -> Iterator[None]:
    process, failure, recorder = os.getpid(), None, None
    with NewRun(run) as new, ExitStack() as recorded:
        if new.recording:
            recorder = recorded.enter_context(open_recorder(new.recording))
            note_device(recorder.labels)
        try:
            yield
        except BaseException as error:
            failure = error
            raise
        finally:
            recording._read(close=True)
            recorded.close()
            if os.getpid() == process:
                stopped = {"stopped": recorder.stopped} if recorder and recorder.stopped else {}
                new.finish(ending_of(failure) | stopped, recording._notes, recording.peak_bytes)
                recording._run = new if new.is_written else None
                _warn(new, failure)
            del failure


@contextmanager
def _reporting_notes(run: Path, recording: Recording) -> Iterator[None]:
    run.mkdir(parents=True, exist_ok=True)
    check_run(run)
    process, failure = os.getpid(), None
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        if os.getpid() == process:
            device = _jax.local_devices()[0]
            about = {"backend": device.platform, "device": device.device_kind}
            with NewRun(run) as new:
                new.finish_unrecorded(about, recording._notes)
            recording._run = new if new.is_written else None
            _warn(new, failure)
        del failure


def _warn(new: NewRun, failure: BaseException | None) -> None:
    if failure is not None and new.analysis and new.analysis.ran_out_of_memory:
        failure.add_note(f"\n{refusal_text(new.analysis)}")
    if new.warnings:
        try:
            warnings.warn("\n".join(new.warnings), stacklevel=1)
        # Where warnings are errors, this one mustn't take the place of the block's own.
        except UserWarning as warning:
            if failure is None:
                raise
            failure.add_note(str(warning))
