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
    """A recording's events, and the labels that they refer to."""

    events: NDArray[np.void]
    """The events of all the segments, in order."""
    sites: dict[int, Site]
    frames: list[Frame]
    notes: dict[str, Any]
    gaps: list[int]
    """The indices of the events before which the recorder deleted some, to bound its size."""

    def site(self, number: int) -> Site:
        return self.sites.get(number, NOWHERE)

    def of_kind(self, kind: Kind) -> NDArray[np.void]:
        return self.events[self.events["kind"] == kind]


def read_recording(folder: Path) -> Recorded:
    tables = _read_labels(folder / LABELS)
    numbered = {path.stem.partition("-")[2]: path for path in folder.glob(SEGMENTS)}
    numbers = sorted(int(name) for name in numbered if name.isdecimal() and name == str(int(name)))
    parts, gaps, length, previous = [np.zeros(0, EVENT)], [], 0, -1
    for number in numbers:
        segment = _read_segment(numbered[str(number)])
        # Each segment starts by repeating the live blocks. If it is cut there, skip it, or else
        # the rest of them would seem to have been freed.
        is_cut = not len(segment) or len(segment) <= segment[0]["size"]
        if is_cut and number != numbers[0]:
            continue
        if number != previous + 1:
            gaps.append(length)
        parts.append(segment)
        length, previous = length + len(segment), number
    frames = list(tables.frames.values())
    return Recorded(np.concatenate(parts), tables.sites, frames, tables.notes, gaps)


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
        """Adds one line of the file. Skips a malformed one, and raises if it refers to such a
        line."""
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
        asked = self._requests(requests)
        if self._version == 1 and purpose == "step":
            # In format 1, a step's stages took its blocks on the device.
            asked = tuple(request._replace(result=ON_HOST) for request in asked)
        given = tuple(self._labels[argument] for argument in arguments)
        as_jit: tuple[Request, ...] = ()
        if matches(facts, {"jit_requests": [_REQUEST]}):
            with contextlib.suppress(ValueError, LookupError):
                as_jit = self._requests(facts.pop("jit_requests"))
        self._programs[number] = Program(
            name, self._labels[other], asked, given, devices, purpose, facts, as_jit
        )

    def _requests(self, written: list[Any]) -> tuple[Request, ...]:
        requests = []
        for size, buffers, result in written:
            if result >= 0 and not buffers:
                raise ValueError("A result has no buffer.")
            inside = tuple(Buffer(self._labels[label], *place) for label, *place in buffers)
            requests.append(Request(size, inside, result))
        return tuple(requests)
