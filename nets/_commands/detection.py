"""`shoehorn detect train`, `eval` and `demo`."""

import json
from pathlib import Path
from typing import Any

import click

from .._detection import (
    BACKBONES,
    DEFAULT_EPOCHS,
    DEFAULT_IMAGE_SIZE,
    DetectionOptions,
    draw_detections,
    evaluate_detector,
    load_detector,
    train_detector,
)
from . import shared_options
from .printing import demo_text, detector_scores_text
from .shared_options import Number, take_memory
from .training import run_training


def _split_option(name: str, purpose: str, default: str) -> shared_options.Decorator:
    return click.option(
        name,
        type=str.casefold,
        metavar="NAME",
        help=f"The list or subfolder to {purpose} on, or all.  [default: {default}]",
    )


@click.group()
def detect() -> None:
    """Find objects with Faster R-CNN, within a memory budget."""


@detect.command()
@click.argument("network", type=click.Choice(list(BACKBONES)), metavar="NET")
@click.option("--data", required=True, metavar="VOC_DIR", help="Images and Pascal VOC annotations.")
@shared_options.out
@click.option(
    "--pretrained",
    metavar="FILE|NAME",
    help="The backbone's weights: a safetensors file, or a name on the model hub such as "
    "timm/resnet18.a1_in1k.",
)
@click.option(
    "--image-size",
    type=click.IntRange(32, 2400),
    metavar="N",
    help="The short side, in pixels. The long one is at most 5/3 of it.  "
    f"[default: {DEFAULT_IMAGE_SIZE}]",
)
@_split_option("--train-split", "train", "trainval, or else train")
@_split_option("--test-split", "test", "test, or else val")
@shared_options.training(DEFAULT_EPOCHS)
# These two are `shoehorn train`'s, and are taken only to say why they don't apply.
@click.option("--mean", type=Path, hidden=True)
@click.option("--crop", type=int, hidden=True)
def train(**options: Any) -> None:
    """Train a detector, and test it. NET is its backbone: zf, vgg16 or resnet18."""
    run_training(train_detector, DetectionOptions, options)


@detect.command("eval")
@shared_options.run
@click.option(
    "--data", metavar="VOC_DIR", help="Images and Pascal VOC annotations.  [default: the run's]"
)
@_split_option("--split", "test", "the run's")
@shared_options.memory
@shared_options.as_json
def evaluate(run: Path, data: str | None, split: str | None, as_json: bool, **options: Any) -> None:
    """Test a run's detector: each class's average precision, and their mean."""
    result = evaluate_detector(load_detector(run), data, split, take_memory(options))
    click.echo(json.dumps(result) if as_json else detector_scores_text(result))


@detect.command()
@shared_options.run
@shared_options.images
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The folder for the copies, which are called NAME.boxes.jpg.",
)
@click.option(
    "--threshold",
    type=Number(0, 1),
    default=0.5,
    show_default=True,
    metavar="SCORE",
    help="The least that is drawn.",
)
@shared_options.memory
@shared_options.as_json
def demo(
    run: Path, images: tuple[Path, ...], out: Path, threshold: float, as_json: bool, **options: Any
) -> None:
    """Draw boxes, names and scores on copies of pictures."""
    results = draw_detections(load_detector(run), images, out, threshold, take_memory(options))
    click.echo(json.dumps(results) if as_json else demo_text(results))
