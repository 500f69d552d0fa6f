"""What each layer costs in time and bytes, for a microbatch of any size."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._ir import Group, Hardware, Value, size_of
from .estimates import estimate_as_written, fixed_seconds
from .layers import Layers, fuse_update
from .roles import Role
from .trace import TrainingStep

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Linear:
    """For each layer, cut or group: a fixed part, and a part for each example."""

    parts: Floats

    @classmethod
    def zeros(cls, length: int) -> "Linear":
        return cls(np.zeros((length, 2)))

    def at(self, examples: int) -> Floats:
        return self.parts @ np.array([1.0, examples])


@dataclass(frozen=True)
class Tables:
    forward_seconds: Linear
    backward_seconds: Linear
    update_seconds: Floats
    state: Floats
    parameters: Floats
    """The part of the state that the forward pass reads."""
    totals: Floats
    largest_total: Floats
    waits: Floats
    """Above 0 where a layer's update needs another layer's gradients."""
    saved: Linear
    """What the backward pass reads of the forward pass, and the batch."""
    fed: Linear
    """What the layer reads of the batch."""
    group_layers: NDArray[np.int64]
    working: Linear
    """For each group, what is live beside the saved values."""
    least_working: Linear
    """As `working`, with the saved values that the group itself reads or writes."""
    sent_on: Linear
    """For each cut, from the one before the first layer to the one after the last."""
    sent_back: Linear
    sent_once: Floats

    def __len__(self) -> int:
        return len(self.state)


def tabulate(step: TrainingStep, layers: Layers, hardware: Hardware) -> Tables:
    """Reads the costs off the step's probe, whose shapes show what grows with the microbatch."""
    roles, graph, count = layers.roles, layers.roles.graph, len(layers)

    @cache
    def parts_of(value: Value) -> Floats:
        size = graph.sizes[value]
        return np.array([0, size / step.prime] if step.grows(graph, value) else [size, 0.0])

    def by_layer(pairs: Iterable[tuple[int, Any]], *, linear: bool = False) -> Floats:
        sums = np.zeros((count, 2) if linear else count)
        for layer, amount in pairs:
            sums[layer] += amount
        return sums

    seconds = {role: Linear.zeros(count) for role in (Role.FORWARD, Role.BACKWARD)}
    estimated = estimate_as_written(graph, list(layers.groups), hardware)
    for group, layer in layers.groups.items():
        # Adding to a total is priced with the number of microbatches.
        if not group.writes or group.writes[0] not in roles.totals:
            fixed = fixed_seconds(step, estimated, group)
            per_example = (estimated.costs.seconds[group] - fixed) / step.prime
            seconds[layers.role(group) or Role.FORWARD].parts[layer] += fixed, per_example
    update, update_groups = fuse_update(layers)
    update_seconds = estimate_as_written(update, list(update_groups), hardware).costs.seconds

    forward, backward = (
        sorted((n for n in layers.groups if layers.role(n) is role), key=key)
        for role, key in (
            (Role.FORWARD, layers.groups.__getitem__),
            (Role.BACKWARD, lambda group: -layers.groups[group]),
        )
    )
    groups = forward + backward
    made_in = {value: layers.groups[group] for group in groups for value in group.writes}
    of_forward = {value for group in forward for value in group.writes}
    saved = {value for group in backward for value in group.reads if value in of_forward}
    fed = {(layers.groups[n], v) for n in groups for v in n.reads if v in roles.batch}
    total_bytes = [(made_in[total], size_of(roles.held_as(total))) for total in roles.totals]
    largest_total = np.zeros(count)
    np.maximum.at(largest_total, *np.array(total_bytes).T)
    state = by_layer(zip(layers.owners, graph.sizes, strict=False))
    totals = by_layer(total_bytes)
    working, least_working = _working(groups, saved | set(roles.totals), saved, parts_of)
    sent_on, sent_back = _sent(layers, groups, made_in, parts_of)
    sent_once, waits = _sent_once(layers, made_in)
    return Tables(
        forward_seconds=seconds[Role.FORWARD],
        backward_seconds=seconds[Role.BACKWARD],
        update_seconds=by_layer((at, update_seconds[group]) for group, at in update_groups.items()),
        state=state,
        parameters=by_layer((layer, graph.sizes[leaf]) for leaf, layer in layers.readers.items()),
        totals=totals,
        largest_total=largest_total,
        waits=waits,
        saved=Linear(by_layer(((made_in[v], parts_of(v)) for v in saved), linear=True)),
        fed=Linear(by_layer(((layer, parts_of(v)) for layer, v in fed), linear=True)),
        group_layers=np.array([layers.groups[group] for group in groups]),
        working=working,
        least_working=least_working,
        sent_on=sent_on,
        sent_back=sent_back,
        sent_once=sent_once,
    )


def _working(
    groups: Sequence[Group],
    held: set[Value],
    saved: set[Value],
    parts_of: Callable[[Value], Floats],
) -> tuple[Linear, Linear]:
    last_read = {value: at for at, group in enumerate(groups) for value in group.reads}
    changes, own = np.zeros((len(groups) + 1, 2)), np.zeros((len(groups), 2))
    for at, group in enumerate(groups):
        for value in group.writes:
            if value not in held:
                changes[at] += parts_of(value)
                changes[last_read.get(value, at) + 1] -= parts_of(value)
        for value in saved.intersection(group.reads + group.writes):
            own[at] += parts_of(value)
    live = changes.cumsum(0)[:-1]
    return Linear(live), Linear(live + own)


def _sent(
    layers: Layers,
    groups: Sequence[Group],
    made_in: dict[Value, int],
    parts_of: Callable[[Value], Floats],
) -> tuple[Linear, Linear]:
    read_in = defaultdict(list)
    for group in groups:
        for value in filter(made_in.__contains__, group.reads):
            read_in[value].append(layers.groups[group])
    on, back = np.zeros((2, len(layers) + 1, 2))
    for value, readers in read_in.items():
        on[made_in[value] + 1 : max(readers) + 1] += parts_of(value)
        back[min(readers) + 1 : made_in[value] + 1] += parts_of(value)
    return Linear(on), Linear(back)


def _sent_once(layers: Layers, made_in: dict[Value, int]) -> tuple[Floats, Floats]:
    """The bytes that cross each cut once a step, and which layers' updates wait for any."""
    sizes, sent, waits = layers.roles.graph.sizes, np.zeros(len(layers) + 1), np.zeros(len(layers))
    homes = made_in | {value: layer for op, layer in layers.updates.items() for value in op.outputs}
    trips = {
        (v, homes[v], at) for op, at in layers.updates.items() for v in op.inputs if v in homes
    }
    waits[[end for _, start, end in trips if start != end]] = 1
    trips |= {(leaf, layers.owners[leaf], layer) for leaf, layer in layers.readers.items()}
    for value, *ends in trips:
        sent[min(ends) + 1 : max(ends) + 1] += sizes[value]
    return sent, waits
