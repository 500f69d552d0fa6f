"""A list of pictures: a relative path and a label a line."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from ._classes import MOST_CLASSES
from ._damage import DataError, checked_start
from ._decoding import Labelled
from ._pictures import has_picture_suffix
from ._search import is_litter
from ._terminal import note

_LONGEST_LINE = 8192
_SEPARATORS = " \t,;"
_LINE = re.compile(rf"(?P<name>.*)[{_SEPARATORS}](?P<label>[^{_SEPARATORS}]+)")
_SPELLINGS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
_FORM = "A line is a path and a whole number, such as `cats/1.jpg 0`."


def read_list(listing: Path, source: Path) -> list[Labelled]:
    """The pictures that are listed, all of which are there."""
    pictures, litter, root = [], 0, os.path.abspath(source)
    for index, (number, line) in enumerate(_lines(listing)):
        where = f"{listing}, line {number:,}"
        match = _LINE.fullmatch(line)
        name, label = map(_unquoted, match.groups() if match else (line, ""))
        if index == 0 and _is_header(name, label, line, source):
            continue
        # A spreadsheet or pandas may write a whole number as 3.0.
        label = re.sub(r"\.0+$", "", label)
        if not re.fullmatch("[0-9]+", label):
            raise DataError(f"{where}: {line[:200]!r} doesn't end in a label.\n{_FORM}")
        if len(label) > 20 or int(label) >= MOST_CLASSES:
            raise DataError(
                f"{where}: the label {label[:20]} is outside 0 to {MOST_CLASSES - 1:,}.\n"
                "Number the classes from 0."
            )
        if _lists_litter(name):
            litter += 1
            continue
        if not (path := _locate(name, source)):
            raise DataError(
                f"{where}: {name!r} is missing from {source}.\nPaths start from SRC: check it, or "
                "take the line out."
            )
        if not os.path.abspath(path).startswith(os.path.join(root, "")):
            raise DataError(f"{where}: {name!r} is outside {source}.\nName a SRC that holds it.")
        pictures.append(Labelled(path, int(label)))
    if not pictures:
        raise DataError(f"{listing} lists no pictures.\n{_FORM}")
    if litter:
        note(f"Passed over listed files such as .DS_Store and Thumbs.db, {litter:,} in all.")
    return pictures


def _lines(listing: Path) -> Iterator[tuple[int, str]]:
    if listing.is_file() and listing.stat().st_size:
        checked_start(listing)
    with listing.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
            if "\ufffd" in line or "\0" in line:
                raise DataError(
                    f"{listing}, line {number:,}, is not UTF-8 text.\nSave the list as UTF-8."
                )
            if len(line) > _LONGEST_LINE:
                raise DataError(
                    f"{listing}, line {number:,}, is longer than {_LONGEST_LINE:,} characters.\n"
                    f"{_FORM}"
                )
            # Lists that were joined with cat have a BOM where each began.
            if line := line.lstrip("\ufeff").strip().rstrip(_SEPARATORS):
                yield number, line


def _unquoted(field: str) -> str:
    field = field.strip().rstrip(_SEPARATORS)
    quoted = len(field) > 1 and field[0] == field[-1] == '"'
    return field[1:-1].replace('""', '"') if quoted else field


def _is_header(name: str, label: str, line: str, source: Path) -> bool:
    """A first line that names a picture is a record with a bad label, and must not be dropped."""
    return not (
        re.fullmatch(r"[-+]?[0-9.]+", label)
        or any(map(has_picture_suffix, re.split(f'["{_SEPARATORS}]', line)))
        or _locate(name, source)
    )


def _lists_litter(name: str) -> bool:
    """Other hidden files count, since somebody chose to list them."""
    last = re.split(r"[/\\]", name)[-1]
    return last.startswith("._") or last == ".DS_Store" or (is_litter(last) and last[0] != ".")


def _locate(name: str, source: Path) -> str | None:
    """A list from Windows has backslashes, and macOS may have spelt accents another way."""
    for written in dict.fromkeys([name, name.replace("\\", "/")]):
        for spelling in (written, *(unicodedata.normalize(form, written) for form in _SPELLINGS)):
            path = os.path.join(source, os.fsdecode(spelling.encode()))
            if os.path.isfile(path):
                return path
    return None
