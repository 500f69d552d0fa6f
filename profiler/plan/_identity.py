"""Says when two stages, or two steps, are the same but for the numbers of their values."""

import hashlib
import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from .._ir import Graph, Op, Operand, Stage, Value

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")

_NumberedOp = tuple[int, tuple[int, ...], tuple[int, ...]]
"""Its kind, operands and outputs. A literal is the complement of its number."""


class Identities:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._things: list[Hashable] = []
        # Equations and literals by `id`, each kept alive beside its number.
        self._seen: dict[int, tuple[object, int]] = {}
        self._texts: dict[int, str] = {}
        self._stages: dict[Stage, int] = {}

    def of(self, graph: Graph, stage: Stage) -> int:
        """Exact: stages with one number can share an executable. It holds in this process only."""
        if stage not in self._stages:
            self._stages[stage] = self._number(self._form(graph, stage))
        return self._stages[stage]

    def digest(self, graph: Graph, stage: Stage) -> str:
        """Holds in other processes too. It goes by how parameters print, so it settles the flow of
        values for certain, but not what a callback does."""
        edges, ops = self._form(graph, stage)
        digest = hashlib.sha256(repr(edges).encode())
        for kind, operands, outputs in ops:
            names = [name if name >= 0 else self._text(~name) for name in operands]
            digest.update(repr((self._text(kind), names, outputs)).encode())
        return digest.hexdigest()

    def _form(self, graph: Graph, stage: Stage) -> tuple[Hashable, Sequence[_NumberedOp]]:
        places = {value: index for index, value in enumerate(stage.reads)}

        def names(operands: Iterable[Operand]) -> tuple[int, ...]:
            return tuple(
                [
                    places.setdefault(x, len(places)) if isinstance(x, Value) else ~self._literal(x)
                    for x in operands
                ]
            )

        ops = tuple([(self._kind(op), names(op.operands), names(op.outputs)) for op in stage.ops])
        avals = tuple(map(graph.form, stage.reads + stage.writes if graph.mesh else stage.reads))
        picks = tuple((stage.ops.index(op), pick) for op, pick in stage.picks)
        return (avals, stage.donations, picks, names(stage.writes)), ops

    def _kind(self, op: Op) -> int:
        if id(equation := op.equation) not in self._seen:
            kind = equation and (equation.primitive, tuple(sorted(equation.params.items())))
            self._seen[id(equation)] = equation, self._number((kind, equation and equation.ctx))
        return self._seen[id(equation)][1]

    def _literal(self, literal: Operand) -> int:
        assert not isinstance(literal, Value)
        if id(literal) not in self._seen:
            number = self._number((literal.aval, np.asarray(literal.val).tobytes()))
            self._seen[id(literal)] = literal, number
        return self._seen[id(literal)][1]

    def _number(self, thing: Hashable) -> int:
        number = self._numbers.setdefault(thing, len(self._things))
        if number == len(self._things):
            self._things.append(thing)
        return number

    def _text(self, number: int) -> str:
        if number not in self._texts:
            text = _ADDRESS.sub("", repr(self._things[number]))
            self._texts[number] = hashlib.sha256(text.encode()).hexdigest()
        return self._texts[number]
