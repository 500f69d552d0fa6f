import mmap
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from steps import assert_same

from shoehorn.convert import DataError
from shoehorn.nets._data.datasets import synthetic_data
from shoehorn.nets._layers.basic import BatchNorm, Dropout, LocalResponseNorm, Pool
from shoehorn.nets._models.architectures import bottleneck_resnet, densenet
from shoehorn.nets._models.model import Model
from shoehorn.nets._models.networks import NETWORKS
from shoehorn.nets._training.budget import MemoryOptions
from shoehorn.nets._training.checkpoint import Checkpoint, copy_to_host
from shoehorn.profiler import profile

# Those of torchvision's and timm's models, and for the others what their papers' layers add up to.
COUNTS = {
    "alexnet": 62_378_344,
    "cifar10": 1_422_858,
    "densenet121": 7_978_856,
    "inception_v4": 42_679_816,
    "lenet": 431_080,
    "resnet20": 269_722,
    "resnet32": 464_154,
    "resnet50": 25_557_032,
    "resnet101": 44_549_160,
    "resnet152": 60_192_808,
    "resnet2498": 920_635_688,
    "vgg16": 138_357_544,
    "vgg19": 143_667_240,
}


def test_parameter_counts():
    assert {name: network.parameter_count() for name, network in NETWORKS.items()} == COUNTS


@pytest.mark.parametrize("name", sorted(set(NETWORKS) - {"resnet101", "resnet152", "resnet2498"}))
def test_a_step_keeps_its_state_in_float32_and_multiplies_in_bfloat16(name):
    network = NETWORKS[name]
    if name == "densenet121":
        # Its other 50 blocks are like these, and each is traced anew.
        network = replace(network, layers=partial(densenet, (2, 2, 2, 2)))
    network = replace(network, recipe=replace(network.recipe, dtype="bfloat16"))
    model = Model(network, network.image_shape, network.classes)
    state, images, labels = model.abstract_arguments(2)
    count = sum(leaf.size for leaf in jax.tree.leaves(state.parameters))
    assert count == network.parameter_count()
    with jax.numpy_rank_promotion("raise"):
        traced = jax.jit(model.train_step).trace(state, images, labels)
    after, loss = jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), traced.out_info)
    assert after == jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), state)
    assert loss == ((), np.float32)
    products = ("conv_general_dilated", "dot_general")
    types = {e.invars[0].aval.dtype.name for e in traced.jaxpr.eqns if e.primitive.name in products}
    assert types == {"bfloat16"}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("cifar10", "float32"),
        ("lenet", "float32"),
        ("cifar10", "bfloat16"),
        ("resnet20", "float32"),
    ],
)
def test_a_network_learns_a_batch(name, dtype):
    """From guessing among ten classes to giving each image's label more than half."""
    network, shape = NETWORKS[name], (NETWORKS[name].image_shape[0], 16, 16)
    model = Model(replace(network, recipe=replace(network.recipe, dtype=dtype)), shape, 10)
    images, _ = synthetic_data(shape, 10, 4, seed=0).test.take(np.arange(4))
    step, state = jax.jit(model.train_step), model.initial_state()
    for _ in range(100):
        state, loss = step(state, images, np.arange(4, dtype=np.int32))
        # No image's loss is more than the sum of all.
        if len(images) * loss < np.log(2):
            return
    pytest.fail(f"The loss is still {loss}.")


def test_lenet_follows_its_rates_with_nesterov_momentum_and_l2():
    optimiser = NETWORKS["lenet"].recipe.make_optimiser(1111)
    one = np.ones(1, np.float32)
    parameters, gradients = {"weight": one, "bias": one}, {"weight": 0 * one, "bias": one}

    def update(state, _):
        updates, state = optimiser.update(gradients, state, parameters)
        return state, updates

    updates = jax.lax.scan(update, optimiser.init(parameters), length=1001)[1]
    assert updates["bias"][0] == pytest.approx(-0.06 * 1.9)
    rates = -updates["bias"][np.array([199, 200, 599, 600, 800, 999, 1000]), 0] / 10
    np.testing.assert_allclose(rates, [0.06, 0.05, 0.05, 0.028, 0.006, 0.006, 0.001], rtol=1e-4)
    np.testing.assert_allclose(updates["weight"], 5e-4 * updates["bias"], rtol=1e-4)


@pytest.mark.parametrize(("per_activation", "axes"), [(True, (0,)), (False, (0, 1, 2))])
def test_batch_norm_learns_the_statistics_that_it_tests_with(per_activation, axes):
    rng, layer = np.random.default_rng(0), BatchNorm(per_activation)
    x = 3 + 2 * rng.standard_normal((64, 3, 3, 2), np.float32)
    _, parameters, running = layer.build(x.shape[1:], rng)
    apply = jax.jit(layer.apply, static_argnums=3)
    for _ in range(100):
        y, running = apply(parameters, running, x, True)
    np.testing.assert_allclose(y, (x - x.mean(axes)) / x.std(axes), atol=1e-4)
    np.testing.assert_allclose(apply(parameters, running, x[:1], False)[0], y[:1], atol=1e-3)


