"""Scores a trained detector on a split of a Pascal VOC folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoehorn.convert import DataError

from .._checkpoint import Checkpoint, Settings
from .._memory import Memory
from ._feed import Feed
from ._finder import Finder, detector_of
from ._folder import ALL, Folder
from ._precision import scores
from ._splits import holding_out, usual_test_split
from ._voc import Example, fingerprint, read_listed, read_split, undamaged, warn


def evaluate(
    checkpoint: Checkpoint, data: str | None, split: str | None, memory: Memory
) -> dict[str, Any]:
    settings = checkpoint.settings
    if not data and not Path(settings.data).is_dir():
        raise DataError(f"The run's data is no longer in {settings.data}.\nName it with --data.")
    folder = Folder(Path(data or settings.data))
    split, examples = (split, read_split(folder, split)) if split else _usual(folder, settings)
    check_scorable(examples, settings.classes, folder)
    found = Finder(detector_of(settings), Feed(examples, settings), memory).find(checkpoint)
    about = {"steps": len(checkpoint.losses), "split": split}
    return about | scores(examples, found, settings.classes)


def check_scorable(examples: Sequence[Example], classes: Sequence[str], folder: Folder) -> None:
    names = {
        name
        for example in examples
        for name, difficult in zip(example.names, example.difficult, strict=True)
        if not difficult
    }
    if not names.intersection(classes):
        raise DataError(
            f"The images to test on in {folder.root} have no object to find of the run's classes, "
            f"such as {classes[0]}.\nName other data or another split, or hold out more images."
        )
    if unknown := sorted(names.difference(classes)):
        warn(f"No training image has these classes, so they score 0: {', '.join(unknown)}.")


def _usual(folder: Folder, settings: Settings) -> tuple[str | None, list[Example]]:
    """The run's own split, or else the folder's. With neither, it avoids the training images."""
    assert settings.detection
    tested, trained = settings.detection.test_split, settings.detection.train_split
    if split := tested if tested in folder.splits else usual_test_split(folder, trained):
        return split, read_split(folder, split)
    examples = read_listed(folder, split := trained if trained in folder.splits else ALL)
    if settings.validation and fingerprint(examples) == settings.fingerprint:
        return None, holding_out(examples, settings.validation)[1]
    split = usual_test_split(folder) or ALL
    return split, undamaged(examples) if split == trained else read_split(folder, split)
