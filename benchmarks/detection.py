"""Faster R-CNN's training step on a Pascal VOC folder, with its state streamed through a budget.

Each command is one process. It starts from random weights, and takes the images of one canvas.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import click
import jax
import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from shoehorn.nets._detection import BACKBONES, DetectionJob, DetectionOptions, prepare_detection
from shoehorn.nets._training import MemoryOptions
from shoehorn.profiler import BudgetError, fit, install, profile
from shoehorn.profiler._report.analysis import Analysis

_MIB = 2**20
_WARM_UP_STEPS = 2
_NVIDIA_SMI = "nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"


class Run(NamedTuple):
    losses: list[float]
    step_seconds: float
    peak_bytes: int
    state: Any
    """The state after the last step, in NumPy."""


class Work:
    """The first steps of `shoehorn detect train`, and a batch for one more."""

    def __init__(self, network: str, data: str, steps: int, image_size: int | None) -> None:
        with tempfile.TemporaryDirectory() as out:
            given = {"network": network, "data": data, "out": Path(out), "image_size": image_size}
            unset = dict.fromkeys(field.name for field in fields(DetectionOptions))
            options = DetectionOptions(**unset | given | {"recipe": {}})
            job = DetectionJob(*prepare_detection(options))
        self._train_step, self.canvas = job.detector.train_step, job.loader.canvases[0]
        self.shapes = job.detector.abstract_arguments(self.canvas, job.loader.most_objects)
        batches = (batch for step in count() for batch in job.batches(range(step, step + 1)))
        alike = (batch for batch in batches if batch[0].pixels.shape[1:] == self.canvas)
        *self._batches, self.next_batch = islice(alike, steps + 1)
        self._initial_state = job.initial_state()

    def fitted(self, budget: Any = None) -> Any:
        return fit(self._train_step, budget, offload_state=bool(budget), donate_argnums=0)

    def run(self, step: Any, memory: MemoryOptions) -> Run:
        state, losses, seconds = memory.place(self._initial_state), [], []
        with profile() as recording:
            for batch in self._batches:
                begun = time.perf_counter()
                state, loss = jax.block_until_ready(step(state, *batch))
                seconds.append(time.perf_counter() - begun)
                losses.append(float(loss))
        step_seconds = float(np.median(seconds[_WARM_UP_STEPS:]))
        return Run(losses, step_seconds, recording.peak_bytes, jax.tree.map(np.array, state))

    def recorded(self, step: Any, state: Any, folder: Path) -> tuple[float, np.ndarray]:
        """The loss and the parameters after one more step.

        The step after that is recorded, since it finds the state where a run has it.
        """
        state, loss = step(state, *self.next_batch)
        result = float(loss), _flat(state.parameters)
        with profile(folder):
            jax.block_until_ready(step(state, *self.next_batch))
        return result


def _flat(parameters: Any) -> np.ndarray:
    return np.concatenate([np.ravel(np.array(leaf)) for leaf in jax.tree.leaves(parameters)])


@contextmanager
def _card_memory(on_gpu: bool) -> Iterator[list[int]]:
    """Samples the first GPU's MiB in use every 20 ms, starting just before the block."""
    samples: list[int] = []
    if not on_gpu:
        yield samples
        return
    samples.append(int(subprocess.check_output(_NVIDIA_SMI)))
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen([*_NVIDIA_SMI, "--loop-ms=20"], stdout=log) as sampler:
            try:
                yield samples
            finally:
                sampler.terminate()
        log.seek(0)
        samples += (int(line) for line in log if line.endswith(b"\n"))


def _streamed(budget: Any, on_gpu: bool, **options: Any) -> tuple[Work, Any, Run]:
    """Trains with the state offloaded and the pool's limit at the budget. None is the least one."""
    with _card_memory(on_gpu) as planning:
        install()
        work = Work(**options)
        if budget is None:
            try:
                budget = work.fitted(1).plan(*work.shapes).budget_bytes
            except BudgetError as refusal:
                budget = refusal.minimum_bytes
        # As on a small card, the limit also holds while XLA tries out algorithms.
        if not str(budget).endswith("%"):
            install(limit=budget).trim()
        begun = time.perf_counter()
        plan = (step := work.fitted(budget)).plan(*work.shapes)
        planning_seconds = time.perf_counter() - begun
        install(limit=plan.budget_bytes).trim()
    with _card_memory(on_gpu) as training:
        run = work.run(step, MemoryOptions(offload_state=True))
    rows = {
        "Device": f"{jax.devices()[0].device_kind}, JAX {jax.__version__}",
        "Image": "x".join(map(str, work.canvas)),
        "`jax.jit`'s need": f"{plan.jit_bytes / _MIB:,.0f} MiB",
        "Budget": f"{plan.budget_bytes / _MIB:,.0f} MiB ({plan.budget_bytes} bytes)",
        "Pool's peak": f"{run.peak_bytes / _MIB:,.0f} MiB",
        "Offloaded in a step": f"{plan.offloaded_bytes / _MIB:,.0f} MiB",
        "Planning": f"{planning_seconds:,.0f} s",
        "A step": f"{1e3 * run.step_seconds:,.1f} ms",
    }
    if on_gpu:
        rows["Whole process, in training"] = f"{max(training) - planning[0]:,} MiB"
        rows["Whole process, in planning"] = f"{max(planning) - planning[0]:,} MiB"
    _print({"": "With `--offload-state`"} | rows)
    return work, step, run


