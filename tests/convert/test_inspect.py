import numpy as np
import pytest
from data_files import (
    STAND_INS,
    assert_refused,
    container,
    contents,
    encoded,
    noise,
    run,
    write,
    write_all,
)
from PIL import Image

from shoehorn.convert._inspect import contact_sheet


def pair(split, labels, end="", word="image", channels=3):
    """Each image is one grey, which tells its label."""
    images = np.broadcast_to(np.reshape(labels, (-1, 1, 1, 1)) * 50, (len(labels), channels, 4, 4))
    return {
        f"{split}_{word}{end}.bin": container(images),
        f"{split}_label{end}.bin": container(labels),
    }


FILES = {
    **pair("pets_train", [2, 0, 0], "_0"),
    **pair("pets_train", [1, 0], "_1"),
    **pair("pets_test", [1, 1], "_0"),
    "classes.txt": "cat\nred panda\n猫\nowl\n".encode(),
}


def words(result):
    assert result.exit_code == 0, result.stderr
    return [" ".join(line.split()) for line in result.stdout.splitlines() if line]


def tiles(path, rows, block=0, left=contact_sheet._MARGIN):
    """The grey in the middle of the first four tiles of each row. White is no tile."""
    with Image.open(path) as sheet:
        assert sheet.format == "PNG"
        pixels = np.asarray(sheet)[
            contact_sheet._HEADING + 32 :, left + block * contact_sheet._BLOCK + 32 :, 0
        ]
    return pixels[:: contact_sheet._STEP, :: contact_sheet._STEP][:rows, :4].tolist()


def test_a_folder(tmp_path):
    assert words(run("inspect", write_all(tmp_path, FILES))) == [
        "pets_train: 5 images of 3x4x4 in 2 shards",
        "pets_test: 2 images of 3x4x4",
        "pets_train pets_test class",
        "3 0 0 cat",
        "1 2 1 red panda",
        "1 0 2 猫",
        "0 0 3 owl",
        f"Contact sheet: {tmp_path / 'contact_sheet.png'}",
    ]
    sheet, none = tmp_path / "contact_sheet.png", [255] * 4
    assert tiles(sheet, 4) == [[0, 0, 0, 255], [50, 255, 255, 255], [100, 255, 255, 255], none]
    assert tiles(sheet, 2, block=1) == [none, [50, 50, 255, 255]]


@pytest.mark.parametrize("name", ["val_data_0.bin", "val_label_0.bin"])
def test_either_file_of_a_pair(tmp_path, name):
    write_all(tmp_path, pair("val", [3, 1, 3], "_0", "data", channels=1))
    lines = words(run("inspect", tmp_path / name, "--out", tmp_path / "new/sheet.png"))
    assert (lines[0].partition(": ")[2], lines[2:4]) == ("3 images of 1x4x4", ["1 1", "2 3"])
    assert tiles(tmp_path / "new/sheet.png", 2) == [[50, 255, 255, 255], [150, 150, 255, 255]]


def test_a_sheet_replaces_that_of_other_data(tmp_path):
    for labels in ([0], [1, 2]):
        words(run("inspect", write_all(tmp_path, pair("train", labels))))
    assert tiles(tmp_path / "contact_sheet.png", 2) == [[50, 255, 255, 255], [100, 255, 255, 255]]


def test_a_file_on_its_own(tmp_path):
    images, labels = pair("x", [2, 1]).values()
    assert "without labels" in words(run("inspect", write(tmp_path / "images", images)))[0]
    assert tiles(tmp_path / "images.png", 1, left=16) == [[100, 50, 255, 255]]
    assert words(run("inspect", write(tmp_path / "labels", labels)))[2:] == ["1 1", "1 2"]


def test_names_are_not_lent_to_another_data_set(tmp_path):
    write_all(tmp_path, FILES | pair("digits_train", [4]))
    assert "cat" not in "".join(words(run("inspect", tmp_path))[:-1])


def test_a_name_cannot_steer_the_terminal(tmp_path):
    write_all(tmp_path, FILES | {"classes.txt": b"a\x1b[2Jb\nc\nd\n"})
    assert r"3 0 0 'a\x1b[2Jb'" in words(run("inspect", tmp_path))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pets_test_label_0.bin": container([1])}, "pets_test_label_0.bin has 1 labels"),
        ({"pets_test_label_0.bin": container([1, 4])}, "pets_test_label_0.bin has the label 4"),
        ({"pets_test_label_0.bin": container([1, -1])}, "has the label -1"),
        ({"pets_test_image_0.bin": FILES["pets_test_image_0.bin"][:-1]}, "cut short"),
        ({"pets_test_image_0.bin": STAND_INS["Git LFS"]}, "pets_test_image_0.bin is a Git LFS"),
        ({"classes.txt": "a\nb\nc\n".encode("utf-16")}, "classes.txt is not UTF-8"),
        ({"contact_sheet.png": encoded(noise(9, 9))}, "contact_sheet.png is not this command's"),
        ({"pets_train_label_2.bin": container([1])}, "no images file"),
        (pair("pets_train", [0], "_3"), "lacks shard 2"),
        (pair("pets_train", [0], "_2", channels=1), "pets_train_image_2.bin has 1x4x4"),
    ],
)
def test_damage_is_named_and_no_sheet_is_drawn(tmp_path, changes, cause):
    assert_refused(run("inspect", write_all(tmp_path, FILES | changes)), cause)
    assert contents(tmp_path) == FILES | changes


def test_the_sheet_cannot_replace_data(tmp_path):
    assert_refused(run("inspect", tmp_path), "no images or labels")
    result = run("inspect", write_all(tmp_path, FILES), "--out", tmp_path / "pets_test_image_0.bin")
    assert_refused(result, ".png")
    assert contents(tmp_path) == FILES
