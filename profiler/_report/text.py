"""What the commands print."""

import signal
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._sizes import format_size
from .analysis import Analysis, Holding, Moment
from .files import KILLED, PAGE
from .format import ROLES, Kind, Site
from .plans import changed_programs
from .refusal import Refusal, last_refusal
from .steps import find_growth, find_steps
from .tables import by_line, by_role

LINES = 12
_CLOSING_LINES = 6
_LEAST_GROWTH = 1 << 20


def report_text(analysis: Analysis, lines: int = LINES) -> str:
    parts = [ending_text(analysis), peak_text(analysis, lines), _growth_text(analysis)]
    parts += [
        _changes_text(analysis, lines),
        outside_text(analysis),
        gaps_text(analysis),
        refusal_text(analysis, lines),
    ]
    return "\n\n".join(filter(None, parts))


def closing_text(analysis: Analysis, run: Path) -> str:
    """After the script's own output."""
    if analysis.ran_out_of_memory:
        body = refusal_text(analysis)
    else:
        parts = [ending_text(analysis), peak_text(analysis, _CLOSING_LINES), _growth_text(analysis)]
        body = "\n\n".join(filter(None, [*parts, _changes_text(analysis, _CLOSING_LINES)]))
    return f"{body}\n\nShoehorn's report: {run / PAGE}"


def ending_text(analysis: Analysis) -> str:
    stopped = analysis.notes.get("stopped")
    cut = f"The recording stops early: {printable(stopped)}." if stopped else ""
    return f"{_how_it_ended(analysis.notes)} {cut}".strip()


def _how_it_ended(notes: Mapping[str, Any]) -> str:
    status = notes.get("status", 0)
    if status == KILLED:
        return "The run was killed. The system does that too, when it runs out of RAM."
    if notes.get("error"):
        return f"The run ended with {printable(notes['error'])}."
    if status < 0:
        # The recording may be of a system with other signals.
        name = signal.strsignal(-status) if -status < signal.NSIG else None
        return f"The run was ended by signal {-status}{f': {name}' if name else ''}."
    if status >= 2**31:
        # Windows' statuses for crashes are known in this form.
        return f"The run ended with status 0x{status:X}."
    if status:
        return f"The run ended with status {status}."
    is_finished = "status" in notes or "error" in notes
    return "" if is_finished else "The recording is cut short, or its run is still going."


def peak_text(analysis: Analysis, lines: int) -> str:
    if not analysis.peak:
        return "Nothing was allocated in the pool."
    text = moment_text(analysis, "Peak", analysis.peak, lines)
    if running := analysis.running_peak:
        text += f"\n\n{moment_text(analysis, 'Outside compiling and planning', running, lines)}"
    return text


def moment_text(analysis: Analysis, title: str, moment: Moment, lines: int) -> str:
    during = f", {site_text(analysis, moment.site)}" if moment.site and moment.site.stack else ""
    roles = (
        f"{ROLES[r].lower()} {format_size(size)}" for r, size in by_role(moment.holdings).items()
    )
    return (
        f"{title}: {format_size(moment.live_bytes)} in {moment.tier.name}, "
        f"after {moment.seconds:,.2f} s{during}\n"
        f"Of that, {', '.join(roles)}\n\n{_lines_table(analysis, moment.holdings, lines)}"
    )


def site_text(analysis: Analysis, site: Site) -> str:
    name, line = site.program.name, analysis.line(site.stack)
    doing = "while" if site.program.purpose == "preparation" else "in"
    return printable(f"{doing} {name} at {line}" if name else f"at {line}")


def refusal_text(analysis: Analysis, lines: int = _CLOSING_LINES) -> str:
    if not (refusal := last_refusal(analysis)):
        return ""
    parts = [refusal_heading(analysis, refusal)]
    parts.append(f"The request was for:\n{_lines_table(analysis, refusal.wanted, lines)}")
    if held := refusal.moment.holdings:
        parts.append(f"These held the memory:\n{_lines_table(analysis, held, lines)}")
    advice = ["\n".join(map(printable, each.split("\n"))) for each in refusal.advice]
    return "\n\n".join(parts + advice)


def refusal_heading(analysis: Analysis, refusal: Refusal) -> str:
    moment = refusal.moment
    title = "Out of memory" if analysis.ran_out_of_memory else "The run got past a refusal"
    return (
        f"{title} {site_text(analysis, refusal.site)}: no room for {format_size(refusal.size)} "
        f"in {moment.tier.name}, with {format_size(moment.live_bytes)} of "
        f"{format_size(refusal.room)} live."
    )


def outside_text(analysis: Analysis) -> str:
    sentences = []
    for tier in analysis.all_tiers:
        if not (size := analysis.levels(Kind.IN_USE, tier.number)[1].max(initial=0)):
            continue
        if tier.memory == "device":
            sentences.append(
                f"Outside the pool, {tier.name} held up to {format_size(size)}: CUDA's context, "
                "kernels, graphs, collective buffers and any other process."
            )
        else:
            scratch = analysis.levels(Kind.SCRATCH, 0)[1].max(initial=0)
            sentences.append(
                f"Outside the pool, the process held up to {format_size(size)} of RAM: Python, "
                "NumPy's arrays, the compiler and libraries."
                + f" Kernel libraries took up to {format_size(scratch)} of scratch."
                * bool(scratch)
            )
    return "\n".join(dict.fromkeys(sentences))


def gaps_text(analysis: Analysis) -> str:
    if not analysis.recorded.missing_segments:
        return ""
    return (
        "The run was too long to keep whole. The recording has its start, its peak, its end, and "
        "stretches spread between them."
    )


def _growth_text(analysis: Analysis) -> str:
    rows = [
        (format_size(grown.bytes_per_step), analysis.line(grown.stack), grown.what)
        for grown in find_growth(analysis, find_steps(analysis))[:_CLOSING_LINES]
        if grown.levels[-1] - grown.levels[0] >= _LEAST_GROWTH
    ]
    return f"Memory that grows with each step:\n{table(rows, 1)}" if rows else ""


def _changes_text(analysis: Analysis, lines: int) -> str:
    if not (programs := changed_programs(analysis)):
        return ""
    rows = [("Saved", "Peak", "Time", "Recomputed", "Offloaded", "Calls", "Program")]
    for own in programs[:lines]:
        sizes = map(format_size, (own.saved_bytes, own.peak_bytes, own.offloaded_bytes))
        saved, peak, offloaded = sizes
        costs = f"{own.slowdown:.2f}x", f"{own.recomputed_ops:,} ops", offloaded
        rows.append((saved, peak, *costs, f"{own.calls:,}", f"{own.name} at {own.line}"))
    more = f"\n  and {len(programs) - lines:,} more" if programs[lines:] else ""
    title = "Programs that were changed to fit. Savings and times are estimates, beside jax.jit:"
    return f"{title}\n{table(rows, 6)}{more}"


def _lines_table(analysis: Analysis, holdings: Sequence[Holding], lines: int) -> str:
    groups, total = by_line(analysis, holdings), max(1, sum(held.size for held in holdings))
    rows = [(group.size, group.name, group.what) for group in groups[:lines]]
    if rest := groups[lines:]:
        rows.append((sum(group.size for group in rest), f"{len(rest):,} more", ""))
    return table([(format_size(size), f"{size / total:.0%}", *text) for size, *text in rows], 2)


def table(rows: Iterable[Sequence[str]], numbers: int) -> str:
    """That many columns on the left hold numbers."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "".join(
            f"  {cell:{'>' if column < numbers else '<'}{width}}"
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def printable(text: str) -> str:
    """A name from a user's code mustn't steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
