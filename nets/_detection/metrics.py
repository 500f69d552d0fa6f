"""Average precision, by the rules of the Pascal VOC challenge."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .data import Example

_LEAST_OVERLAP = 0.5


class Found(NamedTuple):
    name: str
    score: float
    box: tuple[float, ...]
    """In the pixels of the upright image."""


def detector_scores(
    examples: Sequence[Example], results: Iterable[Sequence[Found]], classes: Sequence[str]
) -> dict[str, Any]:
    """A class without objects has no average precision, and is left out of the means."""
    objects: Counter[str] = Counter()
    verdicts: dict[str, list[tuple[float, bool]]] = defaultdict(list)
    for example, found in zip(examples, results, strict=True):
        objects.update(
            n for n, hard in zip(example.names, example.difficult, strict=True) if not hard
        )
        for own, is_right in _judged(example, found):
            verdicts[own.name].append((own.score, is_right))

    rows: list[dict[str, Any]] = []
    for name in [*classes, *sorted(objects.keys() - set(classes))]:
        hits = [is_right for _, is_right in sorted(verdicts[name], key=lambda own: -own[0])]
        area, sampled = average_precision(hits, objects[name]) if objects[name] else (None, None)
        own_scores = {"average_precision": area, "average_precision_2007": sampled}
        rows.append({"name": name, "objects": objects[name]} | own_scores)
    means = {
        f"mean_{key}": float(np.mean([row[key] for row in rows if row["objects"]]))
        for key in ("average_precision", "average_precision_2007")
    }
    return {"images": len(examples), **means, "classes": rows}


def average_precision(hits: Sequence[bool], objects: int) -> tuple[float, float]:
    """Of detections, best first: the area under the curve, and its mean at 11 recalls.

    The challenge has used the first since 2010, and used the second in 2007. In both, the precision
    at a recall is the best at that recall or beyond.
    """
    ranks = 1 + np.flatnonzero(hits)
    at_hits = np.arange(1, len(ranks) + 1) / ranks
    best = np.zeros(objects)
    best[: len(ranks)] = np.maximum.accumulate(at_hits[::-1])[::-1]
    hits_needed = np.maximum(-(-np.arange(11) * objects // 10), 1)
    return float(best.mean()), float(best[hits_needed - 1].mean())


def _judged(example: Example, found: Sequence[Found]) -> Iterable[tuple[Found, bool]]:
    """An object is found once. What finds a difficult one is neither right nor wrong."""
    names, taken = np.array(example.names, object), set()
    for own in sorted(found, key=lambda own: -own.score):
        overlap = np.where(names == own.name, _overlaps(np.array(own.box), example.boxes), 0)
        if overlap.max(initial=0) < _LEAST_OVERLAP:
            yield own, False
        elif not example.difficult[nearest := overlap.argmax()]:
            yield own, nearest not in taken
            taken.add(nearest)


def _overlaps(box: NDArray[np.float64], boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    sides = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
    shared = sides.clip(0).prod(1)
    return shared / ((box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - shared)
