"""A plain `jax.jit` step on the pool, against the same step on XLA's own allocator.

Two processes run one executable, through JAX's cache, and take turns.
"""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import click
import jax
import numpy as np
from methods import WARM_UP_STEPS, Task, run_steps
from workloads import WORKLOADS

from shoehorn.profiler import install

_loaded: dict[str, Any] = {}


def _start(on_pool: bool) -> None:
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if on_pool:
        install()


def _time(task: Task) -> list[float]:
    if task.workload not in _loaded:
        work = task.build()
        _loaded[task.workload] = jax.jit(work.step, donate_argnums=0), work.arguments
    return run_steps(*_loaded[task.workload], WARM_UP_STEPS + task.steps)[0][WARM_UP_STEPS:]


@click.command(help=__doc__)
@click.argument("workloads", type=click.Choice(sorted(WORKLOADS)), nargs=-1, required=True)
@click.option("--steps", type=click.IntRange(min=1), default=20, show_default=True)
@click.option("--turns", type=click.IntRange(min=1), default=4, show_default=True)
def main(workloads: tuple[str, ...], steps: int, turns: int) -> None:
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.45"
    click.echo("| Workload | XLA's allocator, ms | The pool, ms | Time |\n|---|--:|--:|--:|")
    with (
        tempfile.TemporaryDirectory() as os.environ["JAX_COMPILATION_CACHE_DIR"],
        ProcessPoolExecutor(1, get_context("spawn"), _start, (False,)) as xla,
        ProcessPoolExecutor(1, get_context("spawn"), _start, (True,)) as pool,
    ):
        for name in workloads:
            task = Task(name, WORKLOADS[name].batch_size, steps)
            seconds = [[p.submit(_time, task).result() for p in (xla, pool)] for _ in range(turns)]
            theirs, ours = np.median(seconds, axis=(0, 2)) * 1e3
            click.echo(f"| `{name}` | {theirs:,.2f} | {ours:,.2f} | {ours / theirs:.3f} |")


if __name__ == "__main__":
    main()
