"""The primitive that copies a value between its device and the host, inside a program.

A copy starts in one call and is finished in a later one, which reads the same buffer, so XLA keeps
that buffer where it is. All of a program's calls hand one token on, which puts them in order.
`pool/native/transfers.cc` serves them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from .graph import shape_on_device, size_of
from .schedule import Move
from .stateful import TRANSFER

_transfer = core.Primitive(TRANSFER)
_transfer.multiple_results = True


class HostPlace(NamedTuple):
    """Where a value lies in a streamed argument's block: `runs` stretches, `stride` bytes apart."""

    argument: int = -1
    """With -1, the value takes a block of its own."""
    offset: int = 0
    runs: int = 1
    stride: int = 0


class Slot(NamedTuple):
    """A stack of host blocks. Each run of the program has its own on each device."""

    number: int
    place: HostPlace = HostPlace()
    row: int = 0
    """The plan's row, from 1, under which the profiler files a wait. Inside a loop it is 0."""


def first_token() -> jax.Array:
    return jnp.zeros(1, np.uint8)


def offload(token: jax.Array, slot: Slot, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Pushes a block onto the slot, and starts to fill it. The array that it returns replaces x."""
    token, x = _transfer.bind(token, x, move=Move.OFFLOAD, slot=slot)
    return token, x


def release(token: jax.Array, slot: Slot, x: jax.Array) -> jax.Array:
    """Waits for `offload`, after which x may die."""
    return _transfer.bind(token, x, move=Move.RELEASE, slot=slot)[0]


def prefetch(
    token: jax.Array, slot: Slot, like: Any, *, is_optional: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Starts to copy the slot's top block back. If that is optional, the slot may be empty."""
    kind = tuple(shape_on_device(like)), like.dtype, like.weak_type
    token, x = _transfer.bind(
        token, move=Move.PREFETCH, slot=slot, kind=kind, is_optional=is_optional
    )
    return token, x


def wait_for(
    token: jax.Array, slot: Slot, x: jax.Array, *, frees: bool, is_optional: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Waits for `prefetch`, after which x may be read. With `frees`, it pops the block."""
    token, x = _transfer.bind(
        token, x, move=Move.AWAIT, slot=slot, frees=frees, is_optional=is_optional
    )
    return token, x


def _abstract(token: Any, *x: Any, move: Move, kind: Any = None, **_: Any) -> list[Any]:
    if move is Move.PREFETCH:
        return [token, jax.core.ShapedArray(kind[0], kind[1], weak_type=kind[2])]
    return [token] if move is Move.RELEASE else [token, *x]


def _lower(
    context: Any,
    *operands: Any,
    move: Move,
    slot: Slot,
    kind: Any = None,
    frees: bool = False,
    is_optional: bool = False,
) -> Any:
    """XLA is told of a side effect. JAX isn't, since it would then dispatch from Python."""
    size = size_of((context.avals_out if move is Move.PREFETCH else context.avals_in)[1])
    aliases = {1: 1} if move in (Move.OFFLOAD, Move.AWAIT) else {}
    call = jax.ffi.ffi_lowering(TRANSFER, has_side_effect=True, operand_output_aliases=aliases)
    numbers = {
        "argument": slot.place.argument,
        "bytes": size // slot.place.runs,
        "count": slot.place.runs,
        "frees": frees,
        "is_optional": is_optional,
        "move": move.value,
        "offset": slot.place.offset,
        "row": slot.row,
        "slot": slot.number,
        "stride": slot.place.stride,
    }
    return call(context, *operands, **{name: np.int64(n) for name, n in numbers.items()})


_transfer.def_abstract_eval(_abstract)
mlir.register_lowering(_transfer, _lower)
