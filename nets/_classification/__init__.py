"""Training, planning, testing and using a classifier on one device."""

from .inference import classify_pictures, evaluate_classifier, load_classifier
from .job import ClassificationJob, train_classifier
from .metrics import classifier_scores, top_classes
from .planning import plan_network, published_model

__all__ = [
    "ClassificationJob",
    "classifier_scores",
    "classify_pictures",
    "evaluate_classifier",
    "load_classifier",
    "plan_network",
    "published_model",
    "top_classes",
    "train_classifier",
]
