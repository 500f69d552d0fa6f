"""`shoehorn detect`, with a tiny backbone on made-up pictures of coloured blocks."""

import json
import os
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from data_files import encoded, noise, write
from PIL import Image
from recordings import files_of, shoehorn, summary_of
from test_checkpoint import checkpoint_of
from test_voc import make, thing, xml

from shoehorn.nets._detection.data.examples import Example, read_split
from shoehorn.nets._detection.data.folder import VocFolder
from shoehorn.nets._detection.data.loader import ImageLoader
from shoehorn.nets._detection.evaluation import default_test_examples
from shoehorn.nets._detection.inference import detector_of
from shoehorn.nets._detection.model.backbones import BACKBONES
from shoehorn.nets._layers.basic import Conv, Dense, Dropout, Relu
from shoehorn.nets._layers.combinators import Chain
from shoehorn.nets._training.checkpoint import load_checkpoint, save_checkpoint
from shoehorn.profiler import install

COLOURS = {"blue": (30, 30, 230), "red <b>": (230, 30, 30)}
# An epoch has 13 steps, so one ends between these.
STEPS, KILLED = 120, 114
ON_CPU = jax.default_backend() == "cpu"


def draw_blocks(path, rng, width, height, count):
    """Side by side, each in a cell of 64 pixels."""
    pixels, objects = rng.integers(100, 140, (height, width, 3), np.uint8), []
    for cell in range(count):
        name = list(COLOURS)[rng.integers(2)]
        (left, top), (wide, high) = rng.integers(0, 16, 2), rng.integers(36, 48, 2)
        left += 64 * cell
        pixels[top : top + high, left : left + wide] = COLOURS[name]
        objects.append(thing(name, (left + 1, top + 1, left + wide, top + high)))
    make(path.parent, {f"{path.name}.xml": xml(*objects)})
    Image.fromarray(pixels).save(f"{path}.png")


@pytest.fixture(scope="module", autouse=True)
def tiny():
    trunk = Chain(
        Conv(12, 5, 4, "CENTRED"), Relu(), Conv(24, 7, 4, "CENTRED"), Relu(), Conv(24, 3), Relu()
    )
    head = Chain(Dense(256), Relu(), Dropout(0.05))
    with pytest.MonkeyPatch.context() as patch:
        small = replace(BACKBONES["zf"], trunk=trunk, proposal_channels=16, bins=4, head=head)
        patch.setitem(BACKBONES, "zf", small)
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("blocks"), np.random.default_rng(0)
    for number in range(18):
        # Of several widths, and one without objects.
        count = number and 1 + (number % 3 > 0)
        draw_blocks(
            root / ("train" if number < 13 else "test") / str(number), rng, 128 + number, 96, count
        )
    return root


@pytest.fixture(scope="module")
def train(data):
    recipe = "--image-size", 96, "--solver", "adamw", "--rate", 0.002, "--schedule", "cosine"
    return "detect", "train", "zf", "--data", data, "--steps", STEPS, *recipe


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    """Beside it lies `killed`, with the checkpoint that a kill near its end would have left."""

    def keeping(run, checkpoint):
        save_checkpoint(run, checkpoint)
        if len(checkpoint.losses) == KILLED:
            shutil.copytree(run, run.with_name("killed"))

    run = tmp_path_factory.mktemp("runs") / "unbroken"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shoehorn.nets._training.runner.save_checkpoint", keeping)
        result = shoehorn(*train, "--out", run, "--checkpoint-every", KILLED)
    assert "at IoU 0.5, on test" in result.stdout, result.stderr
    return run


@pytest.fixture(scope="module")
def short_run(data, tmp_path_factory):
    """Beside it lie its `stderr`, and its `data` with two cut JPEGs."""
    root = tmp_path_factory.mktemp("short_run")
    other = shutil.copytree(data, root / "data")
    for split in ("train", "test"):
        make(other, {f"{split}/cut.xml": xml(thing("only here"))})
        write(other / split / "cut.jpg", encoded(noise(96, 128, 3), "JPEG")[:3000])
    options = "--data", other, "--steps", 14, "--image-size", 32, "--policy", "none"
    result = shoehorn("detect", "train", "zf", *options, "--out", root / "run")
    assert result.exit_code == 0, result.stderr
    (root / "stderr").write_text(result.stderr)
    return root / "run"


