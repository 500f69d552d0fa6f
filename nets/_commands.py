"""`shoehorn train`, `plan`, `eval`, `predict` and `nets`."""

import json
from pathlib import Path
from typing import Any

import click
import jax

from . import _evaluate, _memory, _options, _text, _train
from ._networks import NETWORKS
from ._options import COUNT, take_memory, take_recipe
from ._scores import likeliest, scores
from ._start import Options
from ._training_command import run_training

_PLAN_FIELDS = "budget_bytes jit_bytes peak_bytes seconds offloaded_bytes recomputed_ops"


@click.command()
@_options.network
@click.option("--data", required=True, metavar="DIR|synthetic", help="A converter's output.")
@_options.out
@click.option(
    "--mean",
    type=click.Path(dir_okay=False, path_type=Path),
    help="An image to subtract, from compute_image_mean.",
)
@_options.training(usual_epochs=1)
@_options.crop
def train(**options: Any) -> None:
    """Train a network within a memory budget, and test it. `shoehorn nets` lists the networks."""
    run_training(_train.train, Options, options)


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
@_options.run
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
@_options.run
@_options.images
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
