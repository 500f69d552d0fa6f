"""What the commands print."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import click

from .._models import NETWORKS
from .._training import mib_text

_SCORES = "precision", "recall", "f1"
_PRECISIONS = "average_precision", "average_precision_2007"
_MOST_CLASSES_IN_MATRIX = 50


def curve_text(plans: Sequence[Any]) -> str:
    whole = plans[-1]
    rows = [("Budget", "Of jax.jit", "Peak", "Step", "Time", "Recomputed", "Offloaded")]
    rows += [
        (
            mib_text(made.budget_bytes),
            f"{made.budget_bytes / whole.jit_bytes:.0%}",
            mib_text(made.peak_bytes),
            f"{1e3 * made.seconds:,.1f} ms",
            f"{made.seconds / whole.seconds:.2f}",
            f"{made.recomputed_ops:,} ops",
            mib_text(made.offloaded_bytes),
        )
        for made in plans
    ]
    least = plans[0].budget_bytes
    heading = f"The least budget is {mib_text(least)} ({least} bytes). Times are predicted.\n"
    return "\n".join([heading, *("".join(f"{cell:>14}" for cell in row) for row in rows)])


def networks_text() -> str:
    rows = [
        (
            name,
            "x".join(map(str, network.image_shape)),
            f"{network.classes:,}",
            f"{network.parameter_count():,}",
            str(network.recipe.batch_size),
            network.recipe.solver,
            f"{network.recipe.rate:g}",
        )
        for name, network in NETWORKS.items()
    ]
    return table([("Network", "Input", "Classes", "Parameters", "Batch", "Solver", "Rate"), *rows])


def classifier_scores_text(scores: Mapping[str, Any]) -> str:
    classes = scores["classes"]
    rows = [
        (own["name"], f"{own['images']:,}", *(f"{own[score]:.2%}" for score in _SCORES))
        for own in (*classes, {**scores, "name": "Mean"})
    ]
    matrix = "Add --json for the confusion matrix."
    if len(classes) <= _MOST_CLASSES_IN_MATRIX:
        counts = [
            (str(label) if own["name"] == str(label) else f"{label} {own['name']}", *map(str, row))
            for label, (own, row) in enumerate(
                zip(classes, scores["confusion_matrix"], strict=True)
            )
        ]
        matrix = "Confusion matrix: rows are the true classes, and columns the predicted.\n"
        matrix += table([("", *map(str, range(len(classes)))), *counts])
    return "\n\n".join(
        [
            f"Accuracy: {scores['accuracy']:.2%} of {scores['images']:,} test images, after "
            f"{scores['steps']:,} steps",
            table([("Class", "Images", "Precision", "Recall", "F1"), *rows]),
            matrix,
        ]
    )


def predictions_text(results: Sequence[Mapping[str, Any]]) -> str:
    return "\n".join(
        f"{click.format_filename(result['image'])}: "
        + ", ".join(f"{own['name']} ({own['probability']:.1%})" for own in result["classes"])
        for result in results
    )


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def detector_scores_text(scores: Mapping[str, Any]) -> str:
    classes = scores["classes"]
    mean: dict[str, Any] = {"name": "Mean", "objects": sum(own["objects"] for own in classes)}
    rows = [
        (
            own["name"],
            f"{own['objects']:,}",
            *("-" if own[key] is None else f"{own[key]:.3f}" for key in _PRECISIONS),
        )
        for own in (*classes, mean | {key: scores[f"mean_{key}"] for key in _PRECISIONS})
    ]
    which = f"images of the split {scores['split']}" if scores["split"] else "held-out images"
    return "\n\n".join(
        [
            f"Mean average precision at IoU 0.5: {scores['mean_average_precision']:.3f} on "
            f"{scores['images']:,} {which}, after {scores['steps']:,} steps",
            table([("Class", "Objects", "AP", "AP 2007"), *rows]),
            "AP is the area under the whole curve, as in VOC since 2010. AP 2007 takes 11 points.",
        ]
    )


def demo_text(results: Sequence[Mapping[str, Any]]) -> str:
    def line(result: Mapping[str, Any]) -> str:
        counts = Counter(own["name"] for own in result["objects"])
        found = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        return f"{click.format_filename(result['drawn'])}: {found or 'nothing'}"

    return "\n".join(map(line, results))
