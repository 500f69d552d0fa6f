"""Byte counts and times as people type and read them."""

import numbers
import re
from dataclasses import dataclass
from fractions import Fraction

_NUMBER = r"(\d+(?:_\d+)*(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(rf"\s*{_NUMBER}\s*(?:([kmgt])(i?b?)|(b|bytes?))?\s*", re.I | re.A)
_SHARE = re.compile(rf"\s*{_NUMBER}\s*%\s*", re.A)
_PREFIXES = "KMGT"
_LARGEST = 2**63 - 1
_EXAMPLES = "such as 500MB, 1.5GiB or 2g"

Size = int | float | str


@dataclass(frozen=True)
class Share:
    """A part of what `jax.jit` would need."""

    fraction: Fraction
    least: int = 0
    """The budget is at least so many bytes, whatever the need."""

    def of(self, need: int) -> int:
        return max(self.least, int(self.fraction * need))


def parse_size(size: Size, what: str = "size") -> int:
    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise TypeError(f"The {what} is {size!r}. Give a number of bytes, or text {_EXAMPLES}.")
    if isinstance(size, str):
        match = _SIZE.fullmatch(size) if len(size) < 64 else None
        if not match:
            raise ValueError(f"The {what} {size[:64]!r} is not a size. Give one {_EXAMPLES}.")
        number, prefix, suffix, _ = match.groups()
        count: Fraction | float = Fraction(number)
        if prefix:
            base = 1000 if suffix.lower() == "b" else 1024
            count = int(count * base ** (_PREFIXES.index(prefix.upper()) + 1))
    else:
        count = size
    if not 0 < count <= _LARGEST:
        raise ValueError(f"The {what} {size!r} is not between 1 byte and 2**63 bytes.")
    # 8e9 is plainly bytes, while 1.0 may well mean all of something.
    if count != int(count) or (isinstance(size, float) and size == 1):
        raise ValueError(f"The {what} {size!r} is ambiguous. Give it a unit, {_EXAMPLES}.")
    return int(count)


def parse_budget(budget: Size) -> int | Share:
    if not (isinstance(budget, str) and "%" in budget):
        try:
            return parse_size(budget, "budget")
        except ValueError as error:
            raise ValueError(f"{error} A share of jax.jit's need is written 50%.") from None
    match = _SHARE.fullmatch(budget) if len(budget) < 64 else None
    if not match or not Fraction(match[1]):
        raise ValueError(f"The budget {budget[:64]!r} is not a share. Give one such as 50%.")
    return Share(Fraction(match[1]) / 100)


def parse_process_budget(budget: Size) -> int:
    """Parses a budget for many programs. It can't be a share, since most are too small to
    shrink."""
    if isinstance(budget, str) and "%" in budget:
        raise ValueError(
            f"The budget {budget[:64]!r} is a share, and each program has a need of its own.\n"
            f"Give a size {_EXAMPLES}, or none for what the device has free."
        )
    return parse_size(budget, "budget")


def format_size(size: float) -> str:
    power = min(len(_PREFIXES), max(0, (int(size).bit_length() - 1) // 10))
    if not power:
        return f"{size:,.0f} B"
    value = size / 1024**power
    return f"{value:,.{2 if value < 10 else 1}f} {_PREFIXES[power - 1]}iB"


def format_time(seconds: float) -> str:
    return f"{1e3 * seconds:,.2f} ms"
