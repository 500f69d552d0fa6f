"""A recording in the JSON trace format that Perfetto opens."""

import json
from collections.abc import Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from .._sizes import format_size
from .analysis import Analysis
from .format import ROLES, Kind
from .ownership import check, replace, start_of

# Perfetto gives a row to each of the blocks that are live together.
_MOST_BLOCKS = 20_000
_CALLS = 1
_LEVELS = {Kind.RESERVED: "reserved", Kind.LIMIT: "limit", Kind.IN_USE: "outside the pool"}

_Event = dict[str, Any]


def check_trace(path: Path) -> None:
    """Raises if writing one there would replace a file of the user's."""
    if not _is_empty(path):
        check(path, _is_trace)


def write_trace(analysis: Analysis, path: Path) -> None:
    events = chain(_calls(analysis), _waits_and_refusals(analysis), _tiers(analysis))
    lines = (f",\n{json.dumps(event, separators=(',', ':'))}" for event in events)
    text = chain([_opening()], lines, ["\n]}\n"])
    if _is_empty(path):
        with path.open("w", encoding="ascii", newline="\n") as file:
            file.writelines(text)
    else:
        replace(path, text, _is_trace)


def _is_empty(path: Path) -> bool:
    """True of a pipe, and of a file that the shell has just made for a redirection."""
    return path.exists() and not path.stat().st_size


def _is_trace(path: Path) -> bool:
    return start_of(path, len(_opening())) == _opening().encode()


def _opening() -> str:
    return f'{{"traceEvents": [\n{json.dumps(_process(_CALLS, "Calls"))}'


def _process(number: int, name: str) -> _Event:
    return {"ph": "M", "pid": number, "name": "process_name", "args": {"name": name}}


def _microseconds(analysis: Analysis, times: Any) -> Any:
    return (np.maximum(times - analysis.start, 0) / 1e3).tolist()


def _calls(analysis: Analysis) -> Iterator[_Event]:
    @cache
    def name(number: int) -> str:
        program, stack, _ = analysis.recorded.site(number)
        if program.purpose == "stage" and program.facts:
            return f"row {program.facts['row'] + 1} of the plan"
        return f"{program.name or program.other.op} at {analysis.line(stack)}"

    calls = analysis.recorded.of_kind(Kind.CALL)
    # The event that ends a call has its start in `address`, and its thread in `size`.
    starts = _microseconds(analysis, calls["address"])
    lengths = (calls["time"] - calls["address"]) / 1e3
    columns = calls["site"].tolist(), calls["size"].tolist(), starts, lengths.tolist()
    for site, thread, start, length in zip(*columns, strict=True):
        yield {
            "ph": "X",
            "pid": _CALLS,
            "tid": thread,
            "name": name(site),
            "ts": start,
            "dur": length,
        }


def _waits_and_refusals(analysis: Analysis) -> Iterator[_Event]:
    for number, wait in enumerate(analysis.waits):
        start, end = _microseconds(analysis, wait["time"] + np.array([0, wait["size"]]))
        yield from _span(_CALLS, "waiting for a copy", f"wait {number}", start, end, {})
    for refusal in analysis.recorded.of_kind(Kind.REFUSE):
        name, time = f"refused {format_size(int(refusal['size']) % 2**64)}", refusal["time"]
        yield {
            "ph": "i",
            "s": "g",
            "pid": _CALLS,
            "name": name,
            "ts": _microseconds(analysis, time),
        }


def _tiers(analysis: Analysis) -> Iterator[_Event]:
    blocks, times = analysis.blocks, _microseconds(analysis, analysis.blocks.times)
    for process, tier in enumerate(analysis.tiers, _CALLS + 1):
        yield _process(process, tier.name)
        live = analysis.live[tier]
        changes = np.flatnonzero(np.diff(live, prepend=0))
        counters = {"live": (blocks.times[changes], live[changes])}
        for kind, name in _LEVELS.items():
            places, levels = analysis.levels(kind, tier.number)
            if levels.any():
                counters[name] = analysis.recorded.events["time"][places], levels
        for name, (when, levels) in counters.items():
            for time, level in zip(_microseconds(analysis, when), levels.tolist(), strict=True):
                yield {
                    "ph": "C",
                    "pid": process,
                    "name": name,
                    "ts": time,
                    "args": {"bytes": level},
                }

        in_tier = np.flatnonzero(blocks.events["tier"] == tier.number)
        largest_first = in_tier[np.argsort(-blocks.events["size"][in_tier], kind="stable")]
        for block in largest_first[:_MOST_BLOCKS].tolist():
            parts = analysis.tags[analysis.tag_numbers[block]].parts
            size = blocks.events["size"][block]
            label = max(parts, key=lambda part: part.size or 0).label
            what = f"XLA's temporaries, such as {label.what}" if len(parts) > 1 else label.what
            about = {"bytes": int(size), "line": analysis.line(label.stack), "what": what}
            about |= {"scope": label.scope, "fate": label.fate, "name": label.name}
            start, end = times[blocks.born[block]], times[min(blocks.died[block], len(times) - 1)]
            yield from _span(process, ROLES[label.role], f"block {block}", start, end, about)


def _span(
    process: int, name: str, key: str, start: float, end: float, about: dict[str, Any]
) -> Iterator[_Event]:
    common = {"pid": process, "cat": "memory", "name": name, "id2": {"local": key}}
    yield common | {"ph": "b", "ts": start, "args": about}
    yield common | {"ph": "e", "ts": end}
