import os
import struct

import jax
import numpy as np
import pytest

from shoehorn.convert import DataError
from shoehorn.convert._cifar import convert_cifar10
from shoehorn.nets import _loader
from shoehorn.nets._data import Split, open_folder, synthetic
from shoehorn.nets._layers import BatchNorm
from shoehorn.nets._model import Model
from shoehorn.nets._networks import NETWORKS


def model_of(name):
    network = NETWORKS[name]
    return Model(network, network.image_shape, network.classes)


@pytest.mark.parametrize(
    ("name", "count"),
    [("cifar10", 1_422_858), ("lenet", 431_080), ("resnet20", 269_722), ("resnet50", 25_557_032)],
)
def test_parameter_counts(name, count):
    model = model_of(name)
    state, images, labels = model.abstract_arguments(2)
    assert sum(leaf.size for leaf in jax.tree.leaves(state.parameters)) == count
    with jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(model.train_step, state, images, labels)[0] == state


@pytest.mark.parametrize("name", ["cifar10", "lenet", "resnet20"])
def test_a_network_learns_a_batch(name):
    model = model_of(name)
    batch = synthetic(NETWORKS[name].image_shape, 10, 16, seed=0).test.take(np.arange(16))
    step, state, losses = jax.jit(model.train_step), model.initial_state(), []
    for _ in range(30):
        state, loss = step(state, *batch)
        losses.append(loss)
    assert min(losses) < 0.7 * losses[0]


def test_lenet_follows_its_rates_with_nesterov_momentum_and_l2():
    solver, parameters = NETWORKS["lenet"].solver, {"weight": np.ones(1), "bias": np.ones(1)}
    gradients = {"weight": np.zeros(1), "bias": np.ones(1)}

    def update(state, _):
        updates, state = solver.update(gradients, state, parameters)
        return state, updates

    updates = jax.lax.scan(update, solver.init(parameters), length=1001)[1]
    assert updates["bias"][0] == pytest.approx(-0.06 * 1.9)
    rates = -updates["bias"][np.array([199, 200, 599, 600, 800, 999, 1000]), 0] / 10
    np.testing.assert_allclose(rates, [0.06, 0.05, 0.05, 0.028, 0.006, 0.006, 0.001], rtol=1e-4)
    np.testing.assert_allclose(updates["weight"], 5e-4 * updates["bias"], rtol=1e-4)


@pytest.mark.parametrize(("per_activation", "axes"), [(True, (0,)), (False, (0, 1, 2))])
def test_batch_norm_learns_the_statistics_that_it_tests_with(per_activation, axes):
    rng, layer = np.random.default_rng(0), BatchNorm(per_activation)
    x = 3 + 2 * rng.standard_normal((64, 3, 3, 2), np.float32)
    _, parameters, running = layer.build(x.shape[1:], rng)
    for _ in range(100):
        y, running = layer.apply(parameters, running, x, True)
    np.testing.assert_allclose(y, (x - x.mean(axes)) / x.std(axes), atol=1e-4)
    np.testing.assert_allclose(layer.apply(parameters, running, x[:1], False)[0], y[:1], atol=1e-3)


def test_the_mean_is_subtracted():
    images, labels = synthetic((1, 28, 28), 10, 4, seed=0).test.take(np.arange(4))
    mean = np.random.default_rng(0).integers(0, 100, (1, 28, 28), np.uint8)
    plain = model_of("lenet")
    centred = Model(NETWORKS["lenet"], (1, 28, 28), 10, mean=mean.astype(np.float32))
    expected = plain.train_step(plain.initial_state(), images // 2, labels)[1]
    assert centred.train_step(centred.initial_state(), images // 2 + mean, labels)[1] == expected


def test_too_small_images_are_refused():
    with pytest.raises(DataError, match="8x8 are too small"):
        Model(NETWORKS["lenet"], (1, 8, 8), 10)


def test_each_epoch_is_another_order_across_the_shards():
    numbers = np.arange(50, dtype=np.uint8)
    split = Split(np.split(numbers.reshape(-1, 1, 1, 1), [7, 7, 30]), numbers.astype(np.int32))

    def epochs(seed):
        images, labels = map(np.array, zip(*_loader.shuffled(split, 8, 12, seed), strict=True))
        np.testing.assert_array_equal(images.ravel(), labels.ravel())
        return labels.reshape(2, 48).tolist()

    first, second = epochs(seed=1)
    assert len(set(first)) == len(set(second)) == 48
    assert sorted(first) != first != second
    assert epochs(seed=1) == [first, second] != epochs(seed=2)
    tested = np.concatenate([labels for _, labels in _loader.in_order(split, 8)])
    assert (len(tested), tested[:50].tolist()) == (56, numbers.tolist())


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("cifar10_train_image_1.bin", os.remove, "where train shard 1 should be"),
        ("cifar10_test_image_0.bin", os.remove, "has no .*_test_image"),
        ("cifar10_train_label_2.bin", os.remove, "label_2.bin is missing"),
        ("cifar10_train_image_0.bin", lambda path: os.truncate(path, 999), "cut short"),
        ("mnist_train_image.bin", lambda path: path.touch(), "several data sets"),
        ("classes.txt", lambda path: path.write_text("cat\ndog\n"), "outside 0 to 1"),
        (
            "cifar10_test_label_0.bin",
            lambda path: path.write_bytes(struct.pack("<4Qi", 1, 1, 1, 1, 0)),
            "1 labels",
        ),
    ],
)
def test_a_folder_whose_files_do_not_go_together(cifar_sample, tmp_path, name, damage, message):
    convert_cifar10(cifar_sample, tmp_path, 3, 1)
    assert len(open_folder(tmp_path).train) == 1000
    damage(tmp_path / name)
    with pytest.raises(DataError, match=message):
        open_folder(tmp_path)


def test_class_names_as_windows_saves_them(cifar_sample, tmp_path):
    convert_cifar10(cifar_sample, tmp_path, 1, 1)
    names = open_folder(tmp_path).classes
    (tmp_path / "classes.txt").write_text("\n".join(names) + "\n\n", "utf-8-sig", newline="\r\n")
    assert open_folder(tmp_path).classes == names
