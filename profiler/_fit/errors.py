"""The refusal of a budget: what the step holds at its peak, and what would mend that."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from .._ir import Candidate, Graph, Stage, tensors_of
from .._passes import Policy
from .._sizes import format_size
from .lines import describe

_MOST_ROWS = 6
_OUTER_NAME = re.compile(r"\w+(\[[^\]]*\]|\.\w+)?")


class BudgetError(ValueError):
    """A step can't run within its budget. Nothing has run, and nothing was donated."""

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


def too_many_arguments(graph: Graph, names: Sequence[str], held: int, budget: int) -> str:
    rows = _argument_rows(graph, names)
    rows["the results"] = held - graph.argument_bytes
    return "\n".join(
        [
            f"this step's arguments and results alone hold {format_size(held)}, and the budget is "
            f"{format_size(budget)}:",
            *_table(rows),
            _mend_for_state(graph) or "Raise the budget, or lower the batch size.",
        ]
    )


def too_high_a_peak(
    leanest: Candidate, names: Sequence[str], need: int, budget: int, policy: Policy
) -> str:
    """`need` is XLA's own figure, or the estimate."""
    graph = leanest.graph
    rows = _argument_rows(graph, names) + _live_at_peak(leanest)
    rows["XLA's own buffers, and holes between them"] = need - rows.total()
    mend = "Raise the budget, or lower the batch size."
    if policy != "auto":
        mend = f"Raise the budget, lower the batch size, or try the policy auto for {policy}."
    return "\n".join(
        [
            f"this step needs about {format_size(need)}, and the budget is {format_size(budget)}. "
            "At its peak it holds:",
            *_table(rows),
            _mend_for_state(graph) or mend,
        ]
    )


def _argument_rows(graph: Graph, names: Sequence[str]) -> Counter[str]:
    rows: Counter[str] = Counter()
    for value, name in zip(graph.arguments, names, strict=True):
        outer = _OUTER_NAME.match(name)
        rows[f"the argument {outer[0]}" if outer else "arguments"] += graph.sizes[value]
    rows["arrays that the step closes over"] = graph.bytes_of(graph.constants)
    return rows


def _live_at_peak(candidate: Candidate) -> Counter[str]:
    graph, schedule, rows = candidate.graph, candidate.schedule, Counter[str]()
    if not schedule:
        return rows
    peak = int(candidate.profile.argmax())
    makers = {v: group for group in schedule if isinstance(group, Stage) for v in group.writes}
    for tensor in tensors_of(graph, schedule):
        if tensor.first <= peak <= tensor.last:
            rows[describe(makers[tensor.value].main)] += graph.new_bytes[tensor.value]
    if isinstance(group := schedule[peak], Stage):
        workspace, bodies = candidate.costs.workspaces[group], candidate.bodies.get(group.ops[-1])
        if bodies and not graph.mesh:
            inner = _live_at_peak(max(bodies, key=lambda body: body.peak_bytes))
            rows, workspace = rows + inner, workspace - inner.total()
        rows[describe(group.main)] += workspace
    return rows


def _mend_for_state(graph: Graph) -> str | None:
    """If donating would save much: a result that is like an argument, and doesn't overwrite one."""
    donated = set(graph.overwrites.values())
    spare = Counter(graph.avals[value] for value in graph.arguments if value not in donated)
    new = Counter(graph.avals[value] for value in graph.results if value not in graph.overwrites)
    sizes = {graph.avals[value]: graph.sizes[value] for value in graph.results}
    saved = sum(sizes[aval] * number for aval, number in (spare & new).items())
    if 4 * saved <= graph.argument_bytes:
        return None
    return (
        f"Raise the budget, or donate the arguments that the results replace, which saves up to "
        f"{format_size(saved)}."
    )


def _table(rows: Counter[str]) -> list[str]:
    largest = [(what, size) for what, size in rows.most_common() if size > 0]
    if len(largest) > _MOST_ROWS:
        rest = sum(size for _, size in largest[_MOST_ROWS - 1 :])
        largest[_MOST_ROWS - 1 :] = [("all else", rest)]
    return [f"{format_size(size):>12}  {what}" for what, size in largest]
