"""Names operations and values by the user's own lines and arguments."""

import re
from collections.abc import Sequence
from pathlib import Path

from jax.extend import core

from .. import _jax
from .._ir import TRANSFER, Graph, Op, Value
from .._record import is_own_file
from .._report import KERAS, plain_scope

_OWN_OPS = {TRANSFER: "prefetch", "optimization_barrier": "copy"}
_PACKED_BY_EQUINOX = re.compile(r"dynamic_(?:no)?donate\['(\w+)'")
_OUTER_NAME = re.compile(r"\w+(\[[^\]]*\]|\.\w+)?")


def describe(op: Op, name: str | None = None) -> str:
    """Such as `model.py:41  dot_general, gradient`. Lines in libraries are skipped."""
    name = name or _name_of(op)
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


def _name_of(op: Op) -> str:
    """A tile loop is a scan that the user never wrote, so it is named after what it tiles."""
    if op.name == "scan" and op.callers and not list(core.jaxprs_in_params(op.callers[0].params)):
        return f"tile loop of {op.callers[0].primitive.name}"
    return _OWN_OPS.get(op.name, op.name)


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
