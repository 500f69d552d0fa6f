"""Many pictures to records, in order, on every core.

The workers are processes: Pillow parses headers in Python, which for small pictures is most of the
work, so threads would wait for each other.
"""

import math
import multiprocessing
import os
import random
import shutil
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from ._damage import DataError
from ._output import CHUNK_BYTES, Records, Shape, Shard, write_shards
from ._pictures import read_picture

_LARGEST_BATCH = 64
_BATCHES_AHEAD = 3
# Starting the workers takes as long as decoding about this much.
_WORTH_WORKERS_FILES, _WORTH_WORKERS_BYTES = 1000, 2 << 20

_Item = TypeVar("_Item")


class Labelled(NamedTuple):
    path: str
    label: int


def shuffled(items: Sequence[_Item], rng: random.Random) -> list[_Item]:
    """Of a seeded generator's methods, only `random` is the same in every version of Python."""
    return sorted(items, key=lambda _: rng.random())


def write_pictures(folder: Path, shards: Sequence[Shard], pictures: Sequence[Labelled]) -> None:
    shape = shards[0].header.shape
    needed, free = len(pictures) * math.prod(shape), shutil.disk_usage(folder).free
    if needed > free:
        raise DataError(
            f"The output needs {needed:,} bytes, and its disk has {free:,} free.\n"
            "Make room, name a place on another disk, or ask for smaller images."
        )
    with closing(_records(pictures, shape)) as chunks:
        write_shards(folder, shards, chunks)


def _records(pictures: Sequence[Labelled], shape: Shape) -> Generator[Records, None, None]:
    cores = len(os.sched_getaffinity(0)) if _worth_workers(pictures) else 1
    size = min(_LARGEST_BATCH, 4 * CHUNK_BYTES // math.prod(shape), len(pictures) // (8 * cores))
    size = max(size, 1)
    batches = (pictures[start : start + size] for start in range(0, len(pictures), size))
    if cores == 1:
        yield from (_decode(batch, shape) for batch in batches)
        return
    # A forked worker would hold the lock by which a later run tells that this one is alive.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(cores, context, initializer=_follow_parent)
    ahead: deque[Future[Records]] = deque()
    try:
        for batch in batches:
            with _interrupts_held():
                ahead.append(pool.submit(_decode, batch, shape))
            if len(ahead) > _BATCHES_AHEAD * cores:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    except BrokenExecutor:
        raise DataError(
            "A process that decoded pictures was killed, probably for lack of memory.\n"
            "Run on fewer cores, with `taskset -c 0` before the command."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _worth_workers(pictures: Sequence[Labelled]) -> bool:
    return (
        len(pictures) >= _WORTH_WORKERS_FILES
        or sum(os.path.getsize(path) for path, _ in pictures) >= _WORTH_WORKERS_BYTES
    )


def _decode(batch: Sequence[Labelled], shape: Shape) -> Records:
    pixels = b"".join(read_picture(path, shape).tobytes() for path, _ in batch)
    return pixels, [label for _, label in batch]


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """A worker that starts here inherits the mask, so Ctrl-C is the parent's alone to report."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _follow_parent() -> None:
    """The worker of a killed parent would wait for work for ever."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
