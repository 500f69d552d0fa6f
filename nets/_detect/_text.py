"""What `shoehorn detect` prints."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import click

from .._text import table

_KEYS = "average_precision", "average_precision_2007"


def scores_text(scores: Mapping[str, Any]) -> str:
    classes = scores["classes"]
    mean: dict[str, Any] = {"name": "Mean", "objects": sum(own["objects"] for own in classes)}
    rows = [
        (
            own["name"],
            f"{own['objects']:,}",
            *("-" if own[key] is None else f"{own[key]:.3f}" for key in _KEYS),
        )
        for own in (*classes, mean | {key: scores[f"mean_{key}"] for key in _KEYS})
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
