"""Loads the native library, and declares `include/shoehorn.h` and `native/exports.cc`."""

import ctypes
import errno
import sys
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_bool,
    c_char_p,
    c_int,
    c_int64,
    c_size_t,
    c_uint32,
    c_void_p,
)
from pathlib import Path
from typing import Any

from ..._errors import UnsupportedError

UNLIMITED = c_size_t(-1).value


class Range(ctypes.Structure):
    _fields_ = (("start", c_size_t), ("size", c_size_t))


class Stats(ctypes.Structure):
    """`Stats` in `native/arena.h`."""

    _fields_ = tuple(
        (name, c_size_t)
        for name in (
            *("live", "peak", "reserved", "held", "largest_free"),
            *("allocations", "refusals", "limit", "page", "blocks"),
        )
    )


class Place(ctypes.Structure):
    _fields_ = (("tier", c_void_p), ("block", c_size_t), ("offset", c_size_t))


RangesReceiver = CFUNCTYPE(None, POINTER(Range), c_size_t)

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "last_error": (c_char_p,),
    "open_device": (c_void_p, c_int),
    "open_pinned": (c_void_p, c_int),
    "open_host": (c_void_p,),
    "open_file": (c_void_p, c_char_p),
    "close": (None, c_void_p),
    "is_file_in_ram": (c_int, c_void_p),
    "allocate": (c_size_t, c_void_p, c_size_t, c_void_p),
    "free": (c_int, c_void_p, c_size_t),
    "use_on": (c_int, c_void_p, c_size_t, c_void_p),
    "copy": (c_int, Place, Place, c_size_t),
    "copy_async": (c_int, Place, Place, c_size_t, c_void_p),
    "set_limit": (c_int, c_void_p, c_size_t),
    "new_host": (c_void_p, c_size_t),
    "owns": (c_bool, c_void_p, c_size_t),
    "check_own": (c_int, c_void_p),
    "set_ceiling": (None, c_size_t, c_size_t, c_void_p),
    "trim": (None, c_void_p),
    "capacity": (c_size_t, c_void_p),
    "reserve": (c_bool, c_void_p, c_size_t),
    "obtainable": (c_size_t, c_void_p),
    "open_watch": (c_size_t, c_void_p),
    "read_watch": (c_size_t, c_void_p, c_size_t, c_bool),
    "start_trace": (None, c_void_p),
    "end_trace": (None, c_void_p, RangesReceiver),
    "open_tape": (c_void_p, c_char_p, c_size_t),
    "close_tape": (c_int, c_void_p),
    "note_argument": (None, c_void_p, c_size_t, c_uint32, c_size_t, c_bool),
    "time_waits": (None, c_bool),
    "sample": (None,),
    "hook_cpu": (c_bool, c_char_p, c_void_p, c_size_t),
    "hook_cuda": (c_bool, c_char_p),
    "move": (c_int, c_void_p, c_bool, c_void_p, c_size_t, c_size_t),
    "bind_argument": (None, c_int64, c_int64, c_void_p, c_size_t),
    "unbind_arguments": (c_bool,),
    "set_spill_file": (None, c_void_p),
}
_EXCEPTIONS = {
    errno.ENOMEM: MemoryError,
    errno.EINVAL: ValueError,
    errno.ENODEV: RuntimeError,
    errno.EPERM: RuntimeError,
}


class NoNativeLibraryError(UnsupportedError):
    """Raised by whatever needs the library, if Shoehorn was installed without a compiler."""

    def __init__(self, needed_for: str = "The pool") -> None:
        super().__init__(
            f"{needed_for} needs Shoehorn's native library, and this installation has none: pip "
            "found no C++ compiler.\n"
            "Install one of Shoehorn's wheels, or install a compiler and then Shoehorn again, with "
            "pip's --force-reinstall, --no-deps and --no-cache-dir."
        )


class _Missing:
    def __getattr__(self, name: str) -> Any:
        def refuse(*_: object) -> None:
            raise NoNativeLibraryError

        return refuse


def _load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(PATH), use_errno=True)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"shoehorn_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def keeping_the_gil(name: str, result: Any, *arguments: Any) -> Any:
    if not IS_BUILT:
        return getattr(native, name)
    return ctypes.PYFUNCTYPE(result, *arguments)((f"shoehorn_{name}", native))


_NAMES = {"win32": "shoehorn.dll", "darwin": "libshoehorn.dylib"}
PATH = Path(__file__).parents[1] / _NAMES.get(sys.platform, "libshoehorn.so")
IS_BUILT = PATH.exists()
native: Any = _load() if IS_BUILT else _Missing()
"""Without the library, each call raises `NoNativeLibraryError`."""
HAS_HOOK = IS_BUILT and sys.platform in ("linux", "win32")
"""Whether the pool can replace XLA's allocator here."""

# These run around every call into XLA, and a thread that gave up the GIL might wait milliseconds
# to get it back.
enter = keeping_the_gil("enter", c_uint32, c_uint32)
leave = keeping_the_gil("leave", c_bool, c_uint32, c_uint32)
details = keeping_the_gil("details", None, c_void_p, POINTER(Stats))


def failure() -> Exception:
    """The exception for this thread's latest failed native call."""
    code, text = ctypes.get_errno(), native.shoehorn_last_error().decode(errors="replace")
    return _EXCEPTIONS[code](text) if code in _EXCEPTIONS else OSError(code, text)


def check(code: int) -> None:
    if code:
        raise failure()
