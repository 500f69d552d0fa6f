"""Converts a folder of pictures for each class to a training set and a test set."""

import os
import random
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from .._errors import DataError
from .._files import visible_entries
from .._format import MOST_CLASSES, Shape, check_shape
from .._output import (
    Conversion,
    LabelledPath,
    Shard,
    ShardPlan,
    shuffled,
    single_shard,
    write_pictures,
)
from .._pictures import is_picture
from .._terminal import note

_TEST_FRACTION = 0.2
_TRAIN_NAMES = ("train", "training")
# In order of preference. Beside a validation set, the test set often has no labels.
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")

_Classes = dict[str, list[str]]
"""The paths of each class's pictures, by the class's name. Both are sorted."""


def convert_folders(
    source: Path,
    out: Path,
    *,
    shape: Shape,
    test_fraction: float | None,
    seed: int,
    force: bool = False,
) -> list[Shard]:
    check_shape(shape, "--size can't be used")
    if test_fraction is not None and not 0 <= test_fraction < 1:
        raise DataError(f"--test-fraction is {test_fraction}.\nGive 0 or more, and less than 1.")
    output = out.resolve()
    if existing := _existing_splits(source, output):
        if test_fraction is not None:
            raise DataError(
                f"{source} is split already, into {existing[0].name} and {existing[1].name}.\n"
                f"Leave --test-fraction out, or name {existing[0]} to split that."
            )
        train, test = (_classes(folder, output) for folder in existing)
        if unknown := sorted(test.keys() - train.keys()):
            raise DataError(
                f"{existing[1] / unknown[0]} is a class that {existing[0]} doesn't have.\n"
                "Give both splits the same folder names."
            )
    else:
        train, test = _classes(source, output), {}
    fraction = _TEST_FRACTION if test_fraction is None else test_fraction
    labels = {name: label for label, name in enumerate(train)}

    def plan_shards(damaged: Collection[str]) -> ShardPlan:
        rng = random.Random(seed)
        splits = _without(train, damaged), _without(test, damaged)
        if not existing:
            splits = _split(splits[0], fraction, rng)
        trained, tested = (_labelled(classes, labels, rng) for classes in splits)
        shards = [
            single_shard("images_train", len(trained), shape),
            single_shard("images_test", len(tested), shape),
        ]
        return shards, trained + tested

    conversion = Conversion(
        out=out,
        prefix="images",
        pattern=r"images_(train|test)_(image|label)\.bin",
        force=force,
        data_set=str(source.resolve()),
        pictures=plan_shards(())[1],
        classes=list(labels),
    )
    with conversion.staged() as folder:
        conversion.shards, conversion.pictures = write_pictures(folder, plan_shards)
    return list(conversion.shards)


def _existing_splits(source: Path, out: Path) -> tuple[Path, Path] | None:
    """The training and test folders of a source that is split already, as in `train/cat`."""
    folders = {name.lower(): path for name, path in _folders(source, out).items()}
    if not folders.keys() <= {*_TRAIN_NAMES, *_TEST_NAMES}:
        return None

    def first_with_classes(names: Sequence[str]) -> Path | None:
        for name in names:
            if name in folders and _folders(folders[name], out):
                return folders[name]
        return None

    train, test = first_with_classes(_TRAIN_NAMES), first_with_classes(_TEST_NAMES)
    if not train:
        return None
    if not test:
        raise DataError(
            f"{source} has classes in {train.name}, and no test or val folder with classes.\n"
            f"Name {train}, to have it split."
        )
    for unused in sorted(set(folders.values()) - {train, test}):
        note(f"Passed over {unused}: the test set is {test}.")
    return train, test


def _classes(source: Path, out: Path) -> _Classes:
    folders = _folders(source, out)
    if not 0 < len(folders) <= MOST_CLASSES:
        raise DataError(
            f"{source} has {len(folders):,} folders, and it takes 1 to {MOST_CLASSES:,}.\n"
            "Name a folder with a folder of pictures for each class."
        )
    classes: _Classes = {}
    ignored = [str(path) for path in visible_entries(source) if not path.is_dir()]
    for name, folder in folders.items():
        if name.strip().splitlines() != [name.strip()]:
            raise DataError(f"{str(folder)!r} can't be a line of classes.txt.\nRename it.")
        classes[name] = []
        for path in _files(folder, {out, source.resolve()}):
            (classes[name] if is_picture(path) else ignored).append(str(path))
        if not classes[name]:
            raise DataError(f"{folder} has no pictures.\nAdd some, or move the folder away.")
    if ignored:
        note(
            f"Passed over what is no class's picture, {len(ignored):,} in all, "
            f"such as {ignored[0]}."
        )
    return classes


def _folders(source: Path, out: Path) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for path in _sorted(source):
        # Output that was put inside the source is not a class of the next run.
        if not path.is_dir() or path.resolve() == out or _is_output(path):
            continue
        other = folders.setdefault(_name(path), path)
        if other != path:
            raise DataError(f"{path} and {other} are two spellings of one name.\nMerge them.")
    return folders


def _is_output(folder: Path) -> bool:
    return (folder / "images_train_image.bin").exists()


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yields all files below the folder. It skips the folders in `seen`, so links can't loop."""
    seen.add(folder.resolve())
    for path in _sorted(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _files(path, seen)


def _sorted(folder: Path) -> list[Path]:
    return sorted(visible_entries(folder), key=_name)


def _name(path: Path) -> str:
    """The file's name, the same in every locale and however the file system spells accents."""
    return unicodedata.normalize("NFC", os.fsencode(path.name).decode(errors="replace"))


def _without(classes: _Classes, damaged: Collection[str]) -> _Classes:
    """Drops the damaged pictures. An emptied class stays, so that the others keep their labels."""
    kept = {}
    for name, paths in classes.items():
        kept[name] = [path for path in paths if path not in damaged]
    return kept


def _split(classes: _Classes, fraction: float, rng: random.Random) -> tuple[_Classes, _Classes]:
    """A stratified split. Unless `fraction` is 0, a class of two pictures is in both sets."""
    train, test = {}, {}
    for name, paths in classes.items():
        share = int(len(paths) * fraction + 0.5)
        least, most = int(fraction > 0), len(paths) - 1
        count = min(max(share, least), most)
        drawn = shuffled(paths, rng)
        test[name], train[name] = drawn[:count], drawn[count:]
    return train, test


def _labelled(
    classes: Mapping[str, Sequence[str]], labels: Mapping[str, int], rng: random.Random
) -> list[LabelledPath]:
    pictures = [
        LabelledPath(path, labels[name]) for name, paths in classes.items() for path in paths
    ]
    return shuffled(pictures, rng)
