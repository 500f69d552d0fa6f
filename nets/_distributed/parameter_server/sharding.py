"""Shards a tree over the servers: each gets an equal slice of every flattened array.

A shard has the tree's own structure, so any elementwise optimiser works on it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..._layers import Tree


def shard(tree: Tree, count: int) -> list[Tree]:
    """Splits the tree into `count` shards. A scalar, such as a step count, is in all of them."""

    def slices(leaf: Any) -> list[Any]:
        array = np.asarray(leaf)
        return np.array_split(array.reshape(-1), count) if array.ndim else [array] * count

    leaves, structure = jax.tree.flatten(tree)
    sliced = [slices(leaf) for leaf in leaves]
    return [jax.tree.unflatten(structure, [leaf[n] for leaf in sliced]) for n in range(count)]


def unshard(shards: Sequence[Tree], like: Tree) -> Tree:
    def whole(abstract: Any, *slices: Any) -> Any:
        return np.concatenate(slices).reshape(abstract.shape) if abstract.shape else slices[0]

    return jax.tree.map(whole, like, *shards)
