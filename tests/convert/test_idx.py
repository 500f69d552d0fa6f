import gzip
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from data_files import (
    STAND_INS,
    assert_refused,
    container,
    converted,
    idx,
    noise,
    run,
    write,
    write_all,
)
from hypothesis import given, settings
from hypothesis import strategies as st

IMAGES, LABELS = noise(12, 5, 7), np.arange(12, dtype=np.uint8) % 10
TRAIN_IMAGES, TEST_LABELS = "train-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def files(prefix="", test="t10k", labels=LABELS):
    return {
        f"{prefix}{split}-{kind}-ubyte": idx(array[:count])
        for split, count in (("train", None), (test, 4))
        for kind, array in (("images-idx3", IMAGES), ("labels-idx1", labels))
    }


def expected(images=IMAGES, labels=LABELS):
    return {
        f"mnist_{split}_{kind}.bin": container(array[:count])
        for split, count in (("train", None), ("test", 4))
        for kind, array in (("image", images[:, None]), ("label", labels))
    }


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.booleans(),
            st.sampled_from(["", ".gz"]),
            st.sampled_from(["-idx", ".idx"]),
            st.sampled_from([str.lower, str.upper, str.title]),
            st.booleans(),
        ),
        min_size=4,
        max_size=4,
    ),
    st.sampled_from([".", "my data/raw"]),
)
def test_any_spelling_and_packing_gives_the_same_bytes(tmp_path_factory, forms, folder):
    source = tmp_path_factory.mktemp("source")
    for (name, data), (zipped, suffix, mark, case, wrapped) in zip(
        files().items(), forms, strict=True
    ):
        name = case(name.replace("-idx", mark) + suffix)
        wrapper = name if wrapped and folder == "." else ""
        write(source / folder / wrapper / name, gzip.compress(data) if zipped else data)
        write(source / folder / f"._{name}", b"\0\5\x16\7")
    assert converted("convert_mnist", source, source / "out") == expected()


@pytest.mark.parametrize(
    ("name", "classes", "last"),
    [
        ("balanced", 47, "t"),
        ("bymerge", 47, "t"),
        ("byclass", 62, "z"),
        ("digits", 10, "9"),
        ("mnist", 10, "9"),
        ("letters", 26, "Z"),
    ],
)
def test_emnist_is_turned_upright_and_counted_from_0(tmp_path, name, classes, last):
    labels = np.linspace(0, classes - 1, 12).astype(np.uint8)
    write_all(tmp_path / "gzip", files(f"emnist-{name}-", "test", labels + (name == "letters")))
    written = converted("convert_mnist", tmp_path, tmp_path / "out")
    names = written.pop("classes.txt").decode().split()
    assert (len(names), names[-1]) == (classes, last)
    assert written == expected(IMAGES.transpose(0, 2, 1), labels)


def test_of_several_sets_one_is_named_by_a_file(tmp_path):
    write_all(
        tmp_path, files("emnist-digits-", "test") | files("emnist-letters-", "test", LABELS + 1)
    )
    letters = tmp_path / "emnist-letters-test-images-idx3-ubyte"
    assert_refused(run("convert_mnist", tmp_path, tmp_path / "out"), "emnist-digits-", letters)
    assert converted("convert_mnist", letters, tmp_path / "out")["classes.txt"].startswith(b"A\n")


def test_a_missing_file_is_not_made_up_for_by_another_data_set(tmp_path):
    (write_all(tmp_path, files() | files("fashion/")) / TEST_LABELS).unlink()
    assert_refused(run("convert_mnist", tmp_path, tmp_path / "out"), TEST_LABELS, "missing")


def test_a_letter_0_is_refused(tmp_path):
    write_all(tmp_path, files("emnist-letters-", "test"))
    assert_refused(run("convert_mnist", tmp_path, tmp_path), "train-labels", "label 0", "1 to 26")


@pytest.mark.parametrize(
    ("folder", "last"), [("KMNIST/raw", "wo"), ("kmnist", "wo"), ("Fashion-MNIST", "Ankle boot")]
)
def test_a_folder_gives_the_class_names(tmp_path, folder, last):
    written = converted("convert_mnist", write_all(tmp_path / folder, files()), tmp_path / "out")
    assert written.pop("classes.txt").decode().splitlines()[9:] == [last]
    assert written == expected()


@pytest.mark.slow
@pytest.mark.skipif("SHOEHORN_DATASETS" not in os.environ, reason="SHOEHORN_DATASETS is not set")
@pytest.mark.parametrize(("name", "last"), [("mnist", b"9\n"), ("fashion-mnist", b"Ankle boot\n")])
def test_the_official_labels_give_the_class_names(tmp_path, name, last):
    (tmp_path / "source").symlink_to(Path(os.environ["SHOEHORN_DATASETS"], name).absolute())
    written = converted("convert_mnist", tmp_path / "source", tmp_path / "out")
    assert written["classes.txt"].endswith(last)


def test_unknown_data_does_not_inherit_class_names(tmp_path):
    earlier = converted("convert_mnist", write_all(tmp_path / "kmnist", files()), tmp_path / "out")
    written = converted("convert_mnist", write_all(tmp_path / "other", files()), tmp_path / "out")
    assert written == expected() | {"classes.old.txt": earlier["classes.txt"]}


PROMISE = struct.pack(">4I", 0x803, 2**32 - 1, 4096, 4096)
DAMAGE = [
    *((TRAIN_IMAGES, content, cause) for cause, content in STAND_INS.items()),
    (TRAIN_IMAGES, gzip.compress(STAND_INS["HTML"]), "HTML"),
    (TRAIN_IMAGES, PROMISE + bytes(99), "header promises"),
    (TRAIN_IMAGES, gzip.compress(PROMISE), "header promises"),
    (TRAIN_IMAGES, struct.pack(">4I", 0x803, 12, 4097, 1), "4,096"),
    (TRAIN_IMAGES, idx(IMAGES) + b"\0", "goes on after"),
    (TRAIN_IMAGES, idx(IMAGES[:11]), "11 images"),
    (TRAIN_IMAGES, idx(IMAGES[:, :4]), "different sizes"),
    (TRAIN_IMAGES, idx(LABELS), "but of labels"),
    (TEST_LABELS, idx(np.uint8([1, 2, 10, 3])), "label 10"),
    (TEST_LABELS, None, "missing"),
]


@pytest.mark.parametrize(("name", "content", "cause"), DAMAGE, ids=[row[2] for row in DAMAGE])
def test_damage_is_named_and_leaves_no_output(tmp_path, name, content, cause):
    path = write_all(tmp_path, files()) / name
    path.unlink() if content is None else path.write_bytes(content)
    assert_refused(run("convert_mnist", tmp_path, tmp_path / "new" / "out"), name, cause)
    assert not (tmp_path / "new").exists()


@settings(max_examples=40)
@given(st.lists(st.sampled_from([0, 1, 5, 7, 12, 0x801, 0x803, 2**32 - 1]), min_size=4, max_size=4))
def test_any_header_but_the_right_one_is_named(tmp_path, header):
    write_all(tmp_path, files() | {TRAIN_IMAGES: struct.pack(">4I", *header) + IMAGES.tobytes()})
    result = run("convert_mnist", tmp_path, tmp_path / "out")
    assert (TRAIN_IMAGES in result.stderr) == (header != [0x803, *IMAGES.shape])
