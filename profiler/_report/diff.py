"""What grew and shrank between the peaks of two runs, by line."""

from collections.abc import Callable, Hashable, Iterator

from .._sizes import format_size
from .analysis import Analysis
from .format import Frame
from .tables import Group, by_line
from .text import signed_size, table

# The code has often been edited in between, which moves some lines and rewrites others.
_SAME_LINE: tuple[Callable[[Frame], Hashable], ...] = (
    lambda frame: (frame.path, frame.line, frame.text),
    lambda frame: (frame.file, frame.line, frame.text),
    lambda frame: (frame.file, frame.function, frame.text or frame.line),
    lambda frame: (frame.file, frame.function, frame.line),
    lambda frame: (frame.function, frame.text or frame),
)


def diff_text(before: Analysis, after: Analysis, lines: int) -> str:
    peaks = [run.running_peak or run.peak for run in (before, after)]
    old, new = (peak.live_bytes if peak else 0 for peak in peaks)
    olds, news = (
        by_line(run, peak.holdings) if peak else []
        for run, peak in zip((before, after), peaks, strict=True)
    )
    title = "Peak"
    if before.running_peak or after.running_peak:
        title += " outside compiling and planning"
    heading = f"{title}: from {format_size(old)} to {format_size(new)} ({signed_size(new - old)})"
    changed = [(b, a) for b, a in _pairs(olds, news) if _size(b) != _size(a)]
    changed.sort(key=lambda pair: -abs(_size(pair[1]) - _size(pair[0])))
    if not changed:
        return f"{heading}\nEvery line holds what it held."
    rows = [("Change", "Before", "After", "Line", "What")] + [_row(*p) for p in changed[:lines]]
    if rest := changed[lines:]:
        change = sum(_size(a) - _size(b) for b, a in rest)
        rows.append((signed_size(change), "", "", f"{len(rest):,} more", ""))
    return f"{heading}\n\n{table(rows, 3)}"


def _pairs(olds: list[Group], news: list[Group]) -> Iterator[tuple[Group | None, Group | None]]:
    """Matches each old line with a new one, or with None. Identical lines are matched in order."""
    olds, news = (sorted(side, key=lambda g: g.frame or ()) for side in (olds, news))
    for same in _SAME_LINE:
        waiting: dict[Hashable, list[Group]] = {}
        for group in olds:
            waiting.setdefault(group.frame and (same(group.frame), group.layer), []).append(group)
        unpaired = []
        for group in news:
            if alike := waiting.get(group.frame and (same(group.frame), group.layer)):
                yield alike.pop(0), group
            else:
                unpaired.append(group)
        olds, news = [group for alike in waiting.values() for group in alike], unpaired
    yield from ((group, None) for group in olds)
    yield from ((None, group) for group in news)


def _row(old: Group | None, new: Group | None) -> tuple[str, str, str, str, str]:
    shown = new or old
    assert shown
    name = f"{shown.name} (was {old.name})" if old and old.name != shown.name else shown.name
    before, after = (format_size(group.size) if group else "" for group in (old, new))
    return signed_size(_size(new) - _size(old)), before, after, name, shown.what


def _size(group: Group | None) -> int:
    return group.size if group else 0
