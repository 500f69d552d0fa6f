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
_LEAST_SCORE, _NMS_THRESHOLD, _MOST_DETECTIONS = 0.001, 0.3, 100


class Picture(NamedTuple):
    pixels: Tree
    """Bytes, as `(3, H, W)`. The image lies at the top left."""
    extent: Tree
    """The image's own width and height."""


class Detections(NamedTuple):
    """The objects found in one image, best first, padded to a fixed number."""

    boxes: Tree
    scores: Tree
    labels: Tree
    """`NOTHING` in the padding."""


class Detector:
    def __init__(self, backbone: Backbone, classes: int, recipe: Recipe, steps: int) -> None:
        self._backbone, self._classes, self._dtype = backbone, classes, recipe.dtype
        self._optimiser, small = recipe.make_optimiser(steps), gaussian(0.01)
        self._layers: dict[str, Layer] = {
            "trunk": backbone.trunk,
            "proposer": Chain(Conv(backbone.proposal_channels, 3, deviation=small), Relu()),
            "anchor_scores": Conv(ANCHORS_IN_CELL, 1, deviation=small),
            "anchor_offsets": Conv(4 * ANCHORS_IN_CELL, 1, deviation=gaussian(0.001)),
            "head": backbone.head,
            "region_scores": Dense(1 + classes, small),
            "region_offsets": Dense(4 * classes, gaussian(0.001)),
        }
        self.abstract_state = abstract_state(self._optimiser, *self._build(None))

    def initial_state(self, seed: int, pretrained: Tree = None) -> State:
        """`pretrained` has the parameters of the trunk and the head."""
        parameters, statistics = self._build(np.random.default_rng(seed))
        return initial_state(self._optimiser, parameters | (pretrained or {}), statistics)

    def abstract_arguments(self, canvas: Canvas, objects: int) -> tuple[State, Picture, Objects]:
        """The shapes and dtypes of `train_step`'s arguments, with up to `objects` objects."""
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

        return gradient_step(self._optimiser, state, loss_of)

    def losses(
        self, parameters: Tree, statistics: Tree, picture: Picture, objects: Objects
    ) -> tuple[dict[str, jax.Array], Tree]:
        """The four losses, and the new statistics."""
        network = _ForwardPass(self._layers, parameters, statistics, training=True)
        features = network("trunk", self._normalised(picture))
        anchors, logits, offsets = self._score_anchors(network, features)

        keys = jax.random.split(jax.random.wrap_key_data(statistics["key"], impl="threefry2x32"), 4)
        priorities = jax.random.uniform(keys[0], (len(anchors),))
        sample = sample_anchors(anchors, on_image(anchors, picture.extent), priorities, objects)
        is_object = (sample.labels != NOTHING).astype(np.float32)
        cross_entropy = optax.sigmoid_binary_cross_entropy(logits[sample.indices], is_object)
        losses = {
            "anchor_scores": _sample_mean(cross_entropy, sample),
            "anchor_offsets": _offset_loss(offsets[sample.indices] - sample.offsets, sample, 1 / 9),
        }

        regions, valid, anchor_indices = propose(
            anchors, *lax.stop_gradient((logits, offsets)), picture.extent, TRAINING
        )
        # A region's priority goes with its anchor and not with its rank, so the same regions are
        # sampled even if rounding has made two proposals change places.
        priorities = jnp.concatenate(
            [
                jax.random.uniform(keys[1], (len(anchors),))[anchor_indices],
                jax.random.uniform(keys[2], objects.labels.shape),
            ]
        )
        regions = jnp.concatenate([regions, objects.boxes])
        valid = jnp.concatenate([valid, objects.labels > NOTHING])
        sample = sample_regions(regions, valid, priorities, objects)
        logits, offsets = self._score_regions(network, features, regions[sample.indices])
        # The head predicts offsets for every class, and only the true class's are trained.
        classes = jnp.maximum(sample.labels - 1, 0)
        class_offsets = jnp.take_along_axis(offsets, classes[:, None, None], 1)[:, 0]
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(logits, sample.labels)
        losses |= {
            "region_scores": _sample_mean(cross_entropy, sample),
            "region_offsets": _offset_loss(
                class_offsets - sample.offsets / _OFFSET_UNITS[None], sample, 1
            ),
        }
        return losses, network.statistics | {"key": jax.random.key_data(keys[3])}

    def detect(self, parameters: Tree, statistics: Tree, picture: Picture) -> Detections:
        network = _ForwardPass(self._layers, parameters, statistics, training=False)
        features = network("trunk", self._normalised(picture))
        regions, valid, _ = propose(
            *self._score_anchors(network, features), picture.extent, TESTING
        )
        logits, offsets = self._score_regions(network, features, regions)
        boxes = box_ops.decode(offsets * _OFFSET_UNITS[None, None], regions[:, None])
        boxes = box_ops.clip(boxes, picture.extent).reshape(-1, 4)
        scores = jnp.where(valid[:, None], jax.nn.softmax(logits)[:, 1:], 0).ravel()
        labels = 1 + jnp.arange(len(scores)) % self._classes
        usable = (scores >= _LEAST_SCORE) & jnp.all(box_ops.sides(boxes) > 0, 1)
        kept, found = suppress(
            boxes,
            jnp.where(usable, scores, -jnp.inf),
            _NMS_THRESHOLD,
            most=_MOST_DETECTIONS,
            groups=labels,
        )
        return Detections(boxes[kept], scores[kept], jnp.where(found, labels[kept], NOTHING))

    def _normalised(self, picture: Picture) -> jax.Array:
        """The pixels as the trunk takes them. The padding becomes 0, like a convolution's own."""
        pixels = (picture.pixels.transpose(1, 2, 0).astype(np.float32) - _MEAN) / _DEVIATION
        y, x, _ = jnp.indices(pixels.shape, np.float32, sparse=True)
        inside = (x < picture.extent[0]) & (y < picture.extent[1])
        return jnp.where(inside, pixels, 0).astype(self._dtype)[None]

    def _score_anchors(
        self, network: "_ForwardPass", features: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The anchors, each with its logit and its offsets."""
        hidden = network("proposer", features)
        return (
            make_anchors(features.shape[1], features.shape[2], self._backbone.origin),
            network("anchor_scores", hidden).astype(np.float32).ravel(),
            network("anchor_offsets", hidden).astype(np.float32).reshape(-1, 4),
        )

    def _score_regions(
        self, network: "_ForwardPass", features: jax.Array, regions: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Each region's logits, with the background's first, and its offsets for each class."""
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
        of_anchors = build("proposer", features)
        of_regions = build("head", (bins, bins, features[-1]))
        for part in "scores", "offsets":
            build(f"anchor_{part}", of_anchors)
            build(f"region_{part}", of_regions)
        statistics["key"] = rng.integers(0, 2**32, 2, np.uint32) if rng else np.zeros(2, np.uint32)
        return parameters, statistics


class _ForwardPass:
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


def _sample_mean(losses: jax.Array, sample: Sample) -> jax.Array:
    count = jnp.maximum(sample.valid.sum(dtype=np.float32), 1)
    return jnp.where(sample.valid, losses, 0).sum() / count


def _offset_loss(errors: jax.Array, sample: Sample, beta: float) -> jax.Array:
    """The smooth L1 loss of the positives, which is quadratic up to an error of `beta`."""
    losses = optax.huber_loss(errors, delta=beta).sum(1) / beta
    return _sample_mean(jnp.where(sample.labels != NOTHING, losses, 0), sample)
