"""A classifier's results as plain data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def classifier_scores(confusion: NDArray[np.int64], names: Sequence[str]) -> dict[str, Any]:
    """From a matrix whose rows are the true classes.

    A ratio of nothing is 0, and means are over the classes that occur or are predicted.
    """
    right, true, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    each = {
        "precision": right / np.maximum(predicted, 1),
        "recall": right / np.maximum(true, 1),
        "f1": 2 * right / np.maximum(true + predicted, 1),
    }
    return {
        "images": int(true.sum()),
        "accuracy": float(right.sum() / true.sum()),
        **{score: float(values[true + predicted > 0].mean()) for score, values in each.items()},
        "classes": [
            {"name": name, "images": int(true[label])}
            | {score: float(values[label]) for score, values in each.items()}
            for label, name in enumerate(names)
        ],
        "confusion_matrix": confusion.tolist(),
    }


def likeliest(
    probabilities: NDArray[np.float32], names: Sequence[str], count: int
) -> list[dict[str, Any]]:
    return [
        {"label": label, "name": names[label], "probability": float(probabilities[label])}
        for label in np.argsort(-probabilities, stable=True)[:count].tolist()
    ]
