"""Each network's step under `jax.jit`, and under `fit` at 50% or else at its least budget.

Each network has a process of its own. They compile side by side, and are timed alone.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import click
import jax
import jax.numpy as jnp
import numpy as np
from cases import Case
from methods import WARM_UP_STEPS, Measurement, Phases, need_of, run_steps

from shoehorn.nets._data import synthetic_data
from shoehorn.nets._models import NETWORKS, Model
from shoehorn.profiler import BudgetError, fit, install, profile

_COLUMNS = "Network|Batch|`jax.jit`, MiB|ms|Budget|Peak, MiB|ms|Time|First losses"


def both(name: str, steps: int) -> Phases:
    """Compiles the step under `jax.jit` and under `fit`, yields, and then times the two."""
    pool, network = install(), NETWORKS[name]
    model, size = Model(network, network.image_shape, network.classes), network.recipe.batch_size
    shapes = model.abstract_arguments(size)
    fitted = partial(fit, model.train_step, donate_argnums=0)
    plain = jax.jit(model.train_step, donate_argnums=0).lower(*shapes).compile()
    pool.trim()
    try:
        budgeted = fitted(need_of(plain) // 2)
        plan = budgeted.plan(*shapes)
    except BudgetError as refusal:
        budgeted = fitted(refusal.minimum_bytes)
        plan = budgeted.plan(*shapes)
    budget, need = plan.budget_bytes, need_of(plain)
    batch = synthetic_data(network.image_shape, network.classes, size, 0).test.take(np.arange(size))
    on_host = model.initial_state(), *batch

    def timed(step: Any, count: int) -> tuple[float, float]:
        seconds, losses = run_steps(step, lambda: jax.tree.map(jnp.array, on_host), count)
        pool.trim()
        return float(np.median(seconds[-steps:])), losses[0]

    install(limit=budget)
    timed(budgeted, 1)
    yield {"batch_size": size, "jit_bytes": need, "budget_bytes": budget}
    with profile() as recording:
        ours = timed(budgeted, WARM_UP_STEPS + steps)
    install(limit=2 * need)
    theirs = timed(plain, WARM_UP_STEPS + steps)
    yield {"fit": ours, "jit": theirs, "peak": recording.peak_bytes}


def _row(result: Measurement) -> str:
    if "failure" in result:
        return f"| `{result['name']}` | {result['failure']} |"
    (theirs, their_loss), (ours, our_loss) = result["jit"], result["fit"]
    return (
        f"| `{result['name']}` | {result['batch_size']} | {result['jit_bytes'] / 2**20:,.0f} "
        f"| {1e3 * theirs:,.1f} | {result['budget_bytes'] / result['jit_bytes']:.0%} "
        f"| {result['peak'] / 2**20:,.0f} | {1e3 * ours:,.1f} | {ours / theirs:.2f} "
        f"| {their_loss:.4f}, {our_loss:.4f} |"
    )


@click.command(help=__doc__)
@click.argument("names", type=click.Choice(list(NETWORKS)), nargs=-1)
@click.option("--steps", type=click.IntRange(min=1), default=15, show_default=True)
@click.option("--jobs", type=click.IntRange(min=1), default=1, help="How many compile at once.")
def main(names: tuple[str, ...], steps: int, jobs: int) -> None:
    def compiled(name: str) -> Case:
        case = Case(name, "networks.both", name, steps)
        case.compiled()
        return case

    with ThreadPoolExecutor(jobs) as threads:
        cases = list(threads.map(compiled, names or NETWORKS))
    click.echo(f"| {_COLUMNS.replace('|', ' | ')} |\n|---|{'--:|' * _COLUMNS.count('|')}")
    for case in cases:
        click.echo(_row(case.timed()))


if __name__ == "__main__":
    main()
