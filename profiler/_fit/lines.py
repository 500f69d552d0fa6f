"""Names an operation by the user's own line."""

from pathlib import Path

from .. import _jax
from .._ir import Op
from ..record._sources import is_own_file


def describe(op: Op) -> str:
    """Such as `model.py:41  dot_general, gradient`. A line in a library is passed over."""
    gradient = ", gradient" if any(map(_jax.is_gradient, op.origins)) else ""
    for equation in op.origins:
        for file, line in _jax.frames_of(equation):
            if is_own_file(file):
                return f"{Path(file).name}:{line}  {op.name}{gradient}"
    return f"{op.name}{gradient}"
