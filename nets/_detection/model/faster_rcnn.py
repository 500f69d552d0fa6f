"""Faster R-CNN on one image, trained end to end: the paper's approximate joint training."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..._layers import Chain, Conv, Dense, Layer, Relu, Rng, Shape, Tree, gaussian
from ..._models import Recipe, State, abstract_state, gradient_step, initial_state
from . import box_ops
from .backbones import Backbone
from .nms import suppress
from .proposals import ANCHORS_IN_CELL, STRIDE, TESTING, TRAINING, make_anchors, on_image, propose
from .roi_align import align
from .targets import NOTHING, Objects, Sample, sample_anchors, sample_regions

Canvas = tuple[int, int]
"""The height and width that an image is padded to."""

# ImageNet's, which pretrained weights expect.
_MEAN = 255 * np.array([[[0.485, 0.456, 0.406]]], np.float32)
_DEVIATION = 255 * np.array([[[0.229, 0.224, 0.225]]], np.float32)
# The head gives its offsets in these units.
_OFFSET_UNITS = np.array([0.1, 0.1, 0.2, 0.2], np.float32)
_LEAST_SCORE, _MOST_OVERLAP, _MOST_DETECTIONS = 0.001, 0.3, 100


class Picture(NamedTuple):
    pixels: Tree
    """Bytes, as `(3, H, W)`. The image lies at the top left."""
    extent: Tree
    """The image's own width and height."""


class Detections(NamedTuple):
    """Best first."""

    boxes: Tree
    scores: Tree
    labels: Tree
    """`NOTHING` in the places that are left over."""


