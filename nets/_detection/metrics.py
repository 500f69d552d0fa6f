"""Average precision, by the rules of the Pascal VOC challenge."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .data import Example

_LEAST_IOU = 0.5


class Prediction(NamedTuple):
    """An object that the detector found."""

    name: str
    score: float
    box: tuple[float, ...]
    """In the pixels of the upright image."""


def detector_scores(
    examples: Sequence[Example], results: Iterable[Sequence[Prediction]], classes: Sequence[str]
) -> dict[str, Any]:
    """Each class's average precision, and their mean. A class without objects is left out of it."""
    objects: Counter[str] = Counter()
    verdicts: dict[str, list[tuple[float, bool]]] = defaultdict(list)
    for example, found in zip(examples, results, strict=True):
        objects.update(example.scored_names())
        for prediction, is_right in _match(example, found):
            verdicts[prediction.name].append((prediction.score, is_right))

    rows: list[dict[str, Any]] = []
    for name in [*classes, *sorted(objects.keys() - set(classes))]:
        best_first = sorted(verdicts[name], key=lambda verdict: -verdict[0])
        hits = [is_right for _, is_right in best_first]
        area, sampled = average_precision(hits, objects[name]) if objects[name] else (None, None)
        scores = {"average_precision": area, "average_precision_2007": sampled}
        rows.append({"name": name, "objects": objects[name]} | scores)
    means = {
        f"mean_{key}": float(np.mean([row[key] for row in rows if row["objects"]]))
        for key in ("average_precision", "average_precision_2007")
    }
    return {"images": len(examples), **means, "classes": rows}


def average_precision(hits: Sequence[bool], objects: int) -> tuple[float, float]:
    """The area under the precision-recall curve, and the curve's mean at 11 recalls.

    `hits` says which predictions are right, best first. The challenge has used the area since 2010,
    and used the mean in 2007. In both, the precision at a recall is the best at that recall or
    beyond.
    """
    ranks = 1 + np.flatnonzero(hits)
    at_hits = np.arange(1, len(ranks) + 1) / ranks
    best = np.zeros(objects)
    best[: len(ranks)] = np.maximum.accumulate(at_hits[::-1])[::-1]
    hits_needed = np.maximum(-(-np.arange(11) * objects // 10), 1)
    return float(best.mean()), float(best[hits_needed - 1].mean())


def _match(example: Example, found: Sequence[Prediction]) -> Iterable[tuple[Prediction, bool]]:
    """Yields each prediction, and whether it is a true positive.

    Only an object's best prediction is one. A prediction of a difficult object is skipped.
    """
    names, taken = np.array(example.names, object), set()
    for prediction in sorted(found, key=lambda prediction: -prediction.score):
        iou = np.where(names == prediction.name, _iou(np.array(prediction.box), example.boxes), 0)
        if iou.max(initial=0) < _LEAST_IOU:
            yield prediction, False
            continue
        nearest = iou.argmax()
        if not example.difficult[nearest]:
            yield prediction, nearest not in taken
            taken.add(nearest)


def _iou(box: NDArray[np.float64], boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    sides = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
    shared = sides.clip(0).prod(1)
    return shared / ((box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - shared)
