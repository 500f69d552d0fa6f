import gzip
import os
import pickle
import tracemalloc

import numpy as np
import pytest
from data_files import (
    STAND_INS,
    assert_refused,
    cifar10_files,
    cifar_batch,
    container,
    converted,
    run,
    tar_gz,
    write,
    write_all,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from shoehorn.convert import _mean
from shoehorn.convert._datasets import cifar

FILES = cifar10_files()
FILES_100 = {"train.bin": cifar_batch(300, 20, 100), "test.bin": cifar_batch(7, 20, 100, seed=1)}
ARCHIVE = "cifar-10-binary.tar.gz"


def below(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


NESTED = below("cifar-10-batches-bin", FILES)
FORMS = {
    "parent": (NESTED, "."),
    "grandparent": (below("cifar-10-binary", NESTED), "."),
    "beside the Python edition": (NESTED | {"cifar-10-batches-py/data_batch_1": b"\x80"}, "."),
    "archive": ({ARCHIVE: tar_gz(NESTED)}, ARCHIVE),
    "archive's folder": ({ARCHIVE: tar_gz(NESTED)}, "."),
    "archive unzipped under its name": ({ARCHIVE: gzip.decompress(tar_gz(NESTED))}, ARCHIVE),
    "archive from a Mac": ({"a b": tar_gz({"._test_batch.bin": b"\0\5"} | FILES)}, "a b"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bytes_and_unpacks_nothing(tmp_path, form):
    files, name = FORMS[form]
    source = write_all(tmp_path / "данные 数据", files)
    before = sorted(source.rglob("*"))
    clean = converted("convert_cifar10", write_all(tmp_path / "clean", FILES), tmp_path / "a", 3, 2)
    assert converted("convert_cifar10", source / name, tmp_path / "b", 3, 2) == clean
    assert sorted(source.rglob("*")) == before


@settings(max_examples=15)
@given(order=st.permutations(list(FILES)), shards=st.integers(1, 20))
def test_the_order_in_an_archive_does_not_matter(tmp_path, order, shards):
    archive = write(tmp_path / ARCHIVE, tar_gz({name: FILES[name] for name in order}))
    clean = converted("convert_cifar10", write_all(tmp_path, FILES), tmp_path / "a", shards, 1)
    assert converted("convert_cifar10", archive, tmp_path / "b", shards, 1) == clean


@settings(max_examples=40)
@given(place=st.floats(0, 0.9999), flip=st.booleans())
def test_an_archive_cut_or_changed_anywhere_is_named(tmp_path, place, flip):
    whole = FORMS["archive"][0][ARCHIVE]
    # The ten bytes of gzip's header hold a time, which nothing checks.
    at = 10 + int(place * (len(whole) - 10))
    damaged = whole[:at] + (bytes([whole[at] ^ 255]) + whole[at + 1 :]) * flip
    assert_refused(
        run("convert_cifar10", write(tmp_path / ARCHIVE, damaged), tmp_path / "out"), ARCHIVE
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("cause", STAND_INS)
@pytest.mark.parametrize("place", ["batch", "member", "archive"])
def test_what_came_in_place_of_the_data_is_named(tmp_path, place, cause):
    files = FILES | {"data_batch_2.bin": STAND_INS[cause]}
    if place != "batch":
        files = {ARCHIVE: tar_gz(files) if place == "member" else STAND_INS[cause]}
    result = run("convert_cifar10", write_all(tmp_path, files), tmp_path / "out")
    assert_refused(result, ARCHIVE if place == "archive" else "data_batch_2.bin", cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("command", "files", "words"),
    [
        ("convert_cifar10", FILES_100, ["CIFAR-100", "convert_cifar100"]),
        ("convert_cifar10", {ARCHIVE: tar_gz(FILES_100)}, [ARCHIVE, "convert_cifar100"]),
        ("convert_cifar10", dict.fromkeys(FILES, FILES_100["test.bin"]), ["_1.bin", "CIFAR-100"]),
        ("convert_cifar100", NESTED, ["Run convert_cifar10 "]),
        ("convert_cifar10", {ARCHIVE: tar_gz(dict(list(FILES.items())[1:]))}, ["_1.bin in"]),
        ("convert_cifar10", below("a", FILES) | below("b", FILES), ["both have"]),
        ("convert_cifar10", {ARCHIVE: tar_gz(FILES | NESTED)}, ["two files called"]),
        ("convert_cifar10", {"notes.txt": b"x"}, ["data_batch_1.bin is missing", ARCHIVE]),
        ("convert_cifar10", {"data_batch_1.mat": b"MATLAB"}, ["Matlab edition", ARCHIVE]),
        ("convert_cifar100", {"x/train": b"\x80\2"}, ["Python edition", "cifar-100-binary.tar.gz"]),
        ("convert_cifar100", FILES_100 | {"test.bin": b"\1\x64" + bytes(3072)}, ["label 100"]),
        ("convert_cifar100", FILES_100 | {"test.bin": b"\x14\1" + bytes(3072)}, ["coarse label"]),
        ("convert_cifar100", FILES_100 | {"test.bin": bytes(4000)}, ["test.bin ends inside"]),
        ("convert_cifar100", FILES_100 | {"fine_label_names.txt": b"apple"}, ["names.txt has 1"]),
        ("convert_cifar100", FILES_100 | {"fine_label_names.txt": b"\xe9\n" * 100}, ["not UTF-8"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_the_wrong_data_is_refused(tmp_path, command, files, words):
    assert_refused(run(command, write_all(tmp_path, files), tmp_path / "out"), *words)
    assert not (tmp_path / "out").exists()


def test_cifar100_cut_between_two_records_is_refused(tmp_path):
    os.truncate(write_all(tmp_path, FILES_100) / "test.bin", 10_000 * 3074)
    assert_refused(run("convert_cifar100", tmp_path, tmp_path), "train.bin has 300", "50,000")


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("form", ["folder", "archive", "renamed"])
def test_the_python_edition_is_refused_without_being_unpickled(tmp_path, form):
    content = pickle.dumps(Trap(tmp_path / "ran"), 2)
    files = {name if form == "renamed" else name[:-4]: content for name in FILES}
    source = write_all(tmp_path, below("cifar-10-batches-py", files))
    if form == "archive":
        source = write(tmp_path / "cifar-10-python.tar.gz", tar_gz(files))
    assert_refused(run("convert_cifar10", source, tmp_path / "out"), "Python edition", ARCHIVE)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [False, True])
def test_cifar100_keeps_the_fine_labels(tmp_path, zipped):
    files = below("cifar-100-binary", FILES_100)
    write_all(tmp_path, {"cifar-100-binary.tar.gz": tar_gz(files)} if zipped else files)
    written = converted("convert_cifar100", tmp_path, tmp_path / "out")
    names = written.pop("classes.txt").decode().split()
    assert (len(names), names[0], names[19], names[99]) == (100, "apple", "cattle", "worm")
    assert names == sorted(set(names))
    for split in ("train", "test"):
        records = np.frombuffer(FILES_100[f"{split}.bin"], np.uint8).reshape(-1, 3074)
        images = records[:, 2:].reshape(-1, 3, 32, 32)
        assert written.pop(f"cifar100_{split}_image.bin") == container(images)
        assert written.pop(f"cifar100_{split}_label.bin") == container(records[:, 1])
    assert not written


def test_cifar100_takes_its_own_names_file(tmp_path):
    names = "".join(f"class {number}\r\n" for number in range(100)) + "\r\n"
    write_all(tmp_path, FILES_100 | {"fine_label_names.txt": names.encode()})
    written = converted("convert_cifar100", tmp_path, tmp_path / "out")
    assert written["classes.txt"].decode() == names.replace("\r", "")[:-1]


@pytest.mark.parametrize(("shards", "cause"), [(21, "can't fill"), (10**12, "limit")])
def test_too_many_shards(tmp_path, shards, cause):
    assert_refused(run("convert_cifar10", write_all(tmp_path, FILES), tmp_path, shards, 1), cause)


def test_memory_does_not_grow_with_the_data(tmp_path):
    files = FILES | {"test_batch.bin": bytes(3073 * 6000)}
    archive = write(tmp_path / ARCHIVE, tar_gz(files))
    tracemalloc.start()
    try:
        cifar.convert_cifar10(archive, tmp_path, 1, 1)
        _mean.compute_image_mean([tmp_path / "cifar10_test_image_0.bin"], tmp_path / "mean")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < len(files["test_batch.bin"]) / 3
