"""What the recorder knows of a fitted step, beside what its executable says."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .. import _jax
from .._report import Buffer, Label, Program, Request
from .assignment import describe

PLANNING = Program(
    "planning", Label("fit's trials of kernels", role="workspace"), purpose="preparation"
)

_plans = itertools.count()


class Row(NamedTuple):
    """A row of a plan's schedule: a run of operations, or one copy."""

    action: str
    live_bytes: int
    seconds: float | None
    what: str


@dataclass(frozen=True)
class StepFacts:
    """What the planner tells the recorder about one plan."""

    totals: Mapping[str, float]
    rows: Sequence[Row]
    fates: Mapping[str, int] = field(default_factory=dict)
    """The bytes that are kept, recomputed, offloaded and so on."""
    host_blocks: Sequence[Request] = ()
    wait_period: int = 0
    """Waits for copies are timed in one of so many steps. 0 if the plan has no copies."""
    savings: Sequence[tuple[str, str, int]] = ()
    """As the plan prints them: what is done to some values, their line, and their bytes."""
    jit_requests: Iterable[Request] = ()
    """The blocks that the step would take under `jax.jit`."""


class LazyRequests:
    """The blocks that an executable would take, or none if it can't be read.

    Reading an executable takes about a tenth as long as compiling it, so that waits until a
    recording needs the blocks, or the plan cache pickles them.
    """

    def __init__(self, launcher: _jax.Launcher) -> None:
        self._launcher = launcher

    def __iter__(self) -> Iterator[Request]:
        return iter(describe(self._launcher).requests)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


_facts: WeakKeyDictionary[_jax.Launcher, StepFacts] = WeakKeyDictionary()
_programs: WeakKeyDictionary[_jax.Launcher, Program] = WeakKeyDictionary()


def note_fitted(launcher: _jax.Launcher, facts: StepFacts) -> None:
    _facts[launcher] = facts


def program_of(launcher: _jax.Launcher) -> Program:
    if launcher not in _programs:
        program, facts = describe(launcher), _facts.get(launcher)
        _programs[launcher] = _as_step(program, facts) if facts else program
    return _programs[launcher]


def _as_step(program: Program, facts: StepFacts) -> Program:
    def with_fate(buffer: Buffer) -> Buffer:
        is_planned = facts.fates and buffer.label.role != "workspace"
        fate = buffer.label.fate or ("kept" if is_planned else "")
        return buffer._replace(label=buffer.label._replace(fate=fate))

    requests = []
    for request in program.requests:
        requests.append(request._replace(buffers=tuple(map(with_fate, request.buffers))))
    about = {"plan": next(_plans), "rows": facts.rows, "fates": facts.fates, **facts.totals}
    return replace(
        program,
        requests=(*requests, *facts.host_blocks),
        purpose="step",
        facts=about | {"wait_period": facts.wait_period, "savings": facts.savings},
        jit_requests=tuple(facts.jit_requests),
    )
