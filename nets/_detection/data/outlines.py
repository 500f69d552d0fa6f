"""Decodes every picture once before any work starts, for its size and to find damage."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from shoehorn.convert._pictures import (
    DamagedPictureError,
    Outline,
    check_picture,
    outline_in_header,
)

_Checked = tuple[Outline, DamagedPictureError | None]


def read_outlines(paths: Sequence[Path]) -> list[_Checked]:
    """Each picture's size and orientation, and its error if it is damaged.

    A picture whose header is damaged too has the size 0x0.
    """
    with ThreadPoolExecutor() as threads:
        checked = threads.map(_check, paths)
        return list(tqdm(checked, "check", len(paths), leave=False, disable=None, delay=1))


def _check(path: Path) -> _Checked:
    try:
        return check_picture(path), None
    except DamagedPictureError as error:
        # The error's own traceback would keep the picture's pixels alive.
        return outline_in_header(path) or Outline(0, 0, 1), DamagedPictureError(str(error))
