"""Blocks as Python sees them, and the copies between them."""

import ctypes
import operator
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from .._sizes import format_size
from ._bindings import IS_BUILT, Allocation, Arena, Place, check, keeping_the_gil, native

Kind = Literal["device", "pinned", "host", "file"]
Stream = Any
"""A stream of CuPy's or PyTorch's, a handle as an integer, or `None` for the default one."""

_LEGACY_STREAM = 1
_PYTHON_FUNCTIONS = "PyType_FromSpec", "PyObject_CallMethod", "PyObject_GetBuffer", "Py_DecRef"


def _buffer_type() -> type:
    """A base class that turns `__buffer__` into the buffer protocol, also on Python 3.11."""
    functions = (ctypes.c_void_p * len(_PYTHON_FUNCTIONS))()
    for number, name in enumerate(_PYTHON_FUNCTIONS):
        functions[number] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p)
    return keeping_the_gil("buffer_type", ctypes.py_object, ctypes.c_void_p)(functions)


if TYPE_CHECKING:
    _Buffer = object
else:
    _Buffer = _buffer_type() if IS_BUILT else object


def _handle(stream: Stream) -> int:
    handle = getattr(stream, "ptr", getattr(stream, "cuda_stream", stream or 0))
    if not isinstance(handle, int):
        raise TypeError(f"{stream!r} is not a stream of CuPy's or PyTorch's, or a stream's handle.")
    return handle


class _View:
    """Keeps the bytes for as long as anything looks at them."""

    def __init__(self, allocation: Allocation, size: int) -> None:
        self._allocation = allocation
        self.__array_interface__ = _as_bytes(allocation.address, size)


def _as_bytes(address: int, size: int) -> dict[str, Any]:
    return {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}


class Block(_Buffer):
    """Bytes from `Tier.allocate`. They are freed by `free`, by `with`, or with this object.

    Host and pinned blocks have the buffer protocol, and device blocks the CUDA array interface.
    """

    def __init__(self, arena: Arena, kind: Kind, size: int, stream: Stream) -> None:
        self._kind, self._size, self._stream = kind, size, _handle(stream)
        # In a list, so that of two threads that free it only one succeeds.
        self._allocations = [Allocation(arena, size, self._stream, stream)]

    @property
    def size(self) -> int:
        return self._size

    @property
    def address(self) -> int:
        """The block's address, or in a file its offset."""
        return self._live().address

    def free(self) -> None:
        """Views made through the buffer protocol keep the bytes until they go too.

        Arrays made through the CUDA array interface don't, so drop those first.
        """
        try:
            self._allocations.pop()
        except IndexError:
            raise ValueError("This block was freed already.") from None

    def use_on(self, stream: Stream) -> None:
        """Says that another stream works on it too, which the next user of its bytes waits for."""
        self._live().use_on(_handle(stream), stream)

    def __buffer__(self, flags: int) -> memoryview:
        if self._kind not in ("host", "pinned"):
            raise BufferError(f"The host can't address a {self._kind} block. Use copy() on it.")
        allocation = self._live()
        allocation.arena.check_own()
        return np.asarray(_View(allocation, self._size)).data

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._kind != "device":
            raise AttributeError(f"A {self._kind} block has no CUDA array interface.")
        return _as_bytes(self.address, self._size) | {"stream": self._stream or _LEGACY_STREAM}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._allocations.clear()

    def __reduce__(self) -> Any:
        raise TypeError("A Block can't be pickled or duplicated. Use copy() on its bytes.")

    def __repr__(self) -> str:
        where = f"at {self.address:#x}" if self._allocations else "freed"
        return f"<{self._kind} Block of {format_size(self._size)}, {where}>"

    def _live(self) -> Allocation:
        for allocation in self._allocations:
            return allocation
        raise ValueError("This block was freed.")


class _End:
    """One end of a copy, which keeps its memory meanwhile."""

    def __init__(self, end: Any, offset: int, role: str) -> None:
        if isinstance(end, Block):
            self._owner: Any = end._live()
            tier, address, size = self._owner.arena.handle, self._owner.address, end.size
        else:
            self._owner = _bytes_of(end, role)
            tier, address, size = None, self._owner.ctypes.data, self._owner.size
        if not 0 <= (offset := operator.index(offset)) <= size:
            raise ValueError(f"The offset {offset:,} lies outside the {role}'s {size:,} bytes.")
        self.place, self.available = Place(tier, address, offset), size - offset


def _bytes_of(buffer: Any, role: str) -> Any:
    is_array = isinstance(buffer, np.ndarray)
    if not (buffer.flags.c_contiguous if is_array else memoryview(buffer).c_contiguous):
        raise ValueError(f"The {role} isn't contiguous. Use np.ascontiguousarray.")
    # The buffer protocol has no names for some of an array's types, such as bfloat16.
    data = buffer.reshape(-1).view(np.uint8) if is_array else np.frombuffer(buffer, np.uint8)
    if role == "destination" and not data.flags.writeable:
        raise ValueError("The destination is read-only.")
    return data


def copy(
    destination: Any,
    source: Any,
    *,
    size: int | None = None,
    destination_offset: int = 0,
    source_offset: int = 0,
    stream: Stream = None,
) -> None:
    """Copies bytes between blocks of any tiers, or contiguous buffers such as NumPy arrays.

    It comes after the work that is on the streams of both blocks.

    Args:
        size: By default, all of the source from its offset on.
        stream: With one, the copy goes on it and the host doesn't wait. That takes device or pinned
            blocks of one GPU.
    """
    to = _End(destination, destination_offset, "destination")
    origin = _End(source, source_offset, "source")
    size = origin.available if size is None else operator.index(size)
    if not 0 <= size <= min(to.available, origin.available):
        raise ValueError(
            f"{size:,} bytes can't be copied: the source has {origin.available:,} from its offset "
            f"on, and the destination {to.available:,}."
        )
    if stream is None:
        check(native.shoehorn_copy(to.place, origin.place, size))
        return
    check(native.shoehorn_copy_async(to.place, origin.place, size, _handle(stream)))
    for block in (destination, source):
        block.use_on(stream)
