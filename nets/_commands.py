"""`shoehorn train`, `split`, `plan`, `eval`, `predict` and `nets`."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import click
import jax

from . import _asynchronous, _evaluate, _memory, _options, _synchronous, _text, _train
from ._asynchronous import Crew
from ._networks import NETWORKS
from ._options import COUNT, take_group, take_memory, take_recipe
from ._scores import likeliest, scores
from ._start import Options
from ._synchronous import Spread
from ._team import ALONE, Team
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
@_options.cluster(required=False)
@_options.split
@_options.team
@_options.asynchronous
def train(**options: Any) -> None:
    """Train a network within a memory budget, and test it. `shoehorn nets` lists the networks."""
    spread, team = take_group(options, Spread), take_group(options, Team)
    crew = take_group(options, Crew)
    if spread and crew:
        raise click.UsageError("Give --cluster or --workers, not both.")
    if team and not spread:
        raise click.UsageError("--coordinator needs --cluster.")
    if crew:
        run_training(partial(_asynchronous.train, crew), Options, options)
    elif spread:
        run_training(partial(_synchronous.train, spread, team or ALONE), Options, options)
    else:
        run_training(partial(_train.train, make_job=_train.Classification), Options, options)


@click.command()
@_options.network
@_options.cluster(required=True)
@_options.step_recipe
@_options.memory
@_options.split
@click.option(
    "--compile/--no-compile",
    "compiles",
    default=None,
    help="Compile the stages here, for their real memory.  [default: if a device here is like the "
    "cluster's]",
)
@_options.as_json
def split(network: str, compiles: bool | None, as_json: bool, **options: Any) -> None:
    """Find the fastest way to spread a network over a cluster, which need not be present.

    --batch-size is the whole cluster's, and --budget replaces its device_memory.
    """
    spread, memory = take_group(options, Spread), take_memory(options)
    assert spread
    model, batch_size = _memory.as_published(network, take_recipe(options), in_loops=False)
    found = spread.split(model, batch_size, memory, compiles)
    click.echo(json.dumps({"network": network} | found.to_dict(), indent=2) if as_json else found)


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
