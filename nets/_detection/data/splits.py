"""Which images a detector trains on, and which it is tested on."""

from collections.abc import Sequence

from ..._data import held_out_indices
from .examples import Example, undamaged
from .folder import ALL, VocFolder

_TRAINING = "train", "training"
_VALIDATION = "val", "valid", "validation"
_TEST = "test", "testing"


def default_test_split(folder: VocFolder, train_split: str | None = None) -> str | None:
    """The split to test on, or None if the folder has none apart from that training split."""
    if train_split == ALL:
        return None
    names = _TEST if train_split == "trainval" else _TEST + _VALIDATION
    return _first_present(folder, [name for name in names if name != train_split])


def default_train_split(folder: VocFolder, test_split: str | None) -> str | None:
    """The split to train on, or None if the folder only has one to test on."""
    names = (*_TRAINING, "trainval") if test_split in _VALIDATION else ("trainval", *_TRAINING)
    # CVAT calls its only split default.
    found = _first_present(folder, [*names, "default"])
    return found or (ALL if test_split in (None, ALL) else None)


def holding_out(examples: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and the held-out share to test on.

    Damaged images are dropped after the split, so that they move no other image across it.
    """
    test, train = held_out_indices(len(examples), share)
    return undamaged([examples[n] for n in train]), undamaged([examples[n] for n in test])


def _first_present(folder: VocFolder, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in folder.splits), None)