def _print(rows: dict[str, str]) -> None:
    heading, *lines = (f"| {name} | {text} |" for name, text in rows.items())
    click.echo("\n".join([heading, "|---|--:|", *lines, ""]))


def _plot(title: str, budgeted: Path, whole: Path, out: Path) -> None:
    figure = Figure((7.5, 3.8), layout="constrained")
    axes = figure.subplots()

    def draw(sizes: Any, label: str, **style: Any) -> None:
        edges = np.linspace(0, 1, len(sizes) + 1)
        axes.stairs(np.divide(sizes, _MIB), edges, baseline=None, label=label, lw=1.3, **style)

    ours, theirs = (json.loads((run / "summary.json").read_bytes()) for run in (budgeted, whole))
    draw([theirs["peak_bytes"]], "No budget: allocated", color="black")
    draw(_in_use(whole, theirs["peak_bytes"]), "No budget: in use", color="#999999")
    draw([ours["budget_bytes"]], "The budget", color="#d55e00", linestyle="--")
    draw(ours["live_bytes"], "With it: allocated", color="#0072b2")
    axes.set(title=title, ylabel="MiB", xlim=(0, 1), ylim=(0, None), xticks=[])
    axes.set_xlabel("One training step, in the order of its allocations and frees")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    with mpl.rc_context({"svg.hashsalt": "shoehorn", "svg.fonttype": "none"}):
        figure.savefig(out, metadata={"Date": None, "Creator": None})


def _in_use(run: Path, peak: int) -> list[int]:
    """The bytes in use through a step without a budget, whose temporaries share one block."""
    requests = (tag.request for tag in Analysis.of(run / "recording").tags if tag.request)
    temporaries = (request for request in requests if request.result < 0)
    block = max(temporaries, key=lambda request: request.size)
    changes = sorted({at for buffer in block.buffers for at in (buffer.first, buffer.end)})
    sizes = []
    for position in changes:
        # Buffers that XLA has aliased are counted once.
        used = reached = 0
        for buffer in sorted(block.buffers, key=lambda buffer: buffer.offset):
            if buffer.first <= position < buffer.end:
                used += max(0, buffer.offset + buffer.size - max(reached, buffer.offset))
                reached = max(reached, buffer.offset + buffer.size)
        sizes.append(peak - block.size + used)
    return sizes


def _shared_options(command: Any) -> Any:
    for option in (
        click.option("--gpu", is_flag=True, help="Sample the first card, which must be idle."),
        click.option("--image-size", type=click.IntRange(min=32), help="[default: 600]"),
        click.option("--steps", type=click.IntRange(min=_WARM_UP_STEPS + 1), default=12),
        click.argument("data"),
        click.argument("network", type=click.Choice(list(BACKBONES))),
    ):
        command = option(command)
    return command


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@_shared_options
@click.option("--budget", default="500MiB", show_default=True)
@click.option("--plot", type=Path, help="An SVG or PNG file, for memory over one step.")
def compare(budget: str, plot: Path | None, gpu: bool, **options: Any) -> None:
    """A budgeted run against one without a budget."""
    work, fitted, ours = _streamed(budget, gpu, **options)
    install(limit=2**62)
    whole, plain = work.fitted(), MemoryOptions()
    # Two runs without a budget show how far a GPU drifts by itself.
    theirs, *again = (work.run(whole, plain) for _ in range(1 + gpu))
    scratch = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
    folders = Path(scratch, "budgeted"), Path(scratch, "whole")
    our_loss, our_end = work.recorded(fitted, theirs.state, folders[0])
    their_loss, their_end = work.recorded(whole, plain.place(theirs.state), folders[1])
    update = np.linalg.norm(their_end - _flat(theirs.state.parameters))
    error = np.linalg.norm(our_end - their_end) / update
    _print(
        {
            "": "Without a budget",
            "Pool's peak": f"{theirs.peak_bytes / _MIB:,.0f} MiB",
            "A step": f"{1e3 * theirs.step_seconds:,.1f} ms",
        }
    )
    _print(
        {
            "One step from the same state": "Budgeted, and not",
            "Losses": f"{our_loss:.7f}, {their_loss:.7f}",
            "Difference in the update, over its norm": f"{error:.1e}",
        }
    )
    columns = zip(*(run.losses for run in (ours, theirs, *again)), strict=True)
    _print(
        {"Step": f"Loss: budgeted, and not{', and not again' * gpu}"}
        | {str(n): ", ".join(f"{loss:.6f}" for loss in row) for n, row in enumerate(columns, 1)}
    )
    if plot:
        title = f"Faster R-CNN on {options['network']}, {jax.devices()[0].device_kind}"
        _plot(title, *folders, plot)


@main.command()
@_shared_options
def least(gpu: bool, **options: Any) -> None:
    """The least budget, and a step's time in a pool of that size."""
    _streamed(None, gpu, **options)


if __name__ == "__main__":
    main()
