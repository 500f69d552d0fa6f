"""What `fit` costs beside its steps: the first call, a refusal, and the dispatch of a call.

Each figure has a process of its own. The second process of a pair finds JAX's cache filled.
"""

import os
import tempfile
import time
import timeit
from typing import Any

import click
import jax
import jax.numpy as jnp
from cases import Case
from methods import Phases, Task, need_of, run_steps
from workloads import WORKLOADS

from shoehorn.profiler import BudgetError, fit, install

_CALLS = 2000


def first_call(task: Task, budget: Any) -> Phases:
    """Under `jax.jit` without a budget."""
    if budget:
        install()
    work = task.build()
    arguments = jax.block_until_ready(work.arguments())
    step = (
        fit(work.step, budget, donate_argnums=0) if budget else jax.jit(work.step, donate_argnums=0)
    )
    start = time.perf_counter()
    try:
        run_steps(step, lambda: arguments, 1)
        outcome = "ran"
    except BudgetError:
        outcome = "refused"
    yield {"seconds": time.perf_counter() - start, "outcome": outcome}
    yield {} if budget else {"need": need_of(step.lower(*jax.eval_shape(work.arguments)).compile())}


def dispatch() -> Phases:
    install()
    x, seconds = jnp.ones(8), {}
    for name, step in ("jit", jax.jit(jnp.negative)), ("fit", fit(jnp.negative, "1GiB")):
        step(x)
        seconds[name] = min(timeit.repeat(lambda s=step: s(x), number=_CALLS, repeat=5)) / _CALLS
    yield seconds
    yield {}


@click.command(help=__doc__)
@click.argument("workload", type=click.Choice(sorted(WORKLOADS)))
@click.argument("percent", type=click.IntRange(min=1))
@click.option("--share", is_flag=True, help="Also give the budget as a share.")
@click.option("--refused", type=click.IntRange(min=1), help="A percentage that is too small.")
def main(workload: str, percent: int, share: bool, refused: int | None) -> None:
    task = Task(workload, WORKLOADS[workload].batch_size, 1)

    def processes(count: int, budget: Any) -> list[dict[str, Any]]:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
            return [Case("", "first_call.first_call", task, budget).timed() for _ in range(count)]

    def row(name: str, own: dict[str, Any], jit: dict[str, Any]) -> None:
        ratio = own["seconds"] / jit["seconds"]
        seconds = f"{jit['seconds']:.1f} s | {own['seconds']:.1f} s"
        click.echo(f"| {name}: {own['outcome']} | {seconds} | {ratio:.2f} |")

    cold, warm = processes(2, None)
    click.echo(f"| {workload} | `jax.jit` | `fit` | Ratio |\n|---|--:|--:|--:|")
    first, second = processes(2, cold["need"] * percent // 100)
    row(f"{percent}%, in bytes", first, cold)
    row("The second process", second, warm)
    if share:
        row(f"{percent}%, as a share", *processes(1, f"{percent}%"), cold)
    if refused:
        row(f"{refused}%", *processes(1, cold["need"] * refused // 100), cold)
    del os.environ["JAX_COMPILATION_CACHE_DIR"]
    call = Case("", "first_call.dispatch").timed()
    click.echo(f"| A call's own cost | {1e6 * call['jit']:.1f} µs | {1e6 * call['fit']:.1f} µs | |")


if __name__ == "__main__":
    main()
