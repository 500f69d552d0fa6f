"""Names operations and values by the user's own lines and arguments."""

import re
from collections.abc import Sequence
from pathlib import Path

from .. import _jax
from .._ir import TRANSFER, Graph, Op, Value
from ..record._sources import is_own_file

_OWN_OPS = {TRANSFER: "prefetch", "optimization_barrier": "copy"}
_OUTER_NAME = re.compile(r"\w+(\[[^\]]*\]|\.\w+)?")


def describe(op: Op) -> str:
    """Such as `model.py:41  dot_general, gradient`. A line in a library is passed over."""
    name = _OWN_OPS.get(op.name, op.name)
    name += ", gradient" if any(map(_jax.is_gradient, op.origins)) else ""
    for equation in op.origins:
        for file, line in _jax.frames_of(equation):
            if is_own_file(file):
                return f"{Path(file).name}:{line}  {name}"
    return name


def describe_argument(name: str) -> str:
    """By the outer two levels of a leaf's name, such as `state.params`."""
    outer = _OUTER_NAME.match(name)
    return f"the argument {outer[0]}" if outer else "arguments"


def describe_value(graph: Graph, value: Value, names: Sequence[str]) -> str:
    if value in graph.makers:
        op = graph.makers[value]
        return describe(op.tile[0] if op.tile else op)
    return describe_argument(names[graph.slices[value].array if value in graph.slices else value])
