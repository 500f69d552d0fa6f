"""Turns tracebacks into stacks of the lines that a user would look for."""

import linecache
import os
import sysconfig
import traceback
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path, PurePath

from .._report import WRAPPER_FILES, Frame, Stack, without_repeats

Place = tuple[str, int, str]
"""A file, a line and a function."""

_LONGEST_TEXT = 200
# A layer's line in one of these says nothing that its scope and its operation don't.
_FRAMEWORKS = {"jax", "jaxlib", "flax", "equinox", "optax", "haiku", "keras", "numpy"}
_PROFILER = Path(__file__).parents[1]
_PYTHON = Path(sysconfig.get_path("stdlib"))
_SCRIPTS = Path(sysconfig.get_path("scripts"))

own_packages = {"shoehorn"}
"""Installed packages that count as the user's: the one that runs with `-m`, and our networks."""


def stack_of(places: Iterable[Place]) -> Stack:
    """The frames that are worth showing. Both they and `places` have the outermost first."""
    frames = [frame for place in places if (frame := _frame(*place))]
    # A library's frames matter only below the user's last, where they say what it does there.
    last = max((number for number, frame in enumerate(frames) if frame.is_own), default=0)
    return without_repeats([f for number, f in enumerate(frames) if f.is_own or number >= last])


def without_ours(places: Iterable[Place]) -> list[Place]:
    """Drops the profiler's frames, since a fitted program is compiled from deep inside `fit`."""
    return [place for place in places if not place[0].startswith(f"{_PROFILER}{os.sep}")]


def wrapper_frame() -> Frame | None:
    """The frame of a wrapper such as `nnx.jit`, if one lies between the user's line and this
    call."""
    for frame, line in traceback.walk_stack(None):
        path = frame.f_code.co_filename.replace(os.sep, "/")
        if any(part in path for part in WRAPPER_FILES) and not is_own_file(path):
            return Frame(path, line, frame.f_code.co_qualname, "", False)
        if is_own_file(path):
            break
    return None


@lru_cache(1 << 16)
def _frame(path: str, line: int, function: str) -> Frame | None:
    is_own = is_own_file(path)
    if is_own is None:
        return None
    text = linecache.getline(path, line).strip()[:_LONGEST_TEXT] if is_own else ""
    whole = path if path.startswith("<") else os.path.abspath(path).replace(os.sep, "/")
    return Frame(whole, line, function, text, is_own)


@lru_cache(4096)
def is_own_file(file: str) -> bool | None:
    """True for the user's file, False for a library's, and None for one that is never shown."""
    path = PurePath(file)
    if file.startswith("<frozen") or path.is_relative_to(_PROFILER):
        return None
    for folder, package in zip(path.parts, path.parts[1:], strict=False):
        if folder in ("site-packages", "dist-packages"):
            return None if package in _FRAMEWORKS else package.removesuffix(".py") in own_packages
    # On Windows, a command is an archive with its script inside.
    script = path.parent if path.parent.suffix == ".exe" else path
    return None if path.is_relative_to(_PYTHON) else script.parent != _SCRIPTS
