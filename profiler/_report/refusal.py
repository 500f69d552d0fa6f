"""Explains the last request that the pool refused, and what would make room for it."""

from dataclasses import dataclass

import numpy as np

from .._sizes import format_size
from .advice import how_to_donate, how_to_fit
from .analysis import Analysis, Holding, Moment, holdings_of
from .format import Request, Site
from .steps import find_growth, find_steps
from .tables import by_role
from .tags import Tag

# Without the planner's word, each operation is taken to need its result and two operands whole.
_ARRAYS_PER_OP = 3
_LAST_RESORT = "Free some arrays, make them smaller, or raise the limit."


@dataclass(frozen=True)
class Refusal:
    site: Site
    size: int
    room: int
    """The most that the tier could hold."""
    moment: Moment
    tag: Tag
    wanted: list[Holding]
    """What the block would have held."""
    advice: list[str]


def last_refusal(analysis: Analysis) -> Refusal | None:
    if (place := analysis.last_refusal) is None:
        return None
    event, blocks = analysis.recorded.events[place], analysis.blocks
    tier = next((tier for tier in analysis.tiers if tier.number == event["tier"]), None)
    if not tier:
        return None
    site, size = analysis.recorded.site(event["site"]), int(event["size"]) % 2**64
    moment = analysis.at(tier, int(blocks.moment_at(place)))
    live = blocks.events[blocks.live_at(tier.number, moment.number)]
    granted = live["size"][(live["call"] == event["call"]) & (live["call"] != 0)]

    alike = [request for request in site.program.requests if request.size == size]
    request = alike[min((granted == size).sum(), len(alike) - 1)] if alike else None
    tag = Tag(site, request)
    wanted = holdings_of([tag], np.zeros(1, np.int64), np.array([size % 2**63]))
    needed = sum(each.size for each in site.program.requests) if request else size + granted.sum()
    short = moment.live_bytes - int(granted.sum()) + int(needed) - int(event["address"])
    advice = _growth(analysis, site, moment, short) or _for_step(
        analysis, site, request, moment, short
    )
    return Refusal(site, size, int(event["address"]), moment, tag, wanted, advice)


def _growth(analysis: Analysis, site: Site, moment: Moment, short: int) -> list[str]:
    # Outside jit, what autodiff keeps grows with each layer, and isn't the user's to drop.
    kept = {held.label.stack for held in moment.holdings if held.label.role == "activation"}
    return [
        f"Memory grows by {format_size(growth.bytes_per_step)} a step at "
        f"{analysis.line(growth.stack)} ({growth.what}). Drop those arrays, or keep them in NumPy."
        for growth in find_growth(analysis, find_steps(analysis))[:1]
        if growth.levels[-1] - growth.levels[0] >= short
        and not ("jvp(" in site.scope and growth.stack in kept)
    ]


def _for_step(
    analysis: Analysis, site: Site, request: Request | None, moment: Moment, short: int
) -> list[str]:
    program = site.program
    prospect = analysis.notes.get("prospect")
    if program.name == "compiling":
        cause = "XLA ran out while it tried algorithms."
        if prospect:
            return [cause, *_by_planner(analysis, site, prospect["mend"])]
        return [f"{cause} fit compiles within the limit.\n{how_to_fit(analysis, site)}"]
    if program.name == "planning" or moment.tier.memory not in ("host", "device"):
        return []
    if program.purpose in ("step", "stage"):
        return ["This step is fitted already. Give it a smaller budget, or free other arrays."]
    requests, roles = program.requests if request else (), by_role(moment.holdings)
    buffers = [b for each in requests if each.result < 0 for b in each.buffers]
    largest = max(
        [b.size for b in buffers] + [request.size if request and request.result >= 0 else 0]
    )
    # Outside jit, the values that autodiff keeps are arrays of their own.
    passing = sum(each.size for each in requests if each.result < 0)
    passing += roles.get("activation", 0)
    if "jvp(" in site.scope:
        # So are the results that a jitted function under grad has yet to make.
        passing += min(max(short, 0), sum(each.size for each in requests if each.result >= 0))
    spared = max(0, passing - _ARRAYS_PER_OP * largest)
    undonated = sum(
        r.size for r in requests if r.result >= 0 and r.buffers[0].label.role == "state"
    )

    advice = []
    if undonated >= max(short, 1) and (option := how_to_donate(site)):
        advice.append(
            f"The call returns {format_size(undonated)} of new state beside the old. "
            f"With {option}, it would take the old one's place."
        )
    if prospect and prospect["program"] == program.name:
        is_moot = advice and prospect["mend"] != "fit"
        return advice if is_moot else advice + _by_planner(analysis, site, prospect["mend"])
    if spared >= max(short, 1):
        advice.append(
            f"fit may help: the step is {format_size(max(short, 0))} short, and has "
            f"{format_size(passing)} of intermediate values.\n{how_to_fit(analysis, site)}"
        )
    return advice or [_LAST_RESORT]


def _by_planner(analysis: Analysis, site: Site, mend: str | None) -> list[str]:
    """`mend` is what the planner needed to find a plan for the memory that the call had."""
    found = "fit would help: its planner finds a plan for this step in the memory that there was"
    if mend == "fit":
        return [f"{found}.\n{how_to_fit(analysis, site)}"]
    if not mend or not (option := how_to_donate(site)):
        return [f"fit's planner finds no plan for this step in that memory. {_LAST_RESORT}"]
    if mend == "donation":
        return [f"{found}, if the state is donated with {option}.\n{how_to_fit(analysis, site)}"]
    return [
        f"{found}, if the state is donated with {option} and stays on the host.\n"
        + how_to_fit(analysis, site, "offload_state=True")
    ]
