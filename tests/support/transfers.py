"""Calls the handler of offload and prefetch as XLA does on a GPU. `stream_cases.py` races it."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_int64, c_void_p

from shoehorn.profiler.pool._bindings.library import native

OFFLOAD, RELEASE, PREFETCH, AWAIT = 1, 2, 3, 4

_Function = CFUNCTYPE(c_int64, POINTER(c_int64))


def transfer(move, block, stream, *, run=1, slot=0, frees=False):
    """Returns the text of its error, if any. Each field of `xla_ffi.h` takes one word."""
    kept, errors = [], []

    def words(*values):
        kept.append((c_int64 * len(values))(*values))
        return ctypes.addressof(kept[-1])

    def function(body):
        kept.append(_Function(body))
        return ctypes.cast(kept[-1], c_void_p).value

    def answering(answer):
        return function(lambda question: question.__setitem__(3, answer) or 0)

    new_error = function(lambda error: errors.append(ctypes.string_at(error[2]).decode()) or 1)
    questions = answering(stream), *[0] * 11, answering(run), answering(0)
    api = words(*[0] * 6, new_error, 0, 0, 0, *questions)
    buffers = 0, 0, 2, 0, words(0, words(0, 0, 0, block.address))
    numbers = -1, block.size, 1, frees, False, move, 0, 0, slot, 0
    attributes = 0, 0, len(numbers), 0, 0, words(*(words(0, words(number)) for number in numbers))
    native.shoehorn_transfer_cuda(c_void_p(words(0, 0, api, 0, 3, *buffers, *buffers, *attributes)))
    return errors[0] if errors else None
