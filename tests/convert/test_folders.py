import unicodedata

import numpy as np
import pytest
from data_files import (
    STAND_INS,
    assert_refused,
    contents,
    converted,
    encoded,
    noise,
    run,
    write,
    write_all,
)

from shoehorn.convert import read_images, read_labels

# In the order of their code points, which neither a locale nor decomposed accents would give.
CLASSES = {"Zebra": 10, "fox": 5, "red panda": 2, "élan": 1, "猫": 5}
SIZE = "--size", "2x3"


def flat(value):
    return encoded(np.full((4, 4, 3), value, np.uint8))


FILES = {
    f"{name}/{'deeper/' * (number == 3)}{'éf'[number % 2]}{number}.png": flat(20 * label + number)
    for label, (name, count) in enumerate(CLASSES.items())
    for number in range(count)
}


def split(out, name):
    """Each image's one value, and the labels."""
    images = read_images(out / f"images_{name}_image.bin")
    assert images.shape[1:] == (3, 2, 3)
    return images[:, 0, 0, 0].tolist(), read_labels(out / f"images_{name}_label.bin").tolist()


@pytest.mark.parametrize(
    ("options", "tested"),
    [
        ([], [2, 1, 1, 0, 1]),
        (["--test-fraction", 0.5], [5, 3, 1, 0, 3]),
        (["--test-fraction", 0.99], [9, 4, 1, 0, 4]),
        (["--test-fraction", 0], [0, 0, 0, 0, 0]),
    ],
)
def test_each_class_is_split_and_no_picture_is_lost(tmp_path, options, tested):
    out = tmp_path / "out"
    written = converted("convert_folders", write_all(tmp_path / "in", FILES), out, *SIZE, *options)
    assert written["classes.txt"].decode().splitlines() == list(CLASSES)
    (train, train_labels), (test, test_labels) = split(out, "train"), split(out, "test")
    assert [test_labels.count(label) for label in range(5)] == tested
    assert len(set(train + test)) == len(train + test) == len(FILES)
    assert [value // 20 for value in train + test] == train_labels + test_labels
    assert train_labels != sorted(train_labels)


def test_the_seed_sets_the_split(tmp_path):
    source = write_all(tmp_path / "in", FILES)
    for seed in (1, 2):
        converted("convert_folders", source, tmp_path / str(seed), *SIZE, "--seed", seed)
    assert set(split(tmp_path / "1", "test")[0]) != set(split(tmp_path / "2", "test")[0])


def test_a_folder_as_a_mac_or_windows_leaves_it_gives_the_same_bytes(tmp_path):
    clean = converted("convert_folders", write_all(tmp_path / "in", FILES), tmp_path / "a", *SIZE)
    files = {unicodedata.normalize("NFD", name): FILES[name] for name in reversed(FILES)}
    files["fox/f1"] = files.pop("fox/f1.png")
    litter = [".DS_Store", "fox/._f1.png", "fox/Thumbs.db", "__MACOSX/fox/._a.png", ".git/a.png"]
    source = write_all(tmp_path / "my photos", files | dict.fromkeys(litter, b"\0\5"))
    write(source / "fox/notes.txt", b"Taken at dawn")
    (source / "fox/back").symlink_to(source)
    for out in ("out", "out", "again"):
        assert converted("convert_folders", source, source / out, *SIZE) == clean
    assert "notes.txt" in run("convert_folders", source, tmp_path / "b", *SIZE).stderr


@pytest.mark.parametrize(
    "damage",
    [encoded(noise(32, 32, 3), "JPEG")[:-200], *STAND_INS.values()],
    ids=["cut", *STAND_INS],
)
def test_a_damaged_picture_is_left_out_as_if_it_were_not_there(tmp_path, damage):
    clean = converted("convert_folders", write_all(tmp_path / "in", FILES), tmp_path / "a", *SIZE)
    path = write(tmp_path / "in/fox/b.jpg", damage)
    result = run("convert_folders", tmp_path / "in", tmp_path / "b", *SIZE)
    assert (result.exit_code, result.stderr.count(str(path))) == (0, 1)
    assert contents(tmp_path / "b") == clean


def test_a_class_whose_only_picture_is_damaged_keeps_its_label(tmp_path):
    source = write_all(tmp_path / "in", {"a/1.png": b"", "b/1.png": flat(1), "b/2.png": flat(1)})
    assert converted("convert_folders", source, tmp_path / "out", *SIZE)["classes.txt"] == b"a\nb\n"
    assert split(tmp_path / "out", "train") == split(tmp_path / "out", "test") == ([1], [1])


@pytest.mark.parametrize("name", ["test", "Val"])
def test_a_source_that_is_split_already_keeps_its_split(tmp_path, name):
    source, out = tmp_path / "in", tmp_path / "out"
    write_all(source, {"train/a/1.png": flat(1), "train/b/2.png": flat(2)})
    write(source / name / "b/3.png", flat(3))
    assert converted("convert_folders", source, out, *SIZE)["classes.txt"] == b"a\nb\n"
    assert split(out, "test") == ([3], [1])
    assert_refused(run("convert_folders", source, out, "--test-fraction", 0.1), "split already")
    write(source / name / "c/4.png", flat(4))
    assert_refused(run("convert_folders", source, out), source / name / "c")


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({"a.png": flat(0)}, [], "0 folders"),
        ({"train/a/1.png": flat(0), "test/1.png": flat(0)}, [], "no test or val folder"),
        (FILES | {"owl/.DS_Store": b"\0"}, [], "owl has no pictures"),
        (FILES | {f"fox/{n}.jpg": STAND_INS["Git LFS"] for n in "89"}, [], "git lfs pull"),
        (FILES | {"fox/9.pgm": b"P5 70000 1 255 "}, [], "70,000 pixels wide"),
        (FILES | {"fox/9.HEIC": b"\0\0\0\x18ftypheic"}, [], "9.HEIC"),
        (FILES | {"e\u0301lan/1.png": flat(0)}, [], "two spellings"),
        (FILES | {"a\nb/1.png": flat(0)}, [], "line of classes.txt"),
        (FILES, ["--size", "5000x10"], "4,096"),
        (FILES, ["--test-fraction", "20"], "less than 1"),
        (FILES, ["--test-fraction", "nan"], "less than 1"),
    ],
)
def test_what_cannot_be_converted_is_named(tmp_path, files, options, cause):
    source = write_all(tmp_path / "in", files)
    assert_refused(run("convert_folders", source, tmp_path / "out", *options), cause)
    assert not (tmp_path / "out").exists()
