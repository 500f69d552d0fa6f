"""Explains the last request that the pool refused, and what would make room for it."""

from dataclasses import dataclass

import numpy as np

from .._sizes import format_size
from ._advice import how_to_donate, how_to_fit, wrapper_of
from ._analysis import Analysis, Holding, Moment, holdings_of
from ._format import Request, Site
from ._steps import find_growth, find_steps
from ._tables import by_role
from ._tags import Tag

# An operation holds its result and two operands at once, and `fit` splits none.
_ARRAYS_PER_OP = 3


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
    advice = _growth(analysis, site, moment, short) or _for_step(site, request, moment, short)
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


def _for_step(site: Site, request: Request | None, moment: Moment, short: int) -> list[str]:
    program = site.program
    if program.name == "compiling":
        cause = "XLA ran out while it tried algorithms. fit compiles within the limit."
        return [f"{cause}\n{how_to_fit(site)}"]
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
    if spared >= max(short, 1):
        advice.append(
            f"fit would help: the step is {format_size(max(short, 0))} short, and fit can "
            f"recompute or offload its {format_size(passing)} of intermediate values.\n"
            + how_to_fit(site)
        )
    # Streamed state comes back as `HostArray`s, which only a step of plain arrays can take.
    state = roles.get("state", 0) if wrapper_of(site) in ("jax.jit", "eager") else 0
    if state and not advice and spared + undonated + state // 2 >= short:
        advice.append(
            f"Parameters and state hold {format_size(state)}, which fit can stream, given "
            f"offload_state=True and the state's donate_argnums.\n{how_to_fit(site)}"
        )
    return advice or ["Free some arrays, make them smaller, or raise the limit."]
