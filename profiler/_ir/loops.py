"""The bodies of loops and branches, as graphs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
from jax import lax

from .. import _jax
from .from_jaxpr import flatten
from .graph import Graph, Op, Operand, Value, evaluate, needed_ops, read

_BODY_PARAMETERS = {"scan": ("jaxpr",), "while": ("body_jaxpr", "cond_jaxpr"), "cond": ()}
_GUESSED_ITERATIONS = 8
"""Assumed for a user's `while`, so that work inside it weighs more than work before it."""

_bodies: WeakKeyDictionary[Op, list[Graph]] = WeakKeyDictionary()


def jaxprs_of(op: Op) -> Sequence[_jax.Jaxpr]:
    """A scan's body, a `while`'s body and then its predicate, or the branches of a `cond`."""
    if not op.equation or op.name not in _BODY_PARAMETERS:
        return ()
    parameters = op.equation.params
    return parameters.get("branches") or [parameters[name] for name in _BODY_PARAMETERS[op.name]]


def with_jaxprs(op: Op, jaxprs: Sequence[_jax.Jaxpr]) -> Op:
    assert op.equation
    changes = dict(zip(_BODY_PARAMETERS[op.name], jaxprs, strict=False))
    parameters = op.equation.params | (changes or {"branches": tuple(jaxprs)})
    return replace(op, equation=op.equation.replace(params=parameters))


class Ports(NamedTuple):
    """How a loop or a `cond` hands its operands to its bodies, by the operands' numbers."""

    arguments: Sequence[Sequence[int]]
    """For each body, the operands that become its arguments."""
    carried: range
    """The loop's carry, whose final values are its first outputs."""
    sliced: range
    """The operands that a scan runs over."""

    @classmethod
    def of(cls, op: Op) -> "Ports":
        assert op.equation
        count, none = len(op.operands), range(len(op.operands), len(op.operands))
        if op.name == "cond":
            return cls([range(1, count)] * len(jaxprs_of(op)), none, none)
        if op.name == "scan":
            consts, carry, _ = map(len, _jax.scan_operands(op.equation, op.operands))
            return cls([range(count)], range(consts, consts + carry), range(consts + carry, count))
        first, carried = op.equation.params["cond_nconsts"], range(count - len(op.outputs), count)
        return cls([range(first, count), [*range(first), *carried]], carried, none)


def is_predicate(op: Op, body: int) -> bool:
    """Whether that body is a `while`'s condition. Any other gives the operation's outputs."""
    return op.name == "while" and body == 1


BodyFunction = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], list[Any]]
"""Takes the loop's constants, its carry, and one slice of what is scanned over."""


def bind_bodies(
    op: Op, bodies: Sequence[BodyFunction], shared: list[Any], carry: list[Any], xs: list[Any]
) -> Sequence[Any]:
    """Applies the same loop or `cond` with other bodies. A branch's index is first in `shared`."""
    assert op.equation
    if op.name == "scan":

        def iteration(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = bodies[0](shared, carry, x)
            return results[: len(carry)], results[len(carry) :]

        options = {name: op.equation.params[name] for name in ("length", "reverse", "unroll")}
        carry, ys = lax.scan(iteration, carry, xs, **options)
        return [*carry, *ys]
    # `lax` takes neither a predicate for each example nor a branch for each platform.
    jaxprs = [jax.make_jaxpr(partial(_unsliced, body))(shared, carry) for body in bodies]
    if op.name == "cond":
        return _jax.bind_with(op.equation, [shared[0], *shared], {"branches": tuple(jaxprs)})
    changes: dict[str, Any] = dict(zip(_BODY_PARAMETERS["while"], jaxprs, strict=True))
    changes |= dict.fromkeys(("cond_nconsts", "body_nconsts"), len(shared))
    return _jax.bind_with(op.equation, [*shared, *shared, *carry], changes)


def _unsliced(function: BodyFunction, shared: list[Any], carry: list[Any]) -> list[Any]:
    return function(shared, carry, [])


def pruned(op: Op, needed: set[Value]) -> Op:
    """A scan or a `cond` with only the work, operands and outputs that lead to `needed` values."""
    if not op.equation or op.name not in ("scan", "cond"):
        return op
    equation, operands, outputs = _jax.pruned(op.equation, [v in needed for v in op.outputs])
    return replace(
        op,
        equation=equation,
        operands=tuple(op.operands[number] for number in operands),
        outputs=tuple(op.outputs[number] for number in outputs),
    )


def without_dead_code(ops: Sequence[Op], results: Sequence[Value]) -> list[Op]:
    """As `needed_ops`, but it also prunes scans and branches."""
    needed, live = set(results), []
    for op in reversed(ops):
        if op.has_effects or not needed.isdisjoint(op.outputs):
            live.append(pruned(op, needed))
            needed.update(live[-1].inputs)
    return live[::-1]


class _Iterations(str):
    """A scope that tells the planner how often a `while` of ours runs, on average."""

    mean: float


def counted_while(
    mean: float, test: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any
) -> Any:
    """`lax.while_loop`, marked with its mean number of iterations for `iterations_of`."""
    scope = _Iterations("steps")
    scope.mean = mean
    with jax.named_scope(scope):
        return lax.while_loop(test, body, carry)


def iterations_of(op: Op) -> float:
    assert op.equation
    if op.name != "while":
        return op.equation.params.get("length", 1)
    scope = ["", *_jax.scopes_of(op.equation)][-1]
    return scope.mean if isinstance(scope, _Iterations) else _GUESSED_ITERATIONS


def carry_of(op: Op) -> Sequence[Operand]:
    """The operands that a loop overwrites, in the order of its first outputs."""
    assert op.equation
    if op.name == "scan":
        return _jax.scan_operands(op.equation, op.operands)[1]
    return op.operands[len(op.operands) - len(op.outputs) :] if op.name == "while" else ()


def bodies_of(op: Op) -> Sequence[Graph]:
    """The graphs of a loop's or a branch's bodies, in which the carry counts as donated."""
    if not (jaxprs := jaxprs_of(op)):
        return ()
    if op not in _bodies:
        ports, _bodies[op] = Ports.of(op), []
        for body, jaxpr in enumerate(jaxprs):
            overwrites = () if is_predicate(op, body) else ports.carried
            donated = [number in overwrites for number in ports.arguments[body]]
            _bodies[op].append(flatten(jaxpr, donated, callers=op.origins, platform=op.platform))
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
        """`lax.scan` in this scan's direction. A single iteration is inlined, so that it is planned
        with the code around it."""
        if length == 1:
            carry, ys = iteration(carry, jax.tree.map(lambda x: lax.squeeze(x, (0,)), xs))
            return carry, jax.tree.map(lambda y: lax.expand_dims(y, (0,)), ys)
        unroll = self._parameters["unroll"]
        return lax.scan(iteration, carry, xs, length or self.length, self.reverse, unroll)
