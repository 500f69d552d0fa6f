"""Puts the kernel in the place of the products that it stands for, within one graph."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ... import _jax
from ..._ir import Builder, Graph, Op, Saving, Value
from .call import OPERANDS, Call, Env
from .match import attentions_in
from .products import Attention

IsSupported = Callable[[_jax.AttentionKernel], bool]


def fuse_in(graph: Graph, is_supported: IsSupported) -> Graph:
    """Fuses attention outside the graph's loops. Returns the same graph if there is none."""
    attentions = _self_contained(graph, attentions_in(graph))
    calls = list(filter(None, (supported_call(graph, found, is_supported) for found in attentions)))
    if not calls:
        return graph
    builder, maskings = Builder(graph), dict[Hashable, list[Value]]()
    writers: dict[Op, _Writer] = {}
    for call in calls:
        writers |= dict.fromkeys(call.attention.results, _Writer(builder, call, maskings))
    for op in graph.ops:
        if op in writers:
            writers[op].add_result(op)
        else:
            builder.ops.append(op)
    savings = [
        Saving("fuse", call.attention.weights_bytes, call.attention.scores) for call in calls
    ]
    return builder.finish(replace(graph, savings=(*graph.savings, *savings)))


def supported_call(graph: Graph, attention: Attention, is_supported: IsSupported) -> Call | None:
    dtypes = {graph.avals[array.value].dtype for array in attention.arrays.values()}
    call = Call(graph, attention)
    return call if len(dtypes) == 1 and is_supported(call.kernel) else None


def _self_contained(graph: Graph, attentions: Sequence[Attention]) -> list[Attention]:
    """The attentions whose scores nothing else needs, and whose operands are made in time."""
    if not attentions:
        return []
    owners = {op: attention for attention in attentions for op in attention.results}
    needed = set(graph.results)
    for op in reversed(graph.ops):
        if op in owners:
            needed.update(_inputs(owners[op]))
        elif op.has_effects or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)

    made_at = {value: number for number, op in enumerate(graph.ops) for value in op.outputs}
    kept = []
    for attention in attentions:
        first = min(made_at[op.outputs[0]] for op in attention.results)
        is_ready = all(made_at.get(attention.arrays[role].value, -1) < first for role in OPERANDS)
        if is_ready and attention.scores.outputs[0] not in needed:
            kept.append(attention)
    return kept


def _inputs(attention: Attention) -> list[Value]:
    assert attention.logits
    masks = (mask.array for mask in attention.logits.masks)
    return [array.value for array in (*attention.arrays.values(), *masks)]


class _Writer:
    """Adds each kernel just before the first product that it stands for."""

    def __init__(self, builder: Builder, call: Call, maskings: dict[Hashable, list[Value]]) -> None:
        """Layers with the same masks share one of the `maskings`."""
        self._builder, self._call, self._maskings = builder, call, maskings
        self._masking: list[Value] = []
        self._operands: list[Value] = []
        self._forward: list[Value] = []
        self._gradients: list[Value] = []

    def add_result(self, product: Op) -> None:
        result = self._call.attention.results[product]
        if not self._forward:
            self._add_forward()
        if result.role != "output" and not self._gradients:
            self._add_backward(product)
        made = dict(zip(OPERANDS, self._gradients, strict=False)).get(result.role, self._forward[0])
        aval = self._builder.avals[product.outputs[0]]

        def converted(env: Env) -> list[Any]:
            return [self._call.result(result, env[made], _pick(env, self._masking), aval)]

        self._builder.define(converted, [made, *self._masking], product.outputs, product.origins)

    def _add_forward(self) -> None:
        call, scores = self._call, self._call.attention.scores
        if call.masks:
            key = tuple(call.masks), call.bias_axes, call.kernel.dtype
            if key not in self._maskings:
                masks = [mask.array.value for mask in call.masks]
                self._maskings[key] = self._add(call.masking, masks, scores)
            self._masking = self._maskings[key]

        def operands(env: Env) -> list[Any]:
            return call.operands(env, _pick(env, self._masking))

        def forward(env: Env) -> Sequence[Any]:
            return call.kernel.forward(*_pick(env, [*self._operands, *self._masking[:1]]))

        arrays = [call.attention.arrays[role].value for role in OPERANDS]
        self._operands = self._add(operands, [*arrays, *self._masking], scores)
        self._forward = self._add(forward, [*self._operands, *self._masking], scores)

    def _add_backward(self, product: Op) -> None:
        call = self._call

        def backward(env: Env) -> Sequence[Any]:
            (query, key, value), masking = _pick(env, self._operands), _pick(env, self._masking)
            bias, cotangent = masking[0] if masking else None, call.cotangent(env, masking)
            forward = _pick(env, self._forward)
            return call.kernel.backward(query, key, value, bias, forward, cotangent)

        inputs = [*self._operands, *self._masking, *self._forward]
        self._gradients = self._add(
            backward, [*inputs, call.attention.arrays["output"].value], product
        )

    def _add(
        self, function: Callable[[Env], Sequence[Any]], inputs: Sequence[Value], origin: Op
    ) -> list[Value]:
        return self._builder.define(function, inputs, (), origin.origins)


def _pick(env: Env, values: Iterable[Value]) -> list[Any]:
    return [env[value] for value in values]
