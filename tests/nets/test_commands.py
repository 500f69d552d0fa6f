"""The installed commands, as a user runs them."""

import json

import numpy as np
import pytest

from shoehorn.convert import read_labels


def test_the_main_job(command, quick_compiler, cifar_sample, tmp_path):
    def train(out, *options):
        data = "--data", "data", "--mean", "data/mean", "--steps", 4, "--batch-size", 96
        done = command("shoehorn", "train", "resnet20", *data, "--out", out, *options)
        assert done.returncode == 0, done.stderr
        assert f"{out}/report.html" in done.stdout
        return json.loads((tmp_path / out / "summary.json").read_text())

    command("convert_cifar10", cifar_sample, "data", 1, 1)
    command("compute_image_mean", "data/cifar10_train_image_0.bin", "data/mean")
    plain = train("plain", "--policy", "none")
    assert plain["peak_bytes"] == pytest.approx(plain["jit_bytes"], rel=0.02)
    budget = plain["peak_bytes"] * 6 // 10
    labels = read_labels(tmp_path / "data" / "cifar10_test_label_0.bin")
    for policy, work in {"recompute": "recomputed_ops", "offload": "offloaded_bytes"}.items():
        run = train(policy, "--policy", policy, "--budget", budget)
        assert run["peak_bytes"] <= run["budget_bytes"] == budget
        assert run[work] > 0 == plain[work]
        assert run["step_seconds"] > 0
        np.testing.assert_allclose(run["losses"], plain["losses"], rtol=5e-3)
        confusion = np.array(run["confusion_matrix"])
        assert confusion.sum(1).tolist() == np.bincount(labels).tolist()
        assert run["test_accuracy"] == confusion.trace() / len(labels)
        assert "airplane" in (tmp_path / policy / "report.html").read_text()


def test_epochs_and_an_existing_run(command, tmp_path):
    train = "shoehorn", "train", "lenet", "--data", "synthetic", "--out", "run", "--epochs", 2
    assert command(*train).returncode == 0
    summary = (tmp_path / "run" / "summary.json").read_text()
    assert len(json.loads(summary)["losses"]) == 16
    assert "already holds a run" in command(*train, "--seed", 1).stderr
    assert (tmp_path / "run" / "summary.json").read_text() == summary


def test_plan(command, quick_compiler):
    plan = "shoehorn", "plan", "lenet"
    totals = json.loads(command(*plan, "--batch-size", 128, "--json").stdout)
    assert totals["peak_bytes"] == pytest.approx(totals["jit_bytes"], rel=0.01)
    assert totals["curve"][0]["peak_bytes"] <= totals["minimum_bytes"] < totals["jit_bytes"]
    assert "The least budget is" in command(*plan, "--batch-size", 1).stdout
    assert "Predicted time" in command(*plan, "--budget", "1GB").stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--budget", "0.5"], "ambiguous"),
        (["--budget", "1MiB"], "alone hold"),
        (["--data", "nowhere"], "nowhere is not a folder"),
        (["--mean", "nothing"], "nothing is missing"),
        (["--epochs", 1, "--steps", 1], "not both"),
        (["--batch-size", 2_000_000_000], "--batch-size"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_no_run(
    command, quick_compiler, tmp_path, options, cause
):
    done = command("shoehorn", "train", "lenet", "--data", "synthetic", "--out", "run", *options)
    assert done.returncode
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "run").exists()
