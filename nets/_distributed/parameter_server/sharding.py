"""A server's shard has an equal stretch of each array of a tree, so that any solver takes it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..._layers import Tree


def cut(tree: Tree, count: int) -> list[Tree]:
    """Each shard has the whole of a scalar, such as the solver's count."""

    def stretches(leaf: Any) -> list[Any]:
        array = np.asarray(leaf)
        return np.array_split(array.reshape(-1), count) if array.ndim else [array] * count

    leaves, structure = jax.tree.flatten(tree)
    cut_leaves = list(map(stretches, leaves))
    return [jax.tree.unflatten(structure, [own[n] for own in cut_leaves]) for n in range(count)]


def join(shards: Sequence[Tree], like: Tree) -> Tree:
    def whole(form: Any, *stretches: Any) -> Any:
        return np.concatenate(stretches).reshape(form.shape) if form.shape else stretches[0]

    return jax.tree.map(whole, like, *shards)
