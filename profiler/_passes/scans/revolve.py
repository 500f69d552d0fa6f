"""Binomial checkpointing: Griewank and Walther's Revolve (ACM TOMS 26, 2000).

With s checkpoints, and no step run more than r times, C(s + r, s) steps can be reversed. Placing
each checkpoint by that number runs the fewest steps that any schedule can.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np


def forward_steps(length: int, slots: int) -> int:
    """How many steps run forwards, counting the first pass, but not the run that each step gets
    just before it is reversed."""
    repeats = _repeats(length, slots)
    return repeats * length - math.comb(slots + repeats, slots + 1)


def first_checkpoints(length: int, slots: int) -> list[int]:
    """The steps whose carries the first forward pass saves."""
    advance, places = advance_rule(length, slots, np), [0]
    while length - places[-1] > 1:
        places.append(places[-1] + int(advance(length - places[-1], slots + 1 - len(places))))
    return places[:-1]


def advance_rule(length: int, slots: int, numpy: Any) -> Callable[[Any, Any], Any]:
    """Returns `advance(steps, free)`: the distance to the next checkpoint, given the steps left to
    reverse and the free slots. With `jnp` for `numpy`, a program can work that out as it runs."""
    reversible = np.ones((slots + 1, _repeats(length, slots) + 1), np.int64)
    for row in range(1, slots + 1):
        reversible[row] = np.minimum(np.cumsum(reversible[row - 1]), length)
    table = numpy.asarray(reversible.astype(np.int32))

    def advance(steps: Any, free: Any) -> Any:
        fewer = (table[free] < steps).sum(dtype=np.int32) - 1
        return numpy.minimum(table[free, fewer], steps - table[free - 1, fewer])

    return advance


def _repeats(length: int, slots: int) -> int:
    return next(r for r in range(length) if math.comb(slots + r, r) >= length)
