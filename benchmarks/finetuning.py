"""Fine-tunes Llama 3's shapes under `fit`, with the pool's limit at the budget.

A work's name may end in `-clipped`, `-scanned`, or both in that order. "By hand" is the same step
with a checkpoint on each block and the loss in chunks, in all the memory that it wants.
"""

import itertools
import threading
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import click
import jax
import jax.numpy as jnp
import numpy as np
import psutil
from cases import Case
from llama import COMPUTE, LLAMA_1B, LLAMA_8B, Place, Tree, Tuning
from methods import Measurement, Phases, need_of

from shoehorn.profiler import fit, install
from shoehorn.profiler._sizes import parse_size
from shoehorn.profiler.pool import Tier, copy

GIB = 1 << 30
_BUDGET_FOR_INIT = 2 * GIB
_COLUMNS = (
    "Work|Budget, GiB|Peak, GiB|Host, GiB|Planned|Step, s|Tokens a second|Compute-bound, s"
    "|Link, GB/s|Both ways|Link-bound, s|By hand, GiB|s|Time|Planning, s|Last loss|By hand"
)


class Work(NamedTuple):
    tuning: Tuning
    budget: int
    streams: bool
    runs: bool = True
    is_run_by_hand: bool = True


_PLAIN = {
    "1b": Work(Tuning(LLAMA_1B, "float32", 4, 4096), 6 * GIB, True),
    "8b": Work(Tuning(LLAMA_8B, "bfloat16", 8, 4096), 16 * GIB, True, is_run_by_hand=False),
    "lora-64k": Work(Tuning(LLAMA_8B, "bfloat16", 1, 1 << 16, 16), 24 * GIB, False),
    "lora-128k": Work(Tuning(LLAMA_8B, "bfloat16", 1, 1 << 17, 16), 24 * GIB, True, True, False),
    "lora-512k": Work(Tuning(LLAMA_8B, "bfloat16", 1, 1 << 19, 16), 76 * GIB, True, False, False),
}
WORKS = {
    name + "-clipped" * clips + "-scanned" * scans: work._replace(
        tuning=work.tuning._replace(clips=clips, is_scanned=scans)
    )
    for (name, work), clips, scans in itertools.product(_PLAIN.items(), *[(False, True)] * 2)
}


def fitted(work: Work, steps: int) -> Phases:
    """Streamed weights start as NumPy arrays, as they would from a file. The host's memory is the
    most that the system had less of, from before those were made."""
    pool, tuning, options = install(limit=work.budget), work.tuning, {"offload_state": work.streams}
    step = fit(partial(tuning.step, False), work.budget, donate_argnums=0, **options)
    state, frozen = _shapes(tuning)
    text, start = tuning.text(), time.perf_counter()
    plan = step.plan(state, frozen, text)
    planned = {"plan_seconds": time.perf_counter() - start, "planned_host": plan.host_bytes}
    init = fit(tuning.optimizer.init, _BUDGET_FOR_INIT, **options)
    init.lower(state[0])
    pool.trim()
    yield planned | {"peak_bytes": plan.peak_bytes}

    alone, both = _link_bytes_per_second()
    less, more = sorted((plan.bytes_to_device, plan.bytes_to_host))
    bounds = {"compute_bound": tuning.flops / _flops_per_second(), "link": alone, "both_ways": both}
    bounds["link_bound"] = less / both + (more - less) / alone
    if not work.runs:
        yield bounds
    with _watching_the_host() as available:
        place = np.asarray if work.streams else jnp.asarray
        timed = _timed(step, partial(_initial, tuning, place, init), text, steps)
    peaks = {"peak_bytes": pool.stats().peak_bytes, "host_bytes": available[0] - min(available)}
    yield bounds | timed | peaks


def by_hand(work: Work, steps: int) -> Phases:
    """In the pool too, so that it holds no memory while it waits for its turn."""
    pool, tuning = install(), work.tuning
    initial, text = partial(_initial, tuning, jnp.asarray, tuning.optimizer.init), tuning.text()
    step = jax.jit(partial(tuning.step, True), donate_argnums=0)
    step = step.lower(*_shapes(tuning), text).compile()
    pool.trim()
    yield {"peak_bytes": need_of(step)}
    yield _timed(step, initial, text, steps)


def _shapes(tuning: Tuning) -> tuple[Tree, Tree]:
    return jax.eval_shape(partial(_initial, tuning, None, tuning.optimizer.init))


def _initial(tuning: Tuning, place: Place, init: Callable[[Tree], Tree]) -> tuple[Tree, Tree]:
    """The state, and the weights that are frozen."""
    weights = tuning.weights(place)
    tuned, frozen = (tuning.adapters(), weights) if tuning.rank else (weights, None)
    return (tuned, init(tuned)), frozen


