"""Names operations and values by the user's own lines and arguments."""

import re
from collections.abc import Sequence
from pathlib import Path

from .. import _jax
from .._ir import TRANSFER, Graph, Op, Value
from .._record import is_own_file
from .._report import KERAS, plain_scope

_OWN_OPS = {TRANSFER: "prefetch", "optimization_barrier": "copy"}
_PACKED_BY_EQUINOX = re.compile(r"dynamic_(?:no)?donate\['(\w+)'")
_OUTER_NAME = re.compile(r"\w+(\[[^\]]*\]|\.\w+)?")


def describe(op: Op, name: str | None = None) -> str:
    """Such as `model.py:41  dot_general, gradient`. Lines in libraries are skipped."""
    name = name or _OWN_OPS.get(op.name, op.name)
    name += ", gradient" if any(map(_jax.is_gradient, op.origins)) else ""
    layer = ""
    for equation in op.origins:
        for file, line in _jax.frames_of(equation):
            if is_own_file(file):
                return f"{Path(file).name}:{line} {layer}".rstrip() + f"  {name}"
            # Keras runs all its layers from one line of the user's, each in a named scope.
            if KERAS in file and not layer:
                layer = plain_scope("/".join(map(_jax.name_stack, op.origins[::-1])))
    return f"{layer}  {name}".lstrip()


def describe_argument(name: str) -> str:
    """Names an argument by the outer two levels of its path, such as `state.params`."""
    if packed := _PACKED_BY_EQUINOX.match(name):
        return "the first argument" if packed[1] == "first" else "the other arguments"
    outer = _OUTER_NAME.match(name)
    return f"the argument {outer[0]}" if outer else "arguments"


def describe_value(graph: Graph, value: Value, names: Sequence[str]) -> str:
    if value in graph.makers:
        op = graph.makers[value]
        return describe(op.tile[0] if op.tile else op)
    return describe_argument(names[graph.slices[value].array if value in graph.slices else value])
