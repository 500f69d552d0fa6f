"""From events to blocks with lifetimes.

A moment is the state after one allocation or free. A block is live from the moment `born` to just
before `died`, which is past the last moment if it was never freed.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .format import Kind

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Blocks:
    events: NDArray[np.void]
    """The first event of each block, in order of allocation."""
    born: Numbers
    died: Numbers
    times: Numbers
    """The time of each moment, in nanoseconds."""
    places: Numbers
    """The index of each moment among all the events."""

    def live_bytes(self, tier: int) -> Numbers:
        changes, within = np.zeros(len(self.times) + 1, np.int64), self.events["tier"] == tier
        changes[self.born[within]] = self.events["size"][within]
        changes[self.died[within]] = -self.events["size"][within]
        return np.cumsum(changes[:-1])

    def live_at(self, tier: int, moment: int) -> Numbers:
        is_live = (self.born <= moment) & (moment < self.died)
        return np.flatnonzero(is_live & (self.events["tier"] == tier))

    def moment_at(self, places: Any) -> Any:
        """The last moment up to each of these event indices, or -1."""
        return np.searchsorted(self.places, places, "right") - 1

    def find(self, numbers: Numbers) -> Numbers:
        """The index of each block with one of these numbers, or -1."""
        return lookup(self.events["block"], numbers)


def blocks_of(events: NDArray[np.void]) -> Blocks:
    kinds = events["kind"]
    starts = np.flatnonzero(kinds == Kind.SEGMENT)
    segment = np.cumsum(kinds == Kind.SEGMENT) - 1
    shown = np.flatnonzero((kinds == Kind.ALLOCATE) | (kinds == Kind.CARRY))
    numbers, first, inverse = np.unique(events["block"][shown], True, True)
    births = shown[first]

    # A block that is neither freed nor carried over was freed in a segment that was deleted.
    last_segment = np.zeros(len(numbers), np.int64)
    np.maximum.at(last_segment, inverse, segment[shown])
    deaths = np.append(starts, len(events))[last_segment + 1]
    frees = np.flatnonzero(kinds == Kind.FREE)
    freed = lookup(numbers, events["block"][frees])
    deaths[freed[freed >= 0]] = frees[freed >= 0]
    deaths = np.maximum(deaths, births)

    dying = np.flatnonzero(deaths < len(events))
    places = np.concatenate([births, deaths[dying]])
    order = np.argsort(places, kind="stable")
    moments = np.empty(len(order), np.int64)
    moments[order] = np.arange(len(order))
    born, died = moments[: len(births)], np.full(len(births), len(order))
    died[dying] = moments[len(births) :]

    times = np.maximum.accumulate(np.maximum(events["time"][places[order]], events["time"][:1]))
    by_birth = np.argsort(born)
    return Blocks(events[births[by_birth]], born[by_birth], died[by_birth], times, places[order])


def lookup(keys: NDArray[Any], wanted: NDArray[Any]) -> Numbers:
    """The index of the last key that equals each of these, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    order = np.argsort(keys, kind="stable")
    found = order[np.searchsorted(keys, wanted, "right", order) - 1]
    return np.where(keys[found] == wanted, found, -1)


def sites_of(events: NDArray[Any], calls: NDArray[Any]) -> NDArray[Any]:
    """Each event's site. The event that ends its call overrides it, since only then is it certain
    which executable ran."""
    ended = lookup(calls["call"], events["call"])
    return np.where(ended < 0, events["site"], np.pad(calls["site"], (0, 1))[ended])


def groups(*columns: NDArray[Any]) -> tuple[Numbers, Numbers, Numbers]:
    """Groups equal rows. Returns each row's group, each row's rank within its group, and each
    group's first row."""
    order = np.lexsort(columns)
    is_first = np.zeros(len(order), bool)
    is_first[:1] = True
    for column in columns:
        ordered = column[order]
        is_first[1:] |= ordered[1:] != ordered[:-1]
    numbers, ranks = np.empty((2, len(order)), np.int64)
    numbers[order] = np.cumsum(is_first) - 1
    ranks[order] = np.arange(len(order)) - np.flatnonzero(is_first)[numbers[order]]
    return numbers, ranks, order[is_first]
