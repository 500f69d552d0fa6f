"""Flax NNX, Equinox, Keras and NumPyro train within a budget as they do without one."""

import pickle
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import jax
import libraries
import numpy as np
import pytest
from libraries import BATCHES, BUDGET, TRAININGS, library, nnx_parts, train_equinox, train_nnx
from recordings import opened, summary_of
from settling import settle
from steps import assert_same

from shoehorn.profiler import BudgetError, fit, fit_every_jit, install, profile
from shoehorn.profiler._report.text import refusal_text
from shoehorn.profiler.pool._xla.pool import arena_of

pytestmark = pytest.mark.filterwarnings("ignore:Explicitly requested dtype")

# These have their tests in test_finetune.py.
FINETUNING = {"finetune", "language_models", "model_folders"}
EXAMPLES = [
    path
    for path in sorted(Path(__file__).parents[2].glob("examples/*.py"))
    if path.stem not in FINETUNING
]
# Beside a step's own bytes, these hold a batch that is loaded ahead or that JAX has cached.
IN_ALL = BUDGET + 3 * BATCHES[0].nbytes


def with_peak(train, *arguments, **options):
    settle()
    before = install().stats().live_bytes
    with profile() as recording:
        results = train(*arguments, **options)
    return results, recording.peak_bytes - before


@cache
def plain(name):
    results, peak = with_peak(TRAININGS[name])
    assert peak > IN_ALL
    return results


@pytest.mark.parametrize("name", ["flax.nnx", "equinox"])
def test_fit_above_the_librarys_own_jit(name):
    results, peak = with_peak(TRAININGS[name], fit(budget=BUDGET))
    assert_same(results, plain(name))
    assert peak <= IN_ALL


@pytest.mark.slow
def test_a_fitted_nnx_loss_under_nnxs_own_grad_and_jit():
    loss_of = fit(library("flax.nnx").jit(libraries.nnx_loss), BUDGET)
    results, peak = with_peak(train_nnx, loss_of=loss_of)
    assert_same(results, plain("flax.nnx"))
    assert peak <= IN_ALL


@pytest.mark.slow
def test_a_fitted_nnx_step_under_nnxs_own_scan():
    nnx, batches = library("flax.nnx"), np.stack(BATCHES[:2])
    step, objects = nnx_parts()
    fitted = fit(step, IN_ALL)

    @nnx.jit
    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
    def train(objects, x):
        return objects, fitted(*objects, x)

    (_, losses), peak = with_peak(lambda: jax.block_until_ready(train(objects, batches)))
    losses = [*losses, step(*objects, BATCHES[-1])]
    assert_same(libraries.in_numpy((losses, objects)), plain("flax.nnx"))
    assert peak <= IN_ALL


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("flax.nnx", "equinox", "keras")),
        "numpyro",
    ],
)
def test_fit_every_jit_around_the_training(name):
    with fit_every_jit(BUDGET):
        results, peak = with_peak(TRAININGS[name])
    assert_same(results, plain(name))
    assert peak <= IN_ALL


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAININGS)
def test_shoehorn_run_with_a_budget(name, command, tmp_path, quick_compiler):
    expected = plain(name)
    done = command(
        "shoehorn", "run", "--budget", IN_ALL, "--out", "run", libraries.__file__, "out", name
    )
    assert done.returncode == 0, done.stderr
    assert_same(pickle.loads((tmp_path / "out").read_bytes()), expected)
    summary = summary_of(tmp_path / "run")
    assert summary["peak_bytes"] <= IN_ALL < summary["changed_programs"][0]["jit_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "donation"),
    [(train_nnx, {"donate_argnums": (0, 1)}), (train_equinox, {"donate": "all"})],
)
def test_state_is_streamed_under_the_librarys_own_jit(train, donation):
    width = 256 if libraries.ROWS == 2048 else 2048
    batches = list(np.random.default_rng(0).standard_normal((3, 8, width), np.float32))
    budget = 3 * (2 * libraries.DEPTH * 4 * width**2) // 4
    streamed = train(fit(budget=budget, offload_state=True), batches, **donation)
    assert_same(streamed, train(batches=batches), 1e-3)
    with pytest.raises(BudgetError):
        train(fit(budget=budget), batches, **donation)


def test_plans_and_refusals_leave_nnx_objects_as_they_were():
    step, objects = nnx_parts()
    before = libraries.in_numpy(objects)
    plan = fit(step, BUDGET).plan(*objects, BATCHES[0])
    assert plan.peak_bytes <= BUDGET < plan.jit_bytes
    assert "libraries.py:" in str(plan)
    with pytest.raises(BudgetError, match="the argument x"):
        fit(step, BATCHES[0].nbytes // 2)(*objects, BATCHES[0])
    assert_same(libraries.in_numpy(objects), before, 0)
    assert np.isfinite(step(*objects, BATCHES[-1]))


def test_a_refusal_has_none_of_equinoxs_own_names():
    with pytest.raises(BudgetError, match="the other arguments") as refusal:
        train_equinox(fit(budget=BATCHES[0].nbytes // 2))
    assert "dynamic" not in str(refusal.value)


@pytest.mark.slow
def test_out_of_memory_under_keras_names_the_layers_and_the_mend(pool, tmp_path):
    expected = plain("keras")
    settle()
    install(limit=arena_of().stats().held + IN_ALL)
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"), profile(tmp_path):
        libraries.train_keras()
    text = refusal_text(opened(tmp_path))
    assert re.search(r"libraries\.py:\d+ hidden_\d", text)
    assert "with fit_every_jit():\n        history = model.fit(X, X," in text
    settle()
    with fit_every_jit(), profile(tmp_path):
        assert_same(libraries.train_keras(), expected)
    peak, plan = (tmp_path / "report.html").read_text().split("The plan of")
    assert re.search(r"libraries\.py:\d+ hidden_\d", peak)
    assert re.search(r"hidden_\d\S*  dot_general", plan)


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_gets_its_result_in_less_memory(example, tmp_path):
    library("flax.nnx" if "nnx" in example.stem else "keras")
    printed = subprocess.check_output([sys.executable, example], cwd=tmp_path, text=True)
    without, within = re.findall(r": (\d+) MiB, [\d.]+ s .*, \w+ ([\d.]+)", printed)
    assert int(within[0]) <= 105 < int(without[0])
    assert float(within[1]) == pytest.approx(float(without[1]), rel=1e-3)
