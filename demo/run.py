"""Converts CIFAR-10, computes its mean, and trains ResNet-20 with and without a budget."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click

_BUDGET = "60%"


def _run(name: str, *arguments: object) -> None:
    words = list(map(str, arguments))
    click.secho(f"\n$ {shlex.join([name, *words])}", bold=True)
    if status := subprocess.call([Path(sys.executable).with_name(name), *words]):
        sys.exit(status)


@click.command(help=__doc__)
@click.argument("source")
@click.argument("out", type=Path)
@click.argument("steps", type=int)
def main(source: str, out: Path, steps: int) -> None:
    data, mean = out / "data", out / "data" / "cifar_train.mean"
    runs = {"No budget": out / "unbudgeted", f"Budget {_BUDGET}": out / "budgeted"}
    _run("convert_cifar10", source, data, 1, 1, "--force")
    _run("compute_image_mean", data / "cifar10_train_image_0.bin", mean)
    train = "train", "resnet20", "--data", data, "--mean", mean, "--steps", steps
    memory_options = ("--policy", "none"), ("--budget", _BUDGET)
    for run, options in zip(runs.values(), memory_options, strict=True):
        shutil.rmtree(run, ignore_errors=True)
        _run("shoehorn", *train, *options, "--out", run)

    click.echo(f"\n{'':<12}{'Peak':>12}{'A step':>12}{'Last loss':>12}")
    for name, run in runs.items():
        summary = json.loads((run / "summary.json").read_text("utf-8"))
        # Without the pool, there is only XLA's figure.
        peak = (summary["peak_bytes"] or summary["planned_peak_bytes"]) / 2**20
        step = 1e3 * summary["step_seconds"]
        click.echo(f"{name:<12}{peak:>8.1f} MiB{step:>9.1f} ms{summary['losses'][-1]:>12.3f}")
    click.echo(f"\nThe report is {run / 'report.html'}")


if __name__ == "__main__":
    main()
