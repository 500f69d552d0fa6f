"""The backbones, and pretrained weights against PyTorch's layers written out in NumPy."""

import sys
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file

from shoehorn.convert import DataError
from shoehorn.nets._detection.model import backbones, pretrained
from shoehorn.nets._detection.model.backbones import BACKBONES
from shoehorn.nets._detection.model.faster_rcnn import Detector
from shoehorn.nets._detection.model.pretrained import read_pretrained
from shoehorn.nets._layers.basic import Dense, Dropout, Relu
from shoehorn.nets._layers.combinators import Chain


def windows(x, size, stride, margin, fill=0):
    padded = np.pad(x, [(0, 0), (margin, margin), (margin, margin)], constant_values=fill)
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


def conv(x, kernel, stride=1):
    size = kernel.shape[-1]
    return np.tensordot(kernel, windows(x, size, stride, size // 2), [(1, 2, 3), (0, 3, 4)])


def slow_resnet18(weights, x):
    """On `(C, H, W)`: the third stage's features, and the fourth's mean."""

    def unit(x, name, norm, stride=1):
        scale, bias, mean, variance = (
            weights[f"{norm}.{part}"][:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        y = conv(x, weights[f"{name}.weight"], stride)
        return (y - mean) / np.sqrt(variance + 1e-5) * scale + bias

    x, stages = windows(unit(x, "conv1", "bn1", 2).clip(0), 3, 2, 1, -np.inf).max((3, 4)), []
    for stage, first_stride in enumerate((1, 2, 2, 2), 1):
        for at, stride in (f"layer{stage}.0", first_stride), (f"layer{stage}.1", 1):
            y = unit(x, f"{at}.conv1", f"{at}.bn1", stride).clip(0)
            if f"{at}.downsample.0.weight" in weights:
                x = unit(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
            x = (x + unit(y, f"{at}.conv2", f"{at}.bn2")).clip(0)
        stages.append(x)
    return stages[2], x.mean((1, 2))


def gaussian(rng, *shape):
    return rng.standard_normal(shape, np.float32) * np.float32(np.prod(shape[1:]) ** -0.5)


@pytest.fixture(scope="module")
def resnet():
    rng, weights = np.random.default_rng(0), {"fc.weight": np.zeros((10, 512), np.float32)}

    def unit(name, norm, outputs, inputs, size):
        weights[f"{name}.weight"] = gaussian(rng, outputs, inputs, size, size)
        weights[f"{norm}.num_batches_tracked"] = np.array(1)
        for part in "weight", "bias", "running_mean", "running_var":
            weights[f"{norm}.{part}"] = np.float32(rng.uniform(0.5, 1.5, outputs))

    unit("conv1", "bn1", 64, 3, 7)
    for stage, (inputs, own) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        for at, first in (f"layer{stage}.0", inputs), (f"layer{stage}.1", own):
            unit(f"{at}.conv1", f"{at}.bn1", own, first, 3)
            unit(f"{at}.conv2", f"{at}.bn2", own, own, 3)
            if first != own:
                unit(f"{at}.downsample.0", f"{at}.downsample.1", own, first, 1)
    return weights


def assert_computes(expected, source, network, trunk, head, x):
    layers = Chain(trunk, head)
    _, like, statistics = layers.build((*x.shape[1:], 3), None)
    read = read_pretrained(str(source), network, {"trunk": like[0], "head": like[1]})

    @jax.jit
    def both(read, x):
        features = trunk.apply(read["trunk"], statistics[0], x, False)[0]
        vector = head.apply(read["head"], statistics[1], features, False)[0]
        return features[0].transpose(2, 0, 1), vector[0]

    assert all(own.std() > 0.01 for own in expected)
    close = partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3)
    jax.tree.map(close, both(read, x.transpose(1, 2, 0)[None]), expected)


def test_resnet18_from_the_hub(resnet, tmp_path, monkeypatch):
    save_file(resnet, path := tmp_path / "weights")
    files = {("some/resnet18.x", "model.safetensors"): path}
    hub = SimpleNamespace(hf_hub_download=lambda *asked: files[asked])
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    x, own = (
        np.random.default_rng(1).standard_normal((3, 32, 43), np.float32),
        BACKBONES["resnet18"],
    )
    assert_computes(slow_resnet18(resnet, x), "some/resnet18.x", "resnet18", own.trunk, own.head, x)


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_vgg16_with_fewer_channels(tmp_path, monkeypatch, library):
    for module in backbones, pretrained:
        monkeypatch.setattr(module, "VGG_STAGES", [(6, depth) for _, depth in module.VGG_STAGES])
    rng, weights = np.random.default_rng(0), {}
    x = y = rng.standard_normal((3, 112, 112), np.float32)

    def layer(name, *shape):
        # The files of some are in bfloat16.
        own = (1.4 * gaussian(rng, *shape)).astype(jnp.bfloat16), 0.1 + gaussian(rng, shape[0]) / 9
        weights[f"{name}.weight"], weights[f"{name}.bias"] = own
        return map(np.float32, own)

    for number in 0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28:
        y = windows(y, 2, 2, 0).max((3, 4)) if number in (5, 10, 17, 24) else y
        kernel, bias = layer(f"features.{number}", 6, len(y), 3, 3)
        y = (conv(y, kernel) + bias[:, None, None]).clip(0)
    dense = {
        "timm": {"pre_logits.fc1": (8, 6, 7, 7), "pre_logits.fc2": (8, 8, 1, 1), "head.fc": (2, 8)},
        "torchvision": {
            "classifier.0": (8, 6 * 49),
            "classifier.3": (8, 8),
            "classifier.6": (2, 8),
        },
    }
    vector = y.ravel()
    for weight, bias in [layer(name, *shape) for name, shape in dense[library].items()][:2]:
        vector = (weight.reshape(8, -1) @ vector + bias).clip(0)
    save_file(weights, path := tmp_path / "weights")
    head = Chain(*(Dense(8), Relu(), Dropout(0.5)) * 2)
    assert_computes((y, vector), path, "vgg16", backbones._vgg16(), head, x)


def detector_of(name):
    return Detector(BACKBONES[name], 20, BACKBONES[name].recipe, 100)


@pytest.mark.parametrize(
    ("network", "changes", "cause"),
    [
        ("resnet18", {"layer1.2.conv1.weight": np.zeros(1)}, "it also has layer1.2.conv1.weight"),
        ("resnet18", {"layer1.0.conv1.weight": np.zeros((64, 64, 1, 1))}, "has the shape"),
        ("resnet18", {"bn1.bias": np.zeros(64, np.int8)}, "quantised"),
        ("resnet18", {"bn1.bias": np.full(64, np.nan)}, "NaN"),
        ("vgg16", {}, "doesn't hold the weights of vgg16: it has no features.0.weight"),
        ("zf", {}, "have no zf"),
    ],
)
def test_other_weights_are_refused(resnet, tmp_path, network, changes, cause):
    save_file(resnet | changes, path := tmp_path / "weights")
    with pytest.raises(DataError, match=cause):
        read_pretrained(str(path), network, detector_of(network).abstract_state.parameters)
    path.unlink()


def test_weights_that_cant_be_had(tmp_path, monkeypatch):
    def offline(*asked):
        raise RuntimeError("No connection.\nAnd a long story.")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.pth").write_bytes(b"PK\3\4")
    like = detector_of("resnet18").abstract_state.parameters
    for source, hub, cause in [
        ("a.pth", None, "is not a safetensors file"),
        ("models/a.safetensors", None, "is not a file"),
        ("some/model", None, r"pip install .*\[hub\]"),
        ("some/model", SimpleNamespace(hf_hub_download=offline), "hub: No connection.\nCheck"),
    ]:
        monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
        with pytest.raises(DataError, match=cause):
            read_pretrained(source, "resnet18", like)


# ZF's is what its layers add up to. The others' are torchvision's, without the last layer and with
# one bias for each normalisation's two arrays.
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("zf", 3_726_464 + 9216 * 4096 + 4096 * 4096 + 2 * 4096),
        ("vgg16", 138_357_544 - 4_097_000),
        ("resnet18", 11_689_512 - 513_000 - 4_800),
    ],
)
def test_each_backbone_at_full_size(name, count):
    detector = detector_of(name)
    state, picture, objects = detector.abstract_arguments((600, 1000), 7)
    own = [state.parameters[part] for part in ("trunk", "head")]
    assert sum(leaf.size for leaf in jax.tree.leaves(own)) == count
    assert BACKBONES[name].trunk.build((600, 1000, 3), None).shape[:2] == (38, 63)
    new, loss = jax.eval_shape(detector.train_step, state, picture, objects)
    assert jax.tree.leaves(jax.tree.map(np.shape, new)) == jax.tree.leaves(
        jax.tree.map(np.shape, state)
    )
    assert (loss.shape, loss.dtype) == ((), np.float32)
