"""Finds a run's steps, and the lines whose memory grows from one to the next."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from .analysis import Analysis
from .blocks import Blocks, Numbers
from .format import Frame, Kind, Site, Stack, line_of

_MOST_SAMPLES = 200
_LEAST_STEPS = 3


class Steps(NamedTuple):
    site: Site
    """Where the last step was called."""
    numbers: Numbers
    """Each step's number, from 1. A long recording lacks some steps."""
    firsts: Numbers
    """The moment just before each step."""
    lasts: Numbers


class Growth(NamedTuple):
    stack: Stack
    what: str
    bytes_per_step: float
    levels: list[int]
    """The bytes that the line holds after some steps, spread over the run, and then at its end."""

    @property
    def source(self) -> str:
        frame = line_of(self.stack)
        return frame.text if frame else ""


def find_steps(analysis: Analysis) -> Steps | None:
    events = analysis.recorded.events
    places = np.flatnonzero(events["kind"] == Kind.CALL)
    if not (sites := _step_sites(analysis, events["site"][places].tolist())):
        return None
    places = places[np.isin(events["site"][places], sites)]
    calls, advances = events[places], np.zeros(len(places), np.int64)
    # Each shape has a site of its own, which counts its own calls.
    for number in np.unique(calls["site"]):
        at_site = calls["site"] == number
        advances[at_site] = np.diff(calls["block"][at_site], prepend=0)
    firsts = np.searchsorted(analysis.blocks.times, calls["address"]) - 1
    called = [analysis.recorded.site(number) for number in calls["site"].tolist()]
    # Under `fit_every_jit`, a short last batch may fit as it is, and so have no plan.
    last = next((site for site in reversed(called) if site.program.facts), called[-1])
    return Steps(last, np.cumsum(advances), firsts, analysis.blocks.moment_at(places))


def _step_sites(analysis: Analysis, calls: list[int]) -> list[int]:
    """Chooses the sites whose calls count as steps. They all call one function from one line.

    That is the largest fitted function, or else the function that is called repeatedly, has state,
    and takes the most memory.
    """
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
    """The lines whose memory grows, fastest first.

    A line grows if the least that it holds rises in each quarter of the run. That ignores the first
    step, caches that fill up, and what comes and goes with evaluation.
    """
    if not steps or len(steps.numbers) <= _LEAST_STEPS:
        return []
    blocks, count = analysis.blocks, len(steps.numbers)
    if count > _LEAST_STEPS + 1 and _last_was_refused(analysis, steps):
        # It made none of its results, so what the steps return would seem to have stopped growing.
        count -= 1
    sampled = np.unique(np.linspace(1, count - 1, _MOST_SAMPLES).astype(int))
    moments, numbers = steps.lasts[sampled], steps.numbers[sampled]

    labels = [tag.parts[0].label for tag in analysis.tags]
    lines: dict[Frame | None, int] = {}
    line_of_tag = np.zeros(len(labels), np.int64)
    may_leak, is_array = np.zeros((2, len(labels)), bool)
    for number, tag in enumerate(analysis.tags):
        line_of_tag[number] = lines.setdefault(line_of(labels[number].stack), len(lines))
        # On the CPU, XLA may free a call's temporaries some time after the call has ended.
        is_array[number] = tag.request is None or tag.request.result >= 0
        # A loop that loads a function's weights is no leak.
        may_leak[number] = is_array[number] and (not tag.argument or tag.argument.role == "input")
    line_of_block, sizes = line_of_tag[analysis.tag_numbers], blocks.events["size"]

    # Each block is live in the samples from `first` to just before `end`.
    first, end = np.searchsorted(moments, blocks.born), np.searchsorted(moments, blocks.died)

    def levels_by_line(counts: np.ndarray) -> Numbers:
        seen = np.flatnonzero((first < end) & counts)
        changes = np.zeros((len(lines), len(moments) + 1), np.int64)
        np.add.at(changes, (line_of_block[seen], first[seen]), sizes[seen])
        np.add.at(changes, (line_of_block[seen], end[seen]), -sizes[seen])
        return np.cumsum(changes[:, :-1], 1)

    are_arrays = is_array[analysis.tag_numbers]
    all_levels = levels_by_line(are_arrays)
    quarters = np.array_split(np.arange(len(moments)), min(4, len(moments)))
    found = []
    for line, suspect in enumerate(levels_by_line(may_leak[analysis.tag_numbers])):
        lows = [quarter[suspect[quarter].argmin()] for quarter in quarters]
        if not (np.diff(suspect[lows]) > 0).all():
            continue
        levels = all_levels[line]
        late = np.flatnonzero(are_arrays & (line_of_block == line) & (end == len(moments)))
        held = late[first[late] < len(moments)]
        if not len(held):
            continue
        label = labels[np.bincount(analysis.tag_numbers[held], sizes[held]).argmax()]
        rate = np.ptp(suspect[lows]) / max(1, np.ptp(numbers[lows]))
        at_end = _level_at_end(blocks, late, levels)
        found.append(Growth(label.stack, label.what, float(rate), [*levels.tolist(), at_end]))
    return sorted(found, key=lambda growth: -growth.bytes_per_step)


def _last_was_refused(analysis: Analysis, steps: Steps) -> bool:
    if analysis.last_refusal is None:
        return False
    return bool(
        steps.firsts[-1] <= analysis.blocks.moment_at(analysis.last_refusal) <= steps.lasts[-1]
    )


def _level_at_end(blocks: Blocks, late: Numbers, levels: Numbers) -> int:
    """What a growing line holds once the loop's last turn is over. `late` are those of its blocks
    that outlive the last step, or come after it.

    A recording doesn't show where that turn ends. The line may make temporaries before then, and a
    script that returns frees everything after. So this is the highest level that is no more than
    one gain above that after the last step, or else what is never freed, if that is more.
    """
    sizes = blocks.events["size"][late]
    freed = blocks.died[late] < len(blocks.times)
    order = np.argsort(np.concatenate([blocks.born[late], blocks.died[late][freed]]))
    course = np.cumsum(np.concatenate([sizes, -sizes[freed]])[order])
    plausible = course[course <= levels[-1] + np.diff(levels).max()]
    return int(max(plausible.max(initial=levels[-1]), course[-1]))
