"""Where a detector's run starts from: its options, or the checkpoint that it resumes."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from shoehorn.convert import DataError

from .._data import SYNTHETIC, data_location
from .._training import (
    Checkpoint,
    Detection,
    Settings,
    TrainingOptions,
    check_unchanged,
    checkpoint_to_resume,
    mismatch_error,
    total_steps,
    with_new_length,
)
from .data import (
    ALL,
    Example,
    VocFolder,
    default_test_split,
    default_train_split,
    fingerprint,
    holding_out,
    read_listed,
    read_split,
    undamaged,
    warn,
)
from .evaluation import check_scorable
from .model import BACKBONES, absolute_source

DEFAULT_EPOCHS, DEFAULT_IMAGE_SIZE = 12, 600
_MOST_CLASSES = 2_000
_LONG_OVER_SHORT = 1000 / 600
_DEFAULT_VALIDATION = 0.1


@dataclass(frozen=True, kw_only=True)
class DetectionOptions(TrainingOptions):
    """The options of `shoehorn detect train`."""

    pretrained: str | None
    image_size: int | None
    train_split: str | None
    test_split: str | None


class DetectionData(NamedTuple):
    train: list[Example]
    test: list[Example]


def prepare_detection(options: DetectionOptions) -> tuple[Checkpoint, DetectionData]:
    """The checkpoint to start from, which for a new run has no arrays yet, and the data."""
    _refuse_unsupported_options(options)
    saved = checkpoint_to_resume(options, "shoehorn detect train")
    folder = VocFolder(Path(options.data))
    return _resumed(options, saved, folder) if saved else _fresh(options, folder)


def _refuse_unsupported_options(options: DetectionOptions) -> None:
    if options.recipe.get("batch_size", 1) != 1:
        raise DataError("A detector trains on one image a step.\nLeave out --batch-size.")
    if options.recipe.get("crop"):
        raise DataError("A detector trains on whole images.\nLeave out --crop.")
    if options.mean:
        raise DataError("A detector subtracts ImageNet's mean colour itself.\nLeave out --mean.")
    if options.data == SYNTHETIC:
        raise DataError("A detector has no synthetic data.\nName a folder in Pascal VOC's layout.")
    if options.validation and options.test_split:
        raise DataError("--validation tests in place of --test-split.\nGive one of them.")


def _fresh(options: DetectionOptions, folder: VocFolder) -> tuple[Checkpoint, DetectionData]:
    tested = options.test_split or default_test_split(folder, options.train_split)
    trained = options.train_split or default_train_split(folder, tested)
    if not trained:
        raise DataError(
            f"{folder.root} has no split called train or trainval.\nName one with --train-split."
        )
    validation = options.validation or (0 if tested else _DEFAULT_VALIDATION)
    detection = Detection(
        pretrained=options.pretrained and absolute_source(options.pretrained),
        train_split=trained,
        test_split=None if validation else tested,
    )
    examples = read_listed(folder, trained)
    classes = _classes(undamaged(examples), folder)
    data = _train_and_test(examples, folder, detection, validation)
    check_scorable(data.test, classes, folder)
    if validation and not options.validation:
        warn(f"{folder.root} has no split to test on, so {validation:.0%} of it is held out.")
    if trained == ALL:
        left = set(folder.unannotated()) - {example.image for example in examples}
        if left:
            warn(f"Images without an annotation are left out: {len(left):,}, such as {min(left)}.")

    short = options.image_size or DEFAULT_IMAGE_SIZE
    settings = Settings(
        network=options.network,
        recipe=BACKBONES[options.network].recipe.with_options(options.recipe),
        steps=total_steps(options, len(data.train), DEFAULT_EPOCHS),
        seed=options.seed or 0,
        validation=validation,
        data=data_location(options.data),
        fingerprint=fingerprint(examples),
        image_shape=(3, short, round(short * _LONG_OVER_SHORT)),
        classes=classes,
        detection=detection,
    )
    return Checkpoint(settings, None), data


def _resumed(
    options: DetectionOptions, saved: Checkpoint, folder: VocFolder
) -> tuple[Checkpoint, DetectionData]:
    settings, detection = saved.settings, saved.settings.detection
    assert detection
    stored = asdict(detection) | {"image_size": settings.image_shape[1]}
    given = {name: getattr(options, name) for name in stored}
    given["pretrained"] = options.pretrained and absolute_source(options.pretrained)
    check_unchanged(options, stored, given)
    examples = read_listed(folder, detection.train_split)
    if fingerprint(examples) != settings.fingerprint:
        raise mismatch_error(
            options, f"other data than {options.data} holds (from {settings.data})"
        )
    data = _train_and_test(examples, folder, detection, settings.validation)
    check_scorable(data.test, settings.classes, folder)
    return with_new_length(options, saved, len(data.train)), data


def _classes(examples: list[Example], folder: VocFolder) -> tuple[str, ...]:
    classes = sorted({name for example in examples for name in example.names})
    if not 0 < len(classes) <= _MOST_CLASSES:
        raise DataError(
            f"The training images in {folder.root} have objects of {len(classes):,} classes, and a "
            f"detector takes 1 to {_MOST_CLASSES:,}.\nCheck each <object> and its <name>."
        )
    return tuple(classes)


def _train_and_test(
    examples: list[Example], folder: VocFolder, detection: Detection, validation: float
) -> DetectionData:
    if detection.test_split:
        test = read_split(folder, detection.test_split)
        shared = {example.image for example in examples} & {example.image for example in test}
        if shared:
            warn(f"{len(shared):,} test images are training images too, such as {min(shared)}.")
        return DetectionData(undamaged(examples), test)
    data = DetectionData(*holding_out(examples, validation))
    if not data.train:
        raise DataError(
            f"Holding out {validation:.0%} of {folder.root} leaves no image to train on.\n"
            f"Lower --validation, or test on the training images with --test-split {ALL}."
        )
    return data
