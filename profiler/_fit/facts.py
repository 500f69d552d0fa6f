"""What a recording keeps of a plan: its schedule, its savings, and `jax.jit`'s blocks."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from .. import _jax
from .._ir import TRANSFER, Candidate, Copy, Group, Move, Op, iterations_of, size_of, tensors_of
from .._passes import rows_of
from .._record import LazyRequests, Row, StepFacts, stack_of
from .._report import ON_HOST, Label, Request, plain_scope, role_of
from .._sizes import format_size
from .lines import describe, describe_value
from .plan import Plan

_LOCAL_COPY_NAMES = {"prefetch": "read", "offload": "write"}
_SECONDS_TO_TIME_WAIT = 2e-5
_SHARE_FOR_WAITS = 0.005


def facts_as_jit(plan: Plan) -> StepFacts:
    row = Row("run", plan.peak_bytes, None, "the step, as jax.jit has it")
    return StepFacts(_totals(plan), [row])


def facts_of(
    candidate: Candidate,
    plan: Plan,
    unchanged: Candidate,
    jit_computation: Any | None,
    names: Sequence[str],
    *,
    on_gpu: bool,
) -> StepFacts:
    """`unchanged` is the step as the user wrote it. `jit_computation` is what XLA made of that, or
    None if it wasn't compiled."""
    if candidate.is_unchanged:
        return facts_as_jit(plan)
    graph, schedule = candidate.graph, candidate.schedule
    totals = _totals(plan) | {"slowdown": candidate.seconds / (unchanged.seconds or 1)}
    rows = [_row(candidate, positions, names) for positions in rows_of(candidate)]
    copies = [action for action in schedule if isinstance(action, Copy)]
    blocks = []
    for copy in copies:
        if copy.move is Move.OFFLOAD and graph.is_temporary(copy.value):
            blocks.append(_host_block(graph.makers[copy.value], graph.sharded_aval(copy.value)))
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
    savings = [(how, where, size) for (how, where), size in plan._savings]
    as_jit = _jit_requests(unchanged, jit_computation)
    return StepFacts(totals, rows, dict(fates), [*blocks, *in_loops], period, savings, as_jit)


def _jit_requests(unchanged: Candidate, computation: Any | None) -> Iterable[Request]:
    """XLA's blocks for the unchanged step, or the planner's estimate if that wasn't compiled."""
    if computation:
        return LazyRequests(_jax.launcher_for(computation))
    graph, schedule = unchanged.graph, unchanged.schedule
    peak, requests = int(unchanged.profile.argmax()), []
    for tensor in tensors_of(graph, schedule):
        size = graph.new_bytes[tensor.value]
        if size and tensor.first <= peak <= tensor.last and tensor.value in graph.makers:
            label = _label(graph.makers[tensor.value], graph.sharded_aval(tensor.value))
            requests.append(Request.of(size, label))
    group = schedule[peak]
    if isinstance(group, Group) and unchanged.costs.workspaces[group]:
        inside = _label(group.main, None)._replace(op=f"inside {group.main.name}")
        requests.append(Request.of(unchanged.costs.workspaces[group], inside))
    return requests


def _totals(plan: Plan) -> dict[str, float]:
    names = "budget_bytes", "jit_bytes", "peak_bytes", "offloaded_bytes", "recomputed_ops"
    return {name: getattr(plan, name) for name in names}


def _wait_period(waits: int, seconds: float, on_gpu: bool) -> int:
    """In one of how many steps to time the waits, so that timing them costs next to nothing."""
    cost = waits * _SECONDS_TO_TIME_WAIT if on_gpu else 0
    return waits and max(1, math.ceil(cost / (_SHARE_FOR_WAITS * seconds)))


def _row(candidate: Candidate, positions: range, names: Sequence[str]) -> Row:
    graph, actions = candidate.graph, candidate.schedule[positions.start : positions.stop]
    live = graph.given_bytes + int(candidate.profile[positions.start : positions.stop].max())
    if isinstance(copy := actions[0], Copy):
        name = copy.move.name.lower()
        name = _LOCAL_COPY_NAMES.get(name, name) if copy.value in graph.local_slices else name
        size = format_size(graph.sizes[copy.value])
        return Row(name, live, None, f"{size} from {describe_value(graph, copy.value, names)}")
    groups = [action for action in actions if isinstance(action, Group)]
    seconds = candidate.costs.seconds
    slowest = max(groups, key=seconds.__getitem__).main
    what = describe(slowest)
    if slowest.name == "scan" and slowest in candidate.bodies:
        inside = sum(len(body.graph.ops) for body in candidate.bodies[slowest])
        what = describe(slowest, f"loop over {inside:,} ops, {iterations_of(slowest):,.0f} times")
    if (count := len({op for group in groups for op in group.ops})) > 1:
        what = f"{count:,} ops, with {what}"
    return Row("run", live, sum(map(seconds.__getitem__, groups)), what)


def _offloads_in_loops(candidate: Candidate) -> list[Request]:
    """One host block for each value that a loop offloads, whatever the number of iterations."""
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


def _host_block(op: Op, aval: object) -> Request:
    return Request.of(size_of(aval), _label(op, aval)._replace(fate="offloaded"), ON_HOST)


def _label(op: Op, aval: object | None) -> Label:
    scopes: list[str] = []
    places: list[tuple[str, int, str]] = []
    for equation in reversed(op.origins):
        scopes += [_jax.name_stack(equation), _jax.called_name(equation)]
        places += _jax.places(equation.source_info.traceback)
    scope, shape = "/".join(scopes), "" if aval is None else _jax.shape_text(aval)
    return Label(op.name, shape, plain_scope(scope), stack_of(places), role_of(scope))