def test_the_mean_is_subtracted():
    images, labels = synthetic_data((1, 28, 28), 10, 4, seed=0).test.take(np.arange(4))
    mean = np.random.default_rng(0).integers(0, 100, (1, 28, 28), np.uint8)
    plain = Model(NETWORKS["lenet"], (1, 28, 28), 10)
    centred = Model(NETWORKS["lenet"], (1, 28, 28), 10, mean=mean.astype(np.float32))
    parameters, statistics, _ = plain.initial_state()
    expected, _ = jax.jit(plain.loss)(parameters, statistics, images // 2, labels)
    loss, _ = jax.jit(centred.loss)(parameters, statistics, images // 2 + mean, labels)
    np.testing.assert_allclose(loss, expected, rtol=1e-6)


@pytest.mark.parametrize(("name", "least"), [("lenet", 16), ("vgg16", 32), ("inception_v4", 75)])
def test_too_small_images_are_refused_with_the_least_size(name, least):
    Model(NETWORKS[name], (1, least, least), 10)
    message = f"{least - 1}x99 are too small .* under {least}.\n.* resnet20"
    with pytest.raises(DataError, match=message):
        Model(NETWORKS[name], (1, least - 1, 99), 10)


def test_images_that_would_blow_up_the_dense_layers_are_refused():
    with pytest.raises(DataError, match="at about 28x28"):
        Model(NETWORKS["lenet"], (3, 2000, 2000), 10)


def test_local_response_norm_sums_over_five_channels():
    x = 100 * np.random.default_rng(0).standard_normal((2, 3, 3, 8), np.float32)
    sums = np.stack([np.square(x[..., max(0, c - 2) : c + 3]).sum(-1) for c in range(8)], -1)
    np.testing.assert_allclose(LocalResponseNorm()(x), x / (1 + 2e-5 * sums) ** 0.75, rtol=1e-5)


def test_average_pooling_leaves_its_padding_out():
    x = np.arange(9, dtype=np.float32).reshape(1, 3, 3, 1)
    expected = [[2, 2.5, 3], [3.5, 4, 4.5], [5, 5.5, 6]]
    np.testing.assert_allclose(Pool("average", 3, 1, "SAME")(x)[0, ..., 0], expected, rtol=1e-6)


def test_dropout_draws_anew_in_each_step_and_rests_in_the_test():
    layer, x = Dropout(0.2), np.ones((100, 100), np.float32)
    running = layer.build((100,), np.random.default_rng(0)).statistics
    first, later = layer.apply(None, running, x, True)
    assert np.unique(first).tolist() == [0, 1.25]
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert (layer.apply(None, running, x, True)[0] == first).all()
    assert (layer.apply(None, later, x, True)[0] != first).mean() == pytest.approx(0.32, abs=0.02)
    assert layer.apply(None, running, x, False) == (x, running)


@pytest.mark.parametrize("offset", [0, 1])
def test_state_is_placed_in_no_more_than_its_own_size(pool, offset):
    array = np.frombuffer(mmap.mmap(-1, 8 << 20), np.float32)[offset:]
    before = pool.stats().live_bytes
    with profile() as recording:
        placed = MemoryOptions().place({"weight": array})["weight"].block_until_ready()
    assert array.nbytes <= pool.stats().live_bytes - before
    assert recording.peak_bytes - before < 1.1 * array.nbytes
    np.testing.assert_array_equal(placed, array)


def test_blocks_in_loops_train_and_are_saved_as_blocks_apart_are(monkeypatch):
    monkeypatch.setattr("shoehorn.nets._layers.scanned._MOST_UNROLLED_BLOCKS", 3)
    monkeypatch.setattr("shoehorn.nets._layers.scanned._MOST_BLOCKS_IN_SCAN", 2)
    network = replace(NETWORKS["resnet50"], layers=partial(bottleneck_resnet, (4,)))
    rng = np.random.default_rng(0)
    batch = rng.integers(0, 256, (4, 3, 16, 16), np.uint8), np.arange(4, dtype=np.int32)
    looped, apart = (Model(network, (3, 16, 16), 4, scan_blocks=own) for own in (True, False))
    assert len(jax.tree.leaves(looped.abstract_state)) < len(jax.tree.leaves(apart.abstract_state))
    state, _ = jax.jit(looped.train_step)(looped.initial_state(), *batch)
    saved = copy_to_host(jax.jit(apart.train_step)(apart.initial_state(), *batch)[0])
    assert_same(copy_to_host(state), saved, 5e-3)
    restored = Checkpoint(None, None, (1.0,), arrays=saved).restore(looped.abstract_state)
    assert_same(restored, state, 5e-3)
