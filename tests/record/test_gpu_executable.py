"""The wrapping of a GPU's executables, on files made to the published layouts."""

import random

import pyarrow
import pytest

from shoehorn.profiler._record.gpu_executable import module_and_assignment


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def riegeli(records, method=b"s"):
    def chunk(kind, data):
        return bytes(8) + len(data).to_bytes(8, "little") + bytes(8) + kind + bytes(15) + data

    def compressed(data):
        if method == b"\0":
            return data
        return varint(len(data)) + pyarrow.compress(data, "snappy", asbytes=True)

    chunks = chunk(b"s", b"")
    for some in (records[:1], records[1:]):
        sizes = compressed(b"".join(varint(len(record)) for record in some))
        chunks += chunk(b"r", method + varint(len(sizes)) + sizes + compressed(b"".join(some)))
    header, step = bytes.fromhex("83af70d10d884a3f") + bytes(16), (1 << 16) - 24
    return b"".join(header + chunks[at : at + step] for at in range(0, len(chunks), step))


def executable(name):
    return field(1, field(1, field(1, name.encode()))) + field(2, field(3, b"\x10\x07"))


@pytest.mark.parametrize("seed", range(6))
def test_the_module_and_its_assignment_are_found(seed):
    rng = random.Random(seed)
    name, method = "".join(rng.choices("ab", k=20_000)), rng.choice([b"s", b"s", b"\0"])
    data = executable(name)
    if seed:
        data = riegeli([b"manifest", rng.randbytes(70_000), b"", data], method)
    data = riegeli([b"manifest", data, b"options"], method) if seed > 1 else field(1, data)
    module, assignment = module_and_assignment(varint(300) + bytes(300) + data)
    assert (module.name, assignment.allocations[0].size) == (name, 7)


def test_an_unknown_compression_is_named():
    with pytest.raises(ValueError, match="unknown method 'z'"):
        module_and_assignment(b"\0" + riegeli([b"", b""], b"z"))
