"""The options that every training command has."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoehorn.convert import DataError

_MOST_STEPS = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The options of `shoehorn train`. One that wasn't given is None."""

    network: str
    data: str
    out: Path
    recipe: Mapping[str, Any]
    """The fields of `Recipe` that were given."""
    mean: Path | None
    epochs: int | None
    steps: int | None
    seed: int | None
    validation: float | None
    resume: bool
    checkpoint_every: int | None


def total_steps(options: TrainingOptions, steps_per_epoch: int, default_epochs: int = 1) -> int:
    steps = options.steps or (options.epochs or default_epochs) * steps_per_epoch
    if steps > _MOST_STEPS:
        raise DataError(
            f"That is {steps:,} steps, and the limit is {_MOST_STEPS:,}.\nLower --epochs."
        )
    return steps
