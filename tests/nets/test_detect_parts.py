"""The detector's algorithms, against slow versions and worked examples."""

import itertools
import math
from fractions import Fraction
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoehorn.nets._detection.data.examples import Example
from shoehorn.nets._detection.metrics import Prediction, average_precision, detector_scores
from shoehorn.nets._detection.model import box_ops
from shoehorn.nets._detection.model.nms import suppress
from shoehorn.nets._detection.model.proposals import TESTING, make_anchors, propose
from shoehorn.nets._detection.model.roi_align import align
from shoehorn.nets._detection.model.targets import (
    DIFFICULT,
    Objects,
    sample_anchors,
    sample_regions,
)
from shoehorn.nets._layers.basic import LocalResponseNorm


@pytest.fixture(autouse=True)
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def random_boxes(rng, count, reach=100, largest=40):
    corners = rng.uniform(0, reach, (count, 2))
    return np.float32(np.hstack([corners, corners + rng.uniform(2, largest, (count, 2))]))


def iou(a, b):
    a, b = list(map(float, a)), list(map(float, b))
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared and shared / (
        (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    )


def offsets_of(box, reference):
    (x, y, w, h), (xa, ya, wa, ha) = (
        ((b[0] + b[2]) / 2, (b[1] + b[3]) / 2, b[2] - b[0], b[3] - b[1]) for b in (box, reference)
    )
    return (x - xa) / wa, (y - ya) / ha, math.log(w / wa), math.log(h / ha)


def test_overlaps_count_the_cells_that_boxes_share():
    boxes = np.random.default_rng(0).integers(0, 7, (30, 4))
    boxes[:, 2:] += boxes[:, :2]
    cells = [set(itertools.product(range(b[0], b[2]), range(b[1], b[3]))) for b in boxes]
    expected = [[len(a & b) / max(1, len(a | b)) for b in cells] for a in cells]
    assert set() in cells
    np.testing.assert_allclose(jax.jit(box_ops.iou)(*np.float32([boxes] * 2)), expected, 1e-6)


def test_box_coding():
    rng = np.random.default_rng(0)
    boxes, references = random_boxes(rng, 20), random_boxes(rng, 20)
    boxes[0], references[0] = (10, 10, 50, 20), (0, 0, 20, 20)
    offsets = jax.jit(box_ops.encode)(boxes, references)
    np.testing.assert_allclose(offsets[0], [1, 0.25, math.log(2), -math.log(2)], 1e-6)
    np.testing.assert_allclose(offsets, list(map(offsets_of, boxes, references)), atol=1e-5)
    decode = jax.jit(box_ops.decode)
    np.testing.assert_allclose(decode(offsets, references), boxes, atol=1e-4)
    assert np.isfinite(decode(np.full((20, 4), 1e4, np.float32), references)).all()


def slow_nms(boxes, scores, threshold, groups):
    kept = []
    for new in np.argsort(-scores, stable=True):
        rivals = (old for old in kept if groups[old] == groups[new])
        if scores[new] > -np.inf and all(
            iou(boxes[old], boxes[new]) <= threshold for old in rivals
        ):
            kept.append(new)
    return kept


@pytest.mark.parametrize(
    ("most", "candidates", "block", "kinds"),
    [(200, 200, 32, 1), (25, 150, 16, 1), (70, 90, 1024, 3)],
)
def test_nms_is_greedy_nms(most, candidates, block, kinds):
    fast = jax.jit(partial(suppress, threshold=0.3, most=most, candidates=candidates, block=block))
    for seed, absent in enumerate([0, 0.2, 0.9, 1]):
        rng = np.random.default_rng(seed)
        boxes, groups = random_boxes(rng, 200, 60), rng.integers(0, kinds, 200, np.int32)
        # With ties.
        scores = np.float32(np.where(rng.random(200) < absent, -np.inf, rng.integers(0, 50, 200)))
        kept, real = map(np.asarray, fast(boxes, scores, groups=groups if kinds > 1 else None))
        scores[np.argsort(-scores, stable=True)[candidates:]] = -np.inf
        assert kept[real].tolist() == slow_nms(boxes, scores, 0.3, groups)[:most]


def test_a_box_that_is_suppressed_suppresses_no_other():
    """Each overlaps only its neighbours enough, which is the longest chain that there can be."""
    boxes = np.float32([(2 * n, 0, 2 * n + 10, 10) for n in range(51)])
    nms = jax.jit(partial(suppress, threshold=0.5, most=51, block=31))
    kept, real = map(np.asarray, nms(boxes, -np.arange(51, dtype=np.float32)))
    assert kept[real].tolist() == list(range(0, 51, 2))


def slow_taps(shape, regions, bins):
    """Each place in the crops, with a place in the features and its weight there."""
    for (number, (left, top, right, bottom)), row, column, down, across in itertools.product(
        enumerate(regions), range(bins), range(bins), (0.25, 0.75), (0.25, 0.75)
    ):
        y = min(max(top + (row + down) * (bottom - top) / bins, 0), shape[0] - 1)
        x = min(max(left + (column + across) * (right - left) / bins, 0), shape[1] - 1)
        for i, vertical in (math.floor(y), 1 - y % 1), (math.ceil(y), y % 1):
            for j, horizontal in (math.floor(x), 1 - x % 1), (math.ceil(x), x % 1):
                yield (number, row, column), (i, j), vertical * horizontal / 4


@pytest.mark.parametrize("shape", [(6, 9, 2), (9, 6, 2)])
def test_alignment_and_its_gradient(shape):
    rng = np.random.default_rng(0)
    features, cotangent = (rng.standard_normal(s, np.float32) for s in (shape, (8, 3, 3, 2)))
    regions = random_boxes(rng, 8, 7, 6) - 1
    regions[0] = 2
    crops, gradient = np.zeros(cotangent.shape), np.zeros(shape)
    for out, source, weight in slow_taps(shape, regions, 3):
        crops[out] += weight * features[source]
        gradient[source] += weight * cotangent[out]

    @jax.jit
    def both(features):
        result, backward = jax.vjp(lambda x: align(x, jnp.array(regions), 3), features)
        return result, *backward(cotangent)

    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), both(features), (crops, gradient))


