"""Puts a command's files in place together, or not at all.

Files are written in a hidden folder inside their destination. While they change places with the
earlier ones, that folder is called `.shoehorn-replacing`, and the readers refuse everything beside
it. It keeps the earlier files, so the next command to write there can put them back after a kill.
"""

import errno
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .. import _system
from .._errors import DataError
from .._system import locked, move

_UNFINISHED = ".shoehorn-unfinished-"
_REPLACING = ".shoehorn-replacing"
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def staged(
    folder: Path, *, sync: bool = True, prepare: Callable[[Path], Collection[str]] = lambda _: ()
) -> Iterator[Path]:
    """Yields a folder to write in, whose files move to `folder` if the block succeeds.

    `prepare` runs just before the move, with `folder` locked. It may raise or add files, and
    returns the names of earlier files to remove. With `sync`, the new files are on the disk before
    any earlier one is touched, and in place there when the block ends.
    """
    try:
        with _created_folder(folder, sync), _work_folder(folder) as work:
            yield work / "new"
            with locked(folder):
                _roll_back(folder)
                stale = prepare(work / "new")
                if sync:
                    _system.sync(*(work / "new").iterdir())
                _replace(folder, work, stale, sync)
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        raise DataError(
            f"{folder} can't take the output: {error.strerror}.\n"
            "Make room, or name a place on another disk. Earlier output is as it was."
        ) from None


def write_file(path: Path, content: bytes) -> None:
    with staged(path.parent) as folder:
        (folder / path.name).write_bytes(content)


@contextmanager
def resumable(path: Path, part_name: str) -> Iterator[Path]:
    """Yields a partial file, which becomes `path` if the block succeeds, and else is kept."""
    part = path.with_name(part_name)
    with _created_folder(path.parent, True), ExitStack() as held:
        part.open("ab").close()
        try:
            held.enter_context(locked(part, wait=False))
        except BlockingIOError:
            raise DataError(f"Another command is fetching {path}.\nWait for it.") from None
        try:
            yield part
        except BaseException:
            if not part.stat().st_size:
                part.unlink()
            raise
        _system.sync(part)
        move(part, path)
        _system.sync(path.parent)


def refuse_half_replaced(folder: Path) -> None:
    if (folder / _REPLACING).exists():
        raise DataError(
            f"A conversion into {folder} was stopped while it put its files in place, so they may "
            "not go together.\nRun it again."
        )


@contextmanager
def _created_folder(folder: Path, sync: bool) -> Iterator[None]:
    """Creates the folder and its missing parents, and removes them again if the block fails."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for path in missing:
                path.rmdir()
        raise
    if sync:
        _system.sync(*(path.parent for path in missing))


@contextmanager
def _work_folder(folder: Path) -> Iterator[Path]:
    """Yields a hidden, locked folder inside `folder`, after cleaning up after killed commands.

    A running command holds the lock on its work folder, so an unlocked one can be removed.
    """
    work = _new_work_path(folder)
    with ExitStack() as held:
        with locked(folder):
            _roll_back(folder)
            for left in folder.glob(f"{_UNFINISHED}*"):
                with suppress(OSError), locked(left, wait=False):
                    _remove(left)
            try:
                work.mkdir()
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(folder)) from None
            held.enter_context(locked(work))
        held.callback(_remove, work)
        (work / "new").mkdir()
        yield work


def _replace(folder: Path, work: Path, stale: Collection[str], sync: bool) -> None:
    """Swaps the new files in, and removes the `stale` ones, in a way that `_roll_back` can undo."""
    new = set(os.listdir(work / "new"))
    old = new.union(stale).intersection(os.listdir(folder))
    for name in old:
        if (folder / name).is_dir():
            raise DataError(f"{folder / name} is a folder, where a file belongs.\nMove it away.")

    def sync_if_asked(*paths: Path) -> None:
        if sync:
            _system.sync(*paths)

    # A single rename is atomic by itself.
    if len(new) == len(new | old) == 1:
        _move_all(new, work / "new", folder)
        sync_if_asked(folder)
        return
    (work / "old").mkdir()
    (work / "names").write_bytes(b"/".join(map(os.fsencode, new)))
    sync_if_asked(work / "names", work / "new", work)
    replacing = move(work, folder / _REPLACING)
    try:
        sync_if_asked(folder)
        _move_all(old, folder, replacing / "old")
        _move_all(new, replacing / "new", folder)
        sync_if_asked(folder)
        move(replacing, work)
    finally:
        _roll_back(folder)
    sync_if_asked(folder)


def _roll_back(folder: Path) -> None:
    """Undoes a replacement that didn't finish. If it is killed itself, it can be run again."""
    replacing = folder / _REPLACING
    if not replacing.exists():
        return
    names = set(os.fsdecode((replacing / "names").read_bytes()).split("/"))
    arrived = (names - set(os.listdir(replacing / "new"))) & set(os.listdir(folder))
    _move_all(arrived, folder, replacing / "new")
    # A file that was deleted by hand since the kill must not pass for an arrival on the next try.
    for name in names - set(os.listdir(replacing / "new")):
        (replacing / "new" / name).touch()
    _move_all(set(os.listdir(replacing / "old")), replacing / "old", folder)
    _system.sync(folder)
    _remove(move(replacing, _new_work_path(folder)))


def _move_all(names: set[str], source: Path, target: Path) -> None:
    for name in sorted(names):
        move(source / name, target / name)


def _new_work_path(folder: Path) -> Path:
    return folder / f"{_UNFINISHED}{os.urandom(8).hex()}"


def _remove(work: Path) -> None:
    """As `shutil.rmtree`, whose import would add to every converter's start."""
    if work.is_dir() and not work.is_symlink():
        for path in work.iterdir():
            _remove(path)
        work.rmdir()
    else:
        work.unlink(missing_ok=True)
