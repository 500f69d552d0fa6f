"""Reads and writes `classes.txt`, which has a line for each class, in the order of the labels."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from .._errors import DataError
from .._files import START_BYTES, refuse_placeholder
from .._terminal import note

CLASSES_FILE = "classes.txt"
MOST_CLASSES = 100_000


def encode_classes(names: Sequence[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode()


def read_classes(folder: Path) -> list[str]:
    """The names in the folder's `classes.txt`, if it has one."""
    path = folder / CLASSES_FILE
    return parse_classes(path.read_bytes(), path) if path.is_file() else []


def parse_classes(content: bytes, where: Path | str) -> list[str]:
    if content:
        refuse_placeholder(where, content[:START_BYTES])
    try:
        text = content.decode()
    except UnicodeDecodeError:
        text = None
    # UTF-16 without a byte order mark passes for UTF-8 with NULs.
    if text is None or "\0" in text:
        raise DataError(f"{where} is not UTF-8 text.\nSave it as UTF-8.")
    lines = text.replace("\ufeff", "").splitlines()
    names = [line.strip() for line in lines if line.strip()]
    if len(names) > MOST_CLASSES:
        raise DataError(
            f"{where} has {len(names):,} names, and the limit is {MOST_CLASSES:,}.\n"
            "Give each class one line."
        )
    return names


def has_name_for_each(content: bytes, classes: Sequence[str] | None) -> bool:
    """Whether a `classes.txt` has a name for each of these classes, if they are known."""
    try:
        return not classes or len(parse_classes(content, CLASSES_FILE)) == len(classes)
    except DataError:
        return False


def back_up_classes(out: Path, folder: Path) -> None:
    """Stages a copy of a `classes.txt` that is about to go, since a person may have typed it."""
    content = (out / CLASSES_FILE).read_bytes()
    for number in count(1):
        backup = out / ("classes.old.txt" if number == 1 else f"classes.old-{number}.txt")
        if not backup.exists() or (backup.is_file() and backup.read_bytes() == content):
            break
    (folder / backup.name).write_bytes(content)
    note(f"{out / CLASSES_FILE} may name other data's classes, so it becomes {backup.name}.")
