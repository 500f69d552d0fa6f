"""The plan of a run's fitted step, with the waits for copies that were measured in it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .analysis import Analysis
from .blocks import sites_of
from .format import Kind, Program
from .schema import is_amount, matches
from .steps import Steps

_CHANGES = ("jit_bytes", "peak_bytes", "slowdown", "recomputed_ops", "offloaded_bytes")


class PlanRow(NamedTuple):
    action: str
    live_bytes: int
    seconds: float | None
    what: str
    waited: float
    """Seconds, in the mean step."""


@dataclass(frozen=True)
class RecordedPlan:
    rows: list[PlanRow]
    fates: dict[str, int]
    """The bytes of the values that the plan manages, by their fates."""
    timed_steps: int

    @property
    def waited(self) -> float:
        return sum(row.waited for row in self.rows)


class ChangedProgram(NamedTuple):
    name: str
    line: str
    """Of its first call."""
    calls: int
    jit_bytes: int
    peak_bytes: int
    slowdown: float
    """Its predicted time, over `jax.jit`'s."""
    recomputed_ops: int
    offloaded_bytes: int

    @property
    def saved_bytes(self) -> int:
        return max(0, self.jit_bytes - self.peak_bytes)


def changed_programs(analysis: Analysis) -> list[ChangedProgram]:
    """One for each plan that changes its program, with those that save the most first."""
    ended, found = analysis.recorded.of_kind(Kind.CALL), dict[Program, ChangedProgram]()
    for number, site in analysis.recorded.sites.items():
        program, facts = site.program, site.program.facts or {}
        if matches(facts, dict.fromkeys(_CHANGES, is_amount)):
            # Each site counts its own calls, also those that a long recording lacks.
            calls = int(ended["block"][ended["site"] == number].max(initial=0))
            figures = (facts[name] for name in _CHANGES)
            first = ChangedProgram(program.name, analysis.line(site.stack), 0, *figures)
            before = found.get(program, first)
            found[program] = before._replace(calls=before.calls + calls)
    return sorted(found.values(), key=lambda changed: -changed.saved_bytes)


def plan_of(analysis: Analysis, steps: Steps | None) -> RecordedPlan | None:
    if not steps or not (facts := steps.site.program.facts):
        return None

    def facts_at(site: int) -> dict[str, Any]:
        own = analysis.recorded.site(site).program.facts or {}
        return own if own.get("plan") == facts["plan"] else {}

    waits, waited, timed = analysis.recorded.of_kind(Kind.WAIT), np.zeros(len(facts["rows"])), 0
    sites = sites_of(waits, analysis.recorded.of_kind(Kind.CALL))
    for site in np.unique(sites).tolist():
        if not (own := facts_at(site)):
            continue
        sizes, numbers = waits["size"][sites == site], waits["block"][sites == site] - 1
        # In format 1 each row has a site. A wait without a row is the last one's, in a loop.
        numbers[:] = own.get("row", numbers)
        is_sound = (numbers < len(waited)) & (len(waited) > 0)
        np.add.at(waited, numbers[is_sound], sizes[is_sound] / 1e9)
        timed += 0 if "row" in own else int((sizes == 0).sum())
    means = (waited / max(1, timed)).tolist()
    rows = [PlanRow._make([*row, mean]) for row, mean in zip(facts["rows"], means, strict=True)]
    # In format 1, what is recomputed often lives only inside the stage that needs it.
    stages = {site.program for n, site in analysis.recorded.sites.items() if "row" in facts_at(n)}
    inside = (b for stage in stages for r in stage.requests if r.result < 0 for b in r.buffers)
    remade = sum(buffer.size for buffer in inside if buffer.label.fate == "recomputed")
    return RecordedPlan(rows, Counter(facts["fates"]) + Counter(recomputed=remade), timed)
