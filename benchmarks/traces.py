"""Records the blocks of a network's training steps, as a trace for `allocators.py`.

A trace is CSV with the columns id, lower, upper and size. A block lives from `lower` up to `upper`.
"""

import csv
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import click

FREE = -1


class Lifetime(NamedTuple):
    lower: int
    upper: int
    size: int


class Trace(NamedTuple):
    name: str
    blocks: list[Lifetime]

    @classmethod
    def read(cls, path: Path) -> "Trace":
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                rows = csv.DictReader(file, skipinitialspace=True)
                blocks = [Lifetime(*(int(row[key]) for key in Lifetime._fields)) for row in rows]
        except (KeyError, TypeError, ValueError) as error:
            message = f"{path} needs whole numbers in the columns lower, upper and size: {error!r}"
            raise click.ClickException(message) from None
        if not blocks or not all(0 <= b.lower < b.upper and b.size > 0 for b in blocks):
            raise click.ClickException(f"{path} needs blocks, with 0 <= lower < upper and a size.")
        return cls(path.stem, blocks)

    def events(self) -> list[tuple[int, int]]:
        """A block's number, with its size or with FREE."""
        births = [(block.lower, block.size, n) for n, block in enumerate(self.blocks)]
        deaths = [(block.upper, FREE, n) for n, block in enumerate(self.blocks)]
        in_order = sorted(deaths + births, key=lambda event: event[0])
        return [(number, size) for _, size, number in in_order]

    def peak(self) -> int:
        changes = (-self.blocks[n].size if size == FREE else size for n, size in self.events())
        return max(accumulate(changes))


def _lifetimes(events: list[tuple[int, int]]) -> list[Lifetime]:
    alive: dict[int, Lifetime] = {}
    ended = []
    for moment, (address, size) in enumerate(events):
        if address in alive:
            ended.append(alive.pop(address)._replace(upper=moment))
        else:
            alive[address] = Lifetime(moment, len(events), size)
    return sorted(block for block in [*ended, *alive.values()] if block.size)


@click.command(help=__doc__)
@click.argument("network")
@click.argument("out", type=click.Path(path_type=Path))
@click.argument("batch_sizes", type=click.IntRange(min=1), nargs=-1, required=True)
@click.option("--budget", help="Of fit, such as 40%. Without it, the step runs under jax.jit.")
def main(network: str, out: Path, batch_sizes: tuple[int, ...], budget: str | None) -> None:
    import jax
    from workloads import network as build

    from shoehorn.profiler import fit, install
    from shoehorn.profiler.pool._xla.pool import arena_of

    install()
    works = [build(network, size, lambda block: block) for size in batch_sizes]
    step = (
        fit(works[0].step, budget, policy="recompute", donate_argnums=0)
        if budget
        else jax.jit(works[0].step, donate_argnums=0)
    )
    # Compiling and planning take blocks too, which aren't the step's.
    batches = [jax.device_get(work.arguments()[1:]) for work in works]
    initial = jax.tree.map(lambda leaf: leaf.copy(), jax.device_get(works[0].arguments()[0]))

    def train() -> None:
        state = jax.tree.map(jax.numpy.array, initial)
        for batch in batches:
            state, _ = jax.block_until_ready(step(state, *map(jax.numpy.array, batch)))

    train()
    with arena_of().trace() as events:
        train()
    with out.open("w", newline="") as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(["id", *Lifetime._fields])
        rows.writerows((number, *block) for number, block in enumerate(_lifetimes(events)))


if __name__ == "__main__":
    main()
