"""A plan as its user sees it."""

import html
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from .._ir import Candidate, Move
from .._sizes import format_size, format_time
from .lines import describe, describe_argument

_MOST_ROWS = 12
_PARTICIPLES = {"recompute": "recomputed", "offload": "offloaded", "tile": "tiled", "fuse": "fused"}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What one call of a fitted step does. It prints as a table."""

    budget_bytes: int
    jit_bytes: int
    """What `jax.jit` would need with the same donation. An estimate, if that is far too much."""
    peak_bytes: int
    """The most bytes held at once, arguments and results included."""
    seconds: float
    """The predicted time."""
    offloaded_bytes: int
    """With the state that stays on the host."""
    recomputed_ops: int
    host_bytes: int = 0
    """The most that it holds on the host at once, with all the streamed arguments."""
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    """What is copied in each direction."""
    _savings: Sequence[tuple[tuple[str, str], int]] = field(repr=False)
    """What is done to some values and at which line, and their bytes. Largest first."""
    _is_jit_estimated: bool = field(default=False, repr=False, compare=False)

    @classmethod
    def of(
        cls,
        candidate: Candidate,
        names: Sequence[str],
        budget_bytes: int,
        jit_bytes: int,
        peak_bytes: int,
        *,
        is_jit_estimated: bool = False,
    ) -> Self:
        graph, savings = candidate.graph, Counter[tuple[str, str]]()
        for saving in candidate.savings:
            if saving.size:
                name = "attention" if saving.how == "fuse" else None
                savings[_PARTICIPLES[saving.how], describe(saving.op, name)] += saving.size
        streamed = [value for value in graph.arguments if value in graph.streamed]
        for value in streamed:
            savings["streamed", describe_argument(names[value])] += graph.sizes[value]
        on_host = {*streamed, *graph.state_on_host.values()}
        return cls(
            budget_bytes=budget_bytes,
            jit_bytes=jit_bytes,
            peak_bytes=peak_bytes,
            seconds=candidate.seconds,
            offloaded_bytes=candidate.offloaded_bytes + graph.state_bytes_on_host,
            host_bytes=candidate.host_bytes + graph.bytes_of(on_host),
            bytes_to_device=candidate.transferred_bytes(Move.PREFETCH),
            bytes_to_host=candidate.transferred_bytes(Move.OFFLOAD),
            recomputed_ops=sum(saving.recomputed_ops for saving in candidate.savings),
            _savings=savings.most_common(),
            _is_jit_estimated=is_jit_estimated,
        )

    def __str__(self) -> str:
        totals = {
            "Budget": format_size(self.budget_bytes),
            "Peak": format_size(self.peak_bytes),
            "jax.jit's need": format_size(self.jit_bytes),
            "Offloaded": format_size(self.offloaded_bytes),
            "Recomputed": f"{self.recomputed_ops:,} ops",
            "Predicted time": format_time(self.seconds),
        }
        if self.host_bytes:
            totals["Host memory"] = format_size(self.host_bytes)
            totals["To the device"] = format_size(self.bytes_to_device)
            totals["To the host"] = format_size(self.bytes_to_host)
        lines = []
        for name, text in totals.items():
            is_estimated = self._is_jit_estimated and name == "jax.jit's need"
            lines.append(f"{name:<16}{text:>12}" + "  (estimated)" * is_estimated)
        lines.append("")
        least = sum(size for _, size in self._savings) / 100
        shown = [row for row in self._savings[:_MOST_ROWS] if row[1] >= least]
        for (how, where), size in shown:
            lines.append(f"{format_size(size):>12}  {how:<10}  {where}")
        if rest := self._savings[len(shown) :]:
            size = sum(size for _, size in rest)
            lines.append(f"{format_size(size):>12}  elsewhere")
        if not self._savings:
            lines.append("Nothing is recomputed, offloaded or tiled.")
            if self.peak_bytes < self.jit_bytes:
                lines.append("The saving comes from reordering and rewriting operations.")
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """For IPython and notebooks."""
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"
