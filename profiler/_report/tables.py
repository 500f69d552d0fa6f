"""Sums what held memory by line, by scope and by role."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from .analysis import Analysis, Holding
from .format import KERAS, Frame, Label, Role, line_of

_Key = TypeVar("_Key", bound=Hashable)
_MOST_NAMED = 2


class Group(NamedTuple):
    """One row of a table: what a line or a scope holds."""

    name: str
    size: int
    holdings: list[Holding]
    frame: Frame | None = None
    layer: str = ""

    @property
    def what(self) -> str:
        """Its largest operations, with their shapes."""
        sizes, counts = Counter[str](), Counter[str]()
        for label, size, count, is_idle in self.holdings:
            sizes[label.what] += size
            counts[label.what] += 0 if is_idle else count
        named = []
        for text, _ in sizes.most_common(_MOST_NAMED):
            named.append(f"{text} x{counts[text]:,}" if counts[text] > 1 else text)
        if len(sizes) > _MOST_NAMED:
            named.append("...")
        return ", ".join(named)


def by_line(analysis: Analysis, holdings: Iterable[Holding]) -> list[Group]:
    def place(holding: Holding) -> tuple[str, int, str] | None:
        frame = line_of(holding.label.stack)
        return (frame.path, frame.line, _layer(holding.label)) if frame else None

    groups = []
    for _, size, held in _grouped(holdings, place):
        stack, layer = held[0].label.stack, _layer(held[0].label)
        name = f"{analysis.line(stack)} {layer}".rstrip()
        groups.append(Group(name, size, held, line_of(stack), layer))
    return groups


def _layer(label: Label) -> str:
    """The Keras layer, if any. Keras runs them all from one line of the user's, each in a scope."""
    return label.scope if any(KERAS in frame.path for frame in label.stack) else ""


def by_scope(holdings: Iterable[Holding]) -> list[Group]:
    grouped = _grouped(holdings, lambda holding: holding.label.scope)
    return [Group(scope or "(no scope)", size, held) for scope, size, held in grouped]


def by_role(holdings: Iterable[Holding]) -> dict[Role, int]:
    return {role: size for role, size, _ in _grouped(holdings, lambda held: held.label.role)}


def bytes_with_a_line(holdings: Sequence[Holding]) -> int:
    return sum(held.size for held in holdings if any(frame.is_own for frame in held.label.stack))


def _grouped(
    holdings: Iterable[Holding], key: Callable[[Holding], _Key]
) -> list[tuple[_Key, int, list[Holding]]]:
    """Largest first."""
    alike = defaultdict(list)
    for holding in holdings:
        alike[key(holding)].append(holding)
    groups = [(name, sum(holding.size for holding in held), held) for name, held in alike.items()]
    return sorted(groups, key=lambda group: -group[1])
