"""Finds CIFAR's files in a folder, below it or in an archive, and opens them where they are."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .._errors import DataError
from .._files import Member, files_by_depth, open_archive, plain_member
from . import class_names


class Edition(NamedTuple):
    """The files and the record format of CIFAR-10's or CIFAR-100's binary edition."""

    number: int
    train: Sequence[str]
    test: str
    label_ranges: Sequence[int]
    """How many values each label byte at a record's start can take. The last label is kept."""
    classes: Sequence[str]
    names_file: str | None
    other_editions: str
    """A pattern for the files of the Python and Matlab editions."""

    @property
    def title(self) -> str:
        return f"CIFAR-{self.number}"

    @property
    def archive(self) -> str:
        return f"cifar-{self.number}-binary.tar.gz"

    @property
    def batches(self) -> list[str]:
        return [*self.train, self.test]

    @property
    def record_bytes(self) -> int:
        return len(self.label_ranges) + 3 * 32 * 32

    @property
    def other_cifar(self) -> "Edition":
        return CIFAR100 if self is CIFAR10 else CIFAR10


CIFAR10 = Edition(
    number=10,
    train=[f"data_batch_{number}.bin" for number in range(1, 6)],
    test="test_batch.bin",
    label_ranges=[10],
    classes=class_names.CIFAR10,
    names_file=None,
    other_editions=r"(data_batch_\d|test_batch)(\.mat)?|cifar-10-(python|matlab)\.tar(\.gz)?",
)
CIFAR100 = Edition(
    number=100,
    train=["train.bin"],
    test="test.bin",
    label_ranges=[20, 100],
    classes=class_names.CIFAR100,
    names_file="fine_label_names.txt",
    other_editions=r"(train|test|meta)(\.mat)?|cifar-100-(python|matlab)\.tar(\.gz)?",
)


class Source(NamedTuple):
    members: dict[str, Member]
    """By name, in the order in which they are quickest to read."""
    files: list[Path]
    """The batches, or their archive."""
    is_archive: bool


@contextmanager
def open_source(source: Path, edition: Edition) -> Iterator[Source]:
    """Opens all of the edition's batches, and its file of class names if the source has one."""
    found = source if source.is_file() else _find(source, edition)
    wanted = [*edition.batches, *filter(None, [edition.names_file])]
    if found.is_dir():
        members = {name: plain_member(found / name) for name in wanted if (found / name).is_file()}
        _check_complete(members, edition, lambda name: f"{found / name}")
        yield Source(members, [found / name for name in edition.batches], False)
        return
    with open_archive(found, wanted) as (members, names):
        if not members.keys() & edition.batches:
            raise _not_found_error(found, edition, names)
        _check_complete(members, edition, lambda name: f"{name} in {found}")
        yield Source(members, [found], True)


def _find(source: Path, edition: Edition) -> Path:
    """The folder of the batches, or failing that their archive."""
    seen: list[Path] = []
    for files in files_by_depth(source, 2):
        seen += files
        folders = sorted({path.parent for path in files if path.name in edition.batches})
        if len(folders) > 1:
            raise DataError(
                f"{folders[0]} and {folders[1]} both have files of {edition.title}.\nName one."
            )
        if folders:
            return folders[0]
    for path in seen:
        if re.fullmatch(rf"cifar-{edition.number}-binary\.(tar|tar\.gz|tgz)", path.name):
            return path
    raise _not_found_error(source, edition, (path.name for path in seen))


def _check_complete(
    members: dict[str, Member], edition: Edition, place: Callable[[str], str]
) -> None:
    for name in edition.batches:
        if name not in members:
            raise DataError(
                f"{place(name)} is missing.\nThe download or its unpacking was probably cut "
                f"short: fetch {edition.archive} again."
            )


def _not_found_error(source: Path, edition: Edition, found: Iterable[str]) -> DataError:
    names, other_cifar = set(found), edition.other_cifar
    fetch = f"{edition.archive}, which `shoehorn download cifar{edition.number} DIR` fetches"
    if others := sorted(name for name in names if re.fullmatch(edition.other_editions, name)):
        kind = "Matlab" if "mat" in others[0] else "Python"
        return DataError(
            f"{source} holds the {kind} edition of {edition.title} ({others[0]}), and only the "
            f"binary edition is read.\nConvert {fetch}."
        )
    if names & {*other_cifar.batches, other_cifar.archive}:
        return DataError(
            f"{source} holds {other_cifar.title}, not {edition.title}.\n"
            f"Run convert_cifar{other_cifar.number} on it."
        )
    return DataError(
        f"{edition.train[0]} is missing from {source}, and so is the rest of {edition.title}.\n"
        f"Name the folder that holds it, or {fetch}."
    )
