"""Lines a step up as a chain of layers, so that any run of them can be a stage.

A layer has one product, convolution or loop of the forward pass, and ends where the fewest bytes
cross. A group of the backward pass goes to the earliest layer that has all that it needs, and an
operation of the update to where its largest operand is.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import jax.numpy as jnp
import numpy as np

from .._ir import CHEAP, Graph, Group, Op, Value, needed_ops, work
from .._passes import fusion_groups
from .roles import Role, Roles


@dataclass(frozen=True, eq=False)
class Layers:
    roles: Roles
    mains: Sequence[Op]
    """Each layer's product, convolution or loop."""
    groups: Mapping[Group, int]
    """The layer of each fusion group that runs for every microbatch."""
    updates: Mapping[Op, int]
    """The layer of each operation of the update, and of other results that need no batch."""
    owners: Sequence[int]
    """For each leaf of the state, the layer that updates it."""
    readers: Mapping[Value, int]
    """For a leaf that the forward pass reads, the first layer that does."""
    state_scalars: Mapping[Op, int]
    """Scalars that are made from the state alone, such as a penalty's terms. Each is worked out
    where its leaf is, so that the leaf need not travel."""

    def __len__(self) -> int:
        return len(self.mains)

    def role(self, group: Group) -> Role | None:
        return self.roles.of.get(group.ops[-1])


def find_layers(roles: Roles) -> Layers:
    graph, totals = roles.graph, tuple(roles.totals)
    repeated = needed_ops(
        [
            op
            for op in graph.ops
            if (roles.of[op] is not Role.UPDATE if op in roles.of else not op.has_effects)
        ],
        totals,
    )
    _, groups = fusion_groups(replace(graph, ops=tuple(repeated), results=totals, returned=totals))
    forward, backward, loose = (
        [group for group in groups if roles.of.get(group.ops[-1]) is role]
        for role in (Role.FORWARD, Role.BACKWARD, None)
    )
    placed, mains = _cut_forward_pass(graph, forward)
    last, state_scalars = len(mains) - 1, _state_scalars(roles)
    readers = _first_readers(roles, placed, state_scalars)
    homes = _spread(roles, readers)
    made_in = {value: layer for group, layer in placed.items() for value in group.writes}
    placed |= _place_backward_pass(backward, homes | made_in, _goals(roles, readers))
    made_in |= {value: layer for group, layer in placed.items() for value in group.writes}

    updates = _place_update(roles, {total: made_in[total] for total in totals}, last)
    for old, new in zip(roles.state, graph.results, strict=False):
        updates.setdefault(roles.makers[new], readers.get(old, homes.get(new, last)))
    effects = (op for op in graph.ops if op not in roles.of and op.has_effects)
    for op in (*map(roles.makers.__getitem__, graph.results), *effects):
        updates.setdefault(op, last)
    owners = [updates[roles.makers[new]] for new in graph.results[: roles.states]]
    owned = _spread(roles, dict(enumerate(owners)))
    return Layers(
        roles,
        mains,
        _with_loose_groups(placed, loose),
        updates,
        owners,
        readers,
        {op: owned[op.outputs[0]] for op in state_scalars if op not in updates},
    )


def fuse_update(layers: Layers) -> tuple[Graph, dict[Group, int]]:
    """The graph of the update alone, and the layer of each of its fusion groups."""
    roles, graph = layers.roles, layers.roles.graph
    once_a_step = [op for op in graph.ops if roles.of.get(op) in (None, Role.UPDATE)]
    ops = tuple(needed_ops(once_a_step, graph.results))
    update = replace(graph, ops=ops, arguments=(*graph.arguments, *roles.totals))
    update, groups = fusion_groups(update)
    placed, loose = {}, []
    for group in groups:
        if group.ops[-1] in layers.updates:
            placed[group] = layers.updates[group.ops[-1]]
        else:
            loose.append(group)
    return update, _with_loose_groups(placed, loose)


def _cut_forward_pass(graph: Graph, groups: Sequence[Group]) -> tuple[dict[Group, int], list[Op]]:
    heavy = [at for at, group in enumerate(groups) if _computes(group.ops[-1])] or [len(groups) - 1]
    last_read = {value: at for at, group in enumerate(groups) for value in group.reads}
    changes = np.zeros(len(groups) + 1, np.int64)
    for at, group in enumerate(groups):
        for value in filter(last_read.__contains__, group.writes):
            changes[at] += graph.sizes[value]
            changes[last_read[value]] -= graph.sizes[value]
    after = changes.cumsum()
    ends = [stop - 1 - after[start:stop][::-1].argmin() for start, stop in pairwise(heavy)]
    layers = np.searchsorted(ends, range(len(groups))).tolist()
    mains = [groups[at].ops[-1] for at in heavy] if groups else [graph.ops[0]]
    return dict(zip(groups, layers, strict=True)), mains


