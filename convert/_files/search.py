"""Lists folders, without hidden files and those that file managers leave behind."""

import os
from collections.abc import Iterator
from pathlib import Path

_JUNK = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}


def is_junk(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name.casefold() in _JUNK


def visible_entries(folder: Path) -> list[Path]:
    # Sorted by name, since Windows' paths sort without regard to case.
    return [folder / name for name in sorted(os.listdir(folder)) if not is_junk(name)]


def files_by_depth(folder: Path, depth: int) -> Iterator[list[Path]]:
    """The files in a folder, then those in its folders, and so on."""
    paths = visible_entries(folder)
    for below in range(depth, -1, -1):
        yield [path for path in paths if os.path.isfile(path)]
        folders = [path for path in paths if below and os.path.isdir(path)]
        paths = []
        for subfolder in folders:
            if os.access(subfolder, os.R_OK):
                paths += visible_entries(subfolder)
