"""Graphs for the tests of the passes, and a check of a schedule that compiles nothing."""

from collections import defaultdict
from functools import cache

import jax
from steps import random_step

from shoehorn.profiler._ir import Group, Move, flatten, tensors_of
from shoehorn.profiler._jax import lowering_platform


def graph_of(step, arguments, donated):
    traced = jax.jit(step, donate_argnums=donated).trace(*jax.eval_shape(arguments))
    donors = [info.donated for info in jax.tree.leaves(traced.args_info)]
    return flatten(traced.jaxpr, donors, platform=lowering_platform(jax.devices()[0]))


@cache
def random_graph(seed):
    return graph_of(*random_step(seed), (0,) if seed % 2 else ())


def replay(candidate):
    graph = candidate.graph
    on_device, on_host, going, coming = set(graph.given), set(graph.streamed), set(), set()
    deaths = defaultdict(set)
    for tensor in tensors_of(graph, candidate.schedule):
        deaths[tensor.last].add(tensor.value)
    for position, action in enumerate(candidate.schedule):
        if isinstance(action, Group):
            assert set(action.reads) <= on_device - coming
            known = set(action.reads)
            for op in action.ops:
                assert known.issuperset(op.inputs)
                known.update(op.outputs)
            assert known.issuperset(action.writes)
            assert on_device.isdisjoint(action.writes)
            on_device -= {graph.in_place.get(value) for value in action.writes}
            on_device.update(action.writes)
        elif action.move is Move.OFFLOAD:
            assert action.value in on_device - coming
            going.add(action.value)
            on_host.discard(graph.aliases.get(action.value))
        elif action.move is Move.RELEASE:
            going.remove(action.value)
            on_host.add(action.value)
        elif action.move is Move.PREFETCH:
            assert action.value in on_host - on_device
            coming.add(action.value)
            on_device.add(action.value)
        else:
            coming.remove(action.value)
        dying = deaths[position]
        assert dying.isdisjoint(going | coming)
        on_device -= dying
    assert on_device - graph.given == set(graph.results) - graph.stored
    assert graph.stored <= on_host
