"""The main job of a Shoehorn that pip installed without a compiler."""

from pathlib import Path

import jax
import numpy as np
import pytest
from test_system import CIFAR, command, gradient, layers, script, summary_of

from shoehorn.profiler import UnsupportedError, fit, install


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_fit_recomputes_within_the_budget():
    (weight,), x = layers(512, 1, 512)
    expected = np.array(jax.jit(gradient)(weight, x))
    step = fit(gradient, "50%")
    np.testing.assert_allclose(step(weight, x), expected, atol=1e-4 * abs(expected).max())
    plan = step.plan(weight, x)
    assert plan.peak_bytes <= plan.jit_bytes // 2


def test_images_are_converted_trained_on_and_reported():
    command("convert_cifar10", CIFAR, "data")
    train = "train", "cifar10", "--data", "data", "--steps", 3, "--budget", "70%", "--out", "run"
    command("shoehorn", *train)
    assert len(summary_of("run")["losses"]) == 3
    Path("run/report.html").unlink()
    command("shoehorn", "report", "run")
    assert Path("run/report.html").exists()


def test_what_needs_the_library_gives_the_mend():
    with pytest.raises(UnsupportedError, match="install a compiler"):
        install()
    printed = command("shoehorn", "run", "--out", "run", script(""), status=1)
    assert "install a compiler" in printed
    assert "Traceback" not in printed
