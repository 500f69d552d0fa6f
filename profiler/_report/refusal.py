"""Explains the last request that the pool refused, and what would let it through."""

from dataclasses import dataclass

import numpy as np

from .._sizes import format_size
from .advice import how_to_donate, how_to_fit
from .analysis import Analysis, Holding, Moment, holdings_of
from .format import ON_HOST, Request, Site
from .steps import find_growth, find_steps
from .tables import by_role
from .tags import Tag

# Where the planner wasn't asked, each operation is taken to need its result and two operands whole.
_ARRAYS_PER_OP = 3
_MOST_GROWING_LINES = 3
_LAST_RESORT = "Free some arrays, make them smaller, or raise the limit."


@dataclass(frozen=True)
class Refusal:
    """A request that the pool refused."""

    site: Site
    size: int
    capacity: int
    """The most that the tier could hold."""
    missing_bytes: int
    """How much more the whole call needed. Zero if the bytes were free, but not side by side."""
    later_bytes: int
    """What the call had yet to ask for, after this block."""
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

    # Among the call's requests of this size, it is the first that wasn't granted.
    alike = [request for request in site.program.requests if request.size == size]
    request = alike[min((granted == size).sum(), len(alike) - 1)] if alike else None
    tag = Tag(site, request)
    wanted = holdings_of([tag], np.zeros(1, np.int64), np.array([size % 2**63]))
    later = 0
    if request and request.result != ON_HOST:
        needed = sum(each.size for each in site.program.requests if each.result != ON_HOST)
        # The CPU's devices share a tier.
        needed *= site.program.devices if tier.memory == "host" else 1
        later = max(0, needed - int(granted.sum()) - size)
    capacity = int(event["address"])
    missing = max(0, moment.live_bytes + size + later - capacity)
    advice = _for_growth(analysis, site, moment, missing)
    advice = advice or _for_step(analysis, site, request, moment, missing)
    return Refusal(site, size, capacity, missing, later, moment, tag, wanted, advice)


def _for_growth(analysis: Analysis, site: Site, moment: Moment, missing: int) -> list[str]:
    """Names the lines that grow the fastest, if together they have gained what is missing."""
    # Outside jit, what autodiff keeps grows with each layer, and isn't the user's to drop.
    residuals = set()
    if "jvp(" in site.scope:
        residuals = {
            held.label.stack for held in moment.holdings if held.label.role == "activation"
        }
    advice, gained = [], 0
    for growth in find_growth(analysis, find_steps(analysis))[:_MOST_GROWING_LINES]:
        if growth.stack in residuals:
            continue
        advice.append(
            f"Memory grows by {format_size(growth.bytes_per_step)} a step at "
            f"{analysis.line(growth.stack)} ({growth.what}). Drop those arrays, or keep them in "
            "NumPy."
        )
        gained += growth.levels[-1] - growth.levels[0]
        if gained >= missing:
            return advice
    return []


def _for_step(
    analysis: Analysis, site: Site, request: Request | None, moment: Moment, missing: int
) -> list[str]:
    """Advises donation or `fit`, if the sizes or the planner say that it would be enough."""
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

    requests = program.requests if request else ()
    results = [each for each in requests if each.result >= 0]
    undonated = sum(each.size for each in results if each.buffers[0].label.role == "state")
    advice = []
    if undonated >= max(missing, 1) and (option := how_to_donate(site)):
        advice.append(
            f"The call returns {format_size(undonated)} of new state beside the old. "
            f"With {option}, it would take the old one's place."
        )
    if prospect and prospect["program"] == program.name:
        # If `fit` too would need the donation, that alone is the simpler advice.
        if advice and prospect["mend"] != "fit":
            return advice
        return advice + _by_planner(analysis, site, prospect["mend"])

    # Outside jit, the values that autodiff keeps are arrays of their own.
    intermediate = by_role(moment.holdings).get("activation", 0)
    if "jvp(" in site.scope:
        # So are the results that a jitted function under grad has yet to make.
        intermediate += min(missing, sum(each.size for each in results))
    largest = request.size if request and request.result >= 0 else 0
    for block in requests:
        if block.result < 0:
            intermediate += block.size
            largest = max([largest, *(buffer.size for buffer in block.buffers)])
    if intermediate - _ARRAYS_PER_OP * largest >= max(missing, 1):
        advice.append(
            f"fit may help: the step has {format_size(intermediate)} of intermediate values.\n"
            + how_to_fit(analysis, site)
        )
    return advice or [_LAST_RESORT]


def _by_planner(analysis: Analysis, site: Site, mend: str | None) -> list[str]:
    """`mend` is the least change under which the planner found a plan, or None."""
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
