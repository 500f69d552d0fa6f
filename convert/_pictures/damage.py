"""Damaged pictures: a few are left out with a note, and more are an error."""

from collections.abc import Collection

from .._errors import DataError
from .._terminal import note


class DamagedPictureError(DataError):
    """A picture can't be decoded. A sound one that is past a limit raises a plain `DataError`."""


def check_damage_is_rare(errors: Collection[DamagedPictureError], pictures: int) -> None:
    """Raises if too many of the pictures are damaged to leave them out.

    Published data sets have the odd one. More mean that a download or a copy went wrong.
    """
    causes = _causes(errors)
    if len(causes) == pictures or (len(causes) > 1 and 100 * len(causes) > pictures):
        listed = "".join(f"  {cause}\n" for cause in causes)
        advice = sorted({str(error).rpartition("\n")[2] for error in errors if "\n" in str(error)})
        raise DataError(
            f"Too many pictures are damaged to leave them out, {len(causes):,} of {pictures:,}:\n"
            + listed
            + "\n".join(advice)
        )


def note_left_out(errors: Collection[DamagedPictureError]) -> None:
    for cause in _causes(errors):
        note(f"Left out a damaged picture: {cause}")


def _causes(errors: Collection[DamagedPictureError]) -> list[str]:
    """The messages without their last lines, which say what to do."""
    return sorted(str(error).rpartition("\n")[0] or str(error) for error in errors)
