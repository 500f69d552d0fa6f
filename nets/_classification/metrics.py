"""A classifier's results as plain data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def classifier_scores(confusion: NDArray[np.int64], names: Sequence[str]) -> dict[str, Any]:
    """Accuracy, precision, recall and F1, from a matrix whose rows are the true classes.

    0 / 0 counts as 0. The means are over the classes that occur or are predicted.
    """
    right, true, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    by_class = {
        "precision": right / np.maximum(predicted, 1),
        "recall": right / np.maximum(true, 1),
        "f1": 2 * right / np.maximum(true + predicted, 1),
    }
    occurs = true + predicted > 0
    means = {score: float(values[occurs].mean()) for score, values in by_class.items()}
    classes = []
    for label, name in enumerate(names):
        scores = {score: float(values[label]) for score, values in by_class.items()}
        classes.append({"name": name, "images": int(true[label]), **scores})
    return {
        "images": int(true.sum()),
        "accuracy": float(right.sum() / true.sum()),
        **means,
        "classes": classes,
        "confusion_matrix": confusion.tolist(),
    }


def top_classes(
    probabilities: NDArray[np.float32], names: Sequence[str], count: int
) -> list[dict[str, Any]]:
    return [
        {"label": label, "name": names[label], "probability": float(probabilities[label])}
        for label in np.argsort(-probabilities, stable=True)[:count].tolist()
    ]
