"""The profiler: how much of a peak it places, what it costs a step, and how it bears long runs."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np
from methods import WARM_UP_STEPS, Task, run_steps
from workloads import WORKLOADS

from shoehorn.profiler import fit, install, profile
from shoehorn.profiler._report.analysis import Analysis, Moment
from shoehorn.profiler._report.tables import bytes_with_a_line
from shoehorn.profiler.pool import Tier

_SHOEHORN = [sys.executable, "-c", "from shoehorn.profiler._commands import main; main()"]
_ARRAYS_PER_CALL = 50

_workloads = click.argument("names", type=click.Choice(sorted(WORKLOADS)), nargs=-1, required=True)
_batch_size = click.option("--batch-size", type=click.IntRange(min=1))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@_workloads
@_batch_size
@click.option("--out", type=click.Path(path_type=Path), help="A folder to keep the runs in.")
def lines(names: tuple[str, ...], batch_size: int | None, out: Path | None) -> None:
    """The share of the peak that has a line, under `shoehorn run` and plain `jax.jit`."""
    click.echo("| Workload | Peak, MiB | With a line | Other than the step's call | In holes |")
    click.echo("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            run, script = (out or Path(scratch)) / name, Path(__file__).with_name("train.py")
            options = ["--batch-size", str(batch_size)] if batch_size else []
            command = [*_SHOEHORN, "run", "--force", "--out", run, script, name, *options]
            subprocess.run(command, check=True, stdout=sys.stderr)
            analysis = Analysis.of(run / "recording")
            if analysis.running_peak:
                click.echo(_shares(f"`{name}`, while compiling", analysis.peak))
            click.echo(_shares(f"`{name}`", analysis.running_peak or analysis.peak))


def _shares(name: str, peak: Any) -> str:
    assert isinstance(peak, Moment)
    assert peak.site
    beyond_call = [held for held in peak.holdings if held.label.stack != peak.site.stack]
    idle = sum(held.size for held in peak.holdings if held.is_idle)
    sizes = bytes_with_a_line(peak.holdings), bytes_with_a_line(beyond_call), idle
    shares = " | ".join(f"{size / peak.live_bytes:.2%}" for size in sizes)
    return f"| {name} | {peak.live_bytes / 2**20:,.0f} | {shares} |"


@main.command()
@_workloads
@_batch_size
@click.option("--budget", help="Run under fit, in place of jax.jit.")
@click.option("--policy", default="auto", show_default=True)
@click.option("--steps", type=click.IntRange(min=1), default=30, show_default=True)
@click.option("--turns", type=click.IntRange(min=1), default=7, show_default=True)
def cost(
    names: tuple[str, ...],
    batch_size: int | None,
    budget: str | None,
    policy: Any,
    steps: int,
    turns: int,
) -> None:
    """One executable on the pool, with a recording and without, in turns."""
    install()
    click.echo("| Workload | Without, ms | Recording, ms | Time | Its quartiles | Events a step |")
    click.echo("|---|--:|--:|--:|--:|--:|")
    for name in names:
        work = Task(name, batch_size or WORKLOADS[name].batch_size, steps).build()
        step: Any = jax.jit(work.step, donate_argnums=0)
        if budget:
            step = fit(work.step, budget, policy=policy, donate_argnums=0)
        arguments, seconds = _Threaded(step, work.arguments()), []
        for _ in range(turns):
            without = arguments.time(steps)
            with tempfile.TemporaryDirectory() as run, profile(run):
                before = install().stats().allocations
                seconds.append((without, arguments.time(steps)))
                events = 2 * (install().stats().allocations - before) / (WARM_UP_STEPS + steps)
        plain, recorded = np.median(seconds, 0) * 1e3
        low, ratio, high = np.percentile([b / a for a, b in seconds], [25, 50, 75])
        method = f"`fit`, {policy}, {budget}" if budget else "`jax.jit`"
        click.echo(
            f"| `{name}`, {method} | {plain:,.3f} | {recorded:,.3f} | {ratio:.3f} "
            f"| {low:.3f} to {high:.3f} | {events:,.0f} |"
        )


class _Threaded:
    """Hands the state on from one turn to the next."""

    def __init__(self, step: Any, arguments: tuple[Any, ...]) -> None:
        self._step, self._arguments = step, arguments

    def time(self, steps: int) -> float:
        seconds = run_steps(self._keeping, lambda: self._arguments, WARM_UP_STEPS + steps)[0]
        return float(np.mean(seconds[WARM_UP_STEPS:]))

    def _keeping(self, state: Any, *batch: Any) -> Any:
        state, loss = self._step(state, *batch)
        self._arguments = state, *batch
        return state, loss


@main.command()
@click.argument("counts", type=click.IntRange(min=1000), nargs=-1, required=True)
def events(counts: tuple[int, ...]) -> None:
    """Runs of so many allocations and frees: a jitted loop's, and blocks of random sizes."""
    click.echo(
        "| Run | Events | Recorder's RAM, MiB | Recording, MB | Report, s | Page, MB | Opens, s |"
    )
    click.echo("|---|--:|--:|--:|--:|--:|--:|")
    for count in counts:
        for kind in ("loop", "random"):
            with tempfile.TemporaryDirectory() as scratch:
                run, work = Path(scratch), [__file__, "allocate", kind, str(count)]
                plain = subprocess.check_output([sys.executable, *work])
                recorded = subprocess.check_output([*_SHOEHORN, "run", "--out", run, *work])
                start = time.perf_counter()
                subprocess.run([*_SHOEHORN, "report", run], check=True, stdout=subprocess.DEVNULL)
                seconds = time.perf_counter() - start
                stored = sum(path.stat().st_size for path in run.glob("recording/*"))
                page = run / "report.html"
                click.echo(
                    f"| {kind} | {count:,} | {(int(recorded) - int(plain)) / 1024:.0f} "
                    f"| {stored / 1e6:.0f} | {seconds:.1f} | {page.stat().st_size / 1e6:.1f} "
                    f"| {_seconds_to_open(page):.1f} |"
                )


@main.command(hidden=True)
@click.argument("kind")
@click.argument("count", type=int)
def allocate(kind: str, count: int) -> None:
    """Prints the most RAM that the process has held, in KiB."""
    install()
    if kind == "loop":
        step = jax.jit(lambda arrays: [array + 1 for array in arrays])
        arrays = [np.zeros(1000 * (1 + number)) for number in range(_ARRAYS_PER_CALL)]
        for _ in range(count // _ARRAYS_PER_CALL // 2):
            arrays = step(arrays)
    else:
        rng, host, live = np.random.default_rng(0), Tier.host(), dict[int, Any]()
        for _ in range(count // 1000):
            for place, size in rng.integers(1, (2000, 4 << 20), (500, 2)).tolist():
                live[place] = host.allocate(size)
    click.echo(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _seconds_to_open(page: Path) -> float:
    """From navigating to it until every chart is drawn."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.wait_for_selector("body[data-drawn]")
        return time.perf_counter() - start


if __name__ == "__main__":
    main()
