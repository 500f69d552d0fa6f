"""Listed pictures to shuffled shards."""

import os
import random
import re
from collections.abc import Sequence
from pathlib import Path

from ._classes import CLASSES_PATTERN, set_classes_aside
from ._container import check_shape
from ._damage import DataError
from ._decoding import Labelled, shuffled, write_pictures
from ._lists import read_list
from ._output import Shape, Shard, cut
from ._staging import staged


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
) -> list[Shard]:
    check_shape(shape, "HEIGHT and WIDTH can't be used")
    _check_prefix(prefix, out)
    pictures = shuffled(read_list(listing, source), random.Random(seed))
    written = cut(prefix, "data", len(pictures), shape, shards)
    stale = rf"{re.escape(prefix)}_(data|label)_\d+\.bin"
    foreign = not _holds_only_lists(out)
    with staged(out, stale=f"{stale}|{CLASSES_PATTERN}" if foreign else stale) as folder:
        write_pictures(folder, written, pictures)
        if foreign:
            set_classes_aside(out, folder)
    if delete:
        _delete(pictures)
    return written


def _check_prefix(prefix: str, out: Path) -> None:
    if not re.fullmatch(r"[^./][^/]*", prefix) or len(os.fsencode(prefix)) > 200:
        raise DataError(
            f"The prefix {prefix!r} can't start a file's name.\nGive one such as train, of up to "
            "200 bytes, without a slash or a leading dot."
        )
    if (other := out / f"{prefix}_image_0.bin").exists():
        raise DataError(
            f"The prefix {prefix} would replace the labels of {other}.\nGive another prefix."
        )


def _holds_only_lists(out: Path) -> bool:
    """Whether a `classes.txt` there can only have been written for this converter's output."""
    names = os.listdir(out) if out.is_dir() else []
    words = {m[1] for name in names if (m := re.fullmatch(r".+_(image|data)(_\d+)?\.bin", name))}
    return words == {"data"}


def _delete(pictures: Sequence[Labelled]) -> None:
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