class Detector:
    def __init__(self, backbone: Backbone, classes: int, recipe: Recipe, steps: int) -> None:
        self._backbone, self._classes, self._dtype = backbone, classes, recipe.dtype
        self._solver, small = recipe.make_optimiser(steps), gaussian(0.01)
        self._layers: dict[str, Layer] = {
            "trunk": backbone.trunk,
            "proposer": Chain(Conv(backbone.proposal_channels, 3, deviation=small), Relu()),
            "anchor_scores": Conv(ANCHORS_IN_CELL, 1, deviation=small),
            "anchor_offsets": Conv(4 * ANCHORS_IN_CELL, 1, deviation=gaussian(0.001)),
            "head": backbone.head,
            "region_scores": Dense(1 + classes, small),
            "region_offsets": Dense(4 * classes, gaussian(0.001)),
        }
        self.abstract_state = abstract_state(self._solver, *self._build(None))

    def initial_state(self, seed: int, pretrained: Tree = None) -> State:
        """`pretrained` has the parameters of the trunk and the head."""
        parameters, statistics = self._build(np.random.default_rng(seed))
        return initial_state(self._solver, parameters | (pretrained or {}), statistics)

    def abstract_arguments(self, canvas: Canvas, objects: int) -> tuple[State, Picture, Objects]:
        """Of `train_step`, with room for so many objects."""
        like: Tree = jax.ShapeDtypeStruct
        return (
            self.abstract_state,
            Picture(like((3, *canvas), np.uint8), like((2,), np.float32)),
            Objects(like((objects, 4), np.float32), like((objects,), np.int32)),
        )

    def train_step(
        self, state: State, picture: Picture, objects: Objects
    ) -> tuple[State, jax.Array]:
        def loss_of(parameters: Tree) -> tuple[jax.Array, Tree]:
            losses, statistics = self.losses(parameters, state.statistics, picture, objects)
            return jnp.stack(list(losses.values())).sum(), statistics

        return gradient_step(self._solver, state, loss_of)

    def losses(
        self, parameters: Tree, statistics: Tree, picture: Picture, objects: Objects
    ) -> tuple[dict[str, jax.Array], Tree]:
        """The four losses, and the new statistics."""
        network = _Pass(self._layers, parameters, statistics, training=True)
        features = network("trunk", self._normalised(picture))
        anchors, logits, offsets = self._score_anchors(network, features)

        keys = jax.random.split(jax.random.wrap_key_data(statistics["key"], impl="threefry2x32"), 4)
        lots = jax.random.uniform(keys[0], (len(anchors),))
        drawn = sample_anchors(anchors, on_image(anchors, picture.extent), lots, objects)
        is_object = (drawn.labels != NOTHING).astype(np.float32)
        mistakes = optax.sigmoid_binary_cross_entropy(logits[drawn.indices], is_object)
        losses = {
            "anchor_scores": _mean(mistakes, drawn),
            "anchor_offsets": _offset_loss(offsets[drawn.indices] - drawn.offsets, drawn, 1 / 9),
        }

        regions, real, sources = propose(
            anchors, *lax.stop_gradient((logits, offsets)), picture.extent, TRAINING
        )
        # A region's lot goes with its anchor and not with its rank, so the same regions are drawn
        # where rounding has made two proposals change places.
        lots = jnp.concatenate(
            [
                jax.random.uniform(keys[1], (len(anchors),))[sources],
                jax.random.uniform(keys[2], objects.labels.shape),
            ]
        )
        regions = jnp.concatenate([regions, objects.boxes])
        real = jnp.concatenate([real, objects.labels > NOTHING])
        drawn = sample_regions(regions, real, lots, objects)
        logits, offsets = self._score_regions(network, features, regions[drawn.indices])
        own = jnp.take_along_axis(offsets, jnp.maximum(drawn.labels - 1, 0)[:, None, None], 1)[:, 0]
        mistakes = optax.softmax_cross_entropy_with_integer_labels(logits, drawn.labels)
        losses |= {
            "region_scores": _mean(mistakes, drawn),
            "region_offsets": _offset_loss(own - drawn.offsets / _OFFSET_UNITS[None], drawn, 1),
        }
        return losses, network.statistics | {"key": jax.random.key_data(keys[3])}

    def detect(self, parameters: Tree, statistics: Tree, picture: Picture) -> Detections:
        network = _Pass(self._layers, parameters, statistics, training=False)
        features = network("trunk", self._normalised(picture))
        regions, real, _ = propose(*self._score_anchors(network, features), picture.extent, TESTING)
        logits, offsets = self._score_regions(network, features, regions)
        boxes = box_ops.decode(offsets * _OFFSET_UNITS[None, None], regions[:, None])
        boxes = box_ops.clip(boxes, picture.extent).reshape(-1, 4)
        scores = jnp.where(real[:, None], jax.nn.softmax(logits)[:, 1:], 0).ravel()
        labels = 1 + jnp.arange(len(scores)) % self._classes
        usable = (scores >= _LEAST_SCORE) & jnp.all(box_ops.sides(boxes) > 0, 1)
        kept, found = suppress(
            boxes,
            jnp.where(usable, scores, -jnp.inf),
            _MOST_OVERLAP,
            most=_MOST_DETECTIONS,
            groups=labels,
        )
        return Detections(boxes[kept], scores[kept], jnp.where(found, labels[kept], NOTHING))

    def _normalised(self, picture: Picture) -> jax.Array:
        """Padding becomes 0, as beyond the edge of a convolution."""
        pixels = (picture.pixels.transpose(1, 2, 0).astype(np.float32) - _MEAN) / _DEVIATION
        y, x, _ = jnp.indices(pixels.shape, np.float32, sparse=True)
        inside = (x < picture.extent[0]) & (y < picture.extent[1])
        return jnp.where(inside, pixels, 0).astype(self._dtype)[None]

    def _score_anchors(
        self, network: "_Pass", features: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The anchors, each with its logit and its offsets."""
        hidden = network("proposer", features)
        return (
            make_anchors(features.shape[1], features.shape[2], self._backbone.origin),
            network("anchor_scores", hidden).astype(np.float32).ravel(),
            network("anchor_offsets", hidden).astype(np.float32).reshape(-1, 4),
        )

    def _score_regions(
        self, network: "_Pass", features: jax.Array, regions: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Logits, with the background's first, and each class's offsets."""
        backbone = self._backbone
        with jax.named_scope("align"):
            crops = align(features[0], (regions - backbone.origin) / STRIDE, backbone.bins)
        hidden = network("head", crops)
        return (
            network("region_scores", hidden).astype(np.float32),
            network("region_offsets", hidden).astype(np.float32).reshape(len(regions), -1, 4),
        )

    def _build(self, rng: Rng) -> tuple[Tree, Tree]:
        parameters, statistics = {}, {}

        def build(name: str, shape: Shape) -> Shape:
            shape, parameters[name], statistics[name] = self._layers[name].build(shape, rng)
            return shape

        # No array's shape depends on the image's size.
        features, bins = build("trunk", (STRIDE, STRIDE, 3)), self._backbone.bins
        of_anchors, of_regions = (
            build("proposer", features),
            build("head", (bins, bins, features[-1])),
        )
        for part in "scores", "offsets":
            build(f"anchor_{part}", of_anchors)
            build(f"region_{part}", of_regions)
        statistics["key"] = rng.integers(0, 2**32, 2, np.uint32) if rng else np.zeros(2, np.uint32)
        return parameters, statistics


class _Pass:
    """Applies layers by name, and keeps their new statistics."""

    def __init__(
        self, layers: dict[str, Layer], parameters: Tree, statistics: Tree, *, training: bool
    ) -> None:
        self._layers, self._parameters, self._training = layers, parameters, training
        self.statistics = dict(statistics)

    def __call__(self, name: str, x: jax.Array) -> jax.Array:
        with jax.named_scope(name):
            y, self.statistics[name] = self._layers[name].apply(
                self._parameters[name], self.statistics[name], x, self._training
            )
        return y


def _mean(losses: jax.Array, drawn: Sample) -> jax.Array:
    count = jnp.maximum(drawn.counts.sum(dtype=np.float32), 1)
    return jnp.where(drawn.counts, losses, 0).sum() / count


def _offset_loss(errors: jax.Array, drawn: Sample, knee: float) -> jax.Array:
    """Smooth L1 on the positives, which is quadratic up to the knee."""
    losses = optax.huber_loss(errors, delta=knee).sum(1) / knee
    return _mean(jnp.where(drawn.labels != NOTHING, losses, 0), drawn)
