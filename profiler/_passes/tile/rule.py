"""A tiling rule: how one operation runs a tile at a time, along one axis."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.extend import core

from ... import _jax
from ..._ir import Op, Value

Axes = tuple[int | None, ...]


class Tile(NamedTuple):
    spans: tuple[range, ...]
    """The rows that the tile reads of each operand. An operand with none is left out."""
    static: Hashable
    """The static argument of `run`: all that the tile's code depends on but its operands'
    shapes."""


@dataclass(frozen=True)
class TilingRule:
    length: int
    """The length of the tiled axis. An output's axis may be a multiple of it."""
    operands: Axes
    """Each operand's tiled axis. Every tile reads the whole of an operand that has None."""
    outputs: Axes
    """Each output's tiled axis. An output that has None is a total over the tiles."""
    run: Callable[..., Any] | None
    """Computes a tile, as `run(static, start, *operands)`. None applies the equation unchanged."""
    halo: Callable[[range], Tile] | None = None
    """Maps a tile's rows to what it reads. With None it reads the same rows of each operand, and
    `static` is its length."""
    fold: Callable[..., Any] | None = None
    """Folds a tile's results into the total, as `fold(total, *results)`. The total starts as the
    first tile's first result. With None, the total is the next tile's first operand."""
    reads_start: bool = False
    """Whether a tile's values depend on where it lies."""
    summed: tuple[int, ...] | None = None
    """Only for a loop or a branch: the outputs that are sums over the tiles. Its others without an
    axis are the same in every tile."""
    finish: Callable[[Any], Any] | None = None
    """Extracts the output from a total that holds more, as `argmax`'s holds the maximum too."""

    @property
    def totals(self) -> bool:
        return all(axis is None for axis in self.outputs)

    def tile(self, span: range) -> Tile:
        return self.halo(span) if self.halo else Tile((span,) * len(self.operands), len(span))

    def reads(self, op: Op) -> Iterator[tuple[Value, int | None]]:
        pairs = zip(op.operands, self.operands, strict=True)
        return ((operand, axis) for operand, axis in pairs if isinstance(operand, Value))

    def writes(self, op: Op) -> Iterator[tuple[Value, int | None]]:
        return zip(op.outputs, self.outputs, strict=True)


def scaled_spans(scales: Sequence[int]) -> Callable[[range], Tile] | None:
    """The `halo` of a rule whose operands have `scales` rows for each of the rule's rows."""

    def halo(span: range) -> Tile:
        return Tile(tuple(range(span.start * n, span.stop * n) for n in scales), len(span))

    return halo if any(scale > 1 for scale in scales) else None


class Call:
    """An equation, with the shapes that it is applied to."""

    def __init__(self, equation: core.JaxprEqn, operands: list[Any], outputs: list[Any]) -> None:
        self.equation, self.parameters = equation, equation.params
        self.name = equation.primitive.name
        self.operands, self.outputs = operands, outputs
        self.shape: tuple[int, ...] = getattr(outputs[0], "shape", ())
        self.known: list[int | None] = [None] * len(operands)
        """The values of the operands that are constant integers."""

    def bind(self, *operands: Any, **changes: Any) -> Any:
        return _jax.bind_with(self.equation, operands, changes)

    def unchanged(self, static: Hashable, start: Any, *operands: Any) -> Any:
        return self.bind(*operands)

    def resizing(self, name: str, axis: int) -> Callable[..., Any]:
        """The `run` of a rule that sets `parameters[name][axis]` to the tile's length."""
        sizes = self.parameters[name]
        return lambda length, _, *x: self.bind(*x, **{name: with_item(sizes, axis, length)})


def with_item(items: Any, place: int, item: Any) -> tuple[Any, ...]:
    return (*items[:place], item, *items[place + 1 :])
