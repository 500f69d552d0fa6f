"""Says what each block is, by matching it with a request of the program that took it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from .blocks import Blocks, Numbers, groups, lookup, sites_of
from .format import NOWHERE, ON_HOST, Buffer, Kind, Label, Request, Site, without_repeats
from .reader import Recorded
from .scopes import plain_scope, role_of

_PADDING = Label("padding inside XLA's block")


class Part(NamedTuple):
    """A contiguous range of a block, with one label."""

    label: Label
    offset: int
    size: int | None
    """None for the whole block, whatever its size."""
    is_idle: bool = False
    """Whether the range is used only before or after the block is at its fullest."""


@dataclass(frozen=True, eq=False)
class Tag:
    """What is known of a block: the call that took it, and what for. Many blocks share a tag."""

    site: Site
    request: Request | None
    argument: Label | None = None
    """Set if the block was later passed to a function as an argument."""

    def complete(self, label: Label) -> Label:
        """Adds the lines and the scopes of the call to a label from inside the program."""
        site, argument = self.site, self.argument
        if argument and not site.stack and site.program is NOWHERE.program:
            return argument
        role = (
            role_of(site.scope)
            if "jvp(" in site.scope and label.role != "workspace"
            else label.role
        )
        if argument and argument.role != "other":
            role = argument.role
        return label._replace(
            stack=without_repeats(site.stack + label.stack),
            scope="/".join(filter(None, [plain_scope(site.scope), label.scope])),
            role=role,
            name=argument.name if argument else label.name,
        )

    @cached_property
    def parts(self) -> list[Part]:
        if not self.request:
            return [Part(self.complete(self.site.program.other), 0, None)]
        return [part._replace(label=self.complete(part.label)) for part in _split(self.request)]


def tag_blocks(
    recorded: Recorded, blocks: Blocks, offload_tiers: list[int], host_tiers: list[int]
) -> tuple[list[Tag], Numbers]:
    """Returns the distinct tags, and the index of each block's tag."""
    events = blocks.events
    sites = sites_of(events, recorded.of_kind(Kind.CALL))

    # XLA asks in a fixed order, which tells a call's blocks of one size apart.
    alike, ranks, _ = groups(events["call"], events["tier"], events["size"])
    counts = np.bincount(alike)[alike]
    is_offloaded, is_host = (
        np.isin(events["tier"], tiers) for tiers in (offload_tiers, host_tiers)
    )
    asking = [number for number, site in recorded.sites.items() if site.program.requests]
    asked = np.flatnonzero(np.isin(sites, asking))
    columns = [c[asked] for c in (sites, events["size"], ranks, counts, is_offloaded, is_host)]
    cases, _, firsts = groups(*columns)
    matcher = _Matcher(recorded)
    matched = map(matcher.request_number, *(column[firsts].tolist() for column in columns))
    requests = np.full(len(events), -1)
    requests[asked] = np.fromiter(matched, np.int64)[cases]

    named = recorded.of_kind(Kind.ARGUMENT)
    naming = lookup(named["block"], events["block"])
    naming = _with_later_batches(recorded, naming, sites, requests, events["size"])
    argument_sites, places = (np.pad(named[field], (0, 1))[naming] for field in ("site", "size"))
    columns = [sites, requests, argument_sites, places]
    numbers, _, firsts = groups(*columns)
    return list(map(matcher.tag, *(column[firsts].tolist() for column in columns))), numbers


