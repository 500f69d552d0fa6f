"""Tells a step's parameters and state from its inputs."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence

from .._report import Role


def pair_state(
    arguments: Sequence[Hashable],
    results: Sequence[Hashable],
    donations: Mapping[int, int],
    differentiates: bool,
) -> dict[int, int]:
    """For a result, the argument whose next value or whose gradient it is, going by their shapes.

    Most functions return the shape that they are given, so beside donations only a function that
    takes a gradient counts.
    """
    pairs = dict(donations)
    if differentiates:
        donated, waiting = set(pairs.values()), defaultdict[Hashable, deque[int]](deque)
        for number, shape in enumerate(arguments):
            if number not in donated:
                waiting[shape].append(number)
        for number, shape in enumerate(results):
            if number not in pairs and waiting[shape]:
                pairs[number] = waiting[shape].popleft()
    return pairs


def argument_role(is_paired: bool, differentiates: bool) -> Role:
    return "state" if is_paired else "input" if differentiates else "other"
