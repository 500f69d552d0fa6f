"""What the rewrites of a pair of scans share."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..._ir import (
    FATE_SCOPE,
    Builder,
    Scan,
    Value,
    read,
)
from .checkpoints import Checkpoints

Env = Mapping[Value, Any]
AGAIN = f"{FATE_SCOPE}recomputed"
"""The named scope that marks recomputed values for the profiler."""


class Rewrite:
    """Replaces both scans of a pair. `first` is the forward one, and `second` its gradient."""

    def __init__(self, choice: Checkpoints) -> None:
        self.choice, self.pair = choice, choice.pair
        self.first, self.second = choice.pair.forward, choice.pair.backward
        self.other_xs = {v: x for v, x in self.second.xs.items() if x not in self.pair.residuals}
        self.checkpoints: list[Value] = []
        """What the new forward scan hands to the new backward one."""

    def add_forward(self, builder: Builder) -> None:
        op, outputs = self.first.op, (*self.first.finals, *self.pair.kept)
        self.checkpoints = builder.define(self.forward, op.inputs, outputs, op.origins)

    def add_backward(self, builder: Builder) -> None:
        op = self.second.op
        others = (value for value in op.inputs if value not in self.pair.residuals)
        inputs = (*others, *self.first.op.inputs, *self.checkpoints)
        builder.define(self.backward, inputs, op.outputs, op.origins)

    def forward(self, env: Env) -> list[Any]:
        raise NotImplementedError

    def backward(self, env: Env) -> list[Any]:
        raise NotImplementedError

    def step_back(self, env: Env, carry: Any, xs: Env, residuals: Env) -> tuple[Any, Any]:
        """One iteration of the second scan. `residuals` is keyed by values of the first's body."""
        second, known = self.second, dict(zip(self.second.inner_carry, carry, strict=True))
        for inner, x in second.xs.items():
            known[inner] = xs[inner] if inner in xs else residuals[self.pair.residuals[x]]
        made = second.iterate(env, known, second.body.results)
        return pick(made, second.inner_finals), pick(made, second.ys.values())


def pick(env: Env, values: Iterable[Value]) -> list[Any]:
    return [env[value] for value in values]


def initial_carry(env: Env, scan: Scan) -> list[Any]:
    return [read(env, operand) for operand in scan.carry]
