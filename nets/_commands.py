"""`shoehorn train`, `plan`, `eval`, `predict` and `nets`."""

import json
import sys
from pathlib import Path
from typing import Any

import click
import jax

from . import _evaluate, _memory, _options, _text, _train
from ._descent import StoppedError
from ._networks import NETWORKS
from ._options import COUNT, Number, take_memory, take_recipe
from ._scores import likeliest, scores
from ._start import Options

_PLAN_FIELDS = "budget_bytes jit_bytes peak_bytes seconds offloaded_bytes recomputed_ops"

_run = click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))


@click.command()
@_options.network
@click.option("--data", required=True, metavar="DIR|synthetic", help="A converter's output.")
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="RUN",
    help="The folder for the checkpoint, summary.json and report.html.",
)
@click.option(
    "--mean",
    type=click.Path(dir_okay=False, path_type=Path),
    help="An image to subtract, from compute_image_mean.",
)
@_options.memory
@click.option("--epochs", type=COUNT, metavar="N", help="Passes over the data.  [default: 1]")
@click.option("--steps", type=COUNT, metavar="N", help="In place of --epochs.")
@_options.whole_recipe
@click.option(
    "--seed", type=click.IntRange(min=0), metavar="N", help="Of all that is random.  [default: 0]"
)
@click.option(
    "--validation",
    type=Number(0, 1, max_open=True),
    metavar="SHARE",
    help="Hold out this share of the training images, and test on them in place of the test set.",
)
@click.option("--resume", is_flag=True, help="Go on from RUN's checkpoint, if it has one.")
@click.option(
    "--checkpoint-every",
    type=COUNT,
    metavar="N",
    help="Steps between checkpoints.  [default: by the clock]",
)
def train(**options: Any) -> None:
    """Train a network within a memory budget, and test it. `shoehorn nets` lists the networks."""
    if options["epochs"] and options["steps"]:
        raise click.UsageError("Give --epochs or --steps, not both.")
    memory, recipe = take_memory(options), take_recipe(options)
    try:
        summary = _train.train(Options(recipe=recipe, **options), memory)
    except StoppedError as stop:
        click.echo(stop, err=True)
        sys.exit(128 + stop.signal_number)
    click.echo(_text.run_text(summary, options["out"], has_budget=bool(memory.budget)))


@click.command()
@_options.network
@_options.step_recipe
@_options.memory
@_options.as_json
def plan(network: str, as_json: bool, **options: Any) -> None:
    """Show what a training step would do within a budget, or without one what each budget costs."""
    memory, recipe = take_memory(options), take_recipe(options)
    plans = _memory.plans(network, recipe, memory)
    if not as_json:
        click.echo(plans[0] if memory.budget else _text.curve_text(plans))
        return
    totals = [{name: getattr(made, name) for name in _PLAN_FIELDS.split()} for made in plans]
    batch_size = recipe.get("batch_size", NETWORKS[network].recipe.batch_size)
    about = {"network": network, "batch_size": batch_size, "backend": jax.default_backend()}
    curve = {} if memory.budget else {"minimum_bytes": plans[0].budget_bytes, "curve": totals}
    click.echo(json.dumps(about | totals[-1] | curve, indent=2))


@click.command("eval")
@_run
@click.option("--data", metavar="DIR", help="A converter's output.  [default: the run's]")
@_options.batch_size
@_options.memory
@_options.as_json
def evaluate(
    run: Path, data: str | None, batch_size: int | None, as_json: bool, **options: Any
) -> None:
    """Test a run's network: accuracy, precision, recall, F1 and the confusion matrix."""
    checkpoint = _evaluate.load_trained(run)
    confusion = _evaluate.evaluate(checkpoint, data, batch_size, take_memory(options))
    result = {"steps": len(checkpoint.losses)} | scores(confusion, checkpoint.settings.classes)
    click.echo(json.dumps(result) if as_json else _text.scores_text(result))


@click.command()
@_run
@click.argument(
    "images", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "--top", type=COUNT, default=1, metavar="N", help="How many classes to give for each."
)
@_options.batch_size
@_options.memory
@_options.as_json
def predict(
    run: Path,
    images: tuple[Path, ...],
    top: int,
    batch_size: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Give the likeliest class of each picture, by a run's network."""
    checkpoint = _evaluate.load_trained(run)
    probabilities = _evaluate.predict(checkpoint, images, batch_size, take_memory(options))
    names = checkpoint.settings.classes
    results = [
        {"image": str(path), "classes": likeliest(row, names, top)}
        for path, row in zip(images, probabilities, strict=True)
    ]
    click.echo(json.dumps(results) if as_json else _text.predictions_text(results))


@click.command()
def nets() -> None:
    """List the networks that train and plan take."""
    click.echo(_text.networks_text())
