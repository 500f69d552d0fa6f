"""What `shoehorn train` and `shoehorn detect train` do with their options."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from .._training import MemoryOptions, StoppedError, TrainingOptions, run_text
from .shared_options import take_memory, take_recipe

_Options = TypeVar("_Options", bound=TrainingOptions)


def run_training(
    train: Callable[[_Options, MemoryOptions], dict[str, Any]],
    kind: type[_Options],
    given: dict[str, Any],
) -> None:
    if given["epochs"] and given["steps"]:
        raise click.UsageError("Give --epochs or --steps, not both.")
    memory, recipe = take_memory(given), take_recipe(given)
    try:
        summary = train(kind(recipe=recipe, **given), memory)
    except StoppedError as stop:
        click.echo(stop, err=True)
        sys.exit(128 + stop.signal_number)
    click.echo(run_text(summary, given["out"], has_budget=bool(memory.budget)))
