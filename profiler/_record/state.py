"""Tells a step's parameters and state from its inputs and outputs."""

import re
from collections import defaultdict
from itertools import chain

from .dependencies import Dependencies, dependencies_of
from .hlo import Module
from .protos import shape_text

_COUNTER_OR_KEY = re.compile(r"[iu]\d+\[\]|u32\[[24]\]")


def pair_state(module: Module) -> dict[int, int]:
    """Maps each result that is an argument's next value, or its gradient, to that argument.

    A donation says so outright. Most functions return the shape that they are given, so shapes
    count only in one that takes a gradient. Even there a shape isn't enough: a model's output may
    have that of its batch.
    """
    pairs = dict(module.donations)
    if not module.takes_gradient:
        return pairs
    donated = set(pairs.values())
    unpaired: dict[str, list[int]] = defaultdict(list)
    for argument, parameter in enumerate(module.parameters):
        if argument not in donated:
            unpaired[shape_text(parameter.shape)].append(argument)
    shapes = [shape_text(shape) for shape in module.result_shapes]
    results = [n for n, shape in enumerate(shapes) if n not in pairs and unpaired[shape]]
    if not results:
        return pairs

    dependencies = dependencies_of(module)
    # Results of the forward pass go first, since they suit only some arguments of their shape.
    for result in sorted(results, key=dependencies.needs_backward_pass):
        alike = unpaired[shapes[result]]
        # A batch may have a weight's shape, so an argument that the result updates is preferred.
        updated = (argument for argument in alike if dependencies.updates(result, argument))
        for argument in chain(updated, alike):
            if _may_pair(module, dependencies, result, argument):
                pairs[result] = argument
                alike.remove(argument)
                break
    return pairs


def _may_pair(module: Module, dependencies: Dependencies, result: int, argument: int) -> bool:
    if dependencies.needs_backward_pass(result):
        # A gradient, or what an optimiser makes of one.
        return True
    if not dependencies.needs_argument(result, argument):
        return False
    if not dependencies.feeds_backward_pass(argument):
        # Such as batch normalisation's running mean.
        return True
    is_copy = module.opcode(module.root, module.result_indices[result]) == "copy"
    is_frozen_weight = is_copy and dependencies.needs_only(result, argument)
    shape = shape_text(module.result_shapes[result])
    return is_frozen_weight or bool(_COUNTER_OR_KEY.fullmatch(shape))
