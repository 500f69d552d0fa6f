"""Splits and training in several processes. It uses loopback only, so `unshare -n` can hold it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import click
import numpy as np

_SHOEHORN = [sys.executable, "-c", "from shoehorn.profiler._commands import main; main()"]
_GPUS = {
    "device_memory": "16GiB",
    "device_tflops": 60,
    "intra_node_gb_per_s": 200,
    "inter_node_gb_per_s": 12.5,
    "host_gb_per_s": 25,
}
# Each is a network, a batch size, a device's memory, the stages, the replicas and the microbatches.
_ON_CPUS = (
    ("lenet", 256, "1GiB", 1, 2, 1),
    ("lenet", 256, "1GiB", 2, 1, 4),
    ("cifar10", 256, "1GiB", 1, 2, 1),
    ("cifar10", 256, "1GiB", 2, 1, 4),
    ("resnet20", 128, "1GiB", 1, 2, 1),
    ("resnet20", 128, "1GiB", 2, 1, 4),
    ("resnet20", 128, "48MiB", 1, 2, 1),
    ("resnet20", 128, "32MiB", 2, 1, 4),
    ("alexnet", 32, "2GiB", 2, 1, 2),
)
_ON_GPU = (
    ("resnet50", 256, "32GiB", 1, 1, 2),
    ("resnet50", 256, "4GiB", 1, 1, 2),
    ("vgg16", 256, "32GiB", 1, 1, 4),
)
# The processes, the stages, the replicas and the microbatches.
_AGREEING = (1, 2, 1, 4), (1, 1, 2, 1), (1, 4, 1, 4), (1, 2, 2, 2), (2, 2, 1, 4), (2, 1, 2, 1)
_STEPS = 12


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("network")
@click.option("--batch-size", type=click.IntRange(min=1), default=4096, show_default=True)
@click.option("--memory", default="16GiB", show_default=True)
def speedups(network: str, batch_size: int, memory: str) -> None:
    """Predicted, from 1 to 1,024 GPUs in nodes of 8."""
    click.echo(
        "| Devices | Stages | Replicas | Microbatches | Step, ms | Speed-up | Planning, s |\n"
        "|--:|--:|--:|--:|--:|--:|--:|"
    )
    for devices in (1, 2, 4, 8, 16, 64, 256, 1024):
        shape = {"nodes": -(-devices // 8), "devices_per_node": min(devices, 8)}
        with tempfile.TemporaryDirectory() as folder:
            cluster = _write(Path(folder), _GPUS | shape | {"device_memory": memory})
            options = "--cluster", cluster, "--batch-size", batch_size, "--no-compile", "--json"
            start = time.perf_counter()
            process = _start("split", network, *options)
            output, errors = process.communicate()
            seconds = time.perf_counter() - start
        if process.returncode:
            click.echo(f"| {devices:,} | {errors.splitlines()[0]} | | | | | {seconds:.0f} |")
            continue
        found = json.loads(output)
        counts = " | ".join(f"{found[name]:,}" for name in ("stages", "replicas", "microbatches"))
        click.echo(
            f"| {devices:,} | {counts} | {1e3 * found['step_seconds']:,.1f} | "
            f"{found['speedup']:,.2f} | {seconds:.0f} |"
        )


@main.command()
def predictions() -> None:
    """Predicted against measured, in two processes that have one CPU core each."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    _compare(_ON_CPUS, processes=2)


@main.command("one-gpu")
def one_gpu() -> None:
    """Predicted against measured, with microbatches on one GPU."""
    _compare(_ON_GPU, processes=1)


def _compare(cases: Sequence[tuple[Any, ...]], processes: int) -> None:
    cores = list(range(processes)) if processes > 1 else [None]
    device = json.loads(_output(_start_on(cores[0], sys.executable, __file__, "rates")))
    click.echo(
        f"A device: {device}\n\n| Network | Batch | Memory | Stages, replicas, microbatches | "
        "Estimated, MiB | Compiled, MiB | Measured, MiB | Predicted, ms | Measured, ms |\n|---|"
        + "--:|"
        * 8
    )
    for network, batch_size, memory, *shape in cases:
        with tempfile.TemporaryDirectory() as folder:
            described = device | {
                "nodes": processes,
                "devices_per_node": 1,
                "device_memory": memory,
            }
            options = [
                network,
                "--cluster",
                _write(Path(folder), described),
                "--batch-size",
                batch_size,
            ]
            options += _fixing(shape)
            estimated = json.loads(_output(_start("split", *options, "--json", "--no-compile")))
            run = _train(Path(folder, "run"), cores, *options)
        peaks = [[own["peak_bytes"] for own in s["stage_plans"]] for s in (estimated, run["split"])]
        # Process 0 has the last stage.
        peaks.append(run["process_peak_bytes"][::-1])
        cells = [f"`{network}`", batch_size, memory, ", ".join(map(str, shape))]
        cells += [", ".join(f"{size / 2**20:,.1f}" for size in own) for own in peaks]
        cells += [f"{1e3 * own['step_seconds']:,.0f}" for own in (run["split"], run)]
        click.echo(f"| {' | '.join(map(str, cells))} |")


