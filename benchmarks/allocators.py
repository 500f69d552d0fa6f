"""Replays traces on the pool and on its peers.

Each command takes more traces as arguments, beside those in benchmarks/traces.
"""

import ctypes.util
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import allocator_peers as peers
import click
import numpy as np
from traces import FREE, Trace

_HERE = Path(__file__).parent
_TIGHT_LIMIT = 1.05


class Replayed(NamedTuple):
    first_seconds: float
    seconds: float
    """To allocate and free one block, in the median pass after the first."""
    reserved: float


class Replayer:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._program = Path(self._folder.name) / "replay"
        flags = subprocess.check_output([sys.executable, "-m", "shoehorn.profiler.pool"], text=True)
        sources = _HERE / "replay.cc", _HERE.parent / "profiler" / "pool" / "native" / "os.cc"
        build = ["c++", "-std=c++17", "-O2", *sources, *shlex.split(flags), "-ldl"]
        subprocess.run([*map(str, build), "-o", self._program], check=True)

    def __call__(
        self,
        allocator: str,
        events: Any,
        *,
        writes: bool = False,
        setup: int = 0,
        limit: int = 0,
        preload: str = "",
    ) -> Replayed:
        done = subprocess.run(
            [self._program, allocator, *map(str, (int(writes), setup, limit))],
            input=np.asarray(events, np.int64).tobytes(),
            env=os.environ | {"LD_PRELOAD": preload},
            capture_output=True,
        )
        if done.returncode:
            raise click.ClickException(f"{allocator} failed: {done.stderr.decode().strip()}")
        return Replayed(*map(float, done.stdout.split()))


def _table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    click.echo(f"\n{title}\n\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for row in rows:
        click.echo(f"| {' | '.join(row)} |")


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{0 if seconds >= 1e-4 else 1 if seconds >= 1e-5 else 2}f}"


def _read(_: Any, __: Any, paths: Sequence[Path]) -> list[Trace]:
    return [Trace.read(path) for path in (*paths, *sorted(_HERE.glob("traces/*.csv")))]


_traces = click.argument(
    "traces", type=click.Path(exists=True, dir_okay=False, path_type=Path), nargs=-1, callback=_read
)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@_traces
def host(traces: list[Trace]) -> None:
    """Against glibc, and against mimalloc and jemalloc where they are installed."""
    replay = Replayer()
    found = {name: ctypes.util.find_library(name) for name in ("mimalloc", "jemalloc")}
    libraries = {"glibc": ""} | {name: library for name, library in found.items() if library}
    names = ["Trace", "Pool", *libraries]
    for writes in (False, True):
        results = [
            [replay("host", events, writes=writes)]
            + [replay("malloc", events, writes=writes, preload=so) for so in libraries.values()]
            for events in map(Trace.events, traces)
        ]
        _table(
            f"Microseconds to allocate and free a block, {'with' if writes else 'without'} writes",
            [*names, "glibc over the pool", "The same, first pass"],
            (
                [trace.name, *(_microseconds(result.seconds) for result in row)]
                + [f"{row[1][kind] / row[0][kind]:,.1f}" for kind in (1, 0)]
                for trace, row in zip(traces, results, strict=True)
            ),
        )
    _table(
        "The process's most resident bytes over the most live bytes",
        names,
        (
            [trace.name, *(f"{result.reserved / trace.peak():.2f}" for result in row)]
            for trace, row in zip(traces, results, strict=True)
        ),
    )


@main.command()
@_traces
def gpu(traces: list[Trace]) -> None:
    """Against CUDA's allocators for speed, and against XLA's and PyTorch's for memory."""
    replay, names = Replayer(), ("device-lasting", "device", "cuMemAllocAsync", "cuMemAlloc")
    results = [[replay(name, trace.events()) for name in names] for trace in traces]
    _table(
        "Microseconds to allocate and free a block",
        ["Trace", "Pool, lasting stream", "Pool, any stream", *names[2:]]
        + [f"First pass, {name}" for name in ("pool", names[2])],
        (
            [trace.name, *(_microseconds(result.seconds) for result in row)]
            + [_microseconds(result.first_seconds) for result in (row[0], row[2])]
            for trace, row in zip(traces, results, strict=True)
        ),
    )

    tight = [
        replay(names[0], trace.events(), limit=int(_TIGHT_LIMIT * trace.peak())) for trace in traces
    ]
    # Nothing is timed from here on, so peers may share the GPU.
    with ProcessPoolExecutor(3, get_context("spawn"), max_tasks_per_child=1) as processes:
        others = (peers.bfc_span, peers.torch_caching, peers.torch_expandable)
        together = [processes.submit(peer, traces) for peer in others]
        growing = [found for (found,) in processes.map(peers.bfc_growing, ([t] for t in traces))]
    columns = {
        "Pool": [row[0].reserved for row in results],
        "BFC": growing,
        "BFC's span": together[0].result(),
        "PyTorch": together[1].result(),
        "PyTorch, expandable": together[2].result(),
        names[2]: [row[2].reserved for row in results],
        "Pool, limited": [result.reserved for result in tight],
    }
    _table(
        "The most reserved bytes over the most live bytes",
        ["Trace", "Live, MiB", *columns, "Its microseconds"],
        (
            [trace.name, f"{trace.peak() / 2**20:,.0f}"]
            + [f"{column[row] / trace.peak():.3f}" for column in columns.values()]
            + [_microseconds(tight[row].seconds)]
            for row, trace in enumerate(traces)
        ),
    )


@main.command()
def scaling() -> None:
    """Frees a random block and allocates one of a random size, among ever more live blocks."""
    replay, rng, swaps = Replayer(), np.random.default_rng(0), 1_000_000

    def row(live: int) -> list[str]:
        # Half of the first blocks go again, which leaves about as many holes as can be.
        sizes = rng.integers(1, 33, 2 * live + swaps) * 256
        order = rng.permutation(2 * live)
        swapped = np.repeat(rng.choice(order[live:], swaps), 2)
        numbers = [np.arange(2 * live), order[:live], swapped]
        requests = np.stack([np.full(swaps, FREE), sizes[2 * live :]], 1).ravel()
        amounts = [sizes[: 2 * live], np.full(live, FREE), requests]
        events = np.stack([np.concatenate(numbers), np.concatenate(amounts)], 1)
        times = (replay(name, events, setup=3 * live).seconds for name in ("host", "malloc"))
        return [f"{live:,}", *map(_microseconds, times)]

    rows = map(row, (1_000, 10_000, 100_000, 1_000_000))
    _table("Microseconds to free and allocate a block", ["Live blocks", "Pool", "glibc"], rows)


if __name__ == "__main__":
    main()
