"""The converters' time and memory, as whole commands with their start-up."""

import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

_BATCHES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_scratch_option = click.option(
    "--scratch", type=_FOLDER, default=".", help="A folder on the disk to measure."
)
_Words = Sequence[object]


def _tool(name: str) -> Path:
    return Path(sys.executable).with_name(name)


def _run(words: _Words, stdout: Path = Path(os.devnull)) -> int:
    """Returns the peak resident KiB of the largest of the command's processes."""
    with stdout.open("wb") as file:
        process = subprocess.Popen(list(map(str, words)), stdout=file)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise click.ClickException(f"{words[0]} failed.")
    return usage.ru_maxrss


def _seconds(work: Callable[[], object]) -> float:
    """Nothing is left to write when the clock starts, so no run pays for the one before."""
    os.sync()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent) as name:
        yield Path(name)


def _repeated(source: Path, target: Path, times: int) -> list[Path]:
    target.mkdir()
    for name in _BATCHES:
        _run(["cat", *[source / name] * times], target / name)
    return [target / name for name in _BATCHES]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("cifar", type=_FOLDER)
@_scratch_option
@click.option("--turns", default=15)
def speed(cifar: Path, scratch: Path, turns: int) -> None:
    """convert_cifar10 and cat take turns, with CIFAR's six batches in the page cache."""
    with _scratch(scratch) as folder:
        batches = _repeated(cifar, folder / "source", 1)
        joined, out = folder / "joined", folder / "out"

        def cat() -> None:
            _run(["cat", *batches], joined)

        def convert() -> None:
            _run([_tool("convert_cifar10"), folder / "source", out])

        def cat_and_sync() -> None:
            cat()
            _run(["sync", joined])

        rows: dict[str, list[tuple[float, float]]] = {}
        for _ in range(turns):
            for case in ("Into new output", "Over earlier output"):
                rows.setdefault(case, []).append((_seconds(cat), _seconds(convert)))
            joined.unlink()
            synced = _seconds(cat_and_sync)
            joined.unlink()
            shutil.rmtree(out)
            plain = rows["Into new output"][-1][0]
            rows.setdefault("`cat`, then `sync` of its file", []).append((plain, synced))
    click.echo("| Case | `cat`, ms | The case, ms | Ratio | Lowest and highest |")
    click.echo("|---|--:|--:|--:|--:|")
    for case, pairs in rows.items():
        theirs, ours = (statistics.median(column) * 1000 for column in zip(*pairs, strict=True))
        ratios = [second / first for first, second in pairs]
        click.echo(
            f"| {case} | {theirs:.0f} | {ours:.0f} | {statistics.median(ratios):.2f} | "
            f"{min(ratios):.2f} to {max(ratios):.2f} |"
        )


@main.command()
@click.argument("cifar", type=_FOLDER)
@_scratch_option
def memory(cifar: Path, scratch: Path) -> None:
    """Peak resident memory on CIFAR-10, and on its batches repeated ten times."""
    click.echo("| Command | Images | Peak, MiB | Seconds |\n|---|--:|--:|--:|")
    for times in (1, 10):
        with _scratch(scratch) as folder:
            batches = _repeated(cifar, folder / "source", times)
            images = sum(path.stat().st_size for path in batches) // 3073
            with tarfile.open(folder / "cifar.tar.gz", "w:gz", compresslevel=1) as archive:
                for path in reversed(batches):
                    archive.add(path, path.name)
            convert, mean = _tool("convert_cifar10"), _tool("compute_image_mean")
            shards = [folder / "a" / f"cifar10_{split}_image_0.bin" for split in ("train", "test")]
            for title, words in {
                "`convert_cifar10`, folder": [convert, folder / "source", folder / "a"],
                "`convert_cifar10`, `.tar.gz`": [convert, folder / "cifar.tar.gz", folder / "b"],
                "`compute_image_mean`": [mean, *shards, folder / "mean"],
            }.items():
                os.sync()
                start = time.perf_counter()
                peak = _run(words) / 1024
                seconds = time.perf_counter() - start
                click.echo(f"| {title} | {images:,} | {peak:.0f} | {seconds:.2f} |")


@main.command()
@click.argument("pictures", type=_FOLDER)
@_scratch_option
@click.option("--count", default=3000, help="The pictures are repeated to make this many.")
@click.option("--side", default=224)
@click.option("--turns", default=3)
def decode(pictures: Path, scratch: Path, count: int, side: int, turns: int) -> None:
    """convert_jpeg on a folder of pictures, on one core and on all."""
    names, cores = sorted(os.listdir(pictures)), sorted(os.sched_getaffinity(0))
    with _scratch(scratch) as folder:
        listing = folder / "list"
        listing.write_text("".join(f"{names[n % len(names)]} 0\n" for n in range(count)))
        command = [_tool("convert_jpeg"), pictures, listing, folder, "train", side, side, 1]
        results: dict[int, list[tuple[float, int]]] = {1: [], len(cores): []}
        for _ in range(turns):
            for used, runs in results.items():
                start = time.perf_counter()
                peak = _run(["taskset", "-c", ",".join(map(str, cores[:used])), *command])
                runs.append((time.perf_counter() - start, peak))
    click.echo("| Cores | Pictures a second | Largest process, MiB |\n|--:|--:|--:|")
    for used, runs in results.items():
        seconds, peaks = zip(*runs, strict=True)
        rate = count / statistics.median(seconds)
        click.echo(f"| {used} | {rate:,.0f} | {max(peaks) / 1024:.0f} |")


if __name__ == "__main__":
    main()
