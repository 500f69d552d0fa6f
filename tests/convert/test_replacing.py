"""What a converter may replace, and what it must leave."""

import os
import shutil

import numpy as np
import pytest
from data_files import (
    assert_refused,
    cifar10_files,
    container,
    contents,
    converted,
    encoded,
    idx,
    noise,
    run,
    tar_gz,
    write,
    write_all,
)

from shoehorn.convert import read_images, read_mean
from shoehorn.convert._datasets.listed import convert_jpeg
from shoehorn.convert._output.pictures import write_pictures
from shoehorn.convert._output.record import RECORD_FILE

NAMES = [f"{name}/{number}.png" for name in "ab" for number in range(3)]
PICTURES = ["convert_jpeg", "convert_folders"]
COMMANDS = [*PICTURES, "convert_mnist", "convert_cifar10"]


def make(command, folder, seed):
    """Each seed gives other data under the same names."""
    if command == "convert_cifar10":
        return write_all(folder, cifar10_files(seed))
    if command == "convert_mnist":
        for index, split in enumerate(("train", "t10k")):
            write(folder / f"{split}-images-idx3-ubyte", idx(noise(6, 4, 4, seed=2 * seed + index)))
            write(folder / f"{split}-labels-idx1-ubyte", idx(noise(6) % 10))
        return folder
    pixels = noise(len(NAMES), 4, 4, 3, seed=seed)
    return write_all(folder, dict(zip(NAMES, map(encoded, pixels), strict=True)))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(tmp_path, out):
    def convert(command, source, *options, size=4, shards=2, prefix="train", out=out):
        if command == "convert_jpeg":
            names = sorted(str(path.relative_to(source)) for path in source.rglob("*.png"))
            text = "".join(f"{name} {ord(name[0])}\n" for name in names)
            listing = write(tmp_path / "list", text.encode())
            return run(command, source, listing, out, prefix, size, size, shards, *options)
        own = {"convert_folders": ["--size", size], "convert_cifar10": [shards, 1]}
        return run(command, source, out, *own.get(command, []), *options)

    return convert


@pytest.fixture
def replaces(convert, out, tmp_path):
    def replaces(*arguments, **options):
        result = convert(*arguments, **options)
        assert result.exit_code == 0, result.stderr
        convert(*arguments, **options, out=tmp_path / "fresh")
        assert contents(out) == contents(tmp_path / "fresh")
        shutil.rmtree(tmp_path / "fresh")

    return replaces


@pytest.fixture
def needs_force(convert, replaces, out):
    def needs_force(cause, *arguments, **options):
        before = contents(out)
        assert_refused(convert(*arguments, **options), out, cause, "--force")
        assert contents(out) == before
        replaces(*arguments, "--force", **options)

    return needs_force


@pytest.mark.parametrize("record", ["whole", "missing", "cut"])
@pytest.mark.parametrize("name", ["monday", "tuesday"])
def test_the_only_copy_after_d_is_kept(convert, needs_force, tmp_path, out, name, record):
    convert("convert_jpeg", make("convert_jpeg", tmp_path / "monday", 0), "-d", shards=3)
    source = make("convert_jpeg", tmp_path / name, 1)
    if record != "whole":
        os.truncate(out / RECORD_FILE, 40) if record == "cut" else (out / RECORD_FILE).unlink()
    cause = "only copy" if record == "whole" else "other images"
    needs_force(cause, "convert_jpeg", source, shards=1)
    assert convert("convert_jpeg", source, size=3).exit_code == 0


def test_d_holds_back_no_other_prefix_and_no_emptied_folder(convert, tmp_path, out):
    convert("convert_jpeg", make("convert_jpeg", tmp_path / "in", 0), "-d")
    source = make("convert_jpeg", tmp_path / "in", 1)
    assert convert("convert_jpeg", source, prefix="val").exit_code == 0
    assert_refused(convert("convert_jpeg", source), "only copy")
    for path in out.glob("train_*"):
        path.unlink()
    assert convert("convert_jpeg", source).exit_code == 0


