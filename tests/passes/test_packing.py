"""The holes that the planner foresees between XLA's buffers."""

from itertools import pairwise

import jax
import jax.numpy as jnp
from graphs import graph_of, replay
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from shoehorn.profiler._ir import HARDWARE
from shoehorn.profiler._passes import Planner, packed_need
from shoehorn.profiler._passes.packing import Buffer, packed_bytes

MIB = 1 << 20


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 20), st.integers(0, 9)), max_size=30))
def test_packing_takes_at_least_what_is_live_and_equal_sizes_leave_no_holes(rows):
    def most_live(buffers):
        return max(sum(b.size for b in buffers if b.first <= at <= b.last) for at in range(30))

    buffers = [Buffer(size, first, first + life) for size, first, life in rows]
    assert most_live(buffers) <= packed_bytes(buffers) <= sum(b.size for b in buffers)
    equal = [Buffer(8, first, first + 3) for _, first, _ in sorted(rows, key=lambda row: row[1])]
    assert packed_bytes(equal) == most_live(equal)


def test_a_buffer_lies_above_all_the_larger_ones_that_it_meets():
    # No more than 7 are ever live, but the gap under the second is gone by the fourth's time.
    buffers = [Buffer(4, 0, 1), Buffer(3, 1, 2), Buffer(3, 3, 3), Buffer(2, 2, 3)]
    assert packed_bytes(buffers) == 9


def test_a_loops_carry_is_one_buffer():
    def step(x):
        return lax.fori_loop(0, 99, lambda at, y: y.at[at].add(1), jnp.sin(x)).sum()

    graph = graph_of(step, lambda: (jnp.zeros((1024, 1024)),), ())
    unchanged = Planner(HARDWARE["gpu"], "auto", 0).unchanged(graph)
    assert packed_need(unchanged) == unchanged.need_bytes < graph.given_bytes + 5 * MIB


def test_a_plan_leaves_room_for_its_holes():
    widths = [1024, 3072, 640, 2304, 1408, 3840, 896] * 4

    def loss(weights, x):
        for weight in weights:
            x = jnp.tanh(x @ weight)
        return x.sum()

    def arguments():
        weights = [jnp.zeros(shape) for shape in pairwise(widths)]
        return weights, jnp.zeros((1 << 16, widths[0]))

    graph = graph_of(jax.grad(loss), arguments, ())
    planner = Planner(HARDWARE["gpu"], "auto", 1 << 40)
    budgets = [graph.given_bytes + free * MIB for free in (3000, 4000, 9000)]
    assert all(packed_need(planner.plan(graph, budget)) > budget for budget in budgets)
    for budget in budgets:
        candidate = planner.plan_with_holes(graph, budget)
        replay(candidate)
        assert 0.8 * budget < packed_need(candidate) <= budget
