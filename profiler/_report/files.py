"""The names in a run's folder, and the notes in its recording."""

import errno
import json
import os
from pathlib import Path
from typing import Any

HEADING, FORMAT = "shoehorn recording", 2
SUMMARY, PAGE, RECORDING = "summary.json", "report.html", "recording"
LABELS, SEGMENTS = "labels.jsonl", "events-*.bin"
PENDING, CONCURRENT = "pending-run-", "concurrent-run-"
"""Prefixes of the numbered subfolders for a run that can't take its named folder yet, or at all."""

FULL_DISK = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
KILLED = -9
"""The status after SIGKILL. A number, since Windows reads such recordings but lacks the signal."""


def has_run(run: Path) -> bool:
    return any(path.exists() for path in (run / SUMMARY, run / PAGE, run / RECORDING / LABELS))


def pending_runs(run: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in run.glob(f"{PENDING}*") if path.name[len(PENDING) :].isdecimal()]
    found = [path for path in found if not path.is_symlink() and has_run(path)]
    return sorted(found, key=lambda path: int(path.name[len(PENDING) :]))


def record(kind: str, *fields: Any) -> bytes:
    """A line of the labels' file."""
    return json.dumps([kind, *fields], separators=(",", ":")).encode() + b"\n"


def note(folder: Path, **facts: Any) -> None:
    """Appends a note to a closed recording. It starts a new line, in case a kill cut the last."""
    with (folder / LABELS).open("ab") as labels:
        labels.write(b"\n" + record("note", facts))


def ending_of(error: BaseException | None) -> dict[str, Any]:
    """The notes that say how a run ended."""
    if error is None:
        return {"error": None}
    # By the text, since libraries wrap these failures in errors of their own.
    try:
        text = str(error).lower()
    except Exception:
        text = ""
    is_about_memory = "resource_exhausted" in text or "out of memory" in text
    # Windows has no text for a quota's error.
    full_disk_texts = {os.strerror(number).lower() for number in FULL_DISK} - {"unknown error"}
    return {
        "error": type(error).__name__,
        "out_of_memory": isinstance(error, MemoryError) or is_about_memory,
        "full_disk": any(known in text for known in full_disk_texts),
    }
