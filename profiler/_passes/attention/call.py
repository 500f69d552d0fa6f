"""One attention as calls of the kernel: its operands' layout, and its masks as a bias.

cuDNN has no answer for a row that is wholly masked, where the written-out form averages all values
and gives the scores no gradient. A query of zeros without a mask does just that.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp

from ... import _jax
from ..._ir import Graph, Value, widened
from .axes import Axes, Axis, flat, rearranged, size_of
from .products import Attention, Result, Role

OPERANDS: tuple[Role, ...] = "query", "key", "value"

Env = Mapping[Value, Any]


class Call:
    def __init__(self, graph: Graph, attention: Attention) -> None:
        assert attention.logits
        self.attention, self._logits = attention, attention.logits
        shared, query, key = tuple(attention.shared), attention.query, attention.key
        # Any division into batch and heads is right. This one seldom needs a transpose.
        heads = shared[-1:] if len(shared) > 1 or shared > (query,) else ()
        self._batch = shared[: len(shared) - len(heads)]
        self._heads = (*heads, *(axis for axis in attention.rows if axis != query))
        queries = self._batch, (query,), self._heads, (attention.feature,)
        keys = self._batch, (key,), heads, (attention.feature,)
        self._axes: dict[Role, Axes] = {"query": queries, "output": queries}
        self._axes |= {"key": keys, "value": keys}

        has_bias = attention.pattern not in ("full", "causal")
        self.masks = sorted(self._logits.masks, key=lambda mask: mask[:2]) if has_bias else []
        varying = {axis for mask in self.masks for axis in flat(mask.array.axes)}
        outer = (() if varying.isdisjoint(axes) else axes for axes in (self._batch, self._heads))
        self.bias_axes: Axes = (*outer, (query,), (key,))
        self.kernel = _jax.AttentionKernel(
            dtype=graph.avals[attention.arrays["query"].value].dtype,
            query_shape=_shape(queries),
            key_shape=_shape(keys),
            bias_shape=_shape(self.bias_axes) if has_bias else None,
            is_causal=attention.pattern == "causal",
            scale=self._logits.scale,
            has_gradient=attention.has_gradient,
        )

    def masking(self, env: Env) -> list[Any]:
        """The bias, the queries that attend to any key, and the keys that any query attends to."""
        conditions = []
        for mask in self.masks:
            elements = rearranged(env[mask.array.value], mask.array.axes, _split(self.bias_axes))
            conditions.append(mask.allows(elements))
        allowed = jnp.broadcast_to(
            reduce(jnp.logical_and, conditions), _shape(_split(self.bias_axes))
        )
        allowed = allowed.reshape(_shape(self.bias_axes))
        attends = allowed.any(3, keepdims=True)
        bias = jnp.where(allowed | ~attends, 0, self.kernel.masking_bias)
        return [bias, attends[..., 0], allowed.any(2)]

    def operands(self, env: Env, masking: Sequence[Any]) -> list[Any]:
        query, key, value = (self._array(env, role) for role in OPERANDS)
        if self.attention.pattern == "unknown":
            _, attends, is_attended = masking
            # A selection hides the NaN of a padded key, and a bias wouldn't.
            query, key = self._where("query", attends, query), self._where("key", is_attended, key)
        return [query, key, value]

    def cotangent(self, env: Env, masking: Sequence[Any]) -> Any:
        cotangent = self._array(env, "output")
        return self._where("output", masking[1], cotangent) if self._makes_nan else cotangent

    def result(self, result: Result, made: Any, masking: Sequence[Any], aval: Any) -> Any:
        """The value of the replaced product, from the kernel's output for that role."""
        role = result.role
        if self.attention.pattern == "unknown" and role == "query":
            made = self._where(role, masking[1], made)
        elif self._makes_nan and role == "output":
            made = self._where(role, masking[1], made, jnp.nan)
        elif self._makes_nan and role == "value":
            has_empty_row = ~masking[1].all(2, keepdims=True)
            made = jnp.where(self._spread(role, has_empty_row), jnp.nan, made)
        made = rearranged(made, self._axes[role], result.axes)
        if not math.isclose(result.scale, 1):
            made = widened(made) * result.scale
        return _jax.typed_as(aval, made)

    @property
    def _makes_nan(self) -> bool:
        return self.attention.pattern == "unknown" and self._logits.empty_row_is_nan

    def _array(self, env: Env, role: Role) -> Any:
        value, axes = self.attention.arrays[role]
        return rearranged(env[value], axes, self._axes[role])

    def _where(self, role: Role, flags: Any, array: Any, fill: float = 0) -> Any:
        return jnp.where(self._spread(role, flags), array, fill)

    def _spread(self, role: Role, flags: Any) -> Any:
        """Broadcasts flags of shape (batch, heads, length) to that operand's dimensions. A key
        head's flag is set if that of any of its query heads is."""
        (batch, heads, length), role_heads = flags.shape, size_of(self._axes[role][2])
        if heads > role_heads:
            flags = flags.reshape(batch, role_heads, heads // role_heads, length).any(2)
        return flags.transpose(0, 2, 1)[..., None]


def _shape(axes: Axes) -> tuple[int, ...]:
    return tuple(map(size_of, axes))


def _split(axes: Axes) -> tuple[tuple[Axis], ...]:
    return tuple((axis,) for axis in flat(axes))
