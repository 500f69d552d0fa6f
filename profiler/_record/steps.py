"""What the recorder knows of a fitted step, beside what its executable says."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from .. import _jax
from .._report import Buffer, Label, Program, Request
from .assignment import describe

PLANNING = Program(
    "planning", Label("fit's trials of kernels", role="workspace"), purpose="preparation"
)

_plans = itertools.count()


class Row(NamedTuple):
    action: str
    live_bytes: int
    seconds: float | None
    what: str


@dataclass(frozen=True)
class StepFacts:
    totals: Mapping[str, float]
    rows: Sequence[Row]
    fates: Mapping[str, int] = field(default_factory=dict)
    host_blocks: Sequence[Request] = ()
    wait_period: int = 0
    """Its waits for copies are timed in one step of so many. It has none if this is 0."""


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

    requests = (
        own._replace(buffers=tuple(map(with_fate, own.buffers))) for own in program.requests
    )
    about = {"plan": next(_plans), "rows": facts.rows, "fates": facts.fates, **facts.totals}
    return replace(
        program,
        requests=(*requests, *facts.host_blocks),
        purpose="step",
        facts=about | {"wait_period": facts.wait_period},
    )
