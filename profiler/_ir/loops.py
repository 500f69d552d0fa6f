"""The bodies of loops and branches, as graphs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from jax import lax

from .. import _jax
from .from_jaxpr import flatten
from .graph import Graph, Op, Operand, Value, evaluate, needed_ops

_BODY_PARAMETERS = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}

_bodies: WeakKeyDictionary[Op, list[Graph]] = WeakKeyDictionary()


def jaxprs_of(op: Op) -> Sequence[_jax.Jaxpr]:
    """A loop's body, or the branches of a `cond`. Any other operation has none."""
    if not op.equation or op.name not in _BODY_PARAMETERS:
        return ()
    found = op.equation.params[_BODY_PARAMETERS[op.name]]
    return found if op.name == "cond" else (found,)


def with_jaxprs(op: Op, jaxprs: Sequence[_jax.Jaxpr]) -> Op:
    assert op.equation
    changes = {_BODY_PARAMETERS[op.name]: tuple(jaxprs) if op.name == "cond" else jaxprs[0]}
    return replace(op, equation=op.equation.replace(params=op.equation.params | changes))


def carry_of(op: Op) -> Sequence[Operand]:
    """The operands that a loop overwrites, in the order of its first outputs."""
    assert op.equation
    if op.name == "scan":
        return _jax.scan_operands(op.equation, op.operands)[1]
    return op.operands[len(op.operands) - len(op.outputs) :] if op.name == "while" else ()


def bodies_of(op: Op) -> Sequence[Graph]:
    """In a body, the carry counts as donated."""
    if not (jaxprs := jaxprs_of(op)):
        return ()
    if op not in _bodies:
        assert op.equation
        consts = op.equation.params.get("body_nconsts", 0)
        if op.name == "scan":
            consts = len(_jax.scan_operands(op.equation, op.operands)[0])
        donated = [False] * consts + [True] * len(carry_of(op))
        _bodies[op] = [flatten(jaxpr, donated, callers=op.origins) for jaxpr in jaxprs]
    return _bodies[op]


class Scan:
    """A scan's operands and outputs, and the values that stand for them in its body."""

    def __init__(self, op: Op) -> None:
        assert op.equation
        self.op, self._parameters = op, op.equation.params
        self.length: int = self._parameters["length"]
        self.reverse: bool = self._parameters["reverse"]
        (self.body,) = bodies_of(op)
        consts, self.carry, xs = _jax.scan_operands(op.equation, op.operands)
        inner_consts, self.inner_carry, inner_xs = _jax.scan_operands(
            op.equation, self.body.arguments
        )
        self.consts: dict[Value, Operand] = dict(zip(inner_consts, consts, strict=True))
        self.xs: dict[Value, Value] = dict(zip(inner_xs, xs, strict=True))
        count = len(self.carry)
        self.finals, self.inner_finals = op.outputs[:count], self.body.results[:count]
        self.ys = dict(zip(op.outputs[count:], self.body.results[count:], strict=True))
        """For each stacked output, the body's value that it stacks."""

    def iterate(
        self,
        outer: Mapping[Value, Any],
        known: Mapping[Value, Any],
        wanted: Iterable[Value],
        *,
        effects: bool = True,
        scope: str = "",
    ) -> dict[Value, Any]:
        """Runs as much of one iteration as it takes to get from the known values to the wanted."""
        ops = self.ops_between(known, wanted, effects=effects)
        env = {**self.body.constants, **known}
        for inner, operand in self.consts.items():
            if not isinstance(operand, Value) or operand in outer:
                env[inner] = read(outer, operand)
        return evaluate(ops, env, scope)

    def ops_between(
        self, known: Iterable[Value], wanted: Iterable[Value], *, effects: bool
    ) -> list[Op]:
        known = set(known)
        unknown = [op for op in self.body.ops if not (op.outputs and known.issuperset(op.outputs))]
        return needed_ops(unknown, wanted, effects=effects)

    def loop(
        self, iteration: Callable[..., Any], carry: Any, xs: Any, length: int | None = None
    ) -> Any:
        """`lax.scan`, in this one's direction."""
        unroll = self._parameters["unroll"]
        return lax.scan(iteration, carry, xs, length or self.length, self.reverse, unroll)


def read(env: Mapping[Value, Any], operand: Operand) -> Any:
    return env[operand] if isinstance(operand, Value) else operand.val
