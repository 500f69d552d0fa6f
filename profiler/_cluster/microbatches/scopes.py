"""What autodiff's named scopes say about an operation."""

from ... import _jax
from ..._ir import Op


def is_differentiated(op: Op) -> bool:
    scopes = _scopes(op)
    return "jvp(" in scopes or "transpose(" in scopes


def is_backward(op: Op) -> bool:
    return "transpose(" in _scopes(op)


def is_cotangent(op: Op) -> bool:
    """Whether it is in the backward pass, but isn't work that `jax.checkpoint` repeats."""
    scopes = _scopes(op)
    return "transpose(" in scopes and "rematted_computation" not in scopes


def _scopes(op: Op) -> str:
    return "/".join(map(_jax.name_stack, op.origins))
