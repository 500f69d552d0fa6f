"""A plan as its user sees it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from .._ir import Candidate, Totals
from .._sizes import format_size
from .lines import describe

_MOST_ROWS = 12
_PARTICIPLES = {"recompute": "recomputed", "offload": "offloaded", "tile": "tiled"}


@dataclass(frozen=True, kw_only=True)
class Plan(Totals):
    """What one call of a fitted step does. It prints as a table."""

    _savings: Sequence[tuple[tuple[str, str], int]] = field(repr=False)
    """How, and at which line, so many bytes are saved. The most come first."""

    @classmethod
    def of(
        cls, candidate: Candidate, *, budget_bytes: int, jit_bytes: int, peak_bytes: int
    ) -> Self:
        savings: Counter[tuple[str, str]] = Counter()
        for saving in candidate.savings:
            if saving.size:
                savings[_PARTICIPLES[saving.how], describe(saving.op)] += saving.size
        return cls(
            budget_bytes=budget_bytes,
            jit_bytes=jit_bytes,
            peak_bytes=peak_bytes,
            seconds=candidate.seconds,
            offloaded_bytes=candidate.offloaded_bytes,
            recomputed_ops=sum(saving.recomputed_ops for saving in candidate.savings),
            _savings=savings.most_common(),
        )

    def __str__(self) -> str:
        lines = [*self._total_lines({}), ""]
        least = sum(size for _, size in self._savings) / 100
        shown = [row for row in self._savings[:_MOST_ROWS] if row[1] >= least]
        for (how, where), size in shown:
            lines.append(f"{format_size(size):>12}  {how:<10}  {where}")
        if rest := self._savings[len(shown) :]:
            size = sum(size for _, size in rest)
            lines.append(f"{format_size(size):>12}  elsewhere")
        if not self._savings:
            lines.append("Nothing is recomputed, offloaded or tiled.")
        return "\n".join(lines)
