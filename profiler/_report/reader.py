"""Reads a recording's files, as far as each is whole."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from .files import FORMAT, HEADING, LABELS, SEGMENTS, record
from .format import (
    EVENT,
    NOWHERE,
    ON_HOST,
    ROLES,
    Buffer,
    Fate,
    Frame,
    Kind,
    Label,
    Program,
    Request,
    Site,
)
from .schema import is_amount, matches

_INDEX, _SIZE = range(2**31), range(2**62)
_NOTES = {
    "command": [str],
    "limit": str,
    "prospect": {"program": str, "mend": {"fit", "donation", "offload_state", None}},
    "backend": str,
    "device": str,
    "error": {str, None},
    "out_of_memory": bool,
    "full_disk": bool,
    "stopped": str,
    # From the last of Linux's signals to the last of Windows' statuses.
    "status": range(-64, 2**32),
}
_FIELDS = {
    "frame": (_INDEX, str, range(-1, 2**31), str, str, bool),
    "stack": [_INDEX],
    "label": (_INDEX, str, str, str, _INDEX, str, set(get_args(Fate)), str),
    "site": (_INDEX, _INDEX, _INDEX, str),
}
_REQUEST = _SIZE, [(_INDEX, _SIZE, _SIZE, _INDEX, _INDEX)], range(ON_HOST, 2**31)
_FACTS = {
    "call": None,
    "preparation": None,
    "stage": {"plan": int, "row": _INDEX},
    "step": {
        "plan": int,
        "rows": [(str, is_amount, {is_amount, None}, str)],
        "fates": lambda fates: isinstance(fates, dict) and all(map(is_amount, fates.values())),
        **dict.fromkeys(
            ("budget_bytes", "jit_bytes", "offloaded_bytes", "recomputed_ops"), is_amount
        ),
    },
}


@dataclass(frozen=True)
class Recorded:
    events: NDArray[np.void]
    """Of all the segments, in order."""
    sites: dict[int, Site]
    frames: list[Frame]
    notes: dict[str, Any]
    missing_segments: int
    """Those that the recorder deleted to bound its size."""

    def site(self, number: int) -> Site:
        return self.sites.get(number, NOWHERE)

    def of_kind(self, kind: Kind) -> NDArray[np.void]:
        return self.events[self.events["kind"] == kind]


def read_recording(folder: Path) -> Recorded:
    tables = _read_labels(folder / LABELS)
    numbered = {path.stem.partition("-")[2]: path for path in folder.glob(SEGMENTS)}
    numbers = sorted(int(name) for name in numbered if name.isdecimal() and name == str(int(name)))
    segments = [_read_segment(numbered[str(number)]) for number in numbers]
    # A later one that ends while it repeats the live blocks would seem to have freed the rest.
    whole = segments[:1] + [s for s in segments[1:] if len(s) and len(s) > s[0]["size"]]
    missing = numbers[-1] + 1 - len(numbers) if numbers else 0
    events = np.concatenate([np.zeros(0, EVENT), *whole])
    return Recorded(events, tables.sites, list(tables.frames.values()), tables.notes, missing)


def _read_segment(path: Path) -> NDArray[np.void]:
    events = np.fromfile(path, EVENT)
    is_sound = (events["kind"] > Kind.UNWRITTEN) & (events["kind"] < len(Kind))
    is_sound &= (events["time"] >= 0) & (events["block"] >= 0)
    # A request that was refused may have been for any size.
    is_sound &= (events["size"] >> 48 == 0) | (events["kind"] == Kind.REFUSE)
    is_sound[:1] &= events["kind"][:1] == Kind.SEGMENT
    return events if is_sound.all() else events[: is_sound.argmin()]


def _read_labels(path: Path) -> "_Tables":
    heading, *lines = path.read_bytes().split(b"\n")
    tables = _Tables(_format_of(path, heading.removesuffix(b"\r")))
    for line in lines:
        with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
            tables.add(*json.loads(line))
    return tables


def _format_of(path: Path, heading: bytes) -> int:
    for known in range(FORMAT, 0, -1):
        if record(HEADING, known).startswith(heading):
            return known
    start, _, version = heading.rstrip(b"]").partition(b",")
    if record(HEADING).startswith(start) and version.isdigit() and len(version) < 10:
        raise ValueError(
            f"{path} has format {int(version)}, and this Shoehorn reads up to {FORMAT}.\n"
            "Upgrade Shoehorn."
        )
    raise ValueError(f"{path} is not part of a recording of Shoehorn's.")


class _Tables:
    def __init__(self, version: int) -> None:
        self._version = version
        self.notes: dict[str, Any] = {}
        self.sites: dict[int, Site] = {}
        self.frames: dict[int, Frame] = {}
        self._stacks: dict[int, tuple[Frame, ...]] = {}
        self._labels: dict[int, Label] = {}
        self._programs: dict[int, Program] = {}

    def add(self, kind: str, *fields: Any) -> None:
        """Passes over a line that is malformed, and raises for one that refers to such a line."""
        if kind == "note":
            self._add_note(*fields)
        elif kind == "program":
            self._add_program(*fields)
        elif matches(list(fields), _FIELDS[kind]):
            number, *rest = fields
            if kind == "frame":
                self.frames[number] = Frame(*rest)
            elif kind == "stack":
                self._stacks[number] = tuple(self.frames[frame] for frame in rest)
            elif kind == "label":
                op, shape, scope, stack, role, fate, name = rest
                known: Any = role if role in ROLES else "other"
                self._labels[number] = Label(
                    op, shape, scope, self._stacks[stack], known, fate, name
                )
            else:
                program, stack, scope = rest
                self.sites[number] = Site(self._programs[program], self._stacks[stack], scope)

    def _add_note(self, facts: Any) -> None:
        for name, schema in _NOTES.items():
            if matches(facts, {name: schema}):
                self.notes[name] = facts[name]

    def _add_program(self, *fields: Any) -> None:
        number, name, other, requests, arguments, devices, purpose, facts = fields
        schema = _INDEX, str, _INDEX, [_REQUEST], [_INDEX], _INDEX, str, _FACTS[purpose]
        if not matches(list(fields), schema):
            return
        labels, asked = self._labels, []
        for size, buffers, result in requests:
            if result >= 0 and not buffers:
                return
            inside = tuple(Buffer(labels[label], *place) for label, *place in buffers)
            # In format 1, a step's stages took its blocks on the device.
            is_on_host = self._version == 1 and purpose == "step"
            asked.append(Request(size, inside, ON_HOST if is_on_host else result))
        given = tuple(labels[argument] for argument in arguments)
        self._programs[number] = Program(
            name, labels[other], tuple(asked), given, devices, purpose, facts
        )