def test_a_run_that_finishes_during_another_is_kept(convert, tmp_path, out, monkeypatch):
    first, second = (make("convert_jpeg", tmp_path / str(seed), seed) for seed in (0, 1))
    kept = {}

    def overtaken(*arguments):
        monkeypatch.undo()
        names = "".join(f"{name} 0\n" for name in NAMES).encode()
        options = {"prefix": "train", "shape": (3, 4, 4), "shards": 1, "seed": 0, "delete": True}
        convert_jpeg(second, write(tmp_path / "other", names), out, **options)
        kept.update({path.name: path.read_bytes() for path in out.glob("*.bin")})
        return write_pictures(*arguments)

    monkeypatch.setattr("shoehorn.convert._datasets.listed.write_pictures", overtaken)
    assert_refused(convert("convert_jpeg", first), "only copy")
    assert contents(out) == kept != {}


@pytest.mark.parametrize("command", [*PICTURES, "convert_mnist"])
def test_another_data_set_is_kept(convert, needs_force, tmp_path, command):
    convert(command, make(command, tmp_path / "first", 0))
    needs_force("other", command, make(command, tmp_path / "second", 1))


def test_the_same_images_with_other_labels_are_another_data_set(convert, needs_force, tmp_path):
    source = make("convert_mnist", tmp_path / "in", 0)
    convert("convert_mnist", source)
    write(source / "train-labels-idx1-ubyte", idx(np.zeros(6, np.uint8)))
    needs_force("other images or labels", "convert_mnist", source)


@pytest.mark.parametrize("command", COMMANDS)
def test_output_whose_sources_gave_way_to_others_is_kept(convert, needs_force, tmp_path, command):
    convert(command, make(command, tmp_path / "in", 0))
    shutil.rmtree(tmp_path / "in")
    needs_force("would replace", command, make(command, tmp_path / "in", 1))


@pytest.mark.parametrize("change", ["nothing", "moved", "no record", "cut"])
@pytest.mark.parametrize("command", COMMANDS)
def test_the_same_sources_go_on_replacing(convert, replaces, tmp_path, out, command, change):
    source = make(command, tmp_path / "in", 0)
    convert(command, source, shards=3)
    if change == "moved":
        source = source.rename(tmp_path / "elsewhere")
    elif change == "no record":
        (out / RECORD_FILE).unlink()
    elif change == "cut":
        for path, size in zip(sorted(out.glob("*.bin")), (0, 90, 38), strict=False):
            os.truncate(path, min(size, path.stat().st_size))
    replaces(command, source, *["--seed", 1] * (command in PICTURES), size=3, shards=1)


@pytest.mark.parametrize("command", PICTURES)
def test_pictures_may_be_weeded_out_edited_and_added(convert, replaces, tmp_path, command):
    source = make(command, tmp_path / "in", 0)
    convert(command, source)
    (source / "a/0.png").unlink()
    write_all(source, dict.fromkeys(["a/1.png", "c/0.png"], encoded(noise(5, 5))))
    replaces(command, source)


def test_cifar_replaces_a_sample_or_its_own_archive(convert, replaces, tmp_path):
    convert("convert_cifar10", make("convert_cifar10", tmp_path / "sample", 0))
    archive = write(tmp_path / "all.tar.gz", tar_gz(cifar10_files(1)))
    replaces("convert_cifar10", archive)
    archive.unlink()
    replaces("convert_cifar10", make("convert_cifar10", tmp_path / "unpacked", 1), shards=5)


