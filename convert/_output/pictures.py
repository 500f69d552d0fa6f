"""Decodes many pictures into shards, on every core.

The workers are processes: Pillow parses headers in Python, which for small pictures is most of the
work, so threads would wait for each other. Each writes its records in their places in the files,
which saves sending the pixels through a pipe.
"""

import math
import multiprocessing
import os
import random
import shutil
import signal
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from .._errors import DataError
from .._format import Shape
from .._pictures import DamagedPictureError, check_damage_is_rare, note_left_out, read_picture
from .._system import FEWER_CORES, interrupts_held, usable_cores
from .._terminal import progress
from .shards import Shard, write_headers, write_rows

_LARGEST_BATCH, _BATCH_BYTES = 64, 4 << 20
_BATCHES_AHEAD = 8
# Starting the workers takes as long as decoding about this much.
_WORTH_WORKERS_FILES, _WORTH_WORKERS_BYTES = 1000, 2 << 20

_Item = TypeVar("_Item")


class LabelledPath(NamedTuple):
    path: str
    label: int


ShardPlan = tuple[list[Shard], list[LabelledPath]]
"""Shards, and the pictures that fill them in order."""
_Damage = dict[str, DamagedPictureError]


class _Batch(NamedTuple):
    folder: Path
    shard: Shard
    row: int
    pictures: Sequence[LabelledPath]


def shuffled(items: Sequence[_Item], rng: random.Random) -> list[_Item]:
    """A shuffle that is the same in every version of Python, which `rng.shuffle` may not be."""
    return sorted(items, key=lambda _: rng.random())


def write_pictures(folder: Path, plan_shards: Callable[[Collection[str]], ShardPlan]) -> ShardPlan:
    """Writes the pictures to shards, without the damaged ones, and returns what it wrote.

    `plan_shards` is given the paths to leave out. Only decoding finds damage, and each damaged
    picture changes the shuffle and the shards' sizes. So after a pass that finds any, a second
    writes the bytes that the data would give without them.
    """
    damage: _Damage = {}
    shards, pictures = plan_shards(damage)
    total = len({path for path, _ in pictures})
    while found := _write(folder, shards, pictures):
        damage |= found
        check_damage_is_rare(damage.values(), total)
        for path in folder.iterdir():
            path.unlink()
        shards, pictures = plan_shards(damage)
    note_left_out(damage.values())
    return shards, pictures


def decoded(pictures: Sequence[LabelledPath], shape: Shape) -> Iterator[tuple[bytes, int]]:
    """Each picture's pixels, as a shard of that shape would hold them, and its label."""
    with progress(len(pictures)) as advance:
        for path, label in pictures:
            yield read_picture(path, shape).tobytes(), label
            advance(1)


def _write(folder: Path, shards: Sequence[Shard], pictures: Sequence[LabelledPath]) -> _Damage:
    shape = shards[0].header.shape
    needed, free = len(pictures) * math.prod(shape), shutil.disk_usage(folder).free
    if needed > free:
        raise DataError(
            f"The output needs {needed:,} bytes, and its disk has {free:,} free.\n"
            "Make room, name a place on another disk, or ask for smaller images."
        )
    cores = usable_cores() if _worth_workers(pictures) else 1
    size = min(_LARGEST_BATCH, _BATCH_BYTES // math.prod(shape), len(pictures) // (8 * cores))
    batches = _batches(folder, shards, pictures, max(size, 1))
    write_headers(folder, shards)
    damage: _Damage = {}
    with progress(len(pictures)) as advance:

        def collect(result: tuple[int, _Damage]) -> None:
            advance(result[0])
            damage.update(result[1])

        if cores > 1:
            _convert_in_workers(batches, cores, collect)
        else:
            for batch in batches:
                collect(_convert(batch))
    return damage


def _batches(
    folder: Path, shards: Sequence[Shard], pictures: Sequence[LabelledPath], size: int
) -> Iterator[_Batch]:
    rest = iter(pictures)
    for shard in shards:
        for row in range(0, shard.header.records, size):
            count = min(size, shard.header.records - row)
            yield _Batch(folder, shard, row, list(islice(rest, count)))


def _convert(batch: _Batch) -> tuple[int, _Damage]:
    """Decodes a batch, and writes it unless it has damage. Returns its size and the damage."""
    images, damage = [], {}
    for path, _ in batch.pictures:
        try:
            images.append(read_picture(path, batch.shard.header.shape).tobytes())
        except DamagedPictureError as error:
            # The error's own traceback would keep the picture's pixels alive.
            damage[path] = DamagedPictureError(str(error))
    labels = [label for _, label in batch.pictures]
    if not damage:
        write_rows(batch.folder, batch.shard, batch.row, (b"".join(images), labels), flush=True)
    return len(labels), damage


def _convert_in_workers(
    batches: Iterator[_Batch], cores: int, collect: Callable[[tuple[int, _Damage]], None]
) -> None:
    """Results are taken in order, so the first picture that is refused is always the one named."""
    # A forked worker would hold the lock by which a later run tells that this one is alive.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(cores, context, initializer=_exit_with_parent)
    ahead: deque[Future[tuple[int, _Damage]]] = deque()
    try:
        for batch in batches:
            with interrupts_held():
                ahead.append(pool.submit(_convert, batch))
            if len(ahead) > _BATCHES_AHEAD * cores:
                collect(ahead.popleft().result())
        while ahead:
            collect(ahead.popleft().result())
    except BrokenExecutor:
        raise DataError(
            "A process that decoded pictures was killed, probably for lack of memory.\n"
            + FEWER_CORES
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _worth_workers(pictures: Sequence[LabelledPath]) -> bool:
    if len(pictures) >= _WORTH_WORKERS_FILES:
        return True
    size = sum(os.path.getsize(path) for path, _ in pictures if os.path.isfile(path))
    return size >= _WORTH_WORKERS_BYTES


def _exit_with_parent() -> None:
    """Ends this worker if its parent is killed, and leaves Ctrl-C to the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
