"""Writes a recording into a folder that `start_recording` has made."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from .. import _jax
from .._report import LABELS, Label, Program
from ..pool._bindings import native
from .calls import Calls
from .labels import Labels
from .steps import PLANNING

SEGMENT_EVENTS = 1 << 17


class _Shared:
    """What the open recordings share. They may be nested, or on several threads."""

    def __init__(self) -> None:
        self.labels, self.undo = Labels(), ExitStack()
        self.calls = Calls(self.labels)
        self.undo.enter_context(self.calls.intercepting())


_lock = threading.Lock()
_shared: _Shared | None = None


@dataclass
class Recorder:
    labels: Labels
    stopped: str | None = None
    """Once it is closed: why the recording stops early, if it does."""


def is_recording() -> bool:
    return _shared is not None


def planning() -> AbstractContextManager[None]:
    """Records all that `fit` runs meanwhile as one call, named "planning"."""
    return _within(PLANNING)


def labelling(label: Label) -> AbstractContextManager[None]:
    """Gives that label to the blocks that are taken meanwhile."""
    return _within(Program("", label))


def _within(program: Program) -> AbstractContextManager[None]:
    return shared.calls.within(program, muted=True) if (shared := _shared) else nullcontext()


@contextmanager
def open_recorder(folder: Path) -> Iterator[Recorder]:
    """A file that can't be written stops the recording, and not the program."""
    global _shared
    process = os.getpid()
    with _lock:
        tape = native.shoehorn_open_tape(os.fsencode(folder), SEGMENT_EVENTS)
        error = 0 if tape else ctypes.get_errno()
        shared = _shared = _shared or _Shared()
        file = shared.labels.add_file(folder / LABELS)
    recorder, earlier = Recorder(shared.labels), shared.calls.refused
    try:
        native.shoehorn_sample()
        yield recorder
    finally:
        if os.getpid() == process:
            if (refused := shared.calls.refused) and refused is not earlier:
                # The recording matters more than its advice.
                with suppress(Exception):
                    prospect = {"program": refused.name, "mend": refused.least_change()}
                    shared.labels.note(prospect=prospect)
            with _lock:
                native.shoehorn_sample()
                if tape:
                    error = native.shoehorn_close_tape(tape)
                shared.labels.remove_file(file)
                if not shared.labels.files:
                    _shared = None
                    shared.undo.close()
            if error := error or file.error:
                recorder.stopped = os.strerror(error)


def note_device(labels: Labels) -> None:
    """Notes the backend and the device. This starts JAX, if it hasn't started."""
    device = _jax.local_devices()[0]
    labels.note(backend=device.platform, device=device.device_kind)


def _leave_to_parent() -> None:
    global _lock, _shared
    shared, _lock, _shared = _shared, threading.Lock(), None
    if shared:
        shared.labels.files.clear()
        shared.undo.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
_jax.hide_frames(str(Path(__file__).with_name("calls.py")))