def test_alignment_of_a_ramp_gives_the_centres_of_the_bins():
    ramp = np.float32(10 * np.arange(5)[:, None] + np.arange(8))[..., None]
    crops = jax.jit(align, static_argnums=2)(ramp, np.float32([[1, 0, 7, 4]]), 2)
    np.testing.assert_allclose(crops[0, :, :, 0], [[12.5, 15.5], [32.5, 35.5]], 1e-6)


def test_normalisation_within_a_channel():
    x = np.random.default_rng(0).uniform(0, 9, (1, 4, 5, 2)).astype(np.float32)
    padded = np.pad(x**2, [(0, 0), (1, 1), (1, 1), (0, 0)])
    sums = sum(padded[:, i : i + 4, j : j + 5] for i in range(3) for j in range(3))
    y = jax.jit(LocalResponseNorm(3, 0.1, within_channel=True))(x)
    np.testing.assert_allclose(y, x / (1 + 0.1 * sums / 9) ** 0.75, 1e-5)


def test_anchors_go_row_by_row_and_propose_nothing_from_the_padding():
    @jax.jit
    def proposed(extent):
        anchors = make_anchors(4, 6, 8)
        logits, offsets = jnp.arange(len(anchors), dtype=np.float32), jnp.zeros_like(anchors)
        return anchors, *propose(anchors, logits, offsets, extent, TESTING)

    anchors, regions, real, sources = map(np.asarray, proposed(np.float32([50, 64])))
    by_cell = anchors.reshape(4, 6, 5, 3, 4)
    np.testing.assert_allclose(by_cell[1, 2, 1, 1], [40 - 32, 24 - 32, 40 + 32, 24 + 32])
    width, height = box_ops.sides(by_cell[3, 5]).transpose(2, 0, 1)
    np.testing.assert_allclose(width * height, [[4**n] * 3 for n in range(5, 10)], 1e-5)
    np.testing.assert_allclose(height / width, [[0.5, 1, 2]] * 5, 1e-5)
    assert set(sources[real] // 15 % 6) == {0, 1, 2}
    assert (regions[real].min(), *regions[real].max(0)[2:]) == (0, 50, 64)


@pytest.mark.parametrize(
    ("sample", "count", "most_positive", "high", "low"),
    [(sample_anchors, 256, 128, 0.7, 0.3), (sample_regions, 128, 32, 0.5, 0.5)],
)
def test_sampling(sample, count, most_positive, high, low):
    fast, seen = jax.jit(sample), set()
    cases = [([2, 1, DIFFICULT, 0], 9, 0.9), ([1, 3, 0, 0], 1, 1), ([1, 0, 0, 0], 9, 0.1)]
    for seed, (labels, jitter, share) in enumerate([*cases, ([0] * 4, 9, 1)]):
        rng, labels = np.random.default_rng(seed), np.int32(labels)
        truth, boxes = random_boxes(rng, 4), random_boxes(rng, 600)
        truth[:, 2:] += 20
        boxes[:320] = np.tile(truth, (80, 1)) + rng.uniform(-jitter, jitter, (320, 4))
        usable, priorities = rng.random(600) < share, np.float32(rng.permutation(600) / 600)
        drawn = jax.tree.map(np.asarray, fast(boxes, usable, priorities, Objects(truth, labels)))

        overlap = np.array([[iou(a, b) for b in truth] for a in boxes]) * usable[:, None]
        wanted = overlap * (labels > 0)
        positive = wanted.max(1) >= high
        if sample is sample_anchors:
            positive[wanted.argmax(0)[labels > 0]] = True
        negative = usable & ~positive & ((overlap * (labels != 0)).max(1) < low)
        positives = [n for n in np.argsort(-priorities) if positive[n]][:most_positive]
        expected = (positives + [n for n in np.argsort(-priorities) if negative[n]])[:count]
        assert drawn.indices[drawn.valid].tolist() == expected
        nearest, rest = wanted.argmax(1)[positives], count - len(positives)
        assert drawn.labels.tolist() == [*labels[nearest], *[0] * rest]
        offsets = [*map(offsets_of, truth[nearest], boxes[positives]), *[(0, 0, 0, 0)] * rest]
        np.testing.assert_allclose(drawn.offsets, offsets, atol=1e-5)
        seen |= {len(positives), "too few" if len(expected) < count else "enough"}
    assert seen >= {0, most_positive, "too few", "enough"}


def test_average_precision_by_its_definitions():
    rng = np.random.default_rng(0)
    for _ in range(100):
        hits = (rng.random(rng.integers(0, 25)) < rng.random()).tolist()
        objects = max(1, sum(hits) + int(rng.integers(0, 3)))
        curve = [
            (Fraction(sum(hits[:n]), objects), sum(hits[:n]) / n) for n in range(1, len(hits) + 1)
        ]
        area, sampled = (
            np.mean([max((p for r, p in curve if r >= recall), default=0) for recall in recalls])
            for recalls in (
                [Fraction(n + 1, objects) for n in range(objects)],
                [Fraction(n, 10) for n in range(11)],
            )
        )
        assert average_precision(hits, objects) == pytest.approx((area, sampled))


def test_scores_of_a_worked_example():
    def example(*objects):
        names, boxes, difficult = zip(*objects, strict=True)
        return Example(Path(), 99, 99, names, np.float64(boxes), np.array(difficult))

    a, b, c = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10)
    examples = [
        example(("cat", a, False), ("cat", b, True), ("dog", c, False)),
        example(("cat", a, False), ("cat", c, False), ("elk", b, False)),
        Example(Path(), 99, 99),
    ]
    found = [
        # Right, a duplicate, a difficult one, the wrong class, and right.
        [("cat", 0.9, a), ("cat", 0.8, a), ("cat", 0.7, b), ("cat", 0.3, c), ("dog", 0.1, c)],
        # An overlap of 0.5, and of 0.49.
        [("cat", 0.5, (0, 0, 10, 5)), ("cat", 0.4, (40, 0, 50, 4.9))],
        [("cat", 0.6, a), ("fox", 0.9, a)],
    ]
    found = [[Prediction(*own) for own in each] for each in found]
    result = detector_scores(examples, found, ["cat", "dog", "fox"])
    # The cats go right, wrong, wrong, right, wrong, wrong.
    assert [tuple(own.values()) for own in result["classes"]] == [
        ("cat", 3, (1 + 2 / 4) / 3, (4 * 1 + 3 * 2 / 4) / 11),
        ("dog", 1, 1, 1),
        ("fox", 0, None, None),
        ("elk", 1, 0, 0),
    ]
    assert (result["images"], result["mean_average_precision"]) == (3, 0.5)
