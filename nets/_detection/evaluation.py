"""Scores a trained detector on a split of a Pascal VOC folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoehorn.convert import DataError

from .._training import Checkpoint, MemoryOptions, Settings
from .data import (
    ALL,
    Example,
    ImageLoader,
    VocFolder,
    default_test_split,
    fingerprint,
    holding_out,
    read_listed,
    read_split,
    undamaged,
    warn,
)
from .inference import DetectionPredictor, detector_of
from .metrics import detector_scores


def evaluate_detector(
    checkpoint: Checkpoint, data: str | None, split: str | None, memory: MemoryOptions
) -> dict[str, Any]:
    settings = checkpoint.settings
    if not data and not Path(settings.data).is_dir():
        raise DataError(f"The run's data is no longer in {settings.data}.\nName it with --data.")
    folder = VocFolder(Path(data or settings.data))
    if split:
        examples = read_split(folder, split)
    else:
        split, examples = default_test_examples(folder, settings)
    check_scorable(examples, settings.classes, folder)
    predictor = DetectionPredictor(detector_of(settings), ImageLoader(examples, settings), memory)
    found = predictor.find(checkpoint)
    about = {"steps": len(checkpoint.losses), "split": split}
    return about | detector_scores(examples, found, settings.classes)


def check_scorable(examples: Sequence[Example], classes: Sequence[str], folder: VocFolder) -> None:
    """Raises if the images have no object of these classes, and warns of any other classes."""
    names = {name for example in examples for name in example.scored_names()}
    if not names.intersection(classes):
        raise DataError(
            f"The images to test on in {folder.root} have no object to find of the run's classes, "
            f"such as {classes[0]}.\nName other data or another split, or hold out more images."
        )
    if unknown := sorted(names.difference(classes)):
        warn(f"No training image has these classes, so they score 0: {', '.join(unknown)}.")


def default_test_examples(
    folder: VocFolder, settings: Settings
) -> tuple[str | None, list[Example]]:
    """The split to test on when none is named, and its images. Held-out images have no split.

    It is the run's test split, or else the folder's, or else the images that the run held out. Only
    a folder with none of those is tested on whatever it has.
    """
    assert settings.detection
    tested, trained = settings.detection.test_split, settings.detection.train_split
    split = tested if tested in folder.splits else default_test_split(folder, trained)
    if split:
        return split, read_split(folder, split)
    examples = read_listed(folder, trained if trained in folder.splits else ALL)
    if settings.validation and fingerprint(examples) == settings.fingerprint:
        return None, holding_out(examples, settings.validation)[1]
    split = default_test_split(folder) or ALL
    return split, undamaged(examples) if split == trained else read_split(folder, split)
