"""What stands in a file's place when a download or a checkout went wrong."""

import re
from collections.abc import Collection
from pathlib import Path

START_BYTES = 512
FETCH_AGAIN = "The download was probably cut short or damaged: fetch it again."

_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body|title|h1)", re.I)
_LFS_POINTER = b"version https://git-lfs"


class DataError(ValueError):
    """A data file is missing, cut short or not what it should be."""


class DamagedPictureError(DataError):
    """A picture that can't be shown, as opposed to a sound one that is past a limit."""


def refuse_stand_in(name: Path | str, start: bytes) -> None:
    """Raises if a file's first bytes show that the data never arrived."""
    if not start:
        raise DataError(f"{name} is empty.\nA download or a copy probably failed: fetch it again.")
    if _WEB_PAGE.match(start):
        raise DataError(
            f"{name} is an HTML page, not data.\nThe server probably answered with an error or a "
            "login form: check the address, and fetch it again."
        )
    if start.startswith(_LFS_POINTER):
        raise DataError(
            f"{name} is a Git LFS pointer, not the data that it points to.\n"
            "Run `git lfs pull` in its repository."
        )


def tolerate_damage(errors: Collection[DamagedPictureError], pictures: int) -> list[str]:
    """Gives a note for each damaged picture to leave out, unless there are too many for that.

    Published data sets have the odd one. More mean that a download or a copy went wrong.
    """
    causes = sorted(str(error).rpartition("\n")[0] or str(error) for error in errors)
    if len(causes) == pictures or (len(causes) > 1 and 100 * len(causes) > pictures):
        listed = "".join(f"  {cause}\n" for cause in causes)
        mends = sorted({str(error).rpartition("\n")[2] for error in errors if "\n" in str(error)})
        raise DataError(
            f"Too many pictures are damaged to leave them out, {len(causes):,} of {pictures:,}:\n"
            + listed
            + "\n".join(mends)
        )
    return [f"Left out a damaged picture: {cause}" for cause in causes]


def checked_start(path: Path) -> bytes:
    """The first bytes of a file that is there, and is no stand-in."""
    file_size(path)
    with path.open("rb") as file:
        start = file.read(START_BYTES)
    refuse_stand_in(path, start)
    return start


def file_size(path: Path) -> int:
    if not path.is_file():
        raise DataError(f"{path} is {'not a file' if path.exists() else 'missing'}.")
    return path.stat().st_size
