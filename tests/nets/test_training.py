"""Runs that are stopped and resumed, and what can be done with a trained one."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mutations import mutated
from PIL import Image
from recordings import files_of, full_disk, shoehorn, summary_of

from shoehorn.convert import read_images, read_labels
from shoehorn.convert._datasets.cifar import convert_cifar10
from shoehorn.nets._classification.inference import Predictor
from shoehorn.nets._classification.metrics import classifier_scores
from shoehorn.nets._models import NETWORKS
from shoehorn.nets._training.checkpoint import CHECKPOINT_FILE, load_checkpoint
from shoehorn.profiler import fit

# With 250 training images, an epoch has 15 steps.
RECIPE = "--batch-size 16 --solver adamw --schedule cosine --warmup 0.2 --crop 2 --flip --seed 5"
STEPS = 36
ON_CPU = jax.default_backend() == "cpu"
# A GPU's convolutions add in no fixed order, and Adam amplifies that.
ROUNDING = 0 if ON_CPU else 0.05


@pytest.fixture(scope="module")
def data(cifar_sample, tmp_path_factory):
    source, folder = tmp_path_factory.mktemp("cifar"), tmp_path_factory.mktemp("data")
    for batch in cifar_sample.glob("*.bin"):
        records = 200 if batch.name == "test_batch.bin" else 50
        (source / batch.name).write_bytes(batch.read_bytes()[: records * (1 + 3 * 32 * 32)])
    convert_cifar10(source, folder, 1, 1)
    np.full((3, 32, 32), 120, "<f4").tofile(folder / "mean")
    return folder


@pytest.fixture(scope="module")
def train(data):
    options = "--data", data, "--mean", data / "mean", "--steps", STEPS, *RECIPE.split()
    return "train", "lenet", *options


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "unbroken"
    assert shoehorn(*train, "--out", run).exit_code == 0
    return run


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def assert_same_run(run, other, **tolerance):
    ours, theirs = load_checkpoint(run), load_checkpoint(other)
    assert summary_of(run)["losses"] == list(ours.losses)
    np.testing.assert_allclose(ours.losses, theirs.losses, **tolerance)
    assert ours.arrays.keys() == theirs.arrays.keys()
    for name, array in ours.arrays.items():
        np.testing.assert_allclose(array, theirs.arrays[name], err_msg=name, **tolerance)


@pytest.mark.slow
def test_a_run_that_is_killed_and_stopped_ends_as_the_unbroken_one(
    train, unbroken, tmp_path, monkeypatch, quick_compiler
):
    run = tmp_path / "run"
    # As in this process. A GPU would otherwise multiply in TF32.
    monkeypatch.setenv("JAX_DEFAULT_MATMUL_PRECISION", "highest")

    def interrupted(number, after, *options):
        words = *train, "--out", run, "--resume", "--checkpoint-every", 1, *options
        program = Path(sys.executable).with_name("shoehorn")
        with subprocess.Popen([program, *map(str, words)], stderr=subprocess.PIPE) as process:
            while process.poll() is None:
                # Held still, so that a slow reader can't miss the run.
                process.send_signal(signal.SIGSTOP)
                if (run / CHECKPOINT_FILE).exists() and len(load_checkpoint(run).losses) >= after:
                    process.send_signal(number)
                    process.send_signal(signal.SIGCONT)
                    break
                process.send_signal(signal.SIGCONT)
                time.sleep(0.01)
            return process.stderr.read().decode(), process.wait()

    assert interrupted(signal.SIGKILL, 3)[1] == -signal.SIGKILL
    # Whole pages of a GPU take more than this small step does.
    message, status = interrupted(signal.SIGTERM, 17, "--budget", "75%" if ON_CPU else "64MiB")
    assert status == 128 + signal.SIGTERM, message
    assert f"Stopped after step {len(load_checkpoint(run).losses)}. Add --resume" in message
    stopped = summary_of(run)
    assert stopped["peak_bytes"] <= stopped["budget_bytes"]
    assert (stopped["budget_bytes"] < stopped["jit_bytes"]) == ON_CPU
    assert shoehorn(*train, "--out", run, "--resume").exit_code == 0
    np.testing.assert_allclose(
        load_checkpoint(run).losses, load_checkpoint(unbroken).losses, rtol=2e-2
    )
    np.testing.assert_allclose(
        load_checkpoint(run).losses[:8], load_checkpoint(unbroken).losses[:8], rtol=1e-4
    )
    assert sorted(os.listdir(run)) == sorted(os.listdir(unbroken))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["the first step", "the test"])
def test_a_run_that_dies_at_either_end(train, unbroken, tmp_path, monkeypatch, victim):
    def die(*arguments):
        raise MemoryError("dead")

    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        if victim == "the test":
            patch.setattr(Predictor, "confusion", die)
        else:
            patch.setattr("shoehorn.nets._data.batches._augmented", die)
        assert "dead" in shoehorn(*train, "--out", run).stderr
    assert len(load_checkpoint(run).losses) == STEPS * (victim == "the test")
    # The settings are the checkpoint's.
    assert shoehorn(*train[:4], "--out", run, "--resume").exit_code == 0
    assert_same_run(run, unbroken, atol=ROUNDING)
    assert summary_of(run).keys() == summary_of(unbroken).keys()
    assert summary_of(run)["jit_bytes"] == summary_of(unbroken)["jit_bytes"]


def test_a_finished_run_goes_on_for_more_steps_with_its_state_streamed(tmp_path, pool):
    train = "train", "lenet", "--data", "synthetic", "--batch-size", 2, "--rate", 0.001
    shoehorn(*train, "--out", tmp_path / "whole", "--steps", 11)
    shoehorn(*train, "--out", tmp_path / "run", "--steps", 5)
    options = "--steps", 11, "--resume", "--offload-state", "--checkpoint-every", 4
    assert shoehorn(*train, "--out", tmp_path / "run", *options).exit_code == 0
    assert_same_run(tmp_path / "run", tmp_path / "whole", atol=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "already holds a run.\nName another --out, or add --resume"),
        (["--resume", "--seed", 6], "the seed 5, not 6"),
        (["--resume", "--batch-size", 32], "the batch size 16, not 32"),
        (["--resume", "--data", "synthetic"], "other data"),
        (["--resume", "--mean", "other"], "another mean"),
        (["--resume", "--steps", 3], f"has done {STEPS} steps"),
        (["--resume"], ""),
    ],
)
def test_a_finished_run_stays_as_it_is(train, run, monkeypatch, options, cause):
    monkeypatch.chdir(run.parent)
    np.zeros((3, 32, 32), "<f4").tofile("other")
    before = files_of(run)
    result = shoehorn(*train, "--out", run, *options)
    assert (result.exit_code, files_of(run)) == (bool(cause), before)
    assert cause in result.stderr


def test_a_run_without_a_checkpoint_stays_as_it_is(train, run):
    (run / CHECKPOINT_FILE).unlink()
    (run / "summary.json").unlink()
    before = files_of(run)
    assert "without a checkpoint" in shoehorn(*train, "--out", run, "--resume").stderr
    assert f"has no {CHECKPOINT_FILE}" in shoehorn("eval", run).stderr
    assert files_of(run) == before


@pytest.mark.parametrize("resume", [[], ["--resume"]])
@pytest.mark.parametrize("name", ["summary.json", "report.html", "recording", CHECKPOINT_FILE])
def test_a_link_to_nowhere_is_not_replaced(train, tmp_path, name, resume):
    (tmp_path / name).symlink_to("elsewhere")
    assert f"files of your own: {name}" in shoehorn(*train, "--out", tmp_path, *resume).stderr
    assert (os.listdir(tmp_path), os.readlink(tmp_path / name)) == ([name], "elsewhere")


@pytest.fixture
def unplanned(monkeypatch):
    """Steps that change nothing, in place of planning and compiling."""

    def plan(job, memory):
        step = fit(lambda loss: loss + 1)
        return (lambda state, *batch: (state, step(0.0))), lambda _: {"confusion_matrix": [[7]]}

    monkeypatch.setattr("shoehorn.nets._classification.job.ClassificationJob.plan", plan)


@pytest.mark.parametrize("name", ["summary.json", "report.html", CHECKPOINT_FILE])
def test_resuming_replaces_no_file_of_the_users(train, run, unplanned, name):
    if name == CHECKPOINT_FILE:
        (run / CHECKPOINT_FILE).symlink_to((run / CHECKPOINT_FILE).rename(run / "best"))
    else:
        (run / name).write_text('{"mine": 1}')
    before = files_of(run)
    result = shoehorn(*train, "--out", run, "--resume", "--steps", STEPS + 1)
    assert (result.exit_code, files_of(run)) == (1, before)
    assert str(run / name) in result.stderr


@pytest.mark.filterwarnings("ignore:(?s).*pending-run")
@pytest.mark.parametrize("short_of", ["the checkpoint", "the recording"])
def test_a_full_disk_leaves_the_summary_until_a_whole_one_follows(
    train, run, unplanned, monkeypatch, short_of
):
    size, before = (run / CHECKPOINT_FILE).stat().st_size, summary_of(run)
    events = 256 if short_of == "the checkpoint" else size
    resume = *train, "--out", run, "--resume", "--steps", STEPS + 1
    with monkeypatch.context() as patch, full_disk(size + (-99 if events == 256 else 99)):
        patch.setattr("shoehorn.profiler._record.recorder.SEGMENT_EVENTS", events)
        result = shoehorn(*resume)
    assert (result.exit_code, summary_of(run)) == (1, before)
    assert "add --resume" in result.stderr
    assert len(load_checkpoint(run).losses) == STEPS + (short_of == "the recording")
    assert shoehorn(*resume).exit_code == 0
    assert summary_of(run)["losses"] == [*before["losses"], 1]
    assert sorted(os.listdir(run)) == [CHECKPOINT_FILE, "recording", "report.html", "summary.json"]


@settings(max_examples=12)
@given(st.randoms(use_true_random=True))
def test_resuming_a_damaged_summary_keeps_it_or_makes_it_again(
    train, unbroken, tmp_path_factory, unplanned, rng
):
    run = shutil.copytree(unbroken, tmp_path_factory.mktemp("damaged") / "run")
    summary = summary_of(run)
    name = rng.choice(["losses", "step_seconds", "jit_bytes", "test_accuracy", "recomputed_ops"])
    (run / "summary.json").write_text(text := mutated(summary, rng, within=name))
    result = shoehorn(*train, "--out", run, "--resume")
    if (run / "summary.json").read_text() != text:
        assert (result.exit_code, summary_of(run)["losses"]) == (
            0,
            list(load_checkpoint(run).losses),
        )
    else:
        assert f"at step {STEPS}" in result.stdout or "summary.json wasn't" in result.stderr


def test_two_runs_never_share_a_folder(train, tmp_path, monkeypatch):
    def second_run(*arguments):
        monkeypatch.undo()
        raise ValueError(shoehorn(*train, "--out", tmp_path, "--resume").stderr)

    monkeypatch.setattr("shoehorn.nets._classification.job.prepare_classification", second_run)
    assert "still training" in shoehorn(*train, "--out", tmp_path).stderr


def test_a_run_that_diverges_stops_and_keeps_its_last_sound_checkpoint(tmp_path):
    options = "--steps", 500, "--schedule", "4:1e30", "--checkpoint-every", 2, "--batch-size", 2
    result = shoehorn("train", "lenet", "--data", "synthetic", "--out", tmp_path, *options)
    assert result.exit_code == 1
    assert "Training diverged" in result.stderr
    assert len(summary_of(tmp_path)["losses"]) < 9
    assert len(load_checkpoint(tmp_path).losses) >= 4
    assert all(np.isfinite(array).all() for array in load_checkpoint(tmp_path).arrays.values())


def test_validation_leaves_the_test_set_alone(data, tmp_path):
    options = "--data", data, "--validation", 0.2, "--batch-size", 16
    assert "Validation" in shoehorn("train", "lenet", "--out", tmp_path, *options).stdout
    summary = summary_of(tmp_path)
    assert "test_accuracy" not in summary
    assert (len(summary["losses"]), np.sum(summary["confusion_matrix"])) == (200 // 16, 50)
    assert summary["validation_accuracy"] == np.trace(summary["confusion_matrix"]) / 50


def test_eval_counts_every_image_once_in_any_batch_size(unbroken, data):
    result = json.loads(shoehorn("eval", unbroken, "--json", "--batch-size", 7).stdout)
    counts = np.bincount(read_labels(data / "cifar10_test_label_0.bin")).tolist()
    assert [own["images"] for own in result["classes"]] == counts
    assert result["confusion_matrix"] == summary_of(unbroken)["confusion_matrix"]
    assert result["accuracy"] == summary_of(unbroken)["test_accuracy"] > 0.15
    text = shoehorn("eval", unbroken).stdout
    assert f"Accuracy: {result['accuracy']:.2%} of {sum(counts)} test images" in text
    assert "9 truck" in text


def test_eval_refuses_data_of_another_kind(unbroken, data, tmp_path):
    assert "has 1x28x28 images" in shoehorn("eval", unbroken, "--data", "synthetic").stderr
    other = shutil.copytree(data, tmp_path / "other")
    names = (other / "classes.txt").read_text().splitlines()
    (other / "classes.txt").write_text("\n".join(names[::-1]))
    assert "Class 0 is truck" in shoehorn("eval", unbroken, "--data", other).stderr


def test_predict_agrees_with_the_test(unbroken, data, tmp_path):
    paths = []
    for image in read_images(data / "cifar10_test_image_0.bin"):
        paths.append(tmp_path / f"é {len(paths)}.png")
        Image.fromarray(image.transpose(1, 2, 0)).save(paths[-1])
    results = json.loads(shoehorn("predict", unbroken, *paths, "--json", "--top", 99).stdout)
    confusion, labels = np.zeros((10, 10)), read_labels(data / "cifar10_test_label_0.bin")
    np.add.at(confusion, (labels, [result["classes"][0]["label"] for result in results]), 1)
    assert confusion.tolist() == summary_of(unbroken)["confusion_matrix"]
    assert sum(own["probability"] for own in results[0]["classes"]) == pytest.approx(1, rel=1e-5)
    name = results[0]["classes"][0]["name"]
    assert shoehorn("predict", unbroken, paths[0]).stdout.startswith(f"{paths[0]}: {name} (")
    assert "classes.txt" in shoehorn("predict", unbroken, paths[0], data / "classes.txt").stderr


def test_scores_of_a_worked_example():
    confusion = np.array([[3, 1, 0, 0], [2, 2, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    result = classifier_scores(confusion, "abcd")
    each = [[own[score] for own in result["classes"]] for score in ("precision", "recall", "f1")]
    expected = [[3 / 6, 2 / 3, 0, 0], [3 / 4, 2 / 4, 0, 0], [6 / 10, 4 / 7, 0, 0]]
    np.testing.assert_allclose(each, expected)
    means = [result[score] for score in ("precision", "recall", "f1")]
    np.testing.assert_allclose(means, np.sum(expected, 1) / 3)
    assert (result["accuracy"], result["images"]) == (5 / 9, 9)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["alexnet", "--batch-size", 16], "32x32 are too small"),
        (["lenet", "--crop", 32], "not the size to cut out"),
        (["lenet", "--rate", "nan"], "not a finite number"),
        (["lenet", "--schedule", "cos"], "not a schedule"),
        (["lenet", "--validation", 0.99], "don't fill a batch"),
    ],
)
def test_a_mistake_leaves_no_run(data, tmp_path, options, cause):
    assert cause in shoehorn("train", *options, "--data", data, "--out", tmp_path / "run").stderr
    assert not (tmp_path / "run").exists()


def test_nets_lists_every_network():
    rows = [line.split() for line in shoehorn("nets").stdout.splitlines()]
    assert [row[0] for row in rows[1:]] == list(NETWORKS)
    assert rows[-1][:4] == ["vgg19", "3x224x224", "1,000", "143,667,240"]
