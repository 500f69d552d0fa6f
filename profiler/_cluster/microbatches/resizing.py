"""The shapes, parameters and indices that differ between the whole batch and a microbatch."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._ir import Op
from ..._passes.tile import Call, draw_at, with_item
from .axes import BatchAxis, Tiling


@dataclass(frozen=True)
class Resizer:
    """Resizes from the whole batch to a microbatch. Its methods on arrays are traced."""

    batch_size: int
    size: int

    def scaled(self, length: int) -> int:
        return int(length) // self.batch_size * self.size

    def aval(self, whole: Any, axis: BatchAxis) -> Any:
        length = self.scaled(whole.shape[axis.axis])
        return whole.update(shape=with_item(whole.shape, axis.axis, length))

    def changes(self, op: Op, tiling: Tiling, shape: tuple[int, ...]) -> dict[str, Any]:
        """The new values of the parameters that hold lengths along the batch's axis."""
        assert op.equation
        parameters, first = op.equation.params, next(iter(tiling.operands), None)

        def scaled(name: str) -> dict[str, Any]:
            assert first
            lengths = parameters[name]
            return {name: with_item(lengths, first.axis, self.scaled(lengths[first.axis]))}

        match op.name:
            case "broadcast_in_dim" | "max_pool_spread":
                return {"shape": shape}
            case "reshape":
                return {"new_sizes": shape}
            case "dynamic_slice":
                return {"slice_sizes": shape}
            case "slice":
                return scaled("start_indices") | scaled("limit_indices")
            case "gather" if first and parameters["slice_sizes"][first.axis] > 1:
                return scaled("slice_sizes")
            case "pad" if first:
                edges = tuple(map(self.scaled, parameters["padding_config"][first.axis]))
                return {
                    "padding_config": with_item(parameters["padding_config"], first.axis, edges)
                }
            case "split" if first and first.axis == parameters["axis"]:
                return {"sizes": tuple(map(self.scaled, parameters["sizes"]))}
            case "scan":
                return {"length": self.scaled(parameters["length"])}
        return {}

    def taken(self, axis: BatchAxis, number: jax.Array, whole: jax.Array) -> jax.Array:
        places = self._places(whole.shape, axis, number)
        return whole.at[(slice(None),) * axis.axis + (places,)].get(mode="clip")

    def generated(self, call: Call, axis: BatchAxis, number: jax.Array, *key: jax.Array) -> Any:
        """The tile of a draw or of an `iota`."""
        places = self._places(call.shape, axis, number)
        if key:
            return draw_at(call, axis.axis, places, *key)
        shape = with_item(call.shape, axis.axis, len(places))
        if axis.axis != call.parameters["dimension"]:
            return call.bind(shape=shape)
        return lax.broadcast_in_dim(places, shape, (axis.axis,)).astype(call.outputs[0].dtype)

    def own_rows(self, axis: BatchAxis, column: int, indices: jax.Array) -> jax.Array:
        """Turns one column of indices from rows of the whole batch into rows of the microbatch."""
        period, own = axis.stride * self.batch_size, axis.stride * self.size
        rows = indices.astype(np.int32)
        rows = (rows // period * own + rows % period % own).astype(indices.dtype)
        columns = lax.broadcasted_iota(np.int32, indices.shape, indices.ndim - 1)
        return jnp.where(columns == column, rows, indices)

    def _places(self, shape: tuple[int, ...], axis: BatchAxis, number: jax.Array) -> jax.Array:
        """Where the microbatch's rows lie in the whole batch."""
        period, own = np.uint32(axis.stride * self.batch_size), np.uint32(axis.stride * self.size)
        rows = lax.iota(np.uint32, self.scaled(shape[axis.axis]))
        return rows // own * period + number * own + rows % own
