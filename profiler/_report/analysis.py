"""A recording, ready to be asked what held memory at any moment."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from .blocks import Numbers, blocks_of
from .format import MEMORIES, Frame, Kind, Label, Site, Stack, line_of
from .reader import Recorded, read_recording
from .tags import Tag, tag_blocks


class Tier(NamedTuple):
    """One kind of the pool's memory, on one device."""

    number: int
    memory: str
    gpu: int

    @property
    def name(self) -> str:
        names = {"host": "host memory", "file": "the offload file", "pinned": "pinned host memory"}
        return names.get(self.memory, f"GPU {self.gpu}")


class Holding(NamedTuple):
    """The live bytes of one label. `is_idle` marks a hole in XLA's block, which that label's buffer
    uses at another time."""

    label: Label
    size: int
    count: int  # type: ignore[assignment]
    is_idle: bool


@dataclass(frozen=True)
class Moment:
    """What one tier holds after one allocation or free."""

    tier: Tier
    number: int
    live_bytes: int
    seconds: float
    site: Site | None
    """The call that took the newest live block."""
    holdings: list[Holding]
    """Largest first."""


class Analysis:
    def __init__(self, recorded: Recorded) -> None:
        self.recorded, self.notes = recorded, recorded.notes
        self.blocks = blocks_of(recorded.events)
        self.start = int(recorded.events["time"][0]) if len(recorded.events) else 0
        described = recorded.of_kind(Kind.TIER)[["tier", "site", "call"]].tolist()
        tiers = {n: Tier(n, MEMORIES[memory % len(MEMORIES)], gpu) for n, memory, gpu in described}
        self.all_tiers = list(tiers.values())
        used = set(np.unique(self.blocks.events["tier"]).tolist())
        refused = set(recorded.of_kind(Kind.REFUSE)["tier"].tolist())
        self.tiers = [tier for tier in tiers.values() if tier.number in used | refused]
        self.live = {tier: self.blocks.live_bytes(tier.number) for tier in self.tiers}
        self.tags, self.tag_numbers = tag_blocks(
            recorded, self.blocks, self._numbers("file", "pinned"), self._numbers("host")
        )

    @classmethod
    def of(cls, folder: Path) -> Self:
        return cls(read_recording(folder))

    @cached_property
    def peak(self) -> Moment | None:
        """The moment with the most bytes live, on the device that held the most."""
        return self._highest(np.ones(len(self.blocks.times), bool))

    def peak_since(self, time: int) -> Moment | None:
        """The peak from that time on, including what was already live."""
        first = np.searchsorted(self.blocks.times, time) - 1
        return self._highest(np.arange(len(self.blocks.times)) >= first)

    @cached_property
    def running_peak(self) -> Moment | None:
        """The peak outside compiling and planning, if the overall peak is inside them."""
        if not (self.peak and self.peak.site and self.peak.site.program.purpose == "preparation"):
            return None
        prepares = np.array([tag.site.program.purpose == "preparation" for tag in self.tags])
        is_running = np.zeros(len(self.blocks.times), bool)
        is_running[self.blocks.born[~prepares[self.tag_numbers]]] = True
        return self._highest(is_running)

    @cached_property
    def last_refusal(self) -> int | None:
        """The index of the last refused request among the events. Refusals that XLA's autotuner
        survived don't count."""
        events, died = self.recorded.events, self.notes.get("out_of_memory")
        for place in np.flatnonzero(events["kind"] == Kind.REFUSE)[::-1].tolist():
            if died or self.recorded.site(events["site"][place]).program.name != "compiling":
                return place
        return None

    @property
    def ran_out_of_memory(self) -> bool:
        """Also true if the script caught the error, and then exited with a failure."""
        if self.last_refusal is None:
            return False
        later = self.recorded.events["kind"][self.last_refusal :]
        gave_up = self.notes.get("status") and Kind.ALLOCATE not in later
        return bool(self.notes.get("out_of_memory") or gave_up)

    def at(self, tier: Tier, number: int) -> Moment:
        blocks = self.blocks
        live = blocks.live_at(tier.number, number)
        holdings = holdings_of(self.tags, self.tag_numbers[live], blocks.events["size"][live])
        site = self.tags[self.tag_numbers[live[-1]]].site if len(live) else None
        seconds = self.seconds(blocks.times[number]) if number >= 0 else 0
        return Moment(tier, number, int(blocks.events["size"][live].sum()), seconds, site, holdings)

    @cached_property
    def waits(self) -> np.ndarray:
        """The waits for copies, without the events that only mark a step as timed."""
        waits = self.recorded.of_kind(Kind.WAIT)
        return waits[waits["size"] > 0]

    def seconds(self, time: int) -> float:
        return (int(time) - self.start) / 1e9

    def levels(self, kind: Kind, tier: int) -> tuple[Numbers, Numbers]:
        """The indices of the events that set a level, such as the limit, and its values. `IN_USE`
        comes without the pool's own bytes."""
        events = self.recorded.events
        places = np.flatnonzero((events["kind"] == kind) & (events["tier"] == tier))
        pool = events["address"][places] if kind == Kind.IN_USE else 0
        return places, np.maximum(events["size"][places] - pool, 0)

    def line(self, stack: Stack) -> str:
        """Such as `model.py:41`."""
        frame = line_of(stack)
        return f"{self.file_name(frame)}:{frame.line}" if frame else "(no line)"

    def file_name(self, frame: Frame) -> str:
        """The file's name, with its folder if another file has the same name."""
        return frame.file if self._files[frame.file] < 2 else "/".join(Path(frame.path).parts[-2:])

    @cached_property
    def _files(self) -> Counter[str]:
        return Counter(Path(path).name for path in {frame.path for frame in self.recorded.frames})

    def _numbers(self, *memories: str) -> list[int]:
        return [tier.number for tier in self.tiers if tier.memory in memories]

    def _highest(self, among: np.ndarray) -> Moment | None:
        memory = "device" if self._numbers("device") else "host"
        levels = {tier: live * among for tier, live in self.live.items() if tier.memory == memory}
        tier = max(levels, key=lambda tier: levels[tier].max(initial=0), default=None)
        if not tier or not levels[tier].any():
            return None
        # Of equal peaks the last, since by then the state has the labels that the steps gave it.
        return self.at(tier, len(among) - 1 - int(levels[tier][::-1].argmax()))


def holdings_of(tags: list[Tag], numbers: Numbers, sizes: Numbers) -> list[Holding]:
    """Sums blocks by label, largest first. Each block is given as its tag's number and its size."""
    totals = np.zeros(len(tags), np.int64)
    np.add.at(totals, numbers, sizes)
    held, counts = Counter[tuple[Label, bool]](), Counter[tuple[Label, bool]]()
    distinct, block_counts = np.unique(numbers, return_counts=True)
    for number, count in zip(distinct.tolist(), block_counts.tolist(), strict=True):
        for label, _, size, is_idle in tags[number].parts:
            held[label, is_idle] += int(totals[number]) if size is None else count * size
            counts[label, is_idle] += count
    return [Holding(key[0], size, counts[key], key[1]) for key, size in held.most_common()]
