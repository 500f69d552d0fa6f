"""Faster R-CNN (Ren et al., arXiv 1506.01497), its backbones and their pretrained weights."""

from .backbones import BACKBONES
from .faster_rcnn import Canvas, Detector, Picture
from .pretrained import absolute_source, read_pretrained
from .targets import DIFFICULT, NOTHING, Objects

__all__ = [
    "BACKBONES",
    "DIFFICULT",
    "NOTHING",
    "Canvas",
    "Detector",
    "Objects",
    "Picture",
    "absolute_source",
    "read_pretrained",
]
