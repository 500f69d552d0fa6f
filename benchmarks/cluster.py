"""Splits and training in several processes. It uses loopback only, so `unshare -n` can hold it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

_SHOEHORN = [sys.executable, "-c", "from shoehorn.profiler._commands import main; main()"]
_GPUS = {
    "device_memory": "16GiB",
    "device_tflops": 60,
    "intra_node_gb_per_s": 200,
    "inter_node_gb_per_s": 12.5,
    "host_gb_per_s": 25,
}
# Each is a network, a batch size, a device's memory, the stages, the replicas and the microbatches.
_CASES = (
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
@click.option("--steps", type=click.IntRange(min=2), default=8, show_default=True)
def predictions(steps: int) -> None:
    """Predicted against measured, in two processes that have one core each."""
    rates = json.loads(_output(_start_on(0, sys.executable, __file__, "rates")))
    click.echo(f"A device: {rates}")
    click.echo(
        "| Network | Batch | Memory | Stages | Replicas | Microbatches | Estimated, MiB | "
        "Compiled, MiB | Measured, MiB | Predicted, ms | Measured, ms |\n|---|" + "--:|" * 10
    )
    for network, batch_size, memory, *shape in _CASES:
        with tempfile.TemporaryDirectory() as folder:
            described = rates | {"nodes": 2, "devices_per_node": 1, "device_memory": memory}
            options = (
                network,
                "--cluster",
                _write(Path(folder), described),
                "--batch-size",
                batch_size,
            )
            for name, count in zip(
                ("--stages", "--replicas", "--microbatches"), shape, strict=True
            ):
                options += name, count
            estimated, compiled = (
                json.loads(_output(_start_on(0, *_SHOEHORN, "split", *options, "--json", how)))
                for how in ("--no-compile", "--compile")
            )
            options += "--data", "synthetic", "--steps", steps, "--out", Path(folder, "run")
            options += "--coordinator", "127.0.0.1:7000", "--processes", 2
            for process in [
                _start_on(n, *_SHOEHORN, "train", *options, "--process-id", n) for n in range(2)
            ]:
                _output(process)
            run = json.loads(Path(folder, "run", "summary.json").read_bytes())
        peaks = [[own["peak_bytes"] for own in s["stage_plans"]] for s in (estimated, compiled)]
        # Process 0 has the last stage.
        peaks.append(run["process_peak_bytes"][::-1])
        cells = [network, batch_size, memory, *shape]
        cells += [", ".join(f"{size / 2**20:.1f}" for size in own) for own in peaks]
        cells += [f"{1e3 * own['step_seconds']:,.0f}" for own in (compiled, run)]
        click.echo(f"| {' | '.join(map(str, cells))} |")


@main.command(hidden=True)
def rates() -> None:
    """Of this process's CPU device: a large product, and a large sum of two arrays."""
    import jax
    import jax.numpy as jnp

    def seconds(function: Any, *arrays: Any) -> float:
        call, best = jax.jit(function), float("inf")
        for _ in range(8):
            start = time.perf_counter()
            call(*arrays).block_until_ready()
            best = min(best, time.perf_counter() - start)
        return best

    square, long = jnp.ones((1024, 1024)), jnp.ones(1 << 21)
    measured = {
        "device_tflops": round(2 * 1024**3 / seconds(jnp.dot, square, square) / 1e12, 3),
        "device_gb_per_s": round(3 * long.nbytes / seconds(jnp.add, long, long + 1) / 1e9, 1),
    }
    click.echo(json.dumps(measured | {"intra_node_gb_per_s": 1, "inter_node_gb_per_s": 1}))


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
