"""Training, planning, testing and using a classifier on one device."""

from .inference import classify_pictures, evaluate_classifier, load_classifier
from .job import ClassificationJob, train_classifier
from .metrics import classifier_scores, likeliest
from .planning import as_published, plan_network

__all__ = [
    "ClassificationJob",
    "as_published",
    "classifier_scores",
    "classify_pictures",
    "evaluate_classifier",
    "likeliest",
    "load_classifier",
    "plan_network",
    "train_classifier",
]