def _computes(op: Op) -> bool:
    return bool(op.equation and work(op.equation)[0])


def _state_scalars(roles: Roles) -> dict[Op, None]:
    graph, from_state, found = roles.graph, set(roles.state), dict[Op, None]()
    digested: set[Value] = set()
    for op in graph.ops:
        if op in roles.of or op.has_effects:
            continue
        if not digested.isdisjoint(op.inputs):
            digested.update(op.outputs)
        elif not from_state.isdisjoint(op.inputs):
            output = graph.avals[op.outputs[0]]
            is_scalar = len(op.outputs) == output.size == 1
            reduces = op.name not in CHEAP and any(graph.avals[v].size > 1 for v in op.inputs)
            if is_scalar and reduces and jnp.issubdtype(output.dtype, np.inexact):
                found[op] = None
                digested.update(op.outputs)
            else:
                from_state.update(op.outputs)
    return found


def _first_readers(
    roles: Roles, forward: Mapping[Group, int], state_scalars: Iterable[Op]
) -> dict[Value, int]:
    first: dict[Value, int] = {}
    for group, layer in forward.items():
        for value in group.reads:
            first.setdefault(value, layer)
    for op in reversed(roles.graph.ops):
        if op not in roles.of and op not in state_scalars:
            for layer in (first[value] for value in op.outputs if value in first):
                first |= {value: min(layer, first.get(value, layer)) for value in op.inputs}
    return {leaf: first[leaf] for leaf in roles.state if leaf in first}


def _spread(roles: Roles, of_leaves: Mapping[Value, int]) -> dict[Value, int]:
    """Gives each value that needs no batch the layer of its largest operand."""
    layers, sizes = dict(of_leaves), roles.graph.sizes
    for op in roles.graph.ops:
        if op not in roles.of and (known := [value for value in op.inputs if value in layers]):
            layers |= dict.fromkeys(op.outputs, layers[max(known, key=sizes.__getitem__)])
    return layers


def _goals(roles: Roles, readers: Mapping[Value, int]) -> dict[Value, int]:
    """For a gradient, the layer of the parameter that it changes."""
    graph = roles.graph
    goals = {graph.results[leaf]: layer for leaf, layer in readers.items()}
    for op in reversed(roles.of.keys()):  # type: ignore[call-overload]
        if roles.of[op] is Role.UPDATE:
            for output in filter(goals.__contains__, op.outputs):
                alike = (v for v in op.inputs if graph.avals[v].size == graph.avals[output].size)
                goals |= {value: goals[output] for value in alike if value not in goals}
    return goals


def _place_backward_pass(
    groups: Sequence[Group], homes: Mapping[Value, int], goals: Mapping[Value, int]
) -> dict[Group, int]:
    wanted_in = defaultdict(int, goals)
    placed = {}
    for group in reversed(groups):
        needs = (homes[value] for value in group.reads if value in homes)
        layer = placed[group] = max([0, *needs, *(wanted_in[value] for value in group.writes)])
        for value in group.reads:
            wanted_in[value] = max(wanted_in[value], layer)
    return dict(reversed(placed.items()))


def _place_update(roles: Roles, totals: Mapping[Value, int], last: int) -> dict[Op, int]:
    """An operation with equal operands from several layers, such as a norm, goes to the last."""
    layers, avals, placed = dict(totals), roles.graph.avals, {}
    for op, role in roles.of.items():
        if role is Role.UPDATE:
            known = [value for value in op.inputs if value in layers]
            largest = max(avals[value].size for value in known)
            rivals = {layers[value] for value in known if avals[value].size == largest}
            placed[op] = rivals.pop() if len(rivals) == 1 else last
            layers |= dict.fromkeys(op.outputs, placed[op])
    return placed


def _with_loose_groups(placed: Mapping[Group, int], loose: Sequence[Group]) -> dict[Group, int]:
    """A group that doesn't depend on the batch counts in a layer that reads it."""
    groups, read_in = dict(placed), {v: layer for n, layer in placed.items() for v in n.reads}
    for group in reversed(loose):
        if layers := [read_in[value] for value in group.writes if value in read_in]:
            groups[group] = layers[0]
            read_in |= dict.fromkeys(group.reads, layers[0])
    return groups
