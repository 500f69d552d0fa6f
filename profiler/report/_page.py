"""The report: one file of HTML and SVG that needs no script and no network."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from .._sizes import format_size

_MOST_POINTS = 2048
# A budget further above the peak than this would flatten the plot.
_MOST_HEADROOM = 4


@dataclass(frozen=True)
class Chart:
    """Coordinates are in percent of the plot, from its top left."""

    points: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    rule: float | None


def render(title: str, summary: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["size"] = format_size
    return environment.get_template("report.html.jinja").render(
        title=title,
        run=summary,
        memory=_memory_chart(summary["live_bytes"], summary["budget_bytes"]),
        loss=_loss_chart(summary.get("losses") or []),
    )


def _memory_chart(live_bytes: Sequence[int], budget: int | None) -> Chart:
    rule = budget if budget and budget <= _MOST_HEADROOM * max(live_bytes) else None
    power = max(0, (max(live_bytes).bit_length() - 1) // 10)
    unit, name = 1024**power, format_size(1024**power).split()[1]
    # Each level lasts until the next event.
    x, y = np.arange(len(live_bytes) + 1).repeat(2)[1:-1], np.repeat(live_bytes, 2) / unit
    return _chart(x, y, f" {name}", rule and rule / unit)


def _loss_chart(losses: Sequence[float | None]) -> Chart | None:
    points = np.array([(step, x) for step, x in enumerate(losses, 1) if x is not None], float)
    if not len(points):
        return None
    groups = np.array_split(points, min(len(points), _MOST_POINTS))
    x, y = np.array([group.mean(0) for group in groups]).T
    return _chart(x, y, "", None)


def _chart(x: Any, y: Any, unit: str, rule: float | None) -> Chart:
    right = max(x.max(), 1)
    bottom, top = min(y.min(), 0), 1.08 * max(y.max(), rule or 0, 0) or 1

    def down(value: Any) -> Any:
        return 100 * (top - value) / (top - bottom)

    return Chart(
        " ".join(f"{a:.3f},{b:.2f}" for a, b in zip(100 * x / right, down(y), strict=True)),
        [(100 * tick / right, f"{tick:,.0f}") for tick in _ticks(0, right) if tick.is_integer()],
        [(down(tick), f"{tick:,g}{unit}") for tick in _ticks(bottom, top)],
        rule and down(rule),
    )


def _ticks(low: float, high: float) -> list[float]:
    decade = 10.0 ** math.floor(math.log10((high - low) / 6))
    gap = next(decade * factor for factor in (1, 2, 5, 10) if 6 * decade * factor >= high - low)
    return [gap * count for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
