"""What `shoehorn train` costs beside its steps: against a plain loop, and in its loader."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

import click
import numpy as np

_SHOEHORN = [sys.executable, "-c", "from shoehorn.profiler._commands import main; main()"]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("data")
@click.option("--seeds", type=click.IntRange(min=1), default=3, show_default=True)
def lenet(data: str, seeds: int) -> None:
    """One epoch of MNIST, in turns with plain_loop.py. DATA is convert_mnist's output."""
    runs: dict[str, list[tuple[float, float, float]]] = {"`shoehorn train`": [], "Plain JAX": []}

    def add(name: str, seconds: float, summary: dict[str, Any]) -> None:
        runs[name].append((seconds, summary["train_seconds"], summary["test_accuracy"]))

    plain_loop = Path(__file__).with_name("plain_loop.py")
    for seed in map(str, range(seeds)):
        with tempfile.TemporaryDirectory() as out:
            train = *_SHOEHORN, "train", "lenet", "--data", data, "--out", out, "--seed", seed
            seconds, _ = _timed(*train)
            add("`shoehorn train`", seconds, json.loads(Path(out, "summary.json").read_bytes()))
        seconds, text = _timed(sys.executable, plain_loop, data, seed)
        add("Plain JAX", seconds, json.loads(text))
    click.echo("| | Process, s | Its steps, s | Accuracy | Of each seed |\n|---|--:|--:|--:|--:|")
    for name, results in runs.items():
        whole, steps, accuracy = np.median(results, 0)
        each = ", ".join(f"{100 * result[2]:.2f}" for result in results)
        click.echo(f"| {name} | {whole:.2f} | {steps:.2f} | {accuracy:.2%} | {each} |")


def _timed(*command: Any) -> tuple[float, bytes]:
    start = time.perf_counter()
    printed = subprocess.check_output(command)
    return time.perf_counter() - start, printed


@main.command()
@click.argument("name")
@click.argument("data", type=Path)
@click.option("--steps", type=click.IntRange(min=2), default=100, show_default=True)
@click.option("--turns", type=click.IntRange(min=1), default=5, show_default=True)
def loader(name: str, data: Path, steps: int, turns: int) -> None:
    """The training loop on three sources in turns: DATA with crop and flip, synthetic data without
    them, and one batch that stays on the device."""
    import jax

    from shoehorn.nets._data import open_folder, shuffled_batches, synthetic_data
    from shoehorn.nets._models import NETWORKS, Model
    from shoehorn.nets._training import TrainingLoop
    from shoehorn.profiler import fit

    network, real = NETWORKS[name], open_folder(data)
    recipe = replace(network.recipe, rate=1e-3, crop=0, flip=False)
    model = Model(replace(network, recipe=recipe), real.image_shape, len(real.classes))
    noise = synthetic_data(real.image_shape, len(real.classes), recipe.batch_size, 0).train
    step = fit(model.train_step, donate_argnums=0)
    states = [model.initial_state()]
    resident = jax.device_put(noise.take(np.arange(recipe.batch_size)))

    def seconds(batches: Any) -> float:
        loop = TrainingLoop(step, [], steps, states.append, save_every=steps)
        loop.run(states.pop, batches)
        return loop.seconds / steps

    augmented, times = replace(recipe, crop=4, flip=True), []
    # The first turn warms up, and isn't counted.
    for seed in range(1 + turns):
        sources = (
            shuffled_batches(real.train, augmented, range(steps), seed),
            shuffled_batches(noise, recipe, range(steps), seed),
            repeat(resident, steps),
        )
        times.append([seconds(batches) for batches in sources])
    real_ms, noise_ms, resident_ms = 1e3 * np.median(times[1:], 0)
    click.echo(
        "| Network | Real, ms | Synthetic, ms | Time | On the device, ms |\n|---|--:|--:|--:|--:|"
    )
    ratio = real_ms / noise_ms
    click.echo(f"| `{name}` | {real_ms:.2f} | {noise_ms:.2f} | {ratio:.3f} | {resident_ms:.2f} |")


if __name__ == "__main__":
    main()
