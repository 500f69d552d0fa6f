"""The operations inside a `shard_map`, as operations of the step's own graph.

A region is one `shard_map`, and its values keep their shapes on one device. Seen from outside, such
a value is a stack of what each device has, sharded along its first axis, which moves no byte.
Values enter and leave a region through operations that count as views.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import jax
from jax.extend import core
from jax.sharding import PartitionSpec

from .. import _jax
from .graph import Graph, Op, Value, evaluate

ENTER, LEAVE = core.Primitive("enter_shard_map"), core.Primitive("leave_shard_map")


def region_in(callers: Iterable[core.JaxprEqn]) -> core.JaxprEqn | None:
    return next((call for call in callers if call.primitive.name == "shard_map"), None)


def can_be_inlined(equation: core.JaxprEqn) -> bool:
    """Whether it is a `shard_map` without unreduced values, which no stack can represent."""
    if equation.primitive.name != "shard_map":
        return False
    body = equation.params["jaxpr"]
    variables = (*body.invars, *(var for inner in body.eqns for var in inner.outvars))
    return all(_jax.varying_axes(var.aval) is not None for var in variables)


def border(region: core.JaxprEqn, primitive: core.Primitive, spec: PartitionSpec) -> core.JaxprEqn:
    """The equation by which a value enters or leaves the region."""
    parameters = {"spec": spec, **_jax.shard_map_options(region)}
    return region.replace(primitive=primitive, params=parameters, effects=frozenset())


def stacked_axes(region: core.JaxprEqn, aval: Any) -> tuple[str, ...]:
    """The axes of the mesh along which the devices may hold different values."""
    options = _jax.shard_map_options(region)
    varying = _jax.varying_axes(aval) if options["check_vma"] else options["axis_names"]
    return tuple(name for name in options["mesh"].axis_names if name in (varying or ()))


def evaluate_on_mesh(graph: Graph, ops: Sequence[Op], env: dict[Value, Any]) -> dict[Value, Any]:
    """As `evaluate`, but `env` holds each value of a region as its stack."""
    for _, group in groupby(ops, lambda op: id(region_in(op.callers))):
        run = list(group)
        if region := region_in(run[0].callers):
            env |= _evaluate_region(graph, region, run, env)
        else:
            evaluate(run, env)
    return env


def _evaluate_region(
    graph: Graph, region: core.JaxprEqn, ops: list[Op], env: dict[Value, Any]
) -> dict[Value, Any]:
    def spec(op: Op) -> PartitionSpec:
        assert op.equation
        return op.equation.params["spec"]

    def stack_spec(value: Value) -> PartitionSpec:
        return PartitionSpec(stacked_axes(region, graph.avals[value]) or None)

    entering = [op for op in ops if op.name == ENTER.name]
    leaving = {op.outputs[0]: spec(op) for op in ops if op.name == LEAVE.name}
    made = [value for op in ops for value in op.outputs]
    read = dict.fromkeys(v for op in ops if op.name != ENTER.name for v in op.inputs)
    outside = list(read.keys() - set(made))
    constants = sorted(value for value in outside if value in graph.constants)
    stacks = sorted(value for value in outside if value not in graph.constants)

    def on_each_device(entered: list[Any], shared: list[Any], stacked: list[Any]) -> list[Any]:
        local = dict(zip(constants, shared, strict=True))
        local |= {value: stack[0] for value, stack in zip(stacks, stacked, strict=True)}
        arriving = iter(entered)
        for op in ops:
            if op.name == ENTER.name:
                local[op.outputs[0]] = next(arriving)
            else:
                same = Op(None, op.operands, op.outputs) if op.name == LEAVE.name else op
                evaluate([same], local)
        return [local[v] if v in leaving else jax.lax.expand_dims(local[v], (0,)) for v in made]

    with region.ctx.manager:
        outputs = jax.shard_map(
            on_each_device,
            in_specs=(
                list(map(spec, entering)),
                [PartitionSpec()] * len(constants),
                list(map(stack_spec, stacks)),
            ),
            out_specs=[leaving[value] if value in leaving else stack_spec(value) for value in made],
            **_jax.shard_map_options(region),
        )(
            [env[x] if isinstance(x, Value) else x.val for op in entering for x in op.operands],
            [env[value] for value in constants],
            [env[value] for value in stacks],
        )
    return dict(zip(made, outputs, strict=True))
