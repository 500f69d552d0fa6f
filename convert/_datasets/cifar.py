"""CIFAR's binary editions: records of one or two label bytes and 3x32x32 pixels."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

from .._errors import DataError
from .._files import CHUNK_BYTES, FETCH_AGAIN, Member, refuse_placeholder
from .._format import CLASSES_FILE, SHARD_NAME, parse_classes
from .._output import Conversion, Records, Shard, numbered_shards, shard_writer, single_shard
from .cifar_source import CIFAR10, CIFAR100, Edition, open_source

_SHAPE = (3, 32, 32)
_OFFICIAL_TRAIN, _OFFICIAL_TEST = 50_000, 10_000


def convert_cifar10(
    source: Path, out: Path, train_shards: int, test_shards: int, *, force: bool = False
) -> list[Shard]:
    def shards(train: int, test: int) -> list[Shard]:
        return [
            *numbered_shards("cifar10_train", "image", train, _SHAPE, train_shards),
            *numbered_shards("cifar10_test", "image", test, _SHAPE, test_shards),
        ]

    return _convert(source, out, CIFAR10, shards, force)


def convert_cifar100(source: Path, out: Path, *, force: bool = False) -> list[Shard]:
    def shards(train: int, test: int) -> list[Shard]:
        return [
            single_shard("cifar100_train", train, _SHAPE),
            single_shard("cifar100_test", test, _SHAPE),
        ]

    return _convert(source, out, CIFAR100, shards, force)


def _convert(
    source: Path,
    out: Path,
    edition: Edition,
    shards_of: Callable[[int, int], list[Shard]],
    force: bool,
) -> list[Shard]:
    with open_source(source, edition) as (members, files, is_archive):
        counts = {name: _count_records(members[name], edition) for name in edition.batches}
        _check_whole_batches(members, counts, edition)
        starts = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
        shards = shards_of(starts[edition.test], counts[edition.test])
        # Shards of an earlier run that had more of them would be trained on twice.
        prefix = f"cifar{edition.number}"
        pattern = rf"{prefix}_(train|test)_(image|label)(_\d+)?\.bin"
        conversion = Conversion(
            out=out,
            prefix=prefix,
            pattern=pattern,
            force=force,
            data_set=edition.title,
            files=files,
            shards=shards,
            classes=edition.classes,
        )
        # Converting from a folder is quicker than an fsync, so it skips that if it replaces
        # nothing. It writes each file from start to end, so a power cut can only leave files
        # short, which the readers refuse.
        sync = is_archive or _holds_output(out)
        with (
            conversion.staged(sync=sync) as folder,
            shard_writer(folder, shards, flush=sync) as write,
        ):
            for name, member in members.items():
                if name in counts:
                    write(starts[name], _read(member, counts[name], edition))
                else:
                    conversion.classes = _class_names(member, edition)
    return shards


def _holds_output(folder: Path) -> bool:
    names = os.listdir(folder) if folder.is_dir() else []
    return any(name == CLASSES_FILE or SHARD_NAME.fullmatch(name) for name in names)


def _count_records(member: Member, edition: Edition) -> int:
    """The number of records in a batch file. Raises, with the likely cause, if it isn't whole."""
    refuse_placeholder(member.where, member.start)
    if member.start.startswith(b"\x80") and member.start[1:2] in b"\2\3\4\5":
        raise DataError(
            f"{member.where} is a pickle, from the Python edition of {edition.title}.\n"
            f"Convert {edition.archive}."
        )
    records, rest = divmod(member.size, edition.record_bytes)
    if not rest:
        return records
    other = edition.other_cifar
    labels = member.start[: len(other.label_ranges)]
    if member.size % other.record_bytes == 0 and all(
        label < limit for label, limit in zip(labels, other.label_ranges, strict=True)
    ):
        raise DataError(
            f"{member.where} has records of {other.record_bytes:,} bytes, as {other.title} "
            f"does, and those of {edition.title} have {edition.record_bytes:,}.\n"
            f"Run convert_cifar{other.number} on {other.title}, or fetch this file again."
        )
    raise DataError(
        f"{member.where} ends inside record {records + 1:,} ({member.size:,} bytes; a record has "
        f"{edition.record_bytes:,}).\n{FETCH_AGAIN}"
    )


def _check_whole_batches(
    members: Mapping[str, Member], counts: Mapping[str, int], edition: Edition
) -> None:
    """Finds a file that was cut between two records, while letting samples of any size in."""
    expected = dict.fromkeys(edition.train, _OFFICIAL_TRAIN // len(edition.train))
    expected[edition.test] = _OFFICIAL_TEST
    if not counts.items() & expected.items():
        usual, agreeing = Counter(counts.values()).most_common(1)[0]
        expected = dict.fromkeys(edition.train if agreeing >= 4 else [], usual)
    for name, count in expected.items():
        if counts[name] < count:
            raise DataError(
                f"{members[name].where} has {counts[name]:,} records, where a whole batch has "
                f"{count:,}.\n{FETCH_AGAIN}"
            )


def _read(member: Member, records: int, edition: Edition) -> Iterator[Records]:
    size, label_bytes = edition.record_bytes, len(edition.label_ranges)
    step = CHUNK_BYTES // size
    chunk = bytearray(step * size)
    view = memoryview(chunk)
    images = [view[start + label_bytes : start + size] for start in range(0, len(chunk), size)]
    with member.open() as file:
        for done in range(0, records, step):
            count = min(step, records - done)
            if file.readinto(view[: count * size]) < count * size:
                raise DataError(f"{member.where} shrank while it was read.\nConvert it again.")
            for column, limit in enumerate(edition.label_ranges):
                labels = chunk[column : count * size : size]
                if (highest := max(labels)) >= limit:
                    kind = "label" if column == label_bytes - 1 else "coarse label"
                    raise DataError(
                        f"{member.where} has the {kind} {highest} in record "
                        f"{done + labels.index(highest) + 1:,}, and {edition.title}'s are 0 to "
                        f"{limit - 1}.\nIt is damaged or belongs to another data set: fetch it "
                        "again."
                    )
            yield b"".join(images[:count]), labels


def _class_names(member: Member, edition: Edition) -> Sequence[str]:
    refuse_placeholder(member.where, member.start)
    with member.open() as file:
        names = parse_classes(file.read(CHUNK_BYTES), member.where)
    if len(names) != len(edition.classes):
        raise DataError(
            f"{member.where} has {len(names):,} names, and {edition.title} has "
            f"{len(edition.classes)} classes.\n{FETCH_AGAIN}"
        )
    return names
