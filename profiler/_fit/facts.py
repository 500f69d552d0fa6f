"""What a recording keeps of a plan: its rows, and the names of its blocks on the host."""

import math
from collections import Counter
from collections.abc import Sequence

from .. import _jax
from .._ir import TRANSFER, Candidate, Copy, Group, Move, Op, size_of
from .._passes import rows_of
from .._record import Row, StepFacts, stack_of
from .._report import ON_HOST, Label, Request, plain_scope, role_of
from .._sizes import format_size
from .lines import describe, describe_value
from .plan import Plan

_ON_THE_DEVICE = {"prefetch": "read", "offload": "write"}
_SECONDS_TO_TIME_WAIT = 2e-5
_SHARE_FOR_WAITS = 0.005


def facts_as_jit(plan: Plan) -> StepFacts:
    row = Row("run", plan.peak_bytes, None, "the step, as jax.jit has it")
    return StepFacts(_totals(plan), [row])


def facts_of(
    candidate: Candidate, plan: Plan, slowdown: float, names: Sequence[str], *, on_gpu: bool
) -> StepFacts:
    """`slowdown` is its estimated time, over that of the step as it was."""
    if candidate.is_unchanged:
        return facts_as_jit(plan)
    graph, schedule = candidate.graph, candidate.schedule
    totals = _totals(plan) | {"slowdown": slowdown}
    rows = [_row(candidate, positions, names) for positions in rows_of(candidate)]
    copies = [action for action in schedule if isinstance(action, Copy)]
    passing = [c.value for c in copies if c.move is Move.OFFLOAD and graph.is_temporary(c.value)]
    blocks = [_host_block(graph.makers[value], graph.sharded_aval(value)) for value in passing]
    in_loops = _offloads_in_loops(candidate)
    if in_loops:
        rows.append(Row("await", 0, None, "the copies inside loops"))
    fates: Counter[str] = Counter()
    for (_, value), fate in candidate.fates.items():
        fates[fate] += graph.new_bytes[value]
    for saving in graph.savings:
        if saving.how in ("recompute", "offload"):
            fates["recomputed" if saving.how == "recompute" else "offloaded"] += saving.size

    period = _wait_period(len(copies) // 2 + len(in_loops), plan.seconds, on_gpu)
    return StepFacts(totals, rows, dict(fates), [*blocks, *in_loops], period)


def _totals(plan: Plan) -> dict[str, float]:
    names = "budget_bytes", "jit_bytes", "peak_bytes", "offloaded_bytes", "recomputed_ops"
    return {name: getattr(plan, name) for name in names}


def _wait_period(waits: int, seconds: float, on_gpu: bool) -> int:
    cost = waits * _SECONDS_TO_TIME_WAIT if on_gpu else 0
    return waits and max(1, math.ceil(cost / (_SHARE_FOR_WAITS * seconds)))


def _row(candidate: Candidate, positions: range, names: Sequence[str]) -> Row:
    graph, actions = candidate.graph, candidate.schedule[positions.start : positions.stop]
    live = graph.given_bytes + int(candidate.profile[positions.start : positions.stop].max())
    if isinstance(copy := actions[0], Copy):
        name = copy.move.name.lower()
        name = _ON_THE_DEVICE.get(name, name) if copy.value in graph.local_slices else name
        size = format_size(graph.sizes[copy.value])
        return Row(name, live, None, f"{size} from {describe_value(graph, copy.value, names)}")
    groups = [action for action in actions if isinstance(action, Group)]
    seconds = candidate.costs.seconds
    what = describe(max(groups, key=seconds.__getitem__).main)
    if (count := len({op for group in groups for op in group.ops})) > 1:
        what = f"{count:,} ops, with {what}"
    return Row("run", live, sum(map(seconds.__getitem__, groups)), what)


def _offloads_in_loops(candidate: Candidate) -> list[Request]:
    """One for each value, whatever the number of iterations."""
    blocks = []
    for loop, bodies in candidate.bodies.items():
        for body in bodies:
            for equation in _jax.all_equations(op.equation for op in body.graph.ops if op.equation):
                if equation.primitive.name == TRANSFER and equation.params["move"] is Move.OFFLOAD:
                    blocks.append(_host_block(loop, equation.outvars[1].aval))
            blocks += [
                _host_block(graph.makers[action.value], graph.sharded_aval(action.value))
                for graph, action in body.actions()
                if isinstance(action, Copy) and action.move is Move.OFFLOAD
            ]
    return blocks


def _host_block(op: Op, form: object) -> Request:
    equations = op.origins[::-1]
    scope = "/".join(
        name for own in equations for name in (_jax.name_stack(own), _jax.called_name(own))
    )
    places = (place for own in equations for place in _jax.places(own.source_info.traceback))
    where = plain_scope(scope), stack_of(places), role_of(scope)
    return Request.of(
        size_of(form), Label(op.name, _jax.shape_text(form), *where, "offloaded"), ON_HOST
    )
