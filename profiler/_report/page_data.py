"""What the page's charts are drawn from: every block, packed as `static/data.js` reads it."""

import base64
import json
import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from .analysis import Analysis, Tier
from .format import ON_HOST, Kind, Label, Request
from .steps import Steps
from .tags import Tag, fullest_position

_MOST_INSIDES = 8
_MOST_LEVELS = 4096
_MOST_MARKS = 20_000
# A longer run of addresses that no block ever had was never committed, and the map leaves it out.
_LONGEST_GAP = 2 << 20


def pack(
    analysis: Analysis | None,
    steps: Steps | None,
    refused: Sequence[Tag],
    series: Mapping[str, Any],
) -> str:
    """Base 64 of a zlib stream: the length of some JSON, that JSON, and then its columns."""
    columns = _block_columns(analysis) if analysis else {}
    columns |= _step_columns(steps) if steps else {}
    head = {**series, **(_describe(analysis, refused) if analysis else {})}
    head["columns"] = [(name, column.dtype.name, len(column)) for name, column in columns.items()]
    text = json.dumps(head, separators=(",", ":"), default=lambda x: x.tolist()).encode()
    parts = [len(text).to_bytes(4, "little"), text, *(c.tobytes() for c in columns.values())]
    return base64.b64encode(zlib.compress(b"".join(parts), 4)).decode()


def _block_columns(analysis: Analysis) -> dict[str, np.ndarray]:
    """One entry for each block or moment. Rising numbers are stored as differences, to compress."""
    blocks = analysis.blocks
    tiers, addresses = np.zeros((2, len(blocks.born)), np.int64)
    for number, tier in enumerate(analysis.tiers):
        in_tier = blocks.events["tier"] == tier.number
        tiers[in_tier] = number
        addresses[in_tier] = _closed_up(
            blocks.events["address"][in_tier], blocks.events["size"][in_tier]
        )
    return {
        "microseconds": np.diff((blocks.times - analysis.start) // 1000, prepend=0).astype("<f4"),
        "born": np.diff(blocks.born, prepend=0).astype("<u4"),
        "life": (blocks.died - blocks.born).astype("<u4"),
        "tier": tiers.astype("<u2"),
        "tag": analysis.tag_numbers.astype("<u4"),
        "size": blocks.events["size"].astype("<f8"),
        "address": addresses.astype("<f8"),
    }


def _step_columns(steps: Steps) -> dict[str, np.ndarray]:
    columns = {"stepNumber": steps.numbers, "stepFirst": steps.firsts, "stepLast": steps.lasts}
    return {name: np.diff(values, prepend=0).astype("<f8") for name, values in columns.items()}


def _closed_up(addresses: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The addresses from zero, without the long ranges that no block ever had."""
    order = np.argsort(addresses)
    starts = addresses[order]
    gaps = starts - np.append(starts[:1], np.maximum.accumulate(starts + sizes[order])[:-1])
    closed = np.empty_like(addresses)
    closed[order] = starts - starts[:1] - np.cumsum(gaps * (gaps > _LONGEST_GAP))
    return closed


def _describe(analysis: Analysis, refused: Sequence[Tag]) -> dict[str, Any]:
    names, blocks = _Names(analysis), analysis.blocks
    tags = []
    for tag in analysis.tags:
        tags.append([(names.label(label), *place) for label, *place in tag.parts])
    insides = [
        _inside(analysis, names, tag, request)
        for request, tag in _largest([*analysis.tags, *refused])
    ]
    waits = analysis.waits[-_MOST_MARKS:]
    peak = analysis.peak
    return {
        "tiers": [_tier(analysis, tier) for tier in analysis.tiers],
        "peak": peak and (analysis.tiers.index(peak.tier), peak.number),
        "gaps": blocks.moment_at(np.array(analysis.recorded.gaps, np.int64) - 1),
        "waits": (np.searchsorted(blocks.times, waits["time"]) - 1, waits["size"] / 1e9),
        "tags": tags,
        "isTrial": [tag.site.program.purpose == "preparation" for tag in analysis.tags],
        "insides": insides,
        **names.tables,
    }


def _tier(analysis: Analysis, tier: Tier) -> dict[str, Any]:
    def levels(kind: Kind) -> tuple[Any, Any]:
        places, values = analysis.levels(kind, tier.number)
        starts = np.arange(0, len(places), max(1, len(places) // _MOST_LEVELS))
        highest = np.maximum.reduceat(values, starts) if len(starts) else values
        return analysis.blocks.moment_at(places[starts]), highest

    kinds = {"limit": Kind.LIMIT, "reserved": Kind.RESERVED, "outside": Kind.IN_USE}
    described = {name: levels(kind) for name, kind in kinds.items()}
    refusals = analysis.levels(Kind.REFUSE, tier.number)[0][-_MOST_MARKS:]
    return {"name": tier.name, "refusals": analysis.blocks.moment_at(refusals), **described}


def _largest(tags: Sequence[Tag]) -> list[tuple[Request, Tag]]:
    """The largest of XLA's blocks of temporaries, each with one tag that it occurs under."""
    by_program = {
        id(tag.request): (tag.request, tag)
        for tag in tags
        if tag.request and len(tag.request.buffers) > 1 and tag.request.result != ON_HOST
    }
    return sorted(by_program.values(), key=lambda pair: -pair[0].size)[:_MOST_INSIDES]


def _inside(analysis: Analysis, names: "_Names", tag: Tag, request: Request) -> dict[str, Any]:
    """One entry of "Inside XLA's block"."""
    program = tag.site.program
    row = ""
    if program.facts and program.purpose == "stage":
        row = f", row {program.facts['row'] + 1} of its plan"
    # Arguments and constants come first in the schedule, and nothing happens at them.
    start = min(buffer.first for buffer in request.buffers)
    buffers = [b._replace(first=b.first - start, end=b.end - start) for b in request.buffers]
    buffers.sort(key=lambda buffer: buffer.first)
    return {
        "name": f"{program.name} at {analysis.line(tag.site.stack)}{row}",
        "size": request.size,
        "fullest": fullest_position(request.buffers) - start,
        "buffers": [(names.label(tag.complete(label)), *place) for label, *place in buffers],
    }


class _Names:
    """Numbers labels, stacks and frames, so that each is in the page once."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self.tables: dict[str, list[Any]] = {"labels": [], "stacks": [], "frames": []}
        self._numbers: dict[tuple[str, Hashable], int] = {}

    def label(self, label: Label) -> int:
        if (number := self._numbers.get(("labels", label))) is not None:
            return number
        frames = []
        for frame in label.stack:
            place = self._analysis.line((frame,))
            row = place, frame.function, frame.text, frame.is_own
            frames.append(self._add("frames", frame, row))
        stack = self._add("stacks", label.stack, frames)
        return self._add("labels", label, (*label[:3], stack, *label[4:]))

    def _add(self, table: str, key: Hashable, row: Any) -> int:
        rows = self.tables[table]
        number = self._numbers.setdefault((table, key), len(rows))
        if number == len(rows):
            rows.append(row)
        return number
