"""The options that several commands share, and how they are gathered."""

import math
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click

from .._models import NETWORKS, OPTIMISERS, Recipe
from .._training import MemoryOptions

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_Group = TypeVar("_Group")


class Number(click.FloatRange):
    """A range that NaN and infinity don't pass."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


def _all_of(*decorators: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


COUNT = click.IntRange(1, 2**31 - 1)

network = click.argument("network", type=click.Choice(list(NETWORKS)), metavar="NET")
run = click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
images = click.argument(
    "images", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
out = click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="RUN",
    help="The folder for the checkpoint, summary.json and report.html.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
batch_size = click.option(
    "--batch-size", type=COUNT, metavar="N", help="In place of the network's own."
)
memory = _all_of(
    click.option(
        "--budget",
        metavar="SIZE",
        help="The most memory to take: a size such as 2GiB, or a share of jax.jit's need such as "
        "60%.",
    ),
    click.option(
        "--policy",
        type=click.Choice(["auto", "recompute", "offload", "none"]),
        default="auto",
        show_default=True,
        help="What may be done to a value that doesn't fit in the budget.",
    ),
    click.option(
        "--offload-state",
        is_flag=True,
        help="Keep parameters and optimiser state in host memory, and stream them through the "
        "budget.",
    ),
)
step_recipe = _all_of(
    batch_size,
    click.option(
        "--solver",
        type=click.Choice(list(OPTIMISERS)),
        help="The optimiser, in place of the network's own.",
    ),
    click.option(
        "--dtype",
        type=click.Choice(["float32", "bfloat16"]),
        help="To compute in. Parameters stay in float32.  [default: float32]",
    ),
)
full_recipe = _all_of(
    step_recipe,
    click.option("--rate", type=Number(0, min_open=True), metavar="X", help="The learning rate."),
    click.option(
        "--schedule",
        metavar="NAME|STEP:FACTOR,...",
        help="Of the rate: constant, step, linear or cosine, or its factor from each step on.",
    ),
    click.option(
        "--warmup",
        type=Number(0, 1, max_open=True),
        metavar="SHARE",
        help="Of the steps, during which the rate rises from 0.",
    ),
    click.option(
        "--weight-decay", type=Number(0), metavar="X", help="L2 on the weights; adamw's own."
    ),
    click.option(
        "--clip", type=Number(0), metavar="NORM", help="The gradients' largest norm, or 0 for any."
    ),
    click.option("--flip/--no-flip", default=None, help="Mirror half of the images."),
)
crop = click.option(
    "--crop",
    type=click.IntRange(min=0),
    metavar="N",
    help="Pad each image by N pixels, and cut a random window of its size.",
)


_OVERRIDES_PLANNER = "In place of the planner's choice."
split = _all_of(
    click.option("--stages", type=COUNT, metavar="N", help=_OVERRIDES_PLANNER),
    click.option("--replicas", type=COUNT, metavar="N", help=_OVERRIDES_PLANNER),
    click.option(
        "--microbatches", type=COUNT, metavar="N", help=f"Of each replica. {_OVERRIDES_PLANNER}"
    ),
)
processes = _all_of(
    click.option(
        "--coordinator",
        metavar="HOST:PORT",
        help="Where process 0 listens, if the cluster has several processes.",
    ),
    click.option("--processes", type=COUNT, metavar="N", help="How many there are."),
    click.option(
        "--process-id", type=click.IntRange(min=0), metavar="N", help="This one's, from 0."
    ),
)
asynchronous = _all_of(
    click.option(
        "--workers",
        type=click.IntRange(1, 1024),
        metavar="N",
        help="Train asynchronously on Ray, with this many workers.",
    ),
    click.option(
        "--servers",
        type=click.IntRange(1, 256),
        metavar="N",
        help="That share the parameters.  [default: 1 for each 4 workers]",
    ),
    click.option(
        "--staleness",
        type=click.IntRange(min=0),
        metavar="N",
        help="The most updates that a gradient may be behind.  [default: twice the workers]",
    ),
    click.option(
        "--ray-address", metavar="HOST:PORT", help="Of a running Ray.  [default: start one here]"
    ),
)


def cluster(*, required: bool) -> Decorator:
    return click.option(
        "--cluster",
        required=required,
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        metavar="FILE",
        help="A TOML file that describes the devices to split the network over.",
    )


def training(default_epochs: int) -> Decorator:
    return _all_of(
        memory,
        click.option(
            "--epochs",
            type=COUNT,
            metavar="N",
            help=f"Passes over the data.  [default: {default_epochs}]",
        ),
        click.option("--steps", type=COUNT, metavar="N", help="In place of --epochs."),
        full_recipe,
        click.option(
            "--seed",
            type=click.IntRange(min=0),
            metavar="N",
            help="Of all that is random.  [default: 0]",
        ),
        click.option(
            "--validation",
            type=Number(0, 1, max_open=True),
            metavar="SHARE",
            help="Hold out this share of the training images, and test on them in place of the "
            "test set.",
        ),
        click.option("--resume", is_flag=True, help="Go on from RUN's checkpoint, if it has one."),
        click.option(
            "--checkpoint-every",
            type=COUNT,
            metavar="N",
            help="Steps between checkpoints.  [default: by the clock]",
        ),
    )


def take_memory(options: dict[str, Any]) -> MemoryOptions:
    """Removes the options that go to `fit` from `options`, and returns them."""
    return MemoryOptions(**{field.name: options.pop(field.name) for field in fields(MemoryOptions)})


def take_group(options: dict[str, Any], kind: Callable[..., _Group]) -> _Group | None:
    """Removes the options that are a dataclass's fields, and returns the dataclass.

    The first field turns the group on. Without it the result is None, and the others are refused.
    """
    taken = {field.name: options.pop(field.name) for field in fields(kind)}  # type: ignore[arg-type]
    given = [f"--{name.replace('_', '-')}" for name, value in taken.items() if value is not None]
    first = next(iter(taken))
    if taken[first] is not None:
        return kind(**taken)
    if given:
        raise click.UsageError(f"{given[0]} needs --{first}.")
    return None


def take_recipe(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the fields of `Recipe` from `options`, and returns those that were given."""
    taken = {field.name: options.pop(field.name, None) for field in fields(Recipe)}
    return {name: value for name, value in taken.items() if value is not None}