@main.command()
def agreement() -> None:
    """The losses of lenet on CPU devices and processes, against those on one device."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    click.echo("| Processes | Stages, replicas, microbatches | Largest difference |\n|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        folder, options = Path(name), ("lenet", "--batch-size", 64)
        alone = np.array(_train(folder / "alone", [None], *options)["losses"])
        for number, (processes, *shape) in enumerate(_AGREEING):
            devices = {"nodes": processes, "devices_per_node": shape[0] * shape[1] // processes}
            spread = "--cluster", _write(folder, _GPUS | devices), *_fixing(shape)
            cores = [None] if processes == 1 else range(processes)
            losses = _train(folder / str(number), cores, *options, *spread)["losses"]
            difference = np.abs(losses / alone - 1).max()
            click.echo(f"| {processes} | {', '.join(map(str, shape))} | {difference:.0e} |")


def _fixing(shape: Sequence[int]) -> list[Any]:
    return [*chain(*zip(("--stages", "--replicas", "--microbatches"), shape, strict=True))]


def _train(out: Path, cores: Sequence[int | None], *options: Any) -> dict[str, Any]:
    """In one process, or in one on each core."""
    options += "--data", "synthetic", "--steps", _STEPS, "--out", out
    team = "--coordinator", "127.0.0.1:7000", "--processes", len(cores), "--process-id"
    for process in [
        _start_on(n, *_SHOEHORN, "train", *options, *(() if n is None else (*team, n)))
        for n in cores
    ]:
        _output(process)
    return json.loads((out / "summary.json").read_bytes())


@main.command(hidden=True)
def rates() -> None:
    """Of this process's device: a convolution with its gradients, and a sum of two long arrays."""
    import jax
    import jax.numpy as jnp

    def seconds(function: Any, *arrays: Any) -> float:
        call, best = jax.jit(function), float("inf")
        for _ in range(8):
            start = time.perf_counter()
            jax.block_until_ready(call(*arrays))
            best = min(best, time.perf_counter() - start)
        return best

    def loss(images: jax.Array, kernel: jax.Array) -> jax.Array:
        layout = "NHWC", "HWIO", "NHWC"
        made = jax.lax.conv_general_dilated(images, kernel, (1, 1), "SAME", None, None, layout)
        return jnp.sum(made**2)

    count, width = (32, 32) if jax.default_backend() == "cpu" else (512, 128)
    images, kernel = jnp.ones((count, 32, 32, width)), jnp.ones((3, 3, width, width))
    flops, long = 3 * 2 * images.size * 9 * width, jnp.ones(4 * images.size)
    measured = {
        "device_tflops": flops / seconds(jax.grad(loss, (0, 1)), images, kernel) / 1e12,
        "device_gb_per_s": 3 * long.nbytes / seconds(jnp.add, long, long + 1) / 1e9,
    }
    assumed = {"intra_node_gb_per_s": 1, "inter_node_gb_per_s": 1}
    click.echo(json.dumps({key: float(f"{rate:.3g}") for key, rate in measured.items()} | assumed))


@main.command()
@click.argument("data")
@click.option("--seeds", type=click.IntRange(min=1), default=3, show_default=True)
def asynchronous(data: str, seeds: int) -> None:
    """An epoch of lenet with two workers, one of them killed. DATA is convert_mnist's output."""
    click.echo(
        "| Seed | Lost workers | Gradients by age | Its steps, s | Accuracy |\n" + "|--:" * 5 + "|"
    )
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as out:
            options = "--workers", 2, "--seed", seed, "--checkpoint-every", 400
            master = _start("train", "lenet", "--data", data, "--out", out, *options)
            saved = Path(out, "checkpoint.safetensors")
            # The first checkpoint has only the settings.
            while not (saved.exists() and saved.stat().st_size > 1 << 20) and master.poll() is None:
                time.sleep(0.1)
            os.kill(_worker_under(master.pid), signal.SIGKILL)
            _output(master)
            run = json.loads(Path(out, "summary.json").read_bytes())
        click.echo(
            f"| {seed} | {run['lost_workers']} | {', '.join(map(str, run['staleness_counts']))} | "
            f"{run['train_seconds']:.0f} | {run['test_accuracy']:.2%} |"
        )


def _worker_under(master: int) -> int:
    def pgrep(parent: Any, *options: str) -> list[bytes]:
        command = "pgrep", "--parent", str(int(parent)), *options
        return subprocess.run(command, capture_output=True, check=True).stdout.split()

    return int(pgrep(pgrep(master, "raylet")[0], "--full", "^ray::Worker")[0])


def _write(folder: Path, described: dict[str, Any]) -> Path:
    path = folder / "cluster.toml"
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in described.items()))
    return path


def _start(*arguments: Any) -> subprocess.Popen[str]:
    return _start_on(None, *_SHOEHORN, *arguments)


def _start_on(core: int | None, *command: Any) -> subprocess.Popen[str]:
    pinned = (
        () if core is None else ("taskset", "--cpu-list", sorted(os.sched_getaffinity(0))[core])
    )
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(list(map(str, (*pinned, *command))), text=True, **pipes)


def _output(process: subprocess.Popen[str]) -> str:
    output, errors = process.communicate()
    if process.returncode:
        raise click.ClickException(errors)
    return output


if __name__ == "__main__":
    main()
