"""Properties of plans for random graphs. Nothing is compiled: a schedule is replayed by names."""

import random
from dataclasses import replace
from functools import cache

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from steps import ROWS, WIDTH, mlp_arguments, mlp_step, random_step
from test_packing import assert_apart

from shoehorn.profiler._ir.costs import HARDWARE, Costs, duration, memory_profile
from shoehorn.profiler._ir.from_jaxpr import flatten
from shoehorn.profiler._ir.schedule import Move, Stage, tensors_of
from shoehorn.profiler._passes import POLICIES
from shoehorn.profiler.plan._layout import Draft
from shoehorn.profiler.plan._packing import Block
from shoehorn.profiler.plan._planner import Planner

ACTIVATION = ROWS * WIDTH * 4


class Estimates:
    hardware = HARDWARE["cpu"]

    def __init__(self, link=2e9, lower_tier=2**40):
        self.link_bytes_per_second, self.lower_tier_bytes = lambda: link, lambda: lower_tier

    def workspaces(self, graph, stages, *, tuned):
        """A stage holds one of the values that it makes and doesn't write."""
        inner = {s: {v for op in s.ops for v in op.outputs} - set(s.writes) for s in stages}
        return {s: max((graph.sizes[v] for v in inner[s]), default=0) for s in stages}

    def seconds(self, graph, stages, *, tuned):
        return {}

    def device_seconds(self, graph, nodes):
        return self.seconds(graph, nodes, tuned=True)

    def with_leaner_algorithms(self, graph, node):
        return []


def lay_out(graph, room, policy, meter):
    return Planner(graph, policy, meter).lay_out(room)


def graph_of(step, arguments, donated):
    traced = jax.jit(step, donate_argnums=donated).trace(*jax.eval_shape(arguments))
    return flatten(traced.jaxpr, [info.donated for info in jax.tree.leaves(traced.args_info)])


@cache
def random_graph(seed):
    return graph_of(*random_step(seed), (0,) if seed % 2 else ())


def replay(layout):
    graph = layout.graph
    on_device, below, going, coming = set(graph.given), set(graph.streamed), set(), set()
    tensors = tensors_of(graph, layout.schedule)
    for position, action in enumerate(layout.schedule):
        if isinstance(action, Stage):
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
            below.discard(graph.overwrites.get(action.value))
        elif action.move is Move.RELEASE:
            going.remove(action.value)
            below.add(action.value)
        elif action.move is Move.PREFETCH:
            assert action.value in below - on_device
            coming.add(action.value)
            on_device.add(action.value)
        else:
            coming.remove(action.value)
        dying = {tensor.value for tensor in tensors if tensor.last == position}
        assert dying.isdisjoint(going | coming)
        on_device -= dying
    assert on_device - graph.given == set(graph.results) - graph.stored
    assert graph.stored <= below


@settings(max_examples=35)
@given(
    seed=st.integers(0, 29),
    layers=st.floats(2, 24),
    policy=st.sampled_from(POLICIES),
    link=st.sampled_from([1e8, 2e9, 1e12]),
)
def test_a_layout_can_be_run_and_its_blocks_stay_apart(seed, layers, policy, link):
    layout = lay_out(random_graph(seed), int(layers * ACTIVATION), policy, Estimates(link))
    replay(layout)

    graph, offsets, workspaces = layout.graph, layout.placement.offsets, layout.costs.workspaces
    blocks = {
        (t.first, t.value): Block(t.first, t.last, graph.new_bytes[t.value])
        for t in tensors_of(graph, layout.schedule)
    }
    for position, action in enumerate(layout.schedule):
        blocks[position, None] = Block(position, position, workspaces.get(action, 0))
    assert_apart([blocks[key] for key in offsets], offsets.values())
    assert memory_profile(graph, layout.schedule, workspaces).max() <= layout.placement.extent
    assert not layout.offloaded or policy in ("auto", "offload")
    assert not layout.recomputed_ops or policy in ("auto", "recompute")