@pytest.mark.parametrize(
    ("command", "name", "content", "cause"),
    [
        ("convert_jpeg", "train_data_7.bin", b"my own", "no converter's file"),
        ("convert_jpeg", "train_data_0.bin", container(noise(2, 1, 4, 4)), "other images"),
        ("convert_folders", "images_test_label.bin", b"my own", "no converter's file"),
        ("convert_mnist", "mnist_train_label.bin", container([9] * 6), "or labels"),
        (
            "convert_cifar10",
            "cifar10_test_image.bin",
            container(noise(1, 3, 32, 32, seed=99)),
            "other",
        ),
    ],
    ids=range(5),
)
def test_a_users_own_file_is_kept(
    convert, needs_force, tmp_path, out, command, name, content, cause
):
    source = make(command, tmp_path / "in", 0)
    convert(command, source)
    write(out / name, content)
    needs_force(cause, command, source)


def test_cifar_leaves_the_labels_of_a_list_with_its_prefix(convert, tmp_path, out):
    convert("convert_jpeg", make("convert_jpeg", tmp_path / "in", 0), prefix="cifar10_train")
    before, source = contents(out), make("convert_cifar10", tmp_path / "cifar", 0)
    assert_refused(convert("convert_cifar10", source, "--force"), "cifar10_train_data_0.bin")
    assert contents(out) == before


def test_a_later_versions_record_is_not_overwritten(convert, tmp_path, out):
    write(out / RECORD_FILE, b'{"version": 2}')
    source = make("convert_mnist", tmp_path / "in", 0)
    assert_refused(convert("convert_mnist", source), "later Shoehorn")


@pytest.mark.parametrize("command", COMMANDS)
def test_names_that_were_typed_for_this_data_stay(convert, tmp_path, out, command):
    source = make(command, tmp_path / "in", 0)
    convert(command, source)
    typed = b"mine\n" * (10 if command == "convert_cifar10" else 2)
    write(out / "classes.txt", typed)
    for size in (3, 5):
        assert convert(command, source, size=size).exit_code == 0
    assert {name: own for name, own in contents(out).items() if ".txt" in name} == {
        "classes.txt": typed
    }


def test_other_typed_names_are_set_aside_and_never_overwritten(convert, tmp_path, out):
    source = make("convert_folders", tmp_path / "in", 0)
    write(out / "classes.txt", b"before\nany data\n")
    assert "classes.old.txt" in convert("convert_folders", source).stderr
    write(out / "classes.txt", b"ant\nbee\n")
    for name in "0z":
        write(source / name / "0.png", encoded(noise(4, 4)))
        convert("convert_folders", source)
    assert {name: own for name, own in contents(out).items() if ".txt" in name} == {
        "classes.txt": b"0\na\nb\nz\n",
        "classes.old.txt": b"before\nany data\n",
        "classes.old-2.txt": b"ant\nbee\n",
    }


def test_names_of_a_data_set_that_came_between_do_not_stay(convert, tmp_path, out):
    source = make("convert_mnist", tmp_path / "kmnist", 0)
    names = converted("convert_mnist", source, out)["classes.txt"]
    convert("convert_cifar10", make("convert_cifar10", tmp_path / "cifar", 0))
    assert converted("convert_mnist", source, out)["classes.txt"] == names


def test_the_mean_replaces_only_a_mean_and_its_picture(tmp_path):
    images, mean, picture = (tmp_path / name for name in ("images", "mean", "mean.png"))
    for side in (2, 3):
        write(images, container(noise(4, 3, side, side)))
        assert run("compute_image_mean", images, mean, "--picture", picture).exit_code == 0
    np.testing.assert_allclose(read_mean(mean, (3, 3, 3)), read_images(images).mean(0))
    mine = {"classes.txt": b"cat\ndog\n", "digits": b"0\n1\n", "cat.png": encoded(noise(5, 5))}
    before = contents(write_all(tmp_path, mine))
    for name in mine:
        assert_refused(run("compute_image_mean", images, tmp_path / name), name, "would replace")
    result = run("compute_image_mean", images, mean, "--picture", tmp_path / "cat.png")
    assert_refused(result, "cat.png", "would be replaced")
    assert contents(tmp_path) == before