@pytest.mark.slow
def test_it_learns_and_eval_agrees(run):
    summary = summary_of(run)
    assert (len(summary["losses"]), summary["classes"]) == (STEPS, list(COLOURS))
    assert summary["mean_average_precision"] > 0.5
    result = json.loads(shoehorn("detect", "eval", run, "--json").stdout)
    assert (result["split"], result["images"], result["steps"]) == ("test", 5, STEPS)
    each = {own["name"]: own["average_precision"] for own in result["classes"]}
    assert each == summary["average_precision"]
    assert "Mean average precision at IoU 0.5: " in (
        text := shoehorn("detect", "eval", run, "--split", "Train").stdout
    )
    assert "on 13 images of the split train" in text


@pytest.mark.slow
def test_a_run_that_is_killed_ends_as_the_unbroken_one(train, run):
    killed = run.with_name("killed")
    # The settings are the checkpoint's.
    assert shoehorn(*train[:5], "--out", killed, "--resume").exit_code == 0
    assert summary_of(killed).keys() == summary_of(run).keys()
    ours, theirs = load_checkpoint(killed), load_checkpoint(run)
    np.testing.assert_allclose(ours.losses[: KILLED + 1], theirs.losses[: KILLED + 1], rtol=1e-3)
    # A GPU's convolutions add in no fixed order.
    if ON_CPU:
        assert ours.losses == theirs.losses
        jax.tree.map(np.testing.assert_array_equal, ours.arrays, theirs.arrays)


@pytest.mark.slow
def test_both_orientations_with_a_state_larger_than_the_budget(tmp_path, monkeypatch, pool):
    head = Chain(Dense(1024), *[Relu(), Dense(1024)] * 7)
    monkeypatch.setitem(BACKBONES, "zf", replace(BACKBONES["zf"], head=head))
    rng, data = np.random.default_rng(0), tmp_path / "data"
    for number, size in enumerate([(96, 64), (64, 96), (96, 64)]):
        draw_blocks(data / str(number), rng, *size, 1)
    options = "--data", data, "--out", tmp_path / "run", "--image-size", 32, "--steps", 2
    budget = (48 if ON_CPU else 96) << 20
    result = shoehorn("detect", "train", "zf", *options, "--budget", budget, "--offload-state")
    assert "10% of it is held out" in result.stderr
    assert "on the held-out images" in result.stdout, result.stderr
    summary, saved = summary_of(tmp_path / "run"), load_checkpoint(tmp_path / "run")
    assert summary["peak_bytes"] <= summary["budget_bytes"] == budget
    assert sum(array.nbytes for array in saved.arrays.values()) > 56 << 20

    split, held = default_test_examples(VocFolder(data), saved.settings)
    examples = [own for own in read_split(VocFolder(data), "all") if own.image != held[0].image]
    loader, detector = ImageLoader(examples, saved.settings), detector_of(saved.settings)
    assert (split, len(held), sorted(loader.canvases)) == (None, 1, [(32, 48), (48, 32)])
    install(limit=2**62)
    state = detector.initial_state(0)
    losses, _ = jax.jit(detector.losses)(*state[:2], *next(loader.shuffled(range(1))))
    assert sum(map(float, losses.values())) == pytest.approx(summary["losses"][0], rel=1e-3)


def test_a_cut_jpeg_is_left_out_before_training_and_testing(short_run, tmp_path):
    run, other = short_run, short_run.with_name("data")
    assert run.with_name("stderr").read_text().count("cut.jpg") == 2
    summary = summary_of(run)
    assert (len(summary["losses"]), summary["classes"]) == (14, list(COLOURS))
    split, examples = default_test_examples(VocFolder(other), load_checkpoint(run).settings)
    assert (split, [own.image.stem for own in examples]) == ("test", ["13", "14", "15", "16", "17"])
    result = shoehorn("detect", "demo", run, other / "test/cut.jpg", "--out", tmp_path / "drawn")
    assert "cut.jpg can't be decoded" in result.stderr
    assert not (tmp_path / "drawn").exists()


@pytest.mark.slow
def test_demo_draws_on_copies(run, data, tmp_path):
    inputs = [tmp_path / name for name in ("a.png", "x/a.png", "a.boxes.jpg")]
    for path in inputs:
        path.parent.mkdir(exist_ok=True)
        Image.open(data / "test/13.png").save(path)
    before = [path.read_bytes() for path in inputs]
    options = "--out", tmp_path, "--threshold", 0.3, "--json"
    results = json.loads(shoehorn("detect", "demo", run, *inputs, *options).stdout)
    assert [path.read_bytes() for path in inputs] == before
    names = [os.path.basename(result["drawn"]) for result in results]
    assert names == ["a.boxes-2.jpg", "a.boxes-3.jpg", "a.boxes.boxes.jpg"]

    example, best = read_split(VocFolder(data), "test")[0], results[0]["objects"][0]
    centre = np.reshape(best["box"], (2, 2)).mean(0)
    around = ((example.boxes[:, :2] < centre) & (centre < example.boxes[:, 2:])).all(1)
    assert np.array(example.names)[around].tolist() == [best["name"]]
    drawn, plain = (np.int16(Image.open(path)) for path in (results[0]["drawn"], inputs[0]))
    left, _, right, bottom = map(int, best["box"])
    assert np.abs(drawn - plain)[bottom, left:right].mean() > 20 > np.abs(drawn - plain)[-9:].mean()
    assert "13.xml" in shoehorn("detect", "demo", run, data / "test/13.xml", *options).stderr


