import os
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoehorn.convert import DataError
from shoehorn.convert._datasets.cifar import convert_cifar10
from shoehorn.nets._data.batches import ordered_batches, shuffled_batches
from shoehorn.nets._data.datasets import Split, synthetic_data
from shoehorn.nets._data.folder import open_folder
from shoehorn.nets._models.recipe import Recipe


def batches(split, steps, seed=0, **recipe):
    made = shuffled_batches(split, Recipe(batch_size=8, rate=1, **recipe), steps, seed)
    return [np.array(part) for part in zip(*made, strict=True)]


def test_each_epoch_is_another_order_across_the_shards():
    numbers = np.arange(50, dtype=np.uint8)
    split = Split(np.split(numbers.reshape(-1, 1, 1, 1), [7, 7, 30]), numbers.astype(np.int32))

    def epochs(seed):
        images, labels = batches(split, range(12), seed)
        np.testing.assert_array_equal(images.ravel(), labels.ravel())
        return labels.reshape(2, 48).tolist()

    first, second = epochs(seed=1)
    assert len(set(first)) == len(set(second)) == 48
    assert sorted(first) != first != second
    assert epochs(seed=1) == [first, second] != epochs(seed=2)
    tested = np.concatenate([labels for _, labels in ordered_batches(split, 8)])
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


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-32"])
def test_class_names_that_are_not_utf8_are_refused(cifar_sample, tmp_path, encoding):
    convert_cifar10(cifar_sample, tmp_path, 1, 1)
    (tmp_path / "classes.txt").write_text(
        "bébé\n" * 10 if encoding == "cp1252" else "a\n" * 10, encoding
    )
    with pytest.raises(DataError, match=r"classes\.txt is not UTF-8"):
        open_folder(tmp_path)


@pytest.mark.parametrize("end", ["\n", " \n\n", "\r\n"])
def test_class_names_as_windows_saves_them(cifar_sample, tmp_path, end):
    convert_cifar10(cifar_sample, tmp_path, 1, 1)
    names = open_folder(tmp_path).classes
    (tmp_path / "classes.txt").write_text(end.join(names) + "\n\n", "utf-8-sig", newline="\r\n")
    assert open_folder(tmp_path).classes == names


@given(start=st.integers(0, 19), length=st.integers(1, 11), bytes_at_once=st.integers(1, 2000))
def test_a_run_that_starts_late_gets_the_same_batches(start, length, bytes_at_once):
    split = synthetic_data((1, 5, 6), 10, 7, seed=0).train
    whole = batches(split, range(30), crop=2, flip=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shoehorn.nets._data.batches._BYTES_AT_ONCE", bytes_at_once)
        late = batches(split, range(start, start + length), crop=2, flip=True)
    for part, of_whole in zip(late, whole, strict=True):
        np.testing.assert_array_equal(part, of_whole[start : start + length])


@pytest.mark.parametrize(("crop", "flip"), [(0, False), (0, True), (1, False), (2, True)])
def test_crop_and_flip_give_every_window_and_nothing_else(crop, flip):
    image = np.arange(2 * 5 * 6, dtype=np.uint8).reshape(2, 5, 6)
    split = Split([np.stack([image] * 8)], np.zeros(8, np.int32))
    padded, corners = np.pad(image, [(0,), (crop,), (crop,)], "reflect"), range(2 * crop + 1)
    windows = [padded[:, top : top + 5, left : left + 6] for top in corners for left in corners]
    windows += [window[..., ::-1] for window in windows] * flip
    seen = batches(split, range(80), crop=crop, flip=flip)[0].reshape(-1, 2, 5, 6)
    assert {one.tobytes() for one in seen} == {window.tobytes() for window in windows}
    assert (split.shards[0] == image).all()


def test_held_out_images_are_never_trained_on(cifar_sample, tmp_path):
    convert_cifar10(cifar_sample, tmp_path, 3, 1)
    whole = open_folder(tmp_path)
    data = whole.holding_out(0.1)

    def records(split):
        images, labels = split.take(np.arange(len(split)))
        return [(image.tobytes(), label) for image, label in zip(images, labels, strict=True)]

    assert len(data.test) == 100
    assert sorted(records(data.train) + records(data.test)) == sorted(records(whole.train))


@pytest.mark.parametrize(("train", "test"), [("train", "val"), ("my_data_train", "my_data_test")])
def test_the_names_that_convert_jpeg_gives(cifar_sample, tmp_path, train, test):
    convert_cifar10(cifar_sample, tmp_path, 2, 1)
    expected = open_folder(tmp_path)
    for path in list(tmp_path.glob("*.bin")):
        name = path.name.replace("cifar10_train", train).replace("cifar10_test", test)
        path.rename(tmp_path / name.replace("_image_", "_data_"))
    data = open_folder(tmp_path)
    assert data.train.fingerprint() == expected.train.fingerprint() != data.test.fingerprint()
    assert data.test.fingerprint() == expected.test.fingerprint()
