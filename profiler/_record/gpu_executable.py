"""Finds the module and its buffer assignment in a GPU's serialised executable.

CUDA's plugin hands out the assignment in no other way. After a header of JAX's come two files in
Riegeli's records format, one inside the other. Each starts with a manifest, and ends with a record
that has all but the bulky fields.
"""

from collections.abc import Iterator
from typing import Any

from .protos import parse

_SIGNATURE = bytes.fromhex("83af70d10d884a3f")
_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 1 << 16, 24, 40
_SIMPLE_CHUNK, _UNCOMPRESSED, _SNAPPY = ord("r"), 0, ord("s")


def module_and_assignment(serialized: bytes) -> tuple[Any, Any]:
    header, start = _varint(serialized, 0)
    data = serialized[start + header :]
    # Older versions of XLA write either layer as one plain message.
    if data.startswith(_SIGNATURE):
        data = list(_records(data))[1]
    else:
        data = parse("ExecutableAndOptions", data).executable
    if data.startswith(_SIGNATURE):
        *_, data = _records(data)
    executable = parse("GpuExecutable", data)
    return executable.configured.module, executable.assignment


def _records(file: bytes) -> Iterator[bytes]:
    chunks = b"".join(file[at + _BLOCK_HEADER : at + _BLOCK] for at in range(0, len(file), _BLOCK))
    at = 0
    while header := chunks[at : at + _CHUNK_HEADER]:
        start = at + _CHUNK_HEADER
        at = start + int.from_bytes(header[8:16], "little")
        if header[24] == _SIMPLE_CHUNK:
            yield from _split(chunks[start:at])


def _split(chunk: bytes) -> Iterator[bytes]:
    length, start = _varint(chunk, 1)
    sizes = _decompress(chunk[0], chunk[start : start + length])
    values = _decompress(chunk[0], chunk[start + length :])
    at = offset = 0
    while at < len(sizes):
        size, at = _varint(sizes, at)
        yield values[offset : offset + size]
        offset += size


def _decompress(method: int, data: bytes) -> bytes:
    if method == _UNCOMPRESSED:
        return data
    if method != _SNAPPY:
        raise ValueError(f"The executable is compressed by the unknown method {chr(method)!r}.")
    # Here, because only Linux has it installed, and only a GPU needs it.
    import pyarrow

    size, start = _varint(data, 0)
    return pyarrow.decompress(data[start:], size, "snappy", asbytes=True)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """With the position after it."""
    number = shift = 0
    while data[at] & 0x80:
        number |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return number | data[at] << shift, at + 1
