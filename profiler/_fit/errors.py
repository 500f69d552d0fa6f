"""`BudgetError`, and its message: what the step holds at its peak, and what to do about it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._ir import Candidate, Graph, Group, tensors_of
from .._passes import Policy
from .._sizes import format_size
from .lines import describe, describe_argument, describe_value

_MOST_ROWS = 6
_MOST_UNDERESTIMATE = 1.5


class BudgetError(ValueError):
    """A step can't run within its budget. Nothing has run, and nothing was donated."""

    __module__ = "shoehorn.profiler"

    def __init__(self, message: str, minimum_bytes: int | Callable[[], int]) -> None:
        super().__init__(message)
        self._minimum = minimum_bytes

    @property
    def minimum_bytes(self) -> int:
        """A budget that does work. Finding it may take a compilation."""
        if callable(self._minimum):
            self._minimum = self._minimum()
        return self._minimum

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.minimum_bytes), self.__dict__


class HostMemoryError(BudgetError, MemoryError):
    """The host no longer has the memory that a plan counted on."""


@contextmanager
def refusing_for_host(jit_bytes: int) -> Iterator[None]:
    """Turns a lack of host memory into a `BudgetError`. Its minimum holds the whole step on the
    device, and so needs no host memory."""
    try:
        yield
    except MemoryError as error:
        raise HostMemoryError(str(error), int(_MOST_UNDERESTIMATE * jit_bytes)) from error


class Budget(NamedTuple):
    total: int
    in_pool: int
    """What other arrays and processes leave of the device, counting the step's arguments as
    free."""
    spare: int

    @property
    def most(self) -> int:
        return min(self.total, self.in_pool)

    @property
    def for_plan(self) -> int:
        return self.total - self.spare


@dataclass(frozen=True)
class Refusal:
    """Writes a `BudgetError`'s message."""

    graph: Graph
    names: Sequence[str]
    budget: Budget
    policy: Policy
    offload_state: bool
    unstreamed_state: int
    """The bytes of state that the host has no memory for."""
    can_offload: bool

    def for_arguments(self, held: int) -> str:
        rows = _argument_rows(self.graph, self.names)
        rows["the results"] += held - rows.total()
        start = f"this step's arguments and results alone hold {format_size(held)}"
        return "\n".join([f"{start}, and {self._bound(held)}:", *_table(rows), self._mend(held)])

    def for_peak(self, leanest: Candidate, need: int) -> str:
        """`need` is XLA's own figure, or the estimate."""
        rows = _argument_rows(leanest.graph, self.names) + _live_at_peak(leanest, self.names)
        rows["XLA's own buffers, and holes between them"] = need - rows.total()
        start = f"this step needs about {format_size(need)}, and {self._bound(need)}."
        return "\n".join([f"{start} At its peak it holds:", *_table(rows), self._mend(need)])

    def _is_for_others(self, need: int) -> bool:
        return self.budget.in_pool < self.budget.total and need <= self.budget.total

    def _bound(self, need: int) -> str:
        if self._is_for_others(need):
            return f"the device has only {format_size(max(0, self.budget.in_pool))} left for it"
        return f"the budget is {format_size(self.budget.total)}"

    def _mend(self, need: int) -> str:
        graph = self.graph
        if self._is_for_others(need):
            return "Delete other arrays, raise the pool's limit, or lower the batch size."
        if self.unstreamed_state:
            state = format_size(self.unstreamed_state + graph.state_bytes_on_host)
            return (
                f"Raise the budget, or free {state} on the host for the state, within host_limit."
            )
        if 4 * (saved := _saved_by_donation(graph)) > max(graph.argument_bytes, need // 4):
            return (
                "Raise the budget, or donate the arguments that the results replace, which saves "
                f"up to {format_size(saved)}."
            )
        if self.policy == "none" or (self.policy != "auto" and self.can_offload):
            return (
                f"Raise the budget, lower the batch size, or try the policy auto for {self.policy}."
            )
        if self.can_offload and not self.offload_state and 2 * graph.given_bytes > need:
            return "Raise the budget, or stream the arguments with offload_state=True."
        return "Raise the budget, or lower the batch size."


def _argument_rows(graph: Graph, names: Sequence[str]) -> Counter[str]:
    rows: Counter[str] = Counter()
    for value in graph.given.intersection(graph.arguments):
        rows[describe_argument(names[value])] += graph.sizes[value]
    rows["arrays that the step closes over"] = graph.bytes_of(graph.constants)
    rows["the results"] = graph.given_bytes - rows.total()
    return rows


def _live_at_peak(candidate: Candidate, names: Sequence[str]) -> Counter[str]:
    graph, schedule, rows = candidate.graph, candidate.schedule, Counter[str]()
    if not schedule:
        return rows
    peak = int(candidate.profile.argmax())
    for tensor in tensors_of(graph, schedule):
        if tensor.first <= peak <= tensor.last:
            rows[describe_value(graph, tensor.value, names)] += graph.new_bytes[tensor.value]
    if isinstance(group := schedule[peak], Group):
        workspace, bodies = candidate.costs.workspaces[group], candidate.bodies.get(group.ops[-1])
        if bodies and not graph.mesh:
            inner = _live_at_peak(max(bodies, key=lambda body: body.peak_bytes), ())
            rows, workspace = rows + inner, workspace - inner.total()
        rows[describe(group.main)] += workspace
    return rows


def _saved_by_donation(graph: Graph) -> int:
    """The bytes of the results that could overwrite an argument that isn't donated."""
    donated = set(graph.aliases.values())
    spare = Counter(graph.avals[value] for value in graph.arguments if value not in donated)
    new = Counter(graph.avals[value] for value in graph.results if value not in graph.aliases)
    sizes = {graph.avals[value]: graph.sizes[value] for value in graph.results}
    return sum(sizes[aval] * number for aval, number in (spare & new).items())


def _table(rows: Counter[str]) -> list[str]:
    largest = [(what, size) for what, size in rows.most_common() if size > 0]
    if len(largest) > _MOST_ROWS:
        rest = sum(size for _, size in largest[_MOST_ROWS - 1 :])
        largest[_MOST_ROWS - 1 :] = [("all else", rest)]
    return [f"{format_size(size):>12}  {what}" for what, size in largest]
