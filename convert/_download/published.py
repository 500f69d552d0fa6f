"""Fetches a data set's published files. A file gets its name only once its checksum is right."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .._errors import DataError
from .._files import CHUNK_BYTES, START_BYTES, is_gzip, resumable, unzip_errors, unzipped
from .transfer import fetch

_ADVICE = "Name another folder, or add --force to replace it."


class Published(NamedTuple):
    address: str
    algorithm: str
    checksums: Mapping[str, str]


_TORONTO = "https://www.cs.toronto.edu/~kriz"
_IDX_NAMES = [
    f"{split}-{kind}-ubyte.gz"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]


def _idx_files(address: str, *checksums: str) -> Published:
    return Published(address, "sha256", dict(zip(_IDX_NAMES, checksums, strict=True)))


DATA_SETS = {
    "cifar10": Published(
        _TORONTO, "md5", {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"}
    ),
    "cifar100": Published(
        _TORONTO, "md5", {"cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8"}
    ),
    "mnist": _idx_files(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
    "fashion-mnist": _idx_files(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
}


def download(
    name: str, folder: Path, *, mirror: str | None, force: bool = False
) -> Iterator[tuple[Path, bool]]:
    """Yields each file once it is right, and whether it had to be fetched."""
    published = DATA_SETS[name]
    address = published.address if mirror is None else mirror.rstrip("/")
    if not address.lower().startswith(("http://", "https://")):
        raise DataError(
            f"The mirror {mirror!r} is no web address.\nGive one that starts with https:// or "
            "http://, of the folder that holds the files."
        )
    found = {file: _checksum(folder / file, published.algorithm) for file in published.checksums}
    if not force:
        _refuse_other_data(name, folder, found)
    for file, expected in published.checksums.items():
        if found[file] != expected:
            # With the checksum in its name, a part of MNIST is not resumed as Fashion-MNIST.
            with resumable(folder / file, f".{file}.{expected[:8]}.part") as part:
                fetch(
                    f"{address}/{file}",
                    part,
                    partial(_checksum_error, part, published.algorithm, expected),
                )
        yield folder / file, found[file] != expected


def _refuse_other_data(name: str, folder: Path, found: Mapping[str, str]) -> None:
    for other, theirs in DATA_SETS.items():
        if other != name and (taken := sorted(found.items() & theirs.checksums.items())):
            raise DataError(
                f"{folder / taken[0][0]} belongs to {other}, whose files have the same names as "
                f"those of {name}.\n{_ADVICE}"
            )
    for file, expected in DATA_SETS[name].checksums.items():
        if found[file] not in ("", expected) and _holds_data(folder / file):
            raise DataError(
                f"{folder / file} holds data, and is not {name}'s published file.\n{_ADVICE}"
            )


def _holds_data(path: Path) -> bool:
    """Whether a file is a whole archive or IDX file, and not the remains of a failed download.

    It may be unzipped, since browsers unzip a file and keep its name.
    """
    try:
        with unzip_errors(path), unzipped(path) as file:
            start = file.read(START_BYTES)
            while file.read(CHUNK_BYTES):
                pass
        return is_gzip(path) or start.startswith(b"\0\0\x08") or start[257:262] == b"ustar"
    except DataError:
        return False


def _checksum_error(path: Path, algorithm: str, expected: str) -> str | None:
    if (found := _checksum(path, algorithm)) == expected:
        return None
    return f"its checksum is {found}, and the published {algorithm.upper()} is {expected}"


def _checksum(path: Path, algorithm: str) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return digest.hexdigest()
