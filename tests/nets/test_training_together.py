"""`shoehorn train` in several processes, on a network that has only loopback."""

import json
import os
import signal
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from click.testing import CliRunner
from pipelines import cluster

from shoehorn.nets._training.checkpoint import CHECKPOINT_FILE, load_checkpoint
from shoehorn.profiler._commands import main

TRAIN = "train", "lenet", "--data", "synthetic", "--batch-size", 8, "--out", "run"
STEPS = 6

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="They share no GPU.")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    result = CliRunner().invoke(main, map(str, (*TRAIN[:-1], run, "--steps", STEPS)))
    assert result.exit_code == 0, result.output
    return load_checkpoint(run)


@pytest.fixture
def together(spawn, tmp_path):
    def start(described, *options):
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in described.items())
        (tmp_path / "c.toml").write_text("".join(lines))
        group = "--cluster", "c.toml", "--coordinator", "127.0.0.1:7000", "--processes", 2
        return [spawn("shoehorn", *TRAIN, *group, "--process-id", n, *options) for n in range(2)]

    return start


def ended(process, status=0):
    output, errors = process.communicate(timeout=200)
    assert process.returncode == status, errors
    return output + errors


def wait_for_step(run, step, process):
    while not (run / CHECKPOINT_FILE).exists() or len(load_checkpoint(run).losses) < step:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


def assert_as_alone(run, alone):
    ours = load_checkpoint(run)
    np.testing.assert_allclose(ours.losses, alone.losses, rtol=1e-4)
    assert ours.arrays.keys() == alone.arrays.keys()
    # Rounding can tip a ReLU or a maximum, which changes a few gradients by more than rounding.
    for name, array in alone.arrays.items():
        assert np.linalg.norm(ours.arrays[name] - array) <= 5e-3 * np.linalg.norm(array), name


@pytest.mark.slow
def test_two_stages_train_as_one_device_does_in_the_predicted_memory(together, alone, tmp_path):
    for process in together(
        cluster(2, nodes=2), "--stages", 2, "--microbatches", 2, "--steps", STEPS
    ):
        assert "stages 2, replicas 1, microbatches 2" in ended(process)
    assert_as_alone(tmp_path / "run", alone)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    predicted = [own["peak_bytes"] for own in summary["split"]["stage_plans"]]
    np.testing.assert_allclose(summary["process_peak_bytes"], predicted[::-1], rtol=0.05)
    assert summary["test_accuracy"] >= 0
    assert (tmp_path / "run/process-1/report.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("killed", "stages"), [(0, 1), (1, 2)])
def test_a_killed_process_ends_the_other_and_one_device_resumes(
    together, alone, tmp_path, killed, stages
):
    options = "--stages", stages, "--replicas", 2, "--steps", 10_000, "--checkpoint-every", STEPS
    processes = together(cluster(2 * stages, nodes=2), *options)
    wait_for_step(tmp_path / "run", STEPS, processes[0])
    processes.pop(killed).kill()
    assert "has lost another process" in processes[0].communicate(timeout=200)[1]
    assert processes[0].returncode
    losses = load_checkpoint(tmp_path / "run").losses
    np.testing.assert_allclose(losses[:STEPS], alone.losses, rtol=1e-4)
    resumed = *TRAIN[:-1], tmp_path / "run", "--resume", "--steps", len(losses) + 1
    assert CliRunner().invoke(main, map(str, resumed)).exit_code == 0
    assert load_checkpoint(tmp_path / "run").losses[:-1] == losses


TOO_LARGE_FOR_ONE = """
import sys
import jax, numpy as np
jax.distributed.initialize(
    "127.0.0.1:7000", 2, int(sys.argv[1]), cluster_detection_method="deactivate",
    coordinator_bind_address="127.0.0.1:7000",
)
from shoehorn.profiler import BudgetError, fit, install, split
from pipelines import cluster, perceptron

pool = install(limit="15MiB")
step, state, batch = perceptron([512] * 9, 16)
try:
    fit(step, donate_argnums=0).plan(state, *batch)
except BudgetError:
    print("refused")
found = split(step, cluster(2, "15MiB", nodes=2), state, *batch)
training = found.start(state)
losses = [training(*(array[found.rows] for array in batch)) for _ in range(3)]
assert found.stages == 2 and losses[0] > losses[1] > losses[2]
assert (training.state() is None) == bool(jax.process_index())
print("trained")
"""


@pytest.mark.slow
def test_a_model_that_one_device_refuses_trains_in_two_processes_with_that_limit(spawn):
    for process in [spawn("python", "-c", TOO_LARGE_FOR_ONE, number) for number in range(2)]:
        lines = ended(process).splitlines()
        assert {"refused", "trained"} <= set(lines)


def actors(process, kind):
    """The ids of Ray's processes of that kind in the run's network."""
    network, found = Path(f"/proc/{process.pid}/ns/net").readlink(), []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            is_ours = (folder / "ns/net").readlink() == network
            if is_ours and (folder / "cmdline").read_text().startswith(f"ray::{kind}"):
                found.append(int(folder.name))
        except OSError:
            continue
    return found


@pytest.mark.slow
def test_one_worker_without_staleness_goes_on_as_one_device_does(spawn, alone, tmp_path):
    pytest.importorskip("ray")
    workers = "--workers", 1, "--servers", 2, "--staleness", 0, "--budget", "16MiB", "--resume"
    begun = *TRAIN[:-1], tmp_path / "run", "--steps", 2
    assert CliRunner().invoke(main, map(str, begun)).exit_code == 0
    ended(spawn("shoehorn", *TRAIN, *workers, "--steps", STEPS))
    assert_as_alone(tmp_path / "run", alone)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert 0 < summary["worker_peak_bytes"] <= summary["budget_bytes"] == 16 << 20
    assert summary["staleness_counts"] == [STEPS - 2]


@pytest.mark.slow
def test_a_lost_worker_is_replaced_and_a_lost_server_leaves_a_checkpoint(spawn, tmp_path):
    pytest.importorskip("ray")
    run, options = tmp_path / "run", ("--workers", 2, "--staleness", 1)
    master = spawn("shoehorn", *TRAIN, *options, "--steps", 100_000, "--checkpoint-every", 5)
    wait_for_step(run, 5, master)
    while not (workers := actors(master, "Worker.work")):
        time.sleep(0.001)
    os.kill(workers[0], signal.SIGKILL)
    wait_for_step(run, len(load_checkpoint(run).losses) + 10, master)
    os.kill(actors(master, "Server")[0], signal.SIGKILL)
    said = ended(master, status=1)
    assert "A worker was lost" in said
    assert "A parameter server was lost" in said
    assert "--resume" in said
    assert len(load_checkpoint(run).losses) >= 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--stages 2", "--stages needs --cluster"),
        ("--staleness 2", "--staleness needs --workers"),
        ("--coordinator 127.0.0.1:7000 --processes 2", "needs --processes, and a --process-id"),
        ("--coordinator 127.0.0.1 --processes 2 --process-id 0", "is no address"),
        ("--coordinator 127.0.0.1:7000 --processes 2 --process-id 0", "needs --cluster"),
        (f"--workers 2 --cluster {__file__}", "not both"),
    ],
)
def test_options_that_do_not_go_together_are_named(options, message):
    result = CliRunner().invoke(main, [*map(str, TRAIN), *options.split()])
    assert result.exit_code
    assert message in result.output
