"""What a recording holds, for its writer and its reader.

`docs/reference/runs.md` describes the files.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

import numpy as np

EVENT = np.dtype(
    [(name, "<i8") for name in ("time", "block", "address", "size")]
    + [(name, "<u4") for name in ("site", "call", "tier", "kind")]
)
"""`Event` in `pool/native/event.h`."""

Kind = IntEnum(
    "Kind",
    "UNWRITTEN SEGMENT TIER ALLOCATE CARRY FREE REFUSE CALL ARGUMENT WAIT LIMIT RESERVED IN_USE "
    "SCRATCH",
    start=0,
)
MEMORIES = ("host", "file", "device", "pinned")
KERAS = "/keras/"
"""What the paths of Keras's files contain."""

Role = Literal["state", "input", "output", "activation", "gradient", "workspace", "other"]
Fate = Literal["", "kept", "dropped", "recomputed", "offloaded", "prefetched"]
ROLES: dict[Role, str] = {
    "state": "Parameters and state",
    "input": "Inputs",
    "output": "Outputs",
    "activation": "Activations",
    "gradient": "Gradients",
    "workspace": "Workspace",
    "other": "Other",
}


class Frame(NamedTuple):
    path: str
    """With forward slashes, on every system."""
    line: int
    function: str
    text: str
    """The line's source, in the user's own files."""
    is_own: bool

    @property
    def file(self) -> str:
        return PurePath(self.path).name


Stack = tuple[Frame, ...]
"""Outermost first."""


def without_repeats(frames: Sequence[Frame]) -> Stack:
    """Keeps the last of each repeated frame. JAX repeats the callers of a loop."""
    return tuple(reversed(dict.fromkeys(reversed(frames))))


def line_of(stack: Stack) -> Frame | None:
    """The innermost frame in the user's files, or else the innermost of all."""
    return next((frame for frame in reversed(stack) if frame.is_own), stack[-1] if stack else None)


class Label(NamedTuple):
    """Describes some bytes: the operation that made them, where, and their role."""

    op: str
    shape: str = ""
    scope: str = ""
    stack: Stack = ()
    """For a label inside a program, the stack starts at the traced function."""
    role: Role = "other"
    fate: Fate = ""
    name: str = ""
    """The argument's name, such as `params['bias']`."""

    @property
    def what(self) -> str:
        return f"{self.op} {self.shape}".strip()


COPIED_IN = Label("copy of an argument", role="input")


class Buffer(NamedTuple):
    """A part of a block, from one position of XLA's schedule to just before another."""

    label: Label
    offset: int
    size: int
    first: int = 0
    end: int = 1


ON_HOST = -2


class Request(NamedTuple):
    """A block that a program asks for."""

    size: int
    buffers: tuple[Buffer, ...]
    result: int = -1
    """The result's index, or -1 for temporaries, or `ON_HOST` for an offloaded block."""

    @classmethod
    def of(cls, size: int, label: Label, result: int = 0) -> "Request":
        return cls(size, (Buffer(label, 0, size),), result)


@dataclass(frozen=True, eq=False)
class Program:
    """Anything that takes blocks: mostly an executable."""

    name: str
    other: Label
    """The label of the blocks that it takes and that match no request."""
    requests: tuple[Request, ...] = ()
    """In the order in which it asks for them."""
    arguments: tuple[Label, ...] = ()
    devices: int = 1
    purpose: Literal["call", "preparation", "stage", "step"] = "call"
    """Compiling and planning are "preparation", and a fitted function is a "step". In format 1, a
    step ran as several programs, each a "stage"."""
    facts: dict[str, Any] | None = None
    """A fitted step's plan, or a stage's row in that plan."""
    jit_requests: tuple[Request, ...] = ()
    """What a fitted step would ask for under `jax.jit`. Older recordings lack it."""


class Site(NamedTuple):
    """Where a program was called."""

    program: Program
    stack: Stack = ()
    scope: str = ""
    """With JAX's transformations, which tell forward from backward outside `jit`."""


NOWHERE = Site(Program("", Label("made outside any recorded call")))
"""Site 0, for blocks that no recorded call took."""