def test_boxes_follow_their_pixels_through_scaling_and_flips(short_run, data):
    settings = replace(load_checkpoint(short_run).settings, image_shape=(3, 96, 160))
    loader = ImageLoader(read_split(VocFolder(data), "train"), settings)
    batches, sides = list(loader.shuffled(range(26))), set()
    for picture, objects in batches:
        assert picture.pixels.shape == (3, 96, 140)
        assert not picture.pixels[:, :, int(picture.extent[0]) :].any()
        for (left, top, right, bottom), label in zip(
            objects.boxes.astype(int), objects.labels, strict=True
        ):
            if label:
                inside = picture.pixels[:, top + 2 : bottom - 1, left + 2 : right - 1]
                assert (list(COLOURS.values())[label - 1] == inside.T).all()
        sides.add(objects.boxes[0, 0] < 16 if objects.labels[0] else None)
    assert sides == {True, False, None}
    jax.tree.map(
        np.testing.assert_array_equal, list(loader.shuffled(range(11, 15))), batches[11:15]
    )


@pytest.mark.parametrize(
    ("sizes", "canvases"),
    [
        ([(640, 480)], [(600, 800)]),
        ([(640, 480), (500, 500)], [(600, 800)]),
        ([(500, 375), (500, 200), (333, 500), (90, 90)], [(600, 1000), (901, 600)]),
        ([(65_000, 1)], [(1, 1000)]),
    ],
)
def test_canvases(short_run, sizes, canvases):
    settings = replace(load_checkpoint(short_run).settings, image_shape=(3, 600, 1000))
    assert ImageLoader([Example(short_run, *size) for size in sizes], settings).canvases == canvases


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--batch-size", 2], "one image a step"),
        (["--crop", 4], "whole images"),
        (["--mean", "mean"], "ImageNet's mean"),
        (["--data", "synthetic"], "no synthetic data"),
        (["--data", "nowhere"], "nowhere is not a folder"),
        (["--epochs", 1], "not both"),
        (["--test-split", "val"], "has no split val.\nName one such as all, test, train."),
        (["--test-split", "test", "--validation", 0.5], "Give one of them"),
        (["--validation", 0.99], "leaves no image to train on"),
        (["--pretrained", "a.safetensors"], "have no zf"),
    ],
)
def test_a_mistake_leaves_no_run(train, tmp_path, options, cause):
    result = shoehorn(*train, "--out", tmp_path / "run", *options)
    assert result.exit_code
    assert cause in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_finished_run_stays_as_it_is(train, run, data, tmp_path):
    other = shutil.copytree(data, tmp_path / "other")
    before = files_of(run)
    assert shoehorn(*train, "--out", run, "--resume", "--data", other).exit_code == 0
    make(other, {"train/1.xml": xml(thing("blue"))})
    for options, cause in [
        ([], "already holds a run"),
        (["--resume", "--image-size", 64], "the image size 96, not 64"),
        (["--resume", "--train-split", "all"], "the train split train, not all"),
        (["--resume", "--rate", 1], "the rate 0.002, not 1"),
        (["--resume", "--data", other], "other data"),
    ]:
        assert cause in shoehorn(*train, "--out", run, *options).stderr
    assert files_of(run) == before


def test_the_other_kind_of_run_names_its_command(train, short_run, data, tmp_path):
    save_checkpoint(tmp_path, checkpoint_of("sgd")[0])
    run, image = short_run, data / "test/13.png"
    for words, command in [
        (("eval", run), "shoehorn detect eval"),
        (("predict", run, image), "shoehorn detect demo"),
        (
            ("train", "lenet", "--data", "synthetic", "--out", run, "--resume"),
            "shoehorn detect train",
        ),
        (("detect", "eval", tmp_path), "shoehorn eval"),
        (("detect", "demo", tmp_path, image, "--out", tmp_path), "shoehorn predict"),
        ((*train, "--out", tmp_path, "--resume"), "started with shoehorn train"),
    ]:
        assert command in shoehorn(*words).stderr
