"""Runs a very deep network's repeated blocks in `lax.scan`, so that XLA compiles one of each.

A scan's arrays are stacked, under a key such as `40-103` for the blocks that it stands for. A
checkpoint stores them unstacked, with one name for each block.
"""

import re
from itertools import groupby

import jax
import numpy as np

from .base import Built, Layer, Rng, Shape, Tree
from .combinators import Chain

_MOST_UNROLLED_BLOCKS = 200
# A scan's gradients are all live at its end, until they have been applied.
_MOST_BLOCKS_IN_SCAN = 64
_STACKED = re.compile(r"(?<=/)(\d+)-(\d+)(?=/)")


def with_scans(layer: Layer) -> Layer:
    """Returns a very long chain with its repeated blocks in scans, and any other layer as it is."""
    if isinstance(layer, Chain) and len(layer.layers) > _MOST_UNROLLED_BLOCKS:
        return _Scanned(layer)
    return layer


def block_names(name: str) -> list[str]:
    """The checkpoint's names for the rows of a stacked array, or none if it isn't stacked."""
    if not (found := _STACKED.search(name)):
        return []
    numbers = range(int(found[1]), int(found[2]) + 1)
    return [f"{name[: found.start()]}{number}{name[found.end() :]}" for number in numbers]


class _Scanned:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._runs: dict[str, range] = {}
        """The numbers of the blocks in each scan, by the key of its arrays."""
        first = 0
        for _, alike in groupby(chain.layers):
            end = first + len(list(alike))
            for start in range(first, end, _MOST_BLOCKS_IN_SCAN):
                run = range(start, min(end, start + _MOST_BLOCKS_IN_SCAN))
                self._runs[f"{start}-{run[-1]}" if len(run) > 1 else str(start)] = run
            first = end

    def build(self, shape: Shape, rng: Rng) -> Built:
        def stack(*rows: np.ndarray) -> np.ndarray:
            # Without a generator only the shapes count, and take no memory.
            return np.stack(rows) if rng else np.broadcast_to(rows[0], (len(rows), *rows[0].shape))

        parameters, statistics = {}, {}
        for key, run in self._runs.items():
            blocks = []
            for number in run:
                shape, *arrays = self._chain.layers[number].build(shape, rng)
                blocks.append(arrays)
            stacked = jax.tree.map(stack, *blocks) if len(run) > 1 else blocks[0]
            parameters[key], statistics[key] = stacked
        return Built(shape, parameters, statistics)

    def apply(
        self, parameters: Tree, statistics: Tree, x: jax.Array, training: bool
    ) -> tuple[jax.Array, Tree]:
        updated = {}
        for key, run in self._runs.items():
            layer, arrays = self._chain.layers[run[0]], (parameters[key], statistics[key])

            def block(x: jax.Array, arrays: Tree, layer: Layer = layer) -> tuple[jax.Array, Tree]:
                return layer.apply(arrays[0], arrays[1], x, training)

            with jax.named_scope(f"{type(layer).__name__}_{key}"):
                if len(run) > 1:
                    x, updated[key] = jax.lax.scan(block, x, arrays)
                else:
                    x, updated[key] = block(x, arrays)
        return x, updated
