"""`shoehorn train`, `split`, `plan`, `eval`, `predict` and `nets`."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import click
import jax

from .._classification import (
    ClassificationJob,
    classifier_scores,
    classify_pictures,
    evaluate_classifier,
    load_classifier,
    plan_network,
    published_model,
    top_classes,
    train_classifier,
)
from .._distributed import ClusterOptions, WorkerOptions, train_asynchronously, train_pipelined
from .._models import NETWORKS
from .._training import SINGLE_PROCESS, ProcessGroup, TrainingOptions
from . import shared_options
from .printing import classifier_scores_text, curve_text, networks_text, predictions_text
from .shared_options import COUNT, take_group, take_memory, take_recipe
from .training import run_training

_PLAN_FIELDS = (
    "budget_bytes",
    "jit_bytes",
    "peak_bytes",
    "seconds",
    "offloaded_bytes",
    "recomputed_ops",
)


@click.command()
@shared_options.network
@click.option("--data", required=True, metavar="DIR|synthetic", help="A converter's output.")
@shared_options.out
@click.option(
    "--mean",
    type=click.Path(dir_okay=False, path_type=Path),
    help="An image to subtract, from compute_image_mean.",
)
@shared_options.training(default_epochs=1)
@shared_options.crop
@shared_options.cluster(required=False)
@shared_options.split
@shared_options.processes
@shared_options.asynchronous
def train(**options: Any) -> None:
    """Train a network within a memory budget, and test it. `shoehorn nets` lists the networks."""
    cluster, group = take_group(options, ClusterOptions), take_group(options, ProcessGroup)
    workers = take_group(options, WorkerOptions)
    if cluster and workers:
        raise click.UsageError("Give --cluster or --workers, not both.")
    if group and not cluster:
        raise click.UsageError("--coordinator needs --cluster.")
    if workers:
        trainer = partial(train_asynchronously, workers)
    elif cluster:
        trainer = partial(train_pipelined, cluster, group or SINGLE_PROCESS)
    else:
        trainer = partial(train_classifier, make_job=ClassificationJob)
    run_training(trainer, TrainingOptions, options)


@click.command()
@shared_options.network
@shared_options.cluster(required=True)
@shared_options.step_recipe
@shared_options.memory
@shared_options.split
@click.option(
    "--compile/--no-compile",
    "compiles",
    default=None,
    help="Compile the stages here, for their real memory.  [default: if a device here is like the "
    "cluster's]",
)
@shared_options.as_json
def split(network: str, compiles: bool | None, as_json: bool, **options: Any) -> None:
    """Find the fastest way to spread a network over a cluster, which need not be present.

    --batch-size is the whole cluster's, and --budget replaces its device_memory.
    """
    cluster, memory = take_group(options, ClusterOptions), take_memory(options)
    assert cluster
    model, batch_size = published_model(network, take_recipe(options), scan_blocks=False)
    found = cluster.split(model, batch_size, memory, compiles)
    click.echo(json.dumps({"network": network} | found.to_dict(), indent=2) if as_json else found)


@click.command()
@shared_options.network
@shared_options.step_recipe
@shared_options.memory
@shared_options.as_json
def plan(network: str, as_json: bool, **options: Any) -> None:
    """Show what a training step would do within a budget, or without one what each budget costs."""
    memory, recipe = take_memory(options), take_recipe(options)
    plans = plan_network(network, recipe, memory)
    if not as_json:
        click.echo(plans[0] if memory.budget else curve_text(plans))
        return
    totals = [{name: getattr(each, name) for name in _PLAN_FIELDS} for each in plans]
    batch_size = recipe.get("batch_size", NETWORKS[network].recipe.batch_size)
    about = {"network": network, "batch_size": batch_size, "backend": jax.default_backend()}
    curve = {} if memory.budget else {"minimum_bytes": plans[0].budget_bytes, "curve": totals}
    click.echo(json.dumps(about | totals[-1] | curve, indent=2))


@click.command("eval")
@shared_options.run
@click.option("--data", metavar="DIR", help="A converter's output.  [default: the run's]")
@shared_options.batch_size
@shared_options.memory
@shared_options.as_json
def evaluate(
    run: Path, data: str | None, batch_size: int | None, as_json: bool, **options: Any
) -> None:
    """Test a run's network: accuracy, precision, recall, F1 and the confusion matrix."""
    checkpoint = load_classifier(run)
    confusion = evaluate_classifier(checkpoint, data, batch_size, take_memory(options))
    scores = classifier_scores(confusion, checkpoint.settings.classes)
    result = {"steps": len(checkpoint.losses)} | scores
    click.echo(json.dumps(result) if as_json else classifier_scores_text(result))


@click.command()
@shared_options.run
@shared_options.images
@click.option(
    "--top", type=COUNT, default=1, metavar="N", help="How many classes to give for each."
)
@shared_options.batch_size
@shared_options.memory
@shared_options.as_json
def predict(
    run: Path,
    images: tuple[Path, ...],
    top: int,
    batch_size: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Give the likeliest class of each picture, by a run's network."""
    checkpoint = load_classifier(run)
    probabilities = classify_pictures(checkpoint, images, batch_size, take_memory(options))
    names = checkpoint.settings.classes
    results = [
        {"image": str(path), "classes": top_classes(row, names, top)}
        for path, row in zip(images, probabilities, strict=True)
    ]
    click.echo(json.dumps(results) if as_json else predictions_text(results))


@click.command()
def nets() -> None:
    """List the networks that train and plan take."""
    click.echo(networks_text())
