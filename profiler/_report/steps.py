"""Finds a run's steps, and the lines whose memory grows from one to the next."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from .analysis import Analysis
from .blocks import Numbers, groups
from .format import Frame, Kind, Site, Stack, line_of

_MOST_SAMPLES = 200
_STRETCHES = 4
_LEAST_STEPS = 3


class Steps(NamedTuple):
    site: Site
    """Of the last."""
    numbers: Numbers
    """From 1. A long recording lacks some."""
    firsts: Numbers
    """The moment before each."""
    lasts: Numbers


class Growth(NamedTuple):
    stack: Stack
    what: str
    bytes_per_step: float
    levels: list[int]
    """After some steps, spread over the run."""


def find_steps(analysis: Analysis) -> Steps | None:
    events = analysis.recorded.events
    places = np.flatnonzero(events["kind"] == Kind.CALL)
    if not (sites := _step_sites(analysis, events["site"][places].tolist())):
        return None
    places = places[np.isin(events["site"][places], sites)]
    calls, advances = events[places], np.zeros(len(places), np.int64)
    # Each shape has a site of its own, which counts its own calls.
    for number in np.unique(calls["site"]):
        own = calls["site"] == number
        advances[own] = np.diff(calls["block"][own], prepend=0)
    firsts = np.searchsorted(analysis.blocks.times, calls["address"]) - 1
    called = [analysis.recorded.site(number) for number in calls["site"].tolist()]
    # Under `fit_every_jit`, a short last batch may fit as it is, and so have no plan.
    last = next((site for site in reversed(called) if site.program.facts), called[-1])
    return Steps(last, np.cumsum(advances), firsts, analysis.blocks.moment_at(places))


def _step_sites(analysis: Analysis, calls: list[int]) -> list[int]:
    """Those of one line: of the largest fitted step, or else of the function that is called over
    and over, has state, and takes the most memory."""
    taken = Counter[Site]()
    sizes = np.bincount(analysis.tag_numbers, analysis.blocks.events["size"], len(analysis.tags))
    for tag, size in zip(analysis.tags, sizes.tolist(), strict=True):
        taken[tag.site] += size
    counts, site = Counter(calls), analysis.recorded.site
    stateful = {n for n in counts if any(x.role == "state" for x in site(n).program.arguments)}
    # What ends before the first call with state is the run's set-up.
    start = next((at for at, number in enumerate(calls) if number in stateful), 0)
    lines, later = defaultdict(list), set(calls[start:])
    for number in counts:
        if site(number).program.purpose in ("call", "step"):
            lines[site(number).stack, site(number).program.name].append(number)

    def weight(numbers: list[int]) -> tuple[Any, ...]:
        return (
            max((site(number).program.facts or {}).get("jit_bytes", -1) for number in numbers),
            not later.isdisjoint(numbers),
            sum(map(counts.__getitem__, numbers)) >= _LEAST_STEPS,
            not stateful.isdisjoint(numbers),
            sum(taken[site(number)] for number in numbers),
        )

    return max(lines.values(), key=weight, default=[])


def find_growth(analysis: Analysis, steps: Steps | None) -> list[Growth]:
    """A line grows if the least that it holds rises in each stretch of the run. That passes over
    the first step, caches that fill up, and what comes and goes with evaluation."""
    if not steps or len(steps.numbers) <= _LEAST_STEPS:
        return []
    sampled = np.unique(np.linspace(1, len(steps.numbers) - 1, _MOST_SAMPLES).astype(int))
    moments, numbers, blocks = steps.lasts[sampled], steps.numbers[sampled], analysis.blocks
    first, end = np.searchsorted(moments, blocks.born), np.searchsorted(moments, blocks.died)
    # A loop that loads a function's weights is no leak.
    is_argument = np.array([tag.argument is not None for tag in analysis.tags], bool)
    seen = np.flatnonzero((first < end) & ~is_argument[analysis.tag_numbers])
    tags, _, firsts = groups(analysis.tag_numbers[seen])
    labels = [analysis.tags[n].parts[0].label for n in analysis.tag_numbers[seen[firsts]].tolist()]
    lines: dict[Frame | None, int] = {}
    of_tags = np.array([lines.setdefault(line_of(x.stack), len(lines)) for x in labels], np.int64)

    changes, sizes = np.zeros((len(lines), len(moments) + 1), np.int64), blocks.events["size"][seen]
    np.add.at(changes, (of_tags[tags], first[seen]), sizes)
    np.add.at(changes, (of_tags[tags], end[seen]), -sizes)
    at_end = np.bincount(tags, sizes * (end[seen] == len(moments)), len(labels))
    stretches = np.array_split(np.arange(len(moments)), min(_STRETCHES, len(moments)))
    found = []
    for line, levels in enumerate(np.cumsum(changes[:, :-1], 1)):
        lows = [stretch[levels[stretch].argmin()] for stretch in stretches]
        if (np.diff(levels[lows]) > 0).all():
            label = labels[np.where(of_tags == line, at_end, -1).argmax()]
            rate = np.ptp(levels[lows]) / max(1, np.ptp(numbers[lows]))
            found.append(Growth(label.stack, label.what, float(rate), levels.tolist()))
    return sorted(found, key=lambda growth: -growth.bytes_per_step)
