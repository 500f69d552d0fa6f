"""Labels the blocks of a fitted step from its plan, which knows more than its executables do."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import jax

from .. import _jax
from .._ir import LOOPS, OP_SCOPE, Copy, Graph, Move, Op, Stage, Value, duration, tensors_of
from ..plan._layout import Layout
from ..plan._summary import Row, rows_of
from ..report._format import COPIED_IN, Buffer, Fate, Label, Program, Request, line_of
from ..report._scopes import plain_scope, role_of
from ._assignment import describe
from ._sources import stack_of
from ._state import argument_role, pair_state

PLANNING = Program(
    "planning", Label("fit's trials of stages", role="workspace"), purpose="preparation"
)

_OP_NUMBER = re.compile(rf"{OP_SCOPE}(\d+)")
_SECONDS_TO_TIME_WAIT = 2e-5
_SHARE_FOR_WAITS = 0.005
_plans = itertools.count()


@dataclass(frozen=True)
class StepFacts:
    budget_bytes: int
    jit_bytes: int
    offloaded_bytes: int
    recomputed_ops: int


class StepPrograms(NamedTuple):
    step: Program
    actions: tuple[Program, ...]
    takes_blocks: tuple[bool, ...] = (True,)
    """For each action."""
    wait_period: int = 0
    """Its waits for copies are timed in one step of so many. It has none if this is 0."""


class StepLabeller:
    def __init__(self, name: str, graph: Graph, argument_names: Sequence[str]) -> None:
        self._name, self._graph, self._plan = name, graph, next(_plans)
        self._makers = {value: op for op in graph.ops for value in op.outputs}
        self._op_labels: dict[Op, Label] = {}
        self._differentiates = any(self._of_op(op).role == "gradient" for op in graph.ops)
        # An argument that is overwritten in parts is itself given back.
        taken = {place: graph.overwrites.get(v, v) for place, v in enumerate(graph.returned)}
        pairs = pair_state(
            [self._shape(value) for value in graph.arguments],
            [self._shape(value) for value in graph.returned],
            {place: old for place, old in taken.items() if old < len(graph.arguments)},
            self._differentiates,
        )
        self._state = {graph.returned[new]: argument_names[old] for new, old in pairs.items()}
        arrays = {value: part.array for value, part in graph.parts.items()}
        self._state |= {v: self._state[a] for v, a in arrays.items() if a in self._state}
        paired = set(pairs.values())
        self._arguments = tuple(
            Label(
                "argument",
                self._shape(value),
                role=argument_role(value in paired, self._differentiates),
                name=argument_names[value],
            )
            for value in graph.arguments
        )

    def whole(self, facts: StepFacts, compiled: jax.stages.Compiled, peak: int) -> StepPrograms:
        launcher = _jax.launcher_of(compiled)
        program = describe(launcher)
        results = dict(enumerate(self._graph.results, _jax.token_count(launcher)))

        def named(request: Request) -> Request:
            if request.result not in results:
                return request
            name = self._state.get(results[request.result], "")
            return Request.of(
                request.size, request.buffers[0].label._replace(name=name), request.result
            )

        row = Row("run", peak, None, "the whole step, as one executable")
        action = self._action(0, tuple(map(named, program.requests)), program.other)
        return StepPrograms(self._step(facts, [row], (), {}), (action,))

    def staged(
        self,
        facts: StepFacts,
        layout: Layout,
        executables: Sequence[jax.stages.Compiled | None],
        lower_offsets: Mapping[Value, int],
        lower_bytes: int,
        on_gpu: bool,
    ) -> StepPrograms:
        graph, fates, has_run, actions = self._graph, _fates(layout), set[Op](), []
        for position, action in enumerate(layout.schedule):
            written = [self._of_value(v)._replace(fate=fates[position, v]) for v in action.writes]
            if isinstance(action, Stage) and (compiled := executables[position]):
                requests = self._requests(action, _jax.launcher_of(compiled), written, has_run)
                actions.append(self._action(position, requests, self._of_op(action.ops[-1])))
                has_run.update(action.ops)
            else:
                actions.append(self._action(position, (), next(iter(written), COPIED_IN)))

        def below(value: Value) -> Label:
            return self._of_value(value)._replace(fate="offloaded")

        passing = tuple(Buffer(below(v), at, graph.sizes[v]) for v, at in lower_offsets.items())
        lower = [Request(lower_bytes, passing)] * bool(passing)
        lower += [Request.of(graph.sizes[v], below(v)) for v in graph.state_below.values()]
        totals: dict[str, int] = {}
        for (_, value), fate in fates.items():
            totals[fate] = totals.get(fate, 0) + graph.new_bytes[value]
        step = self._step(
            facts, rows_of(layout, layout.costs, self._describe), tuple(lower), totals
        )
        takes_blocks = tuple(compiled is not None for compiled in executables)
        return StepPrograms(step, tuple(actions), takes_blocks, _wait_period(layout, on_gpu))

    def _step(
        self,
        facts: StepFacts,
        rows: Sequence[Row],
        lower: tuple[Request, ...],
        totals: Mapping[str, int],
    ) -> Program:
        about: dict[str, Any] = {"plan": self._plan, "rows": rows, "fates": totals, **asdict(facts)}
        return Program(self._name, COPIED_IN, lower, self._arguments, 1, "step", about)

    def _action(self, position: int, requests: tuple[Request, ...], other: Label) -> Program:
        facts = {"plan": self._plan, "row": position}
        return Program(self._name, other, requests, purpose="stage", facts=facts)

    def _requests(
        self, stage: Stage, launcher: _jax.Launcher, written: Sequence[Label], has_run: set[Op]
    ) -> tuple[Request, ...]:
        """Stages share executables, so XLA's lines may be another stage's. Its numbers hold."""
        program, tokens = describe(launcher), _jax.token_count(launcher)

        def own(label: Label) -> Label:
            found = _OP_NUMBER.search(label.scope)
            op = stage.ops[min(int(found[1]), len(stage.ops) - 1) if found else -1]
            ours = self._of_op(op)
            if op.name in LOOPS:
                ours = ours._replace(stack=ours.stack + label.stack[-1:])
            role = label.role if label.role == "workspace" else ours.role
            fate: Fate = "recomputed" if op in has_run and role != "workspace" else ""
            return ours._replace(op=label.op, shape=label.shape, role=role, fate=fate)

        def relabelled(request: Request) -> Request:
            if request.result < tokens:
                buffers = (buffer._replace(label=own(buffer.label)) for buffer in request.buffers)
                return request._replace(buffers=tuple(buffers))
            label, inner = written[request.result - tokens], request.buffers[0].label
            if label.op in LOOPS:
                label = label._replace(op=inner.op, stack=label.stack + inner.stack[-1:])
            return Request.of(request.size, label, request.result)

        return tuple(map(relabelled, program.requests))

    def _of_value(self, value: Value) -> Label:
        if value < len(self._arguments):
            return self._arguments[value]
        if value in self._graph.fetched_parts:
            return self._arguments[self._graph.parts[value].array]._replace(
                shape=self._shape(value)
            )
        maker = self._makers.get(value)
        label = self._of_op(maker) if maker else Label("closed-over array")
        if value in self._state and label.role != "gradient":
            label = label._replace(role="state")
        elif label.role == "other" and not self._differentiates:
            label = label._replace(role="activation")
        return label._replace(shape=self._shape(value), name=self._state.get(value, ""))

    def _of_op(self, op: Op) -> Label:
        if op not in self._op_labels:
            equations = op.origins[::-1]
            names = [
                name
                for equation in equations
                for name in (_jax.name_stack(equation), _jax.called_name(equation))
            ]
            places = (p for e in equations for p in _jax.places(e.source_info.traceback))
            scope = "/".join(names)
            self._op_labels[op] = Label(
                op.name, "", plain_scope(scope), stack_of(places), role_of(scope)
            )
        return self._op_labels[op]

    def _describe(self, op: Op) -> str:
        label = self._of_op(op)
        frame, gradient = line_of(label.stack), "gradient " * (label.role == "gradient")
        return f"{gradient}{label.op}" + (f" at {frame.file}:{frame.line}" if frame else "")

    def _shape(self, value: Value) -> str:
        return _jax.shape_text(self._graph.avals[value])


def _wait_period(layout: Layout, on_gpu: bool) -> int:
    fences = (Move.RELEASE, Move.AWAIT)
    count = sum(isinstance(action, Copy) and action.move in fences for action in layout.schedule)
    seconds = duration(layout.graph, layout.schedule, layout.costs) or 1
    cost = count * _SECONDS_TO_TIME_WAIT if on_gpu else 0
    return count and max(1, math.ceil(cost / (_SHARE_FOR_WAITS * seconds)))


def _fates(layout: Layout) -> dict[tuple[int, Value], Fate]:
    """Of each writing of a value, by its position."""
    schedule, tensors = layout.schedule, tensors_of(layout.graph, layout.schedule)
    remade = {id(tensor.earlier) for tensor in tensors}
    offloaded, firsts = set(layout.offloaded), dict[Op, int]()
    makers = {value: op for op in layout.graph.ops for value in op.outputs}
    for position, action in enumerate(schedule):
        for op in () if isinstance(action, Copy) else action.ops:
            firsts.setdefault(op, position)

    fates: dict[tuple[int, Value], Fate] = {}
    for tensor in tensors:
        key, action = (tensor.first, tensor.value), schedule[tensor.first]
        if isinstance(action, Copy) and action.move is Move.PREFETCH:
            fates[key] = "kept" if tensor.value in layout.graph.local_parts else "prefetched"
        elif firsts[makers[tensor.value]] < tensor.first:
            fates[key] = "recomputed"
        elif tensor.value in offloaded:
            fates[key] = "offloaded"
        else:
            fates[key] = "dropped" if id(tensor) in remade else "kept"
    return fates
