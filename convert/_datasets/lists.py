"""Reads a list of pictures: a relative path and a label on each line, or a table with a header."""

import os
import re
import unicodedata
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from .._errors import DataError
from .._files import is_junk, read_start
from .._format import MOST_CLASSES
from .._output import LabelledPath
from .._pictures import has_picture_suffix
from .._terminal import note
from .columns import is_label_column, read_columns, split_header

_LONGEST_LINE = 8192
_MOST_HEADING_LINES = 10
_SEPARATORS = " \t,;"
_LINE = re.compile(rf"(?P<name>.*)[{_SEPARATORS}](?P<label>[^{_SEPARATORS}]+)")
_SPELLINGS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
_FORMAT_ADVICE = "A line is a path and a whole number, such as `cats/1.jpg 0`."


def read_list(listing: Path, source: Path) -> list[LabelledPath]:
    """The listed pictures with their labels. Raises if one is missing, or lies outside `source`."""
    pictures, junk, root = [], 0, os.path.abspath(source)
    for number, name, label in _records(listing, source):
        where = f"{listing}, line {number:,}"
        # A spreadsheet or pandas may write a whole number as 3.0.
        label = re.sub(r"\.0+$", "", label)
        if not re.fullmatch("[0-9]+", label):
            found = f"the label {label[:200]!r}" if label else "no label"
            raise DataError(f"{where}: {name[:200]!r} has {found}.\n{_FORMAT_ADVICE}")
        if len(label) > 20 or int(label) >= MOST_CLASSES:
            raise DataError(
                f"{where}: the label {label[:20]} is outside 0 to {MOST_CLASSES - 1:,}.\n"
                "Number the classes from 0."
            )
        if _is_listed_junk(name):
            junk += 1
            continue
        if not (path := _locate(name, source)):
            raise DataError(
                f"{where}: {name!r} is missing from {source}.\nPaths start from SRC: check it, or "
                "take the line out."
            )
        if not os.path.abspath(path).startswith(os.path.join(root, "")):
            raise DataError(f"{where}: {name!r} is outside {source}.\nName a SRC that holds it.")
        pictures.append(LabelledPath(path, int(label)))
    if not pictures:
        raise DataError(f"{listing} lists no pictures.\n{_FORMAT_ADVICE}")
    if junk:
        note(f"Passed over listed files such as .DS_Store and Thumbs.db, {junk:,} in all.")
    return pictures


def _records(listing: Path, source: Path) -> Iterator[tuple[int, str, str]]:
    """Each record's line number, path and label, as written."""
    lines = _lines(listing)
    start = list(islice(lines, _MOST_HEADING_LINES + 1))
    heading = _count_heading_lines([line for _, line in start[:_MOST_HEADING_LINES]], source)
    rows = start[heading:]
    if heading and rows:
        header = start[heading - 1]
        delimiter, names = split_header(header[1])
        # People put a header such as `file name, class` above lines that aren't split as it is.
        is_table = delimiter != " " and len(names) > 2
        if is_table or not _locate(_split(rows[0][1])[0], source):
            locate = partial(_locate, source=source)
            yield from read_columns(listing, header, chain(rows, lines), locate)
            return
    for number, line in chain(rows, lines):
        yield number, *_split(line)


def _count_heading_lines(lines: list[str], source: Path) -> int:
    """How many lines come before the first record: a header, and any title above it."""
    for index, line in enumerate(lines):
        if _names_picture(line, source):
            break
        _, names = split_header(line)
        following = lines[index + 1 : index + 2]
        if any(map(is_label_column, names)) and all(
            _names_picture(text, source) for text in following
        ):
            return index + 1
    if not lines or _names_picture(lines[0], source):
        return 0
    return 0 if re.fullmatch(r"[-+]?[0-9.]+", _split(lines[0])[1]) else 1


def _names_picture(line: str, source: Path) -> bool:
    """Whether a line names a picture, and so is a record and no header, even with a bad label."""
    fields = [_split(line)[0], *re.split(f'["{_SEPARATORS}]', line)]
    return any(has_picture_suffix(field) or _locate(field, source) for field in fields)


def _split(line: str) -> tuple[str, str]:
    """A line's path and label. The label is the last field, since a path may have spaces."""
    line = line.strip().strip(_SEPARATORS)
    match = _LINE.fullmatch(line)
    return (_unquoted(match["name"]), _unquoted(match["label"])) if match else (line, "")


def _lines(listing: Path) -> Iterator[tuple[int, str]]:
    if listing.is_file() and listing.stat().st_size:
        read_start(listing)
    with listing.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
            if "\ufffd" in line or "\0" in line:
                raise DataError(
                    f"{listing}, line {number:,}, is not UTF-8 text.\nSave the list as UTF-8."
                )
            if len(line) > _LONGEST_LINE:
                raise DataError(
                    f"{listing}, line {number:,}, is longer than {_LONGEST_LINE:,} characters.\n"
                    f"{_FORMAT_ADVICE}"
                )
            # Lists that were joined with cat have a BOM where each began.
            line = line.lstrip("\ufeff").rstrip(" \n")
            if line.strip().strip(_SEPARATORS):
                yield number, line


def _unquoted(field: str) -> str:
    field = field.strip().rstrip(_SEPARATORS)
    quoted = len(field) > 1 and field[0] == field[-1] == '"'
    return field[1:-1].replace('""', '"') if quoted else field


def _is_listed_junk(name: str) -> bool:
    """Whether a listed file is a file manager's. Other hidden files were listed on purpose."""
    last = re.split(r"[/\\]", name)[-1]
    return last.startswith("._") or last == ".DS_Store" or (is_junk(last) and last[0] != ".")


def _locate(name: str, source: Path) -> str | None:
    """The path of a listed file, or None if it is missing.

    A list from Windows has backslashes, and macOS may have spelt accents another way.
    """
    for written in dict.fromkeys([name, name.replace("\\", "/")]):
        for spelling in (written, *(unicodedata.normalize(form, written) for form in _SPELLINGS)):
            path = os.path.join(source, os.fsdecode(spelling.encode()))
            if os.path.isfile(path):
                return path
    return None
