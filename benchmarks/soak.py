"""Trains for many steps, and shows whether reserved or resident bytes drift.

Batch sizes vary at random. Steps go through `fit` with real offloads, and every fourth through
`jax.jit`. Between them, blocks of random sizes come and go, and some stay for a while. The
random choices repeat every 5,000 steps, so that any later growth is the pool's own.
"""

import os
import random
import time
from collections import deque
from pathlib import Path
from typing import Any

import click
import jax
import jax.numpy as jnp
import numpy as np

from shoehorn.profiler import fit, install
from shoehorn.profiler.pool import Tier
from shoehorn.profiler.pool._xla.pool import host_arena_of

_LAYERS = 6
_BATCH_SIZES = (384, 448, 512)
_REPORTS = 10
_PERIOD = 5000


def _step(weights: Any, x: jax.Array) -> tuple[Any, jax.Array]:
    def loss(weights: Any) -> jax.Array:
        y = x
        for weight in weights:
            # The mean ties the rows together, or `fit` would tile the batch and offload nothing.
            y = jnp.tanh((y - y.mean(0)) @ weight)
        return jnp.mean((y - x / 4) ** 2)

    value, gradients = jax.value_and_grad(loss)(weights)
    return jax.tree.map(lambda weight, slope: weight - slope / 10, weights, gradients), value


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@click.command(help=__doc__)
@click.option("--steps", type=click.IntRange(min=_REPORTS), default=100_000, show_default=True)
def main(steps: int) -> None:
    pool, rng, normal = install(), random.Random(0), np.random.default_rng(0).standard_normal
    # A GPU's pages are larger, so a step must be too before a budget can cut it.
    tier, scale = (Tier.device(), 1024) if jax.default_backend() == "gpu" else (Tier.host(), 8)
    weights = [jnp.array(normal((16, 16), np.float32) / 4) for _ in range(_LAYERS)]
    batches = [jnp.array(normal((size * scale, 16), np.float32)) for size in _BATCH_SIZES]
    fitted = fit(_step, "70%", policy="offload", donate_argnums=0)
    jitted = jax.jit(_step, donate_argnums=0)
    if not all(fitted.plan(weights, batch).offloaded_bytes for batch in batches):
        raise click.ClickException("The step fits without offloading, so this would show little.")
    host, kept, start = host_arena_of(jax.devices()[0]), deque[Any](maxlen=64), time.time()

    click.echo(
        "| Steps | Seconds | Allocations | Reserved, MiB | Offloaded, MiB | Resident, MiB | Loss |"
    )
    click.echo("|--:" * 7 + "|")
    for done in range(1, steps + 1):
        if done % _PERIOD == 1:
            rng.seed(0)
        step = fitted if done % 4 else jitted
        weights, loss = jax.block_until_ready(step(weights, rng.choice(batches).copy()))
        block = tier.allocate(int(2 ** rng.uniform(4, 23)))
        if rng.random() < 0.1:
            kept.append(block)
        if done % (steps // _REPORTS) == 0:
            stats = pool.stats()
            sizes = stats.reserved_bytes, host.stats().reserved, _resident_bytes()
            cells = " | ".join(f"{size / 2**20:,.1f}" for size in sizes)
            counts = f"{done:,} | {time.time() - start:.0f} | {stats.allocations:,}"
            click.echo(f"| {counts} | {cells} | {loss:.5f} |")


if __name__ == "__main__":
    main()
