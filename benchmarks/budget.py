"""Memory and time of one training step under `jax.jit`, `jax.checkpoint` and `fit`.

Each case has a process of its own. The peers run on XLA's allocator, and their memory is what XLA
reports that they need. `fit` compiles and runs in a pool whose limit is the budget, and its memory
is the most that the pool had live during a step.
"""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from typing import Any, NamedTuple

import click
import jax
import jax.numpy as jnp
import numpy as np

from shoehorn.nets._data import synthetic
from shoehorn.nets._layers import Built, Chain, Layer
from shoehorn.nets._model import Model
from shoehorn.nets._networks import NETWORKS
from shoehorn.profiler import BudgetError, fit, install, profile
from shoehorn.profiler.plan._planner import POLICIES

_WARM_UP_STEPS = 3
_COLUMNS = "Method|Limit, MiB|Peak, MiB|Step, ms|Time|Offloaded, MiB|First step, s|Second loss"


class Work(NamedTuple):
    network: str
    batch_size: int
    steps: int


class Result(NamedTuple):
    device: str
    peak_bytes: int
    first_seconds: float
    step_seconds: float
    second_loss: float
    offloaded_bytes: int = 0


@dataclass(frozen=True)
class Checkpointed:
    layer: Layer

    def build(self, shape: Any, rng: np.random.Generator) -> Built:
        return self.layer.build(shape, rng)

    def apply(self, parameters: Any, running: Any, x: jax.Array, training: bool) -> Any:
        return jax.checkpoint(partial(self.layer.apply, training=training))(parameters, running, x)


def run_peer(work: Work, checkpoint: bool) -> Result:
    model = _model(work, checkpoint)
    start = time.perf_counter()
    jitted = jax.jit(model.train_step, donate_argnums=0)
    step = jitted.lower(*model.abstract_arguments(work.batch_size)).compile()
    memory: Any = step.memory_analysis()
    need = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    need += memory.output_size_in_bytes - memory.alias_size_in_bytes
    return _time(work, model, step, start)._replace(peak_bytes=need)


def run_fit(work: Work, budget: int, policy: Any) -> Result:
    install(limit=budget)
    model = _model(work, False)
    start = time.perf_counter()
    step = fit(model.train_step, budget, policy=policy, donate_argnums=0)
    plan = step.plan(*model.abstract_arguments(work.batch_size))
    with profile() as recording:
        result = _time(work, model, step, start)
    return result._replace(peak_bytes=recording.peak_bytes, offloaded_bytes=plan.offloaded_bytes)


def _model(work: Work, checkpoint: bool) -> Model:
    network = NETWORKS[work.network]
    if checkpoint:
        blocks: Any = network.layers(network.classes)
        network = replace(network, layers=lambda _: Chain(*map(Checkpointed, blocks.layers)))
    return Model(network, network.image_shape, network.classes)


def _time(work: Work, model: Model, step: Callable[..., Any], start: float) -> Result:
    network = NETWORKS[work.network]
    data = synthetic(network.image_shape, network.classes, work.batch_size, seed=0).test
    state, images, labels = model.initial_state(), jnp.array(data.shards[0]), jnp.array(data.labels)
    ends, losses = [], []
    for _ in range(_WARM_UP_STEPS + work.steps):
        state, loss = jax.block_until_ready(step(state, images, labels))
        losses.append(float(loss))
        ends.append(time.perf_counter())
    seconds = statistics.median(np.diff(ends)[-work.steps :])
    return Result(jax.devices()[0].device_kind, 0, ends[0] - start, seconds, losses[1])


def _alone(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _print_row(method: str, limit: int | None, result: Result, jit: Result) -> None:
    cells = (
        method,
        f"{limit / 2**20:,.0f}" if limit else "",
        f"{result.peak_bytes / 2**20:,.0f}",
        f"{1e3 * result.step_seconds:,.1f}",
        f"{result.step_seconds / jit.step_seconds:.2f}",
        f"{result.offloaded_bytes / 2**20:,.0f}",
        f"{result.first_seconds:.0f}",
        f"{result.second_loss:.4f}",
    )
    click.echo(f"| {' | '.join(cells)} |")


@click.command(help=__doc__)
@click.argument("network", type=click.Choice(sorted(NETWORKS)))
@click.option("--batch-size", type=click.IntRange(min=1), default=128, show_default=True)
@click.option("--steps", type=click.IntRange(min=1), default=20, show_default=True)
@click.option(
    "--fit",
    "cases",
    type=(click.Choice(POLICIES), click.IntRange(min=1)),
    multiple=True,
    default=[("auto", 60), ("auto", 40)],
    metavar="POLICY PERCENT",
    help="A case, with its budget as a share of jax.jit's need. May be repeated.",
)
def main(network: str, batch_size: int, steps: int, cases: list[tuple[str, int]]) -> None:
    work = Work(network, batch_size, steps)
    jit = _alone(run_peer, work, False)
    click.echo(f"{network}, batch {batch_size}, {jit.device}, JAX {jax.__version__}\n")
    click.echo(f"| {_COLUMNS.replace('|', ' | ')} |\n|---|{'--:|' * _COLUMNS.count('|')}")
    _print_row("`jax.jit`", None, jit, jit)
    _print_row("`jax.checkpoint` on each block", None, _alone(run_peer, work, True), jit)
    for policy, percent in cases:
        method, budget = f"`fit`, {policy}, {percent}%", jit.peak_bytes * percent // 100
        try:
            _print_row(method, budget, _alone(run_fit, work, budget, policy), jit)
        except BudgetError as error:
            click.echo(f"| {method} | needs {error.minimum_bytes / 2**20:,.0f} |")


if __name__ == "__main__":
    main()