def _with_later_batches(
    recorded: Recorded, naming: Numbers, sites: Numbers, requests: Numbers, sizes: Numbers
) -> Numbers:
    """`naming` has, for each block, the event that names it as an argument, or -1.

    The recorder names only the arguments of a function's first call. So where a line made exactly
    one such argument, an input, the blocks of that size that it makes later get the same name.
    """
    named_blocks = np.flatnonzero(naming >= 0)
    if not len(named_blocks):
        return naming
    events, naming = recorded.of_kind(Kind.ARGUMENT), naming.copy()
    makers, _, firsts = groups(sites, requests, sizes)
    named_counts = np.bincount(makers[named_blocks], minlength=len(firsts))
    first_batches = np.full(len(firsts), len(naming))
    for block in named_blocks.tolist():
        event = events[naming[block]]
        arguments = recorded.site(event["site"]).program.arguments
        is_input = event["size"] < len(arguments) and arguments[event["size"]].role == "input"
        if is_input and sites[block] and named_counts[makers[block]] == 1:
            first_batches[makers[block]] = block
    later = np.flatnonzero(np.arange(len(naming)) > first_batches[makers])
    naming[later] = naming[first_batches[makers[later]]]
    return naming


class _Matcher:
    def __init__(self, recorded: Recorded) -> None:
        self._site, self._by_size = recorded.site, cache(self._requests_by_size)

    def request_number(
        self, site: int, size: int, rank: int, count: int, is_offloaded: bool, is_host: bool
    ) -> int:
        program, numbers = self._site(site).program, self._by_size(site).get((size, is_offloaded))
        if not numbers:
            return -1
        if is_offloaded:
            # A loop offloads a value in each iteration.
            return numbers[rank % len(numbers)]
        # The CPU's devices share a tier. Any blocks beyond the requests are copies, and come first.
        rank -= max(0, count - len(numbers) * (program.devices if is_host else 1))
        return numbers[rank % len(numbers)] if rank >= 0 else -1

    def tag(self, number: int, request: int, argument_site: int, place: int) -> Tag:
        site, arguments = self._site(number), self._site(argument_site).program.arguments
        argument = None
        if place < len(arguments):
            argument = arguments[place]._replace(stack=self._site(argument_site).stack)
        return Tag(site, site.program.requests[request] if request >= 0 else None, argument)

    def _requests_by_size(self, site: int) -> dict[tuple[int, bool], list[int]]:
        numbers = defaultdict(list)
        for number, request in enumerate(self._site(site).program.requests):
            numbers[request.size, request.result == ON_HOST].append(number)
        return numbers


def _split(request: Request) -> list[Part]:
    """Divides XLA's block of temporaries among its buffers, which take turns in it.

    A byte goes to the buffer that has it when the block is fullest, or else to the largest that
    ever has it.
    """
    buffers = request.buffers
    if len(buffers) == 1 and buffers[0].size == request.size:
        return [Part(buffers[0].label, 0, request.size)]
    fullest = fullest_position(buffers)
    ranked = sorted(buffers, key=lambda b: (b.first <= fullest < b.end, b.size))
    spans = np.array([(b.offset, b.offset + b.size) for b in ranked], np.int64).reshape(-1, 2)
    edges = np.unique(np.append(spans, [0, request.size]))
    owners = np.full(len(edges) - 1, -1)
    for number, (low, high) in enumerate(np.searchsorted(edges, spans).tolist()):
        owners[low:high] = number
    starts = np.flatnonzero(np.diff(owners, prepend=-2))
    offsets = [*edges[starts].tolist(), request.size]
    parts = []
    for owner, offset, end in zip(owners[starts].tolist(), offsets, offsets[1:], strict=False):
        buffer = ranked[owner] if owner >= 0 else Buffer(_PADDING, 0, 0, fullest, fullest + 1)
        parts.append(
            Part(buffer.label, offset, end - offset, not buffer.first <= fullest < buffer.end)
        )
    return parts


def fullest_position(buffers: tuple[Buffer, ...]) -> int:
    """The position in XLA's schedule at which these buffers hold the most."""
    changes: dict[int, int] = defaultdict(int)
    for buffer in buffers:
        changes[buffer.first] += buffer.size
        changes[buffer.end] -= buffer.size
    positions = sorted(changes)
    return positions[np.cumsum([changes[p] for p in positions]).argmax()] if positions else 0