def _timed(step: Callable[..., Any], initial: Any, text: jax.Array, steps: int) -> Measurement:
    """The first step takes its memory's pages. It counts only if it is the only one. The second
    frees the NumPy state that the first was given, which a median of three leaves out."""
    (state, frozen), seconds, losses = initial(), [], []
    for _ in range(1 + steps):
        start = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, frozen, text))
        seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
    median = float(np.median(seconds[1:] or seconds))
    return {"seconds": median, "each_seconds": seconds, "loss": losses[-1]}


@contextmanager
def _watching_the_host() -> Iterator[list[int]]:
    available, is_done = [psutil.virtual_memory().available], threading.Event()

    def watch() -> None:
        while not is_done.wait(0.1):
            available.append(psutil.virtual_memory().available)

    threading.Thread(target=watch).start()
    try:
        yield available
    finally:
        is_done.set()


def _flops_per_second(side: int = 8192, count: int = 200) -> float:
    """Of large products, for long enough that the card's clock settles."""
    x, product = jax.random.normal(jax.random.key(0), (side, side), COMPUTE), jax.jit(jnp.dot)
    product(x, x).block_until_ready()
    start = time.perf_counter()
    for _ in range(count):
        product(x, x).block_until_ready()
    return count * 2 * side**3 / (time.perf_counter() - start)


def _link_bytes_per_second(size: int = GIB // 2) -> tuple[float, float]:
    """In one direction while the other is idle, and in each while both are busy."""
    from cupy.cuda import Stream

    device, host = Tier.device(), Tier.pinned()
    streams = Stream(non_blocking=True), Stream(non_blocking=True)
    with ExitStack() as stack:
        blocks = [stack.enter_context(tier.allocate(size)) for tier in (device, host, host, device)]

        def run(directions: int) -> None:
            for number in range(directions):
                copy(blocks[2 * number], blocks[2 * number + 1], stream=streams[number])
            for stream in streams:
                stream.synchronize()

        alone, both = (np.median(timeit.repeat(partial(run, n), number=1)) for n in (1, 2))
    host.trim()
    return size / float(alone), size / float(both)


def _row(name: str, work: Work, own: Measurement, peer: Measurement) -> str:
    def cell(measured: Measurement, key: str, unit: float | None, style: str) -> str:
        return format(measured[key] / unit, style) if unit and key in measured else ""

    tokens = {"count": work.tuning.sequences * work.tuning.tokens}
    cells = (
        f"`{name}`",
        own.get("failure", f"{work.budget / GIB:g}"),
        *(cell(own, key, GIB, ".2f") for key in ("peak_bytes", "host_bytes", "planned_host")),
        cell(own, "seconds", 1, ".3f"),
        cell(tokens, "count", own.get("seconds"), ",.0f"),
        cell(own, "compute_bound", 1, ".3f"),
        *(cell(own, key, 1e9, ".0f") for key in ("link", "both_ways")),
        cell(own, "link_bound", 1, ".3f"),
        peer.get("failure", cell(peer, "peak_bytes", GIB, ".1f")),
        cell(peer, "seconds", 1, ".3f"),
        cell(own, "seconds", peer.get("seconds"), ".2f"),
        cell(own, "plan_seconds", 1, ".0f"),
        *(cell(measured, "loss", 1, ".4f") for measured in (own, peer)),
    )
    return f"| {' | '.join(cells)} |"


@click.command(help=__doc__)
@click.argument("names", type=click.Choice(list(WORKS)), nargs=-1, required=True, metavar="WORK...")
@click.option("--steps", type=click.IntRange(min=0), default=3, show_default=True)
@click.option("--jobs", type=click.IntRange(min=1), default=1, help="How many compile at once.")
@click.option("--budget", type=parse_size, help="In place of the work's own.")
def main(names: tuple[str, ...], steps: int, jobs: int, budget: int | None) -> None:
    works = {name: WORKS[name]._replace(budget=budget or WORKS[name].budget) for name in names}

    def compiled(key: tuple[str, str]) -> Case:
        (case := Case(key[0], f"finetuning.{key[1]}", works[key[0]], steps)).compiled()
        return case

    keys = [(name, "fitted") for name in works]
    keys += [(name, "by_hand") for name, work in works.items() if work.is_run_by_hand]
    with ThreadPoolExecutor(jobs) as threads:
        cases = dict(zip(keys, threads.map(compiled, keys), strict=True))
    click.echo(f"| {_COLUMNS.replace('|', ' | ')} |\n|---|{'--:|' * _COLUMNS.count('|')}")
    for name, work in works.items():
        peer = cases[name, "by_hand"].timed() if work.is_run_by_hand else {}
        click.echo(_row(name, work, cases[name, "fitted"].timed(), peer))


if __name__ == "__main__":
    main()
