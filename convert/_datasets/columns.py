"""Reads a list that has a header: finds the columns of the paths and of the labels."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from .._errors import DataError
from .._pictures import has_picture_suffix

# These match names in lower case, without their spaces and punctuation. The best comes first.
_LABEL_NAMES = (r"labels?", r"(label|class|category|target)(e?s)?(id|idx|index|no|num|number)?")
_PATH_NAME = r"(image|img|picture|photo|file)s?(file)?(path|name|id)?|(rel)?path|fname"
_INDEX_NAME = r"|unnamed\d+|id|idx|index|level0|row|no|nr"

Line = tuple[int, str]
"""A line's number and its text."""


def split_header(line: str) -> tuple[str, list[str]]:
    """The delimiter, and the columns' names."""

    def split(text: str, delimiter: str) -> list[str]:
        return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))

    # A spreadsheet pads even a single column with delimiters.
    unpadded = line.rstrip(" \t,;")
    delimiter = max("\t,;", key=lambda candidate: len(split(unpadded, candidate)))
    if len(split(unpadded, delimiter)) > 1:
        return delimiter, split(line, delimiter)
    return " ", split(unpadded.strip(), " ")


def is_label_column(name: str) -> bool:
    return any(_name_matches(name, pattern) for pattern in _LABEL_NAMES)


def read_columns(
    listing: Path, header: Line, lines: Iterator[Line], locate: Callable[[str], str | None]
) -> Iterator[tuple[int, str, str]]:
    """Each row's line number, path and label."""
    delimiter, names = split_header(header[1])
    rows = _rows(listing, lines, delimiter)
    if not (first := next(rows, None)):
        return
    where = f"{listing}, line {header[0]:,}"
    width = len(names)
    paths = [_aligned(first[1], width, column)[column] for column in range(width)]
    path = _path_column(
        names, paths if delimiter == " " else first[1] + [""] * width, locate, where
    )
    label = _label_column(names, _aligned(first[1], width, path), path, where)
    for number, fields in chain([first], rows):
        if len(fields) > width and delimiter != " ":
            raise DataError(
                f"{listing}, line {number:,}, has {len(fields):,} fields, and the header has "
                f"{width:,}.\nName every column, and quote fields that hold {delimiter!r}."
            )
        values = _aligned(fields, width, path)
        yield number, values[path], values[label]


def _aligned(fields: list[str], width: int, path: int) -> list[str]:
    """A value for each column. Surplus fields are the words of a path with spaces."""
    if len(fields) <= width:
        return fields + [""] * (width - len(fields))
    end = path + 1 + len(fields) - width
    return [*fields[:path], " ".join(fields[path:end]), *fields[end:]]


def _rows(listing: Path, lines: Iterator[Line], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """A quoted field may span lines. Strictness keeps a stray quote from swallowing rows."""
    numbers: list[int] = []

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line + "\n"

    try:
        for row in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True):
            fields = [field.strip() for field in row]
            while fields and not fields[-1]:
                fields.pop()
            if fields:
                yield numbers[0], fields
            numbers.clear()
    except csv.Error as error:
        raise DataError(
            f"{listing}, line {numbers[0]:,}, has a stray quote: {error}.\n"
            'Put the whole field in quotes, and write a quote inside it as "".'
        ) from None


def _path_column(
    names: Sequence[str], values: Sequence[str], locate: Callable[[str], str | None], where: str
) -> int:
    """The column of the pictures' paths. Each test narrows the choice, unless no column passes."""
    columns = [column for column, name in enumerate(names) if not is_label_column(name)]
    tests: list[Callable[[int], object]] = [
        lambda column: locate(values[column]),
        lambda column: has_picture_suffix(values[column]),
        lambda column: _name_matches(names[column], _PATH_NAME),
    ]
    for test in tests:
        columns = list(filter(test, columns)) or columns
    # A full path beside a name may be the same picture twice.
    if len(columns) == 1 or len({locate(values[column]) or column for column in columns}) == 1:
        return columns[0]
    raise _ambiguous_column_error(
        where, "pictures", "path", [names[column] for column in columns] or names
    )


def _label_column(names: Sequence[str], values: Sequence[str], path: int, where: str) -> int:
    """The column of the labels: the one named so, or else the only one besides an index.

    It never guesses among several, since a width or a fold would pass for a label unnoticed.
    """
    others = [column for column in range(len(names)) if column != path]
    named = [column for column in others if is_label_column(names[column])]
    # Of `label` and `label_id`, one may have the classes' names.
    named = [column for column in named if re.match(r"[-+]?\d", values[column])] or named
    for pattern in _LABEL_NAMES:
        if columns := [column for column in named if _name_matches(names[column], pattern)]:
            break
    else:
        columns = [column for column in others if not _name_matches(names[column], _INDEX_NAME)]
    if len(columns) == 1:
        return columns[0]
    raise _ambiguous_column_error(
        where, "labels", "label", [names[column] for column in columns] or names
    )


def _ambiguous_column_error(where: str, what: str, word: str, names: Sequence[str]) -> DataError:
    listed = ", ".join(map(repr, names))[:400]
    return DataError(
        f"{where}: the header doesn't say which column has the {what}: {listed}.\n"
        f"Call that one `{word}`, and no other column anything like it."
    )


def _name_matches(name: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, re.sub(r"[\W_]", "", name.casefold())))
