"""Faster R-CNN on Pascal VOC data: training, testing and drawing, behind `shoehorn detect`."""

from .drawing import draw_detections
from .evaluation import evaluate_detector
from .inference import load_detector
from .job import DetectionJob, train_detector
from .model import BACKBONES
from .preparation import DEFAULT_EPOCHS, DEFAULT_IMAGE_SIZE, DetectionOptions, prepare_detection

__all__ = [
    "BACKBONES",
    "DEFAULT_EPOCHS",
    "DEFAULT_IMAGE_SIZE",
    "DetectionJob",
    "DetectionOptions",
    "draw_detections",
    "evaluate_detector",
    "load_detector",
    "prepare_detection",
    "train_detector",
]
