"""How much memory a step may take beside its arguments, and the error when that is too little."""

from dataclasses import dataclass

from .._fit import BudgetError
from .._passes import Policy
from .._sizes import format_size
from ..plan._layout import Layout
from ..pool._pool import host_limit
from ._devices import Devices

# The limit counts whole pages. A step's two leases, its small results and its NumPy arguments each
# end inside one.
_ROUNDING_PAGES = 4
_LEAST_SLACK_PAGES = 3
_USUAL_SLACK = 24 << 20
_MOST_SLACK_SHARE = 1 / 8


def left_in_pool(devices: Devices, limit: int | None = None) -> int:
    """For each device."""
    stats = devices.stats()
    return (stats.limit if limit is None else limit) - stats.held - _ROUNDING_PAGES * stats.page


@dataclass(frozen=True)
class Room:
    budget: int
    given: int
    """The bytes of the arguments."""
    in_pool: int
    """What the pool has left once they are in it."""
    slack: int
    """For the pages that the arguments fill only in part, wherever they come to lie."""
    page: int
    host_limit: int

    @classmethod
    def measure(cls, devices: Devices, budget: int, given: int, absent: int, arrays: int) -> "Room":
        """The least that any process of the step has."""
        stats = devices.stats()
        page, limit = stats.page, min(stats.limit, devices.obtainable())
        most_slack = max(_USUAL_SLACK, int(_MOST_SLACK_SHARE * given))
        slack = min(most_slack, (2 * arrays + 2 + _ROUNDING_PAGES) * page)
        own = budget, left_in_pool(devices, limit) - absent, host_limit() // devices.sharers
        budget, in_pool, below = map(min, zip(*devices.peers.gather(own), strict=True))
        return cls(budget, given, in_pool, slack, page, below)

    @property
    def most(self) -> int:
        return min(self.budget - self.given, self.in_pool)

    @property
    def aim(self) -> int:
        """Leaves slack, so that a plan still holds when the pool's limit becomes the budget."""
        under_limit = self.budget - self.given - _ROUNDING_PAGES * self.page
        slack = max(
            _LEAST_SLACK_PAGES * self.page, min(self.slack, _USUAL_SLACK, self.budget // 64)
        )
        return min(under_limit, self.in_pool) - slack

    def refusal(self, whole: int, leanest: Layout | None, policy: Policy) -> BudgetError:
        state = leanest.stored_bytes if leanest else 0
        least = min(whole, leanest.extent) if leanest and state <= self.host_limit else whole
        minimum = self.given + least + self.slack
        lines = [
            f"this step needs at least {format_size(minimum)}, and the budget is "
            f"{format_size(self.budget)}."
        ]
        advice = "Raise the budget or lower the batch size."
        if minimum <= self.budget:
            lines = [
                f"this step needs at least {format_size(minimum)}, and the pool has only "
                f"{format_size(max(0, self.given + self.in_pool))} left for it."
            ]
            advice = "Delete other arrays, raise the pool's limit, or lower the batch size."
        elif state > self.host_limit:
            advice = f"Raise the budget, or raise host_limit to the state's {format_size(state)}."
        elif policy != "auto":
            advice = f"Raise the budget, lower the batch size, or try the policy auto for {policy}."
        elif leanest and not leanest.graph.streamed and self.given > self.budget:
            advice = "Raise the budget, lower the batch size, or stream them with offload_state."
        holds = f"Its arguments hold {format_size(self.given)}"
        if leanest and leanest.largest_node:
            node, size = leanest.largest_node
            holds += f", and the {node.main.describe()} holds {format_size(size)} beside them"
        return BudgetError("\n".join([*lines, f"{holds}. {advice}"]), minimum)
