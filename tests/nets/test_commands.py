"""`shoehorn train` and `shoehorn plan`, as a user runs them."""

import json

import numpy as np
import pytest
from recordings import shoehorn, summary_of

from shoehorn.convert import read_labels


@pytest.mark.slow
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


def test_the_installed_command_trains_within_a_budget(command, quick_compiler, tmp_path):
    options = "--data", "synthetic", "--out", "run", "--batch-size", 128, "--epochs", 2
    done = command("shoehorn", "train", "lenet", *options, "--budget", "80%")
    assert done.returncode == 0, done.stderr
    assert "run/report.html" in done.stdout
    summary = summary_of(tmp_path / "run")
    # Synthetic data has eight batches.
    assert len(summary["losses"]) == 16
    assert summary["peak_bytes"] <= summary["budget_bytes"] < summary["jit_bytes"]


@pytest.mark.slow
def test_plan(pool):
    plan = "plan", "lenet", "--batch-size", 128
    totals = json.loads(shoehorn(*plan, "--json").stdout)
    assert totals["peak_bytes"] == pytest.approx(totals["jit_bytes"], rel=0.01)
    assert totals["curve"][0]["peak_bytes"] <= totals["minimum_bytes"] < totals["jit_bytes"]
    assert "The least budget is" in shoehorn(*plan[:3], 1).stdout
    assert "Predicted time" in shoehorn(*plan, "--budget", "1GB").stdout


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
def test_a_mistake_is_one_message_and_leaves_no_run(pool, tmp_path, options, cause):
    # An error that would print a traceback is raised here, and fails the test.
    result = shoehorn("train", "lenet", "--data", "synthetic", "--out", tmp_path / "run", *options)
    assert result.exit_code
    assert cause in result.stderr
    assert not (tmp_path / "run").exists()
