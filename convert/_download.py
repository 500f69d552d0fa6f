"""Fetches a data set's published files. A file gets its name only once its checksum is right."""

import hashlib
import http.client
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ._damage import START_BYTES, DataError, refuse_stand_in
from ._output import CHUNK_BYTES
from ._staging import staged
from ._terminal import progress

_TIMEOUT_SECONDS = 30.0
# The largest file has 170,052,171 bytes.
_MOST_BYTES = 200_000_000
_ELSEWHERE = "Try again, or name another server with --mirror."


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


def download(name: str, folder: Path, *, mirror: str | None) -> Iterator[tuple[Path, bool]]:
    """Yields each file once it is right, and whether it had to be fetched."""
    published = DATA_SETS[name]
    address = published.address if mirror is None else mirror.rstrip("/")
    if not address.lower().startswith(("http://", "https://")):
        raise DataError(
            f"The mirror {mirror!r} is no web address.\nGive one that starts with https:// or "
            "http://, of the folder that holds the files."
        )
    found = {file: _checksum(folder / file, published.algorithm) for file in published.checksums}
    for other, theirs in DATA_SETS.items():
        if other != name and (taken := sorted(found.items() & theirs.checksums.items())):
            raise DataError(
                f"{folder / taken[0][0]} belongs to {other}, whose files have the same names as "
                f"those of {name}.\nName another folder."
            )
    for file, expected in published.checksums.items():
        if found[file] != expected:
            with staged(folder) as staging:
                url = f"{address}/{file}"
                _save(url, staging / file)
                _verify(url, staging / file, published.algorithm, expected)
        yield folder / file, found[file] != expected


def _save(url: str, path: Path) -> None:
    with path.open("wb") as file:
        for chunk in _chunks(url):
            file.write(chunk)
            if file.tell() > _MOST_BYTES:
                raise DataError(f"{url} is far larger than the published file.\n{_ELSEWHERE}")


def _chunks(url: str) -> Iterator[bytes]:
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            progress(response.length, "B") as advance,
        ):
            while chunk := response.read1(CHUNK_BYTES):
                advance(len(chunk))
                yield chunk
            if response.length:
                raise DataError(f"{url} was cut short by {response.length:,} bytes.\n{_ELSEWHERE}")
    except DataError:
        raise
    except urllib.error.HTTPError as error:
        error.close()
        raise DataError(f"{url} was answered with {error}.\n{_ELSEWHERE}") from None
    except (OSError, http.client.HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        raise DataError(f"{url} can't be fetched: {reason}.\n{_ELSEWHERE}") from None


def _verify(url: str, path: Path, algorithm: str, expected: str) -> None:
    if (found := _checksum(path, algorithm)) == expected:
        return
    with path.open("rb") as file:
        refuse_stand_in(url, file.read(START_BYTES))
    raise DataError(
        f"{url} has the checksum {found}, and the published {algorithm.upper()} is {expected}.\n"
        f"It is damaged, or is another file. {_ELSEWHERE}"
    )


def _checksum(path: Path, algorithm: str) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return digest.hexdigest()
