"""A fitted step's plan: what it saves and how, and the waits for copies that were measured."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .analysis import Analysis, holdings_of
from .blocks import sites_of
from .format import ON_HOST, Kind, Program, Request, Site
from .schema import is_amount, matches
from .steps import Steps
from .tables import Group, by_line
from .tags import Tag

_CHANGES = ("jit_bytes", "peak_bytes", "slowdown", "recomputed_ops", "offloaded_bytes")


class PlanRow(NamedTuple):
    action: str
    live_bytes: int
    seconds: float | None
    what: str
    waited: float
    """The seconds that it waited for a copy, averaged over the timed steps."""


class Saving(NamedTuple):
    """Values that the device no longer holds whole until their last use."""

    how: str
    """Such as `tiled`."""
    where: str
    """Their line and their operation, separated by two spaces."""
    size: int


class LineChange(NamedTuple):
    """What one line holds while the step runs, under `jax.jit` and under the plan."""

    before: Group
    after: Group
    how: list[str]

    @property
    def name(self) -> str:
        return self.before.name

    @property
    def saved_bytes(self) -> int:
        return self.before.size - self.after.size


@dataclass(frozen=True)
class RecordedPlan:
    name: str
    jit_bytes: int
    peak_bytes: int | None
    """None in a recording of format 1."""
    rows: list[PlanRow]
    fates: dict[str, int]
    """The bytes that the plan keeps, recomputes, offloads and so on."""
    timed_steps: int
    savings: list[Saving] | None
    """None in a recording from before these were kept."""
    changes: list[LineChange]
    """They add up to `saved_bytes`. Empty in a recording from before these were kept."""

    @property
    def waited(self) -> float:
        return sum(row.waited for row in self.rows)

    @property
    def saved_bytes(self) -> int:
        return 0 if self.peak_bytes is None else max(0, self.jit_bytes - self.peak_bytes)

    @property
    def bytes_by_method(self) -> dict[str, int]:
        """How much the plan tiles, recomputes and so on. Largest first."""
        totals = Counter[str]()
        if self.savings is None:
            totals.update({how: self.fates.get(how, 0) for how in ("recomputed", "offloaded")})
        for saving in self.savings or ():
            totals[saving.how] += saving.size
        return dict((+totals).most_common())


class ChangedProgram(NamedTuple):
    name: str
    line: str
    """The line of its first call."""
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
    ended = analysis.recorded.of_kind(Kind.CALL)
    found: dict[Program, ChangedProgram] = {}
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
    """None unless the run's step is a fitted one."""
    if not steps or not (facts := steps.site.program.facts):
        return None
    waited, timed_steps = _mean_waits(analysis, facts)
    rows = [PlanRow._make([*row, mean]) for row, mean in zip(facts["rows"], waited, strict=True)]
    fates = Counter(facts["fates"]) + Counter(recomputed=_recomputed_in_stages(analysis, facts))
    peak_bytes = facts["peak_bytes"] if matches(facts, {"peak_bytes": is_amount}) else None
    savings, changes = None, []
    if matches(facts, {"savings": [(str, str, is_amount)]}):
        savings = list(map(Saving._make, facts["savings"]))
    if peak_bytes is not None and steps.site.program.jit_requests:
        changes = _line_changes(analysis, steps.site, savings or [])
    name, jit_bytes = steps.site.program.name, facts["jit_bytes"]
    return RecordedPlan(name, jit_bytes, peak_bytes, rows, fates, timed_steps, savings, changes)


def _line_changes(analysis: Analysis, site: Site, savings: list[Saving]) -> list[LineChange]:
    """The lines that hold more or less than under `jax.jit`, with the largest change first."""
    program, methods = site.program, defaultdict[str, list[str]](list)
    assert program.facts
    for saving in savings:
        methods[saving.where.partition("  ")[0]].append(saving.how)
    before = _held_by_line(analysis, site, program.jit_requests)
    after = _held_by_line(analysis, site, program.requests)
    changes = []
    for name, group in (before | after).items():
        empty = group._replace(size=0, holdings=[])
        line = f"{group.frame.file}:{group.frame.line} {group.layer}".strip() if group.frame else ""
        how = list(dict.fromkeys(methods[line]))
        changes.append(LineChange(before.get(name, empty), after.get(name, empty), how))

    # The two totals also count the arguments on the device, and scratch that XLA doesn't report.
    rest_before = program.facts["jit_bytes"] - sum(group.size for group in before.values())
    rest_after = program.facts["peak_bytes"] - sum(group.size for group in after.values())
    streams = ["streamed"] if any(saving.how == "streamed" for saving in savings) else []
    rest = Group("arguments and scratch", max(0, rest_before), [])
    changes.append(LineChange(rest, rest._replace(size=max(0, rest_after)), streams))
    changes.sort(key=lambda change: -abs(change.saved_bytes))
    return [change for change in changes if change.saved_bytes]


def _held_by_line(analysis: Analysis, site: Site, requests: Sequence[Request]) -> dict[str, Group]:
    on_device = [request for request in requests if request.result != ON_HOST]
    tags = [Tag(site, request) for request in on_device]
    sizes = np.array([request.size for request in on_device], np.int64)
    holdings = holdings_of(tags, np.arange(len(tags)), sizes)
    return {group.name: group for group in by_line(analysis, holdings)}


def _mean_waits(analysis: Analysis, facts: dict[str, Any]) -> tuple[list[float], int]:
    """The seconds that each row waited in the mean step, and how many steps were timed."""
    waits, waited, timed = analysis.recorded.of_kind(Kind.WAIT), np.zeros(len(facts["rows"])), 0
    sites = sites_of(waits, analysis.recorded.of_kind(Kind.CALL))
    for site in np.unique(sites).tolist():
        at_site = analysis.recorded.site(site).program.facts or {}
        if at_site.get("plan") != facts["plan"]:
            continue
        nanoseconds = waits["size"][sites == site]
        # A wait inside a loop has no row, and so gets the last, which stands for all of those.
        rows = waits["block"][sites == site] - 1
        if "row" in at_site:
            # In format 1, each row has a site.
            rows[:] = at_site["row"]
        else:
            timed += int((nanoseconds == 0).sum())
        is_sound = (rows < len(waited)) & (len(waited) > 0)
        np.add.at(waited, rows[is_sound], nanoseconds[is_sound] / 1e9)
    return (waited / max(1, timed)).tolist(), timed


def _recomputed_in_stages(analysis: Analysis, facts: dict[str, Any]) -> int:
    """The recomputed bytes that format 1 counts only among the temporaries of a stage."""
    size = 0
    for program in {site.program for site in analysis.recorded.sites.values()}:
        if program.purpose != "stage" or (program.facts or {}).get("plan") != facts["plan"]:
            continue
        for request in program.requests:
            if request.result < 0:
                size += sum(b.size for b in request.buffers if b.label.fate == "recomputed")
    return size
