"""Value numbering and constant folding: which values are equal, and which are known in advance."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from ..._ir import CHEAP, Graph, Op, Operand, Value
from .axes import is_copy, only_reshapes, parameter

_MOST_CONSTANT_OPS = 200
"""The most operations behind a constant, with each use counted. It bounds the recursion."""
_TYPES = frozenset(map(np.dtype, (*"?bBhHiIlLefd", jax.numpy.bfloat16)))
"""The types that NumPy computes with as XLA does."""
_MOVES = frozenset({"broadcast_in_dim", "slice", "transpose"})


def _divide(x: Any, y: Any) -> Any:
    """XLA's integers round towards zero."""
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


_IN_NUMPY: dict[str, Any] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "convert_element_type": np.asarray,
    "div": _divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "log": np.log,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, no, yes: np.where(which, yes, no),
    "sqrt": np.sqrt,
    "sub": np.subtract,
}


class Dataflow:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.positions = {op: position for position, op in enumerate(graph.ops)}
        self.readers: dict[Value, list[Op]] = defaultdict(list)
        self.memo: dict[Hashable, Any] = {}
        self._firsts: dict[Value, Value] = {}
        self._constant_ops = dict.fromkeys(filter(self._is_numeric, graph.constants), 1)
        self._numbers: dict[Value, Any] = {}
        self._arrays: dict[Value, Any] = {}
        for value in self._constant_ops:
            if graph.avals[value].size == 1:
                self._numbers[value] = self._array(value).reshape(())
        seen: dict[Hashable, Value] = {}
        for op in graph.ops:
            for value in op.inputs:
                self.readers[value].append(op)
            if op.name in CHEAP or op.name == "reduce_sum":
                self._number_value(op, seen)
                self._fold(op)

    def first(self, value: Value) -> Value:
        """The earliest value that cheap work makes in the same way, as under `jax.checkpoint`."""
        return self._firsts.get(value, value)

    def is_constant(self, operand: Operand) -> bool:
        return not isinstance(operand, Value) or operand in self._constant_ops

    def number(self, operand: Operand) -> float | None:
        """The value of a constant whose elements are plainly all the same, or else None."""
        number = self._scalar(operand)
        return None if number is None else float(number)

    def elements(self, operand: Operand, indices: Sequence[Any]) -> Any:
        """A constant's elements at these indices. Those are one array for each dimension, and
        broadcast together. The result has size 1 where it plainly doesn't depend on them."""
        if (number := self._scalar(operand)) is not None:
            return number
        assert isinstance(operand, Value)
        graph = self.graph
        if operand in graph.constants:
            return self._array(operand)[tuple(indices)]
        op, aval = graph.makers[operand], graph.avals[operand]
        if op.name == "iota":
            return np.asarray(indices[parameter(op, "dimension")]).astype(aval.dtype)
        indices, operands = self._operand_indices(op, indices), []
        for source in op.operands:
            pairs = zip(indices, graph.aval_of(source).shape, strict=False)
            operands.append(self.elements(source, [at if size > 1 else 0 for at, size in pairs]))
        return self._apply(op, operands)

    def _operand_indices(self, op: Op, indices: Sequence[Any]) -> Sequence[Any]:
        if op.name == "broadcast_in_dim":
            return [indices[dimension] for dimension in parameter(op, "broadcast_dimensions")]
        if op.name == "transpose":
            return [indices[dimension] for dimension in np.argsort(parameter(op, "permutation"))]
        if op.name == "slice":
            strides = parameter(op, "strides") or [1] * len(indices)
            steps = zip(parameter(op, "start_indices"), strides, indices, strict=True)
            return [start + stride * at for start, stride, at in steps]
        if op.name in _IN_NUMPY:
            return indices
        old, new = self.graph.aval_of(op.operands[0]).shape, self.graph.avals[op.outputs[0]].shape
        if [size for size in old if size > 1] != [size for size in new if size > 1]:
            return np.unravel_index(np.ravel_multi_index(tuple(indices), new), old)
        kept = (at for at, size in zip(indices, new, strict=True) if size > 1)
        return [next(kept) if size > 1 else 0 for size in old]

    def _number_value(self, op: Op, seen: dict[Hashable, Value]) -> None:
        operands: list[Hashable] = []
        for operand in op.operands:
            if isinstance(operand, Value):
                operands.append(self.first(operand))
            else:
                operands.append((operand.aval, np.asarray(operand.val).tobytes()))
        if op.inputs and is_copy(self.graph, op):
            self._firsts[op.outputs[0]] = self.first(op.inputs[0])
        elif op.equation:
            key = op.name, tuple(op.equation.params.items()), tuple(operands)
            self._firsts[op.outputs[0]] = seen.setdefault(key, op.outputs[0])

    def _fold(self, op: Op) -> None:
        if not all(map(self.is_constant, op.operands)) or not self._can_evaluate(op):
            return
        count = 1 + sum(self._constant_ops[value] for value in op.inputs)
        if count <= _MOST_CONSTANT_OPS:
            self._constant_ops[op.outputs[0]] = count
            scalars = list(map(self._scalar, op.operands))
            if scalars and all(scalar is not None for scalar in scalars):
                self._numbers[op.outputs[0]] = self._apply(op, scalars)

    def _can_evaluate(self, op: Op) -> bool:
        if not all(map(self._is_numeric, (*op.operands, *op.outputs))):
            return False
        if op.name == "select_n":
            return len(op.operands) == 3
        is_listed = op.name in _IN_NUMPY or op.name in _MOVES or op.name == "iota"
        return is_listed or only_reshapes(self.graph, op)

    def _is_numeric(self, operand: Operand) -> bool:
        aval = self.graph.aval_of(operand)
        if not isinstance(aval, jax.core.ShapedArray) or not aval.size:
            return False
        return aval.dtype in _TYPES

    def _apply(self, op: Op, operands: Sequence[Any]) -> Any:
        with np.errstate(all="ignore"):
            made = _IN_NUMPY.get(op.name, np.asarray)(*operands)
            return np.asarray(made).astype(self.graph.avals[op.outputs[0]].dtype, copy=False)

    def _scalar(self, operand: Operand) -> Any:
        if isinstance(operand, Value):
            return self._numbers.get(operand)
        if not self._is_numeric(operand):
            return None
        with np.errstate(all="ignore"):
            return np.asarray(operand.val).astype(self.graph.aval_of(operand).dtype)

    def _array(self, value: Value) -> Any:
        if value not in self._arrays:
            array = np.asarray(jax.device_get(self.graph.constants[value]))
            self._arrays[value] = array.astype(self.graph.avals[value].dtype, copy=False)
        return self._arrays[value]
