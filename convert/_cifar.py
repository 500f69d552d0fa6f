"""CIFAR-10's binary edition: records of one label byte and 3x32x32 pixels."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ._container import DataError, Header
from ._output import CHUNK_BYTES, Records, Shard, staged, write_classes, write_shards

_SHAPE = (3, 32, 32)
_RECORD_BYTES = 3073
_OFFICIAL_BATCH = 10_000
_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905
_TRAIN_FILES = [f"data_batch_{number}.bin" for number in range(1, 6)]
_TEST_FILE = "test_batch.bin"
_SHARD_NAME = re.compile(r"cifar10_(train|test)_(image|label)_\d+\.bin")
_FETCH_AGAIN = "The download was probably cut short: fetch it again."


def convert_cifar10(source: Path, out: Path, train_shards: int, test_shards: int) -> list[Shard]:
    train, test = [source / name for name in _TRAIN_FILES], [source / _TEST_FILE]
    counts = {path: _count_records(path) for path in train + test}
    _check_whole_batches(counts, train)
    splits = [
        (train, _cut("train", sum(counts[path] for path in train), train_shards)),
        (test, _cut("test", counts[test[0]], test_shards)),
    ]
    with staged(out) as folder:
        for paths, shards in splits:
            write_shards(folder, shards, _read(paths))
        write_classes(folder, _CLASSES)
        written = {path.name for path in folder.iterdir()}
    # Shards of an earlier run that had more of them would be trained on twice.
    for path in out.iterdir():
        if _SHARD_NAME.fullmatch(path.name) and path.name not in written:
            path.unlink()
    return [shard for _, shards in splits for shard in shards]


def _count_records(path: Path) -> int:
    if not path.is_file():
        raise DataError(
            f"{path} is missing.\nName the folder cifar-10-batches-bin, which "
            "cifar-10-binary.tar.gz unpacks to."
        )
    size = path.stat().st_size
    records, rest = divmod(size, _RECORD_BYTES)
    if not size:
        raise DataError(f"{path} is empty.\n{_FETCH_AGAIN}")
    if rest:
        raise DataError(
            f"{path} ends inside record {records + 1:,} ({size:,} bytes; a record has "
            f"{_RECORD_BYTES:,}).\n{_FETCH_AGAIN}"
        )
    return records


def _check_whole_batches(counts: dict[Path, int], train: Sequence[Path]) -> None:
    """Finds a file that was cut between two records, while letting samples of any size in."""
    usual, agreeing = Counter(counts.values()).most_common(1)[0]
    if _OFFICIAL_BATCH in counts.values():
        usual, suspects = _OFFICIAL_BATCH, list(counts)
    else:
        suspects = list(train) if agreeing >= 4 else []
    for path in suspects:
        if counts[path] < usual:
            raise DataError(
                f"{path} has {counts[path]:,} records, where a whole batch has {usual:,}.\n"
                f"{_FETCH_AGAIN}"
            )


def _cut(split: str, records: int, shards: int) -> list[Shard]:
    if shards > records:
        raise DataError(f"{records:,} {split} images can't fill {shards:,} shards. Ask for fewer.")
    each, rest = divmod(records, shards)
    return [
        Shard(
            f"cifar10_{split}_image_{index}.bin",
            f"cifar10_{split}_label_{index}.bin",
            Header(each + rest * (index == shards - 1), *_SHAPE),
        )
        for index in range(shards)
    ]


def _read(paths: Sequence[Path]) -> Iterator[Records]:
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES // _RECORD_BYTES * _RECORD_BYTES):
                records = np.frombuffer(chunk, np.uint8).reshape(-1, _RECORD_BYTES)
                labels = records[:, 0]
                if labels.max() >= len(_CLASSES):
                    raise DataError(
                        f"{path} has the label {labels.max()}, and CIFAR-10's are 0 to 9.\n"
                        "It is damaged or belongs to another data set: fetch it again."
                    )
                yield records[:, 1:], labels
