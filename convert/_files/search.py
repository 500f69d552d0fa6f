"""Looks through folders as people have them."""

import os
from collections.abc import Iterator
from pathlib import Path

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}


def is_litter(name: str) -> bool:
    """Hidden files, and what file managers leave behind."""
    return (name.startswith(".") and name not in (".", "..")) or name.casefold() in _LITTER


def visible_entries(folder: Path) -> list[Path]:
    # By name, since Windows' paths sort without regard to case.
    return [folder / name for name in sorted(os.listdir(folder)) if not is_litter(name)]


def files_by_depth(folder: Path, depth: int) -> Iterator[list[Path]]:
    """The files in a folder, then those in its folders, and so on."""
    paths = visible_entries(folder)
    for below in range(depth, -1, -1):
        yield [path for path in paths if os.path.isfile(path)]
        folders = [path for path in paths if below and os.path.isdir(path)]
        paths = [
            path for each in folders if os.access(each, os.R_OK) for path in visible_entries(each)
        ]