@pytest.mark.parametrize("seed", [8, 19])
def test_a_layout_of_pieces_can_be_run(seed):
    meter, graph = Estimates(), random_graph(seed)
    meter.hardware = replace(meter.hardware, least_piece_bytes=ACTIVATION // 3)
    large = frozenset(value for value in graph.arguments if not graph.is_small(value))
    layout = lay_out(replace(graph, streamed=large), 2 * ACTIVATION, "auto", meter)
    replay(layout)
    assert layout.piece_bytes


@pytest.mark.parametrize("seed", range(8))
def test_the_leanest_layout_is_met_when_asked_for(seed):
    policy = random.Random(seed).choice(POLICIES)
    least = lay_out(random_graph(seed), 0, policy, Estimates()).placement.extent
    for room in (least, int(1.2 * least)):
        assert lay_out(random_graph(seed), room, policy, Estimates()).placement.extent <= room


def test_more_room_buys_time():
    graph = graph_of(mlp_step, lambda: mlp_arguments(32), ())
    layouts = [lay_out(graph, n * ACTIVATION, "recompute", Estimates()) for n in (9, 16, 80)]
    seconds = [duration(layout.graph, layout.schedule, layout.costs) for layout in layouts]
    assert seconds[0] > seconds[1] > seconds[2]
    assert not layouts[2].recomputed_ops


def test_auto_weighs_the_link_against_recomputation():
    graph = graph_of(mlp_step, lambda: mlp_arguments(24), ())
    assert not lay_out(graph, 12 * ACTIVATION, "auto", Estimates(link=1e6)).offloaded
    roomless = lay_out(graph, 12 * ACTIVATION, "auto", Estimates(1e13, 3 * ACTIVATION))
    assert roomless.offloaded_bytes <= 3 * ACTIVATION


def test_auto_offloads_less_where_stages_run_faster_than_their_nodes():
    def offloaded_bytes(*seconds):
        """With these times for a node, and then for a stage."""
        meter, times = Estimates(), iter(seconds)
        meter.hardware = replace(meter.hardware, launch_seconds=1e-6)
        meter.seconds = lambda graph, stages, tuned: dict.fromkeys(stages, next(times))
        return lay_out(graph, 16 * ACTIVATION, "auto", meter).offloaded_bytes

    graph = graph_of(mlp_step, lambda: mlp_arguments(24), ())
    assert offloaded_bytes(1e-2, 1.0) > offloaded_bytes(1e-2, 1e-5)


def test_copies_run_beside_the_computation():
    graph = graph_of(mlp_step, lambda: mlp_arguments(24), ())
    schedule = lay_out(graph, 20 * ACTIVATION, "offload", Estimates()).schedule
    in_flight, covered = set(), set()
    for action in schedule:
        if isinstance(action, Stage):
            covered |= in_flight
        elif action.move in (Move.OFFLOAD, Move.PREFETCH):
            in_flight.add((action.move, action.value))
        else:
            in_flight -= {(Move.OFFLOAD, action.value), (Move.PREFETCH, action.value)}
    assert {move for move, _ in covered} == {Move.OFFLOAD, Move.PREFETCH}


def test_a_cut_between_the_pieces_of_a_loop_loses_no_fusion():
    def loss(weight, x):
        return jax.lax.scan(lambda x, _: (jax.nn.tanh(x @ weight), None), x, length=1024)[0].sum()

    def arguments():
        (weight,), x = mlp_arguments(1)
        return weight, x

    prepared = Planner(graph_of(jax.grad(loss), arguments, ()), "auto", Estimates()).prepare(2**28)
    graph, nodes, hardware = prepared.graph, prepared.nodes, Estimates.hardware
    seconds = {node: hardware.estimate(graph, node) for node in nodes}
    draft = Draft.of(graph, nodes, Costs(hardware, seconds, dict.fromkeys(nodes, 0)), 2**40)
    assert len(draft.runs) > 8
    assert draft.seconds == pytest.approx(sum(seconds.values()), rel=0.05)
