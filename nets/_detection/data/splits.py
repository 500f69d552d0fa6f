"""Which images a detector trains on, and which it is tested on."""

from collections.abc import Sequence

from ..._data import held_out_indices
from .examples import Example, undamaged
from .folder import ALL, VocFolder

_TRAINING = "train", "training"
_VALIDATION = "val", "valid", "validation"
_TEST = "test", "testing"


def usual_test_split(folder: VocFolder, train_split: str | None = None) -> str | None:
    """None if the folder has no images that are kept apart from that training split."""
    if train_split == ALL:
        return None
    names = _TEST if train_split == "trainval" else _TEST + _VALIDATION
    return _first(folder, [name for name in names if name != train_split])


def usual_train_split(folder: VocFolder, test_split: str | None) -> str | None:
    """None if the folder has a split to test on, but none to train on."""
    names = (*_TRAINING, "trainval") if test_split in _VALIDATION else ("trainval", *_TRAINING)
    # CVAT calls its only split default.
    return _first(folder, [*names, "default"]) or (ALL if test_split in (None, ALL) else None)


def holding_out(examples: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Of a split as it is listed: those to train on, and that share to test on."""
    test, train = (
        [examples[n] for n in places] for places in held_out_indices(len(examples), share)
    )
    return undamaged(train), undamaged(test)


def _first(folder: VocFolder, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in folder.splits), None)
