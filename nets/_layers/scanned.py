"""Runs a very deep network's repeated blocks in loops, so that XLA compiles only one of each.

A loop's arrays are stacked, under a key such as `40-103` for the blocks that it stands for.
A checkpoint has each block's own.
"""

import re
from itertools import groupby

import jax
import numpy as np

from .base import Built, Layer, Rng, Shape, Tree
from .combinators import Chain

_MOST_UNROLLED_BLOCKS = 200
# A loop's gradients are all live at its end, until they have been applied.
_MOST_BLOCKS_IN_LOOP = 64
_STACKED = re.compile(r"(?<=/)(\d+)-(\d+)(?=/)")


def with_scans(layer: Layer) -> Layer:
    if isinstance(layer, Chain) and len(layer.layers) > _MOST_UNROLLED_BLOCKS:
        return _Scanned(layer)
    return layer


def block_names(name: str) -> list[str]:
    """For the path of a stacked array, those of its rows. Any other has none."""
    if not (found := _STACKED.search(name)):
        return []
    numbers = range(int(found[1]), int(found[2]) + 1)
    return [f"{name[: found.start()]}{number}{name[found.end() :]}" for number in numbers]


class _Scanned:
    def __init__(self, chain: Chain) -> None:
        self._chain, self._runs, first = chain, dict[str, range](), 0
        for _, alike in groupby(chain.layers):
            end = first + len(list(alike))
            for start in range(first, end, _MOST_BLOCKS_IN_LOOP):
                run = range(start, min(end, start + _MOST_BLOCKS_IN_LOOP))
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
            own = jax.tree.map(stack, *blocks) if len(run) > 1 else blocks[0]
            parameters[key], statistics[key] = own
        return Built(shape, parameters, statistics)

    def apply(
        self, parameters: Tree, statistics: Tree, x: jax.Array, training: bool
    ) -> tuple[jax.Array, Tree]:
        updated = {}
        for key, run in self._runs.items():
            layer, own = self._chain.layers[run[0]], (parameters[key], statistics[key])

            def block(x: jax.Array, own: Tree, layer: Layer = layer) -> tuple[jax.Array, Tree]:
                return layer.apply(own[0], own[1], x, training)

            with jax.named_scope(f"{type(layer).__name__}_{key}"):
                x, updated[key] = jax.lax.scan(block, x, own) if len(run) > 1 else block(x, own)
        return x, updated
