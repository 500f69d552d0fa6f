"""The figures of a plan, however it runs."""

from collections.abc import Mapping
from dataclasses import dataclass

from .._sizes import format_size


@dataclass(frozen=True, kw_only=True)
class Totals:
    budget_bytes: int
    jit_bytes: int
    """What `jax.jit` would need with the same donation. An estimate, if that is far too much."""
    peak_bytes: int
    """The most bytes held at once, arguments and results included."""
    seconds: float
    """The predicted time."""
    offloaded_bytes: int = 0
    recomputed_ops: int = 0

    def _total_lines(self, more: Mapping[str, str]) -> list[str]:
        totals = {
            "Budget": format_size(self.budget_bytes),
            "Peak": format_size(self.peak_bytes),
            "jax.jit's need": format_size(self.jit_bytes),
            "Offloaded": format_size(self.offloaded_bytes),
            "Recomputed": f"{self.recomputed_ops:,} ops",
            **more,
            "Predicted time": format_time(self.seconds),
        }
        return [f"{name:<16}{text:>12}" for name, text in totals.items()]


def format_time(seconds: float) -> str:
    return f"{1e3 * seconds:,.2f} ms"
