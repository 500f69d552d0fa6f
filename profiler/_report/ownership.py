"""Tells Shoehorn's files from the user's by what they hold, and replaces only its own."""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from .files import HEADING, LABELS, PAGE, RECORDING, SUMMARY, record

UNFINISHED = ".unfinished-file-"

_SUMMARY_KEYS = {"format", "peak_bytes", "live_bytes", "budget_bytes", "jit_bytes"}
_PAGE_START = re.compile(
    r'\s*<!doctype html>.*"Content-Security-Policy".* · Shoehorn</title>\s*<style>'.encode(), re.S
)
_LABELS_START = record(HEADING).replace(b"]\n", b",")
_RECORDED = re.compile(rf"{re.escape(LABELS)}|events-\d+\.bin")


class ForeignFileError(ValueError):
    pass


def check_run(run: Path) -> None:
    """Raises unless a new run would replace only an earlier one."""
    for name, is_ours in {SUMMARY: is_summary, PAGE: is_page, RECORDING: _is_recording}.items():
        check(run / name, is_ours)


def check(path: Path, is_ours: Callable[[Path], bool]) -> None:
    if path.is_symlink():
        cause = "is a link, which Shoehorn didn't make"
    elif path.exists() and not is_ours(path):
        cause = "wasn't written by Shoehorn, or is damaged"
    else:
        return
    raise ForeignFileError(
        f"{path} {cause}, so it won't be replaced.\nMove it away, or name another place."
    )


def replace(path: Path, text: Iterable[str], is_ours: Callable[[Path], bool]) -> None:
    """Writes a file atomically, unless the user's own file is in its place."""
    unfinished = path.with_name(f"{UNFINISHED}{os.urandom(8).hex()}")
    try:
        with unfinished.open("x", encoding="utf-8", errors="replace", newline="\n") as file:
            file.writelines(text)
            file.flush()
            # Some file systems find out only now that they are full.
            os.fsync(file.fileno())
        check(path, is_ours)
        unfinished.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if unfinished.exists():
            unfinished.unlink()


def is_summary(path: Path) -> bool:
    try:
        summary = json.loads(path.read_bytes()) if path.is_file() else None
    except (ValueError, RecursionError):
        return False
    return isinstance(summary, dict) and summary.keys() >= _SUMMARY_KEYS


def is_page(path: Path) -> bool:
    return bool(_PAGE_START.match(start_of(path, 4096)))


def recorded_files(folder: Path) -> list[Path]:
    """The recording's files, without any that the user has put beside them."""
    return [path for path in folder.glob("*") if _RECORDED.fullmatch(path.name)]


def start_of(path: Path, size: int) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)


def _is_recording(folder: Path) -> bool:
    if not (folder / LABELS).exists():
        return folder.is_dir() and not any(folder.iterdir())
    if any(path.is_symlink() or not path.is_file() for path in recorded_files(folder)):
        return False
    # A kill or a full disk may have cut the heading itself.
    return _LABELS_START.startswith(start_of(folder / LABELS, len(_LABELS_START)))
