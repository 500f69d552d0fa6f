"""What the commands print."""

import signal
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._sizes import format_size
from .analysis import Analysis, Holding, Moment
from .files import KILLED, PAGE
from .format import ROLES, Kind, Site
from .plans import changed_programs, plan_of
from .refusal import Refusal, last_refusal
from .steps import find_growth, find_steps
from .tables import by_line, by_role

LINES = 12
_CLOSING_LINES = 6
_LEAST_GROWTH = 1 << 20


def report_text(analysis: Analysis, lines: int = LINES) -> str:
    parts = [
        ending_text(analysis),
        peak_text(analysis, lines),
        _growth_text(analysis),
        _changes_text(analysis, lines),
        _savings_text(analysis, lines),
        outside_text(analysis),
        gaps_text(analysis),
        refusal_text(analysis, lines),
    ]
    return "\n\n".join(filter(None, parts))


def closing_text(analysis: Analysis, run: Path) -> str:
    """What `shoehorn run` prints after the script's own output."""
    if analysis.ran_out_of_memory:
        body = refusal_text(analysis)
    else:
        parts = [ending_text(analysis), peak_text(analysis, _CLOSING_LINES), _growth_text(analysis)]
        body = "\n\n".join(filter(None, [*parts, _changes_text(analysis, _CLOSING_LINES)]))
    return f"{body}\n\nShoehorn's report: {run / PAGE}"


def ending_text(analysis: Analysis) -> str:
    stopped = analysis.notes.get("stopped")
    cut = f"The recording stops early: {printable(stopped)}." if stopped else ""
    if analysis.ran_out_of_memory:
        return f"The run ran out of memory. {cut}".strip()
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
    parts = [f"{refusal_heading(analysis, refusal)}\n{shortage_text(refusal)}"]
    parts.append(f"The request was for:\n{_lines_table(analysis, refusal.wanted, lines)}")
    if held := refusal.moment.holdings:
        parts.append(f"These held the memory:\n{_lines_table(analysis, held, lines)}")
    advice = ["\n".join(map(printable, each.split("\n"))) for each in refusal.advice]
    return "\n\n".join(parts + advice)


def refusal_heading(analysis: Analysis, refusal: Refusal) -> str:
    title = "Out of memory" if analysis.ran_out_of_memory else "The run got past a refusal"
    lack = "the free memory is too scattered"
    if refusal.missing_bytes:
        lack = f"{format_size(refusal.missing_bytes)} short"
    return f"{title} {site_text(analysis, refusal.site)}: {lack}."


def shortage_text(refusal: Refusal) -> str:
    """The figures that add up to what is missing."""
    moment, later = refusal.moment, ""
    if refusal.later_bytes:
        later = f", and had another {format_size(refusal.later_bytes)} to ask for"
    return (
        f"It asked for {format_size(refusal.size)} in {moment.tier.name}{later}. "
        f"{format_size(moment.live_bytes)} of {format_size(refusal.capacity)} was live."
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
            sentence = (
                f"Outside the pool, the process held up to {format_size(size)} of RAM: Python, "
                "NumPy's arrays, the compiler and libraries."
            )
            if scratch:
                sentence += f" Kernel libraries took up to {format_size(scratch)} of scratch."
            sentences.append(sentence)
    return "\n".join(dict.fromkeys(sentences))


def gaps_text(analysis: Analysis) -> str:
    if not analysis.recorded.gaps:
        return ""
    return (
        "The run was too long to keep whole. The recording has its start, its peak, its end, and "
        "stretches spread between them."
    )


def _growth_text(analysis: Analysis) -> str:
    rows = []
    for grown in find_growth(analysis, find_steps(analysis))[:_CLOSING_LINES]:
        if grown.levels[-1] - grown.levels[0] >= _LEAST_GROWTH:
            sizes = format_size(grown.bytes_per_step), format_size(grown.levels[-1])
            rows.append((*sizes, analysis.line(grown.stack), grown.what))
    if not rows:
        return ""
    titles = "A step", "At the end", "Line", "What"
    return f"Memory that grows with each step:\n{table([titles, *rows], 2)}"


def _changes_text(analysis: Analysis, lines: int) -> str:
    if not (programs := changed_programs(analysis)):
        return ""
    rows = [("Saved", "Peak", "Time", "Recomputed", "Offloaded", "Calls", "Program")]
    for program in programs[:lines]:
        rows.append(
            (
                format_size(program.saved_bytes),
                format_size(program.peak_bytes),
                f"{program.slowdown:.2f}x",
                f"{program.recomputed_ops:,} ops",
                format_size(program.offloaded_bytes),
                f"{program.calls:,}",
                f"{program.name} at {program.line}",
            )
        )
    more = f"\n  and {len(programs) - lines:,} more" if programs[lines:] else ""
    title = "Programs that were changed to fit. Savings and times are estimates, beside jax.jit:"
    return f"{title}\n{table(rows, 6)}{more}"


def _savings_text(analysis: Analysis, lines: int) -> str:
    plan = plan_of(analysis, find_steps(analysis))
    if not plan or not plan.saved_bytes or not plan.changes:
        return ""
    rows = [("Change", "jax.jit", "The plan", "Line", "")]
    for change in plan.changes[:lines]:
        sizes = format_size(change.before.size), format_size(change.after.size)
        rows.append((signed_size(-change.saved_bytes), *sizes, change.name, ", ".join(change.how)))
    if rest := plan.changes[lines:]:
        saved = sum(change.saved_bytes for change in rest)
        rows.append((signed_size(-saved), "", "", f"{len(rest):,} more", ""))
    title = f"Where the plan of {printable(plan.name)} saves {format_size(plan.saved_bytes)}:"
    return f"{title}\n{table(rows, 3)}"


def signed_size(size: int) -> str:
    return f"{'-' if size < 0 else '+'}{format_size(abs(size))}"


def _lines_table(analysis: Analysis, holdings: Sequence[Holding], lines: int) -> str:
    groups, total = by_line(analysis, holdings), max(1, sum(held.size for held in holdings))
    rows = [(group.size, group.name, group.what) for group in groups[:lines]]
    if rest := groups[lines:]:
        rows.append((sum(group.size for group in rest), f"{len(rest):,} more", ""))
    return table([(format_size(size), f"{size / total:.0%}", *text) for size, *text in rows], 2)


def table(rows: Iterable[Sequence[str]], numbers: int) -> str:
    """Aligns columns. The first `numbers` of them are aligned to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        line = ""
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            line += "  " + (cell.rjust(width) if column < numbers else cell.ljust(width))
        lines.append(line.rstrip())
    return "\n".join(lines)


def printable(text: str) -> str:
    """Escapes control characters, so that a name from the user's code can't steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
