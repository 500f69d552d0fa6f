"""The algebra of a softmax and its gradient.

With E = exp(logits) and D the gradient of the weights, let Z be each row's sum of E, and R each
row's sum of E D. The weights are E / Z, and the gradient of the logits is E D / Z - E R / Z^2.
However those are spelled, they multiply out to these two polynomials.
"""

import math
from typing import NamedTuple

from .masks import Mask


class Logits(NamedTuple):
    """A multiple of the product of queries and keys, with masks."""

    scale: float
    masks: frozenset[Mask] = frozenset()
    fills: frozenset[float] = frozenset()
    """The numbers that selections have put in the masked places."""
    is_shifted: bool = False
    """Whether each row's maximum has been subtracted."""
    empty_row_is_nan: bool = False
    """Whether that maximum is minus infinity, in a row that is wholly masked."""


class RowMaximum(NamedTuple):
    logits: Logits


class Monomial(NamedTuple):
    """The powers of E, Z, D and R, and the masks outside which it is zero."""

    e: int = 0
    z: int = 0
    d: int = 0
    r: int = 0
    masks: frozenset[Mask] = frozenset()


Polynomial = dict[Monomial, float]
"""The coefficients, none of which is zero."""

Term = Logits | RowMaximum | Polynomial

WEIGHTS: Polynomial = {Monomial(e=1, z=-1): 1}
LOGITS_GRADIENT: Polynomial = {Monomial(e=1, z=-1, d=1): 1, Monomial(e=1, z=-2, r=1): -1}


def constant(number: float) -> Polynomial:
    return {Monomial(): number} if number else {}


def add(first: Polynomial, second: Polynomial) -> Polynomial:
    total = dict(first)
    for monomial, coefficient in second.items():
        total[monomial] = total.get(monomial, 0) + coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def multiply(first: Polynomial, second: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for a, left in first.items():
        for b, right in second.items():
            product = Monomial(a.e + b.e, a.z + b.z, a.d + b.d, a.r + b.r, a.masks | b.masks)
            total = add(total, {product: left * right})
    return total


def scaled(polynomial: Polynomial, factor: float) -> Polynomial:
    return multiply(polynomial, constant(factor))


def masked(polynomial: Polynomial, masks: frozenset[Mask]) -> Polynomial:
    return multiply(polynomial, {Monomial(masks=masks): 1})


def power(polynomial: Polynomial, exponent: int) -> Polynomial | None:
    """The power of a multiple of a power of Z. None for any other polynomial, which may be zero."""
    if len(polynomial) != 1:
        return None
    ((monomial, coefficient),) = polynomial.items()
    if monomial != Monomial(z=monomial.z):
        return None
    try:
        return {Monomial(z=monomial.z * exponent): coefficient**exponent}
    except OverflowError:
        return None


def row_sum(polynomial: Polynomial) -> Polynomial | None:
    """The sum along the keys. Z and R are the same along a row, so they factor out."""
    total: Polynomial = {}
    for (e, z, d, r, masks), coefficient in polynomial.items():
        if e != 1 or d > 1 or masks:
            return None
        total = add(total, {Monomial(z=z, r=r + 1) if d else Monomial(z=z + 1, r=r): coefficient})
    return total


def without_masks(polynomial: Polynomial, masks: frozenset[Mask]) -> Polynomial:
    """Drops these masks from each monomial with E, which is zero outside them anyway."""
    total: Polynomial = {}
    for monomial, coefficient in polynomial.items():
        left = monomial.masks - masks if monomial.e else monomial.masks
        total = add(total, {monomial._replace(masks=left): coefficient})
    return total


def ratio(polynomial: Polynomial, unit: Polynomial) -> float | None:
    """The factor by which the polynomial is a multiple of `unit`, or None."""
    if polynomial.keys() != unit.keys():
        return None
    first, *others = (polynomial[monomial] / unit[monomial] for monomial in unit)
    is_multiple = math.isfinite(first) and all(math.isclose(first, other) for other in others)
    return first if is_multiple else None
