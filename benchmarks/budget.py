"""Memory and time of one training step under `fit` and under its peers.

Each case has a process of its own, and is timed while no other runs.
"""

import json
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import jax
from cases import Case
from methods import MARKS, Measurement, Task
from workloads import WORKLOADS

from shoehorn.profiler._passes import POLICIES
from shoehorn.profiler._sizes import parse_size

_FIT, _JIT = "methods.fitted", "methods.jitted"
_TORCH_SHARES = (0.5, 0.2)
_COLUMNS = (
    "Method|Limit, MiB|Peak, MiB|Step, ms|Time|Offloaded, MiB|Planned peak|Planned time"
    "|First step, s|Second loss"
)


class _Run:
    def __init__(self, task: Task, together: bool, offload_state: bool) -> None:
        self._task, self._together, self._offload_state = task, together, offload_state
        self._cases: list[Case] = []

    def start(self, name: str, method: str, *arguments: Any) -> Case:
        self._cases.append(case := Case(name, method, self._task, *arguments))
        if not self._together:
            case.timed()
        return case

    def start_fit(self, label: str, budget: int, policy: str = "auto") -> Case:
        name = f"`fit`, {label}" if policy == "auto" else f"`fit`, {policy}, {label}"
        return self.start(name, _FIT, budget, policy, self._offload_state)

    def finish(self) -> list[Measurement]:
        for case in self._cases:
            case.compiled()
        return [case.timed() for case in self._cases]


def _compare(
    run: _Run, fits: list[tuple[str, int]], all_peers: bool, level: bool
) -> list[Measurement]:
    # The first case of each kind leaves its algorithms on disk for the others.
    need = run.start("`jax.jit`", _JIT, "nothing").compiled()["peak_bytes"]
    for share in _TORCH_SHARES if all_peers else ():
        run.start(f"`torch.compile`, budget {share}", "torch_peer.compiled", share)
    starts: list[Callable[[], Case]] = [
        partial(run.start_fit, f"{percent}%", need * percent // 100, policy)
        for policy, percent in fits
    ]
    for start in starts[:1]:
        start().compiled()
    for start in starts[1:]:
        start()
    checkpointed = run.start("`jax.checkpoint`, each block", _JIT, "each block")
    if level:
        run.start_fit("the same memory", checkpointed.compiled()["peak_bytes"])
    if not all_peers:
        return run.finish()

    for mark in list(MARKS)[2:]:
        run.start(f"`jax.checkpoint`, {mark}", _JIT, mark)
    run.start("XLA's rematerialisation to 70%", _JIT, "nothing", need * 7 // 10)
    limit = checkpointed.compiled()["peak_bytes"] * 8 // 10
    run.start("each block, and XLA's to 80% of that", _JIT, "each block", limit)
    for peer in _unbeaten(run.finish(), need):
        run.start_fit(f"the memory of {peer['name']}", peer["peak_bytes"])
    return run.finish()


def _unbeaten(results: list[Measurement], need: int) -> list[Measurement]:
    """The peers that save memory, and that no case of `fit` matches in both memory and time."""
    results = [result for result in results if "failure" not in result]
    ours = [result for result in results if "budget_bytes" in result]
    return [
        peer
        for peer in results
        if "budget_bytes" not in peer
        and peer["peak_bytes"] < need
        and not any(
            own["budget_bytes"] <= peer["peak_bytes"]
            and own["step_seconds"] <= peer["step_seconds"]
            for own in ours
        )
    ]


def _row(result: Measurement, jit: Measurement | None) -> str:
    if "failure" in result:
        return f"| {result['name']} | {result['failure']} |"

    def cell(key: str, unit: float | None, style: str) -> str:
        return format(result[key] / unit, style) if unit and key in result else ""

    cells = (
        result["name"],
        cell("budget_bytes", 2**20, ",.0f"),
        cell("peak_bytes", 2**20, ",.0f"),
        cell("step_seconds", 1e-3, ",.1f"),
        cell("step_seconds", jit and jit.get("step_seconds"), ".3f"),
        cell("offloaded_bytes", 2**20, ",.0f"),
        cell("planned_bytes", result["peak_bytes"], ".3f"),
        cell("planned_seconds", result["step_seconds"], ".2f"),
        cell("first_seconds", 1, ".0f"),
        cell("second_loss", 1, ".4f"),
    )
    return f"| {' | '.join(cells)} |"


@click.command(help=__doc__)
@click.argument("workload", type=click.Choice(sorted(WORKLOADS)))
@click.option("--batch-size", type=click.IntRange(min=1), help="In place of the workload's own.")
@click.option("--steps", type=click.IntRange(min=1), default=20, show_default=True)
@click.option(
    "--fit",
    "fits",
    type=(click.Choice(POLICIES), click.IntRange(min=1)),
    multiple=True,
    metavar="POLICY PERCENT",
    help="A case, with its budget as a share of jax.jit's need. May be repeated.",
)
@click.option("--only", metavar="SIZE", help="Run just fit, within this budget.")
@click.option("--offload-state", is_flag=True, help="As fit's option.")
@click.option("--level", is_flag=True, help="Fit in the memory of a checkpoint on each block.")
@click.option("--all-peers", is_flag=True, help="Needs a GPU, and PyTorch with torchvision.")
@click.option("--together", is_flag=True, help="Compile cases side by side, and share a cache.")
@click.option("--json", "out", type=click.Path(path_type=Path), help="A file for chart.py.")
def main(
    workload: str,
    batch_size: int | None,
    steps: int,
    fits: list[tuple[str, int]],
    only: str | None,
    offload_state: bool,
    level: bool,
    all_peers: bool,
    together: bool,
    out: Path | None,
) -> None:
    task = Task(workload, batch_size or WORKLOADS[workload].batch_size, steps)
    run = _Run(task, together, offload_state)
    with tempfile.TemporaryDirectory() as cache:
        if together:
            os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache)
        if only:
            results = [run.start_fit(only, parse_size(only)).timed()]
        else:
            fits = fits or [("auto", share) for share in WORKLOADS[workload].shares if not level]
            results = _compare(run, fits, all_peers, level)
    device = next((result["device"] for result in results if "device" in result), None)
    click.echo(f"{workload}, batch {task.batch_size}, {device}, JAX {jax.__version__}\n")
    click.echo(f"| {_COLUMNS.replace('|', ' | ')} |\n|---|{'--:|' * _COLUMNS.count('|')}")
    for result in results:
        click.echo(_row(result, None if only else results[0]))
    if out:
        out.write_text(json.dumps({"workload": workload, "results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
