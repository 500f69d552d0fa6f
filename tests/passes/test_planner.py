"""Properties of plans for random graphs. Nothing is compiled: a schedule is replayed by names."""

from dataclasses import replace

import pytest
from graphs import graph_of, random_graph, replay
from hypothesis import given, settings
from hypothesis import strategies as st
from steps import ROWS, WIDTH, mlp_arguments, mlp_step

from shoehorn.profiler._ir import HARDWARE, Group, Move
from shoehorn.profiler._passes import POLICIES, Planner

ACTIVATION = ROWS * WIDTH * 4


def planner(policy, host_bytes=2**40, **rates):
    return Planner(replace(HARDWARE["cpu"], **rates), policy, host_bytes)


def plan(own, graph, layers):
    return own.plan(graph, graph.given_bytes + int(layers * ACTIVATION))


@settings(max_examples=35)
@given(
    seed=st.integers(0, 29),
    layers=st.floats(4, 24),
    policy=st.sampled_from(POLICIES),
    copy_rate=st.sampled_from([1e8, 2e9, 1e12]),
    streams=st.booleans(),
)
def test_a_plan_can_be_run_and_keeps_to_its_policy(seed, layers, policy, copy_rate, streams):
    graph = random_graph(seed)
    large = frozenset(value for value in graph.arguments if streams and not graph.is_small(value))
    own = planner(policy, copy_bytes_per_second=copy_rate)
    if candidate := plan(own, replace(graph, streamed=large), layers):
        replay(candidate)
        assert candidate.need_bytes <= graph.given_bytes + layers * ACTIVATION
        assert not candidate.offloaded_bytes or policy in ("auto", "offload")
        recomputes = any(saving.recomputed_ops for saving in candidate.savings)
        assert not recomputes or policy in ("auto", "recompute")
    else:
        assert own.unchanged(graph).peak_bytes > (layers - 2) * ACTIVATION


@pytest.mark.parametrize("seed", [8, 19])
def test_a_plan_of_slices_can_be_run(seed):
    graph = random_graph(seed)
    large = frozenset(value for value in graph.arguments if not graph.is_small(value))
    own = planner("auto", least_tile_bytes=ACTIVATION // 4)
    candidate = plan(own, replace(graph, streamed=large), 2.5)
    replay(candidate)
    assert candidate.graph.is_tiled or candidate.bodies


@pytest.mark.parametrize("seed", range(6))
def test_the_leanest_plan_can_be_run(seed):
    own = planner(POLICIES[seed % 3])
    leanest = own.leanest(random_graph(seed))
    replay(leanest)
    assert leanest.need_bytes < own.unchanged(random_graph(seed)).need_bytes


def test_more_memory_buys_time():
    graph = graph_of(mlp_step, lambda: mlp_arguments(32), ())
    least, more, ample = (plan(planner("recompute"), graph, n) for n in (9, 16, 80))
    assert least.seconds > more.seconds > ample.seconds
    assert ample.is_unchanged


def test_auto_weighs_copies_against_recomputation():
    def offloaded_bytes(copy_rate, host_bytes):
        own = planner("auto", host_bytes, copy_bytes_per_second=copy_rate, launch_seconds=0)
        return plan(own, graph, 12).offloaded_bytes

    graph = graph_of(mlp_step, lambda: mlp_arguments(24), ())
    assert not offloaded_bytes(1e6, 2**40)
    assert 0 < offloaded_bytes(1e13, 3 * ACTIVATION) <= 3 * ACTIVATION


def test_state_stays_on_the_device_as_far_as_the_budget_allows():
    def streamed_bytes(budget_share):
        candidate = planner("auto").plan(graph, int(budget_share * state_bytes))
        replay(candidate)
        return candidate.graph.state_bytes_on_host

    weights, x = mlp_arguments(64)
    graph = graph_of(mlp_step, lambda: (weights, x[:2]), (0,))
    graph = replace(graph, streamed=frozenset(graph.aliases.values()))
    state_bytes = graph.state_bytes_on_host
    assert state_bytes >= streamed_bytes(0.3) > streamed_bytes(0.8) > streamed_bytes(2) == 0


def test_copies_run_beside_the_computation():
    graph = graph_of(mlp_step, lambda: mlp_arguments(24), ())
    in_flight, covered = set(), set()
    for action in plan(planner("offload"), graph, 20).schedule:
        if isinstance(action, Group):
            covered |= in_flight
        elif action.move in (Move.OFFLOAD, Move.PREFETCH):
            in_flight.add((action.move, action.value))
        else:
            in_flight -= {(Move.OFFLOAD, action.value), (Move.PREFETCH, action.value)}
    assert {move for move, _ in covered} == {Move.OFFLOAD, Move.PREFETCH}
