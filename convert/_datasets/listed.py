"""`convert_jpeg`: converts the pictures in a list to shuffled shards."""

import os
import random
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from .._errors import DataError
from .._format import Shape, check_shape
from .._output import (
    Conversion,
    LabelledPath,
    Shard,
    ShardPlan,
    numbered_shards,
    shuffled,
    write_pictures,
)
from .._system import NOT_IN_NAMES, NOT_IN_NAMES_TEXT
from .lists import read_list


def convert_jpeg(
    source: Path,
    listing: Path,
    out: Path,
    *,
    prefix: str,
    shape: Shape,
    shards: int,
    seed: int,
    delete: bool,
    force: bool = False,
) -> list[Shard]:
    check_shape(shape, "HEIGHT and WIDTH can't be used")
    _check_prefix(prefix)
    listed = read_list(listing, source)

    def plan_shards(damaged: Collection[str]) -> ShardPlan:
        sound = [picture for picture in listed if picture.path not in damaged]
        planned = numbered_shards(prefix, "data", len(sound), shape, shards)
        return planned, shuffled(sound, random.Random(seed))

    conversion = Conversion(
        out=out,
        prefix=f"{prefix}_data",
        pattern=rf"{re.escape(prefix)}_(data|label)_\d+\.bin",
        force=force,
        data_set=str(source.resolve()),
        pictures=listed,
        deletes_sources=delete,
    )
    with conversion.staged() as folder:
        conversion.shards, conversion.pictures = write_pictures(folder, plan_shards)
        conversion.keeps_classes_file = _holds_only_own_output(out)
    if delete:
        _delete(conversion.pictures)
    return list(conversion.shards)


def _check_prefix(prefix: str) -> None:
    if prefix[:1] in "." or set(prefix) & set(NOT_IN_NAMES) or len(os.fsencode(prefix)) > 200:
        raise DataError(
            f"The prefix {prefix!r} can't start a file's name.\nGive one such as train, of up to "
            f"200 bytes, without {NOT_IN_NAMES_TEXT} or a leading dot."
        )


def _holds_only_own_output(out: Path) -> bool:
    """Whether a `classes.txt` there can only have been written for this converter's output."""
    names = os.listdir(out) if out.is_dir() else []
    matches = [re.fullmatch(r".+_(image|data)(_\d+)?\.bin", name) for name in names]
    return {match[1] for match in matches if match} == {"data"}


def _delete(pictures: Sequence[LabelledPath]) -> None:
    failures = []
    for path, _ in pictures:
        try:
            Path(path).unlink(missing_ok=True)
        except OSError as error:
            failures.append(f"{path}: {error.strerror}")
    if failures:
        raise DataError(
            f"The output is whole, but {len(failures):,} of its sources can't be deleted, such as "
            f"{failures[0]}.\nDelete them by hand, and don't convert this list again."
        )
