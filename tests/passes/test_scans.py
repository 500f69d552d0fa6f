"""Each way to save less for a scan's gradient gives the same values."""

import random
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import graph_of
from jax import lax
from steps import assert_same
from tilings import results_of

from shoehorn.profiler._fit.device import register_transfers
from shoehorn.profiler._ir import HARDWARE
from shoehorn.profiler._passes.scans import Checkpoints, choose_checkpoints, remat_scans, scan_pairs
from shoehorn.profiler._passes.scans.revolve import advance_rule, forward_steps


def random_recurrence(seed):
    """With a key, a counter and a weak number in its carry, and outputs that others read."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    length, reverse, unroll = rng.choice([9, 12, 13, 23]), rng.random() < 0.5, rng.choice([1, 2])
    has_branch, reads_hidden = rng.random() < 0.5, rng.random() < 0.5

    def loss(weight, hidden, series):
        def cell(carry, x):
            hidden, key, count, rate = carry
            key, own = jax.random.split(key)
            gate = jnp.tanh(jnp.sin(hidden @ weight + x) @ weight.T)
            if has_branch:
                gate = lax.cond(count % 2, jnp.cos, lambda gate: gate * gate, gate)
            hidden += rate * jnp.where(jax.random.bernoulli(own, 0.8, gate.shape), gate, 0)
            return (hidden, key, count + 1, rate * 0.9), (hidden, gate.sum())

        carry = hidden, jax.random.key(seed), 0, 0.5
        (last, _, count, rate), (all_hidden, sums) = lax.scan(
            cell, carry, series, reverse=reverse, unroll=unroll
        )
        total = jnp.mean(jnp.sin(all_hidden if reads_hidden else last)) + jnp.mean(sums**2) / 99
        return total, (count, rate, sums)

    shapes = (8, 8), (16, 8), (length, 16, 8)
    arguments = [numbers.standard_normal(shape, np.float32) / 2 for shape in shapes]
    return jax.value_and_grad(loss, (0, 1, 2), has_aux=True), arguments


STRATEGIES = [
    "some",
    "carry",
    "host",
    "chunks",
    "chunks on the host",
    "revolve",
    "revolve",
    "revolve",
]


@pytest.mark.parametrize(("seed", "strategy"), list(enumerate(STRATEGIES)))
def test_a_random_recurrence(seed, strategy):
    step, arguments = random_recurrence(seed)
    graph = graph_of(step, lambda: arguments, ())
    (pair,) = scan_pairs(graph)
    length, carries = pair.forward.length, pair.stack_bytes(pair.forward.inner_carry)
    if strategy in STRATEGIES[:3]:
        most = {"some": pair.residual_bytes - 1, "carry": carries}.get(strategy, carries // 2)
        options = {
            "recompute": True,
            "strategy": "offload",
            "host_bytes": (strategy == "host") << 30,
        }
        choice = choose_checkpoints(pair, most, HARDWARE["cpu"], **options)
        assert bool(choice.offloaded) == (strategy == "host")
        assert (pair.stack_bytes(choice.saved) > carries) == (strategy == "some")
    elif strategy == "revolve":
        chunk = 3 if length % 3 == 0 else 1
        choice = Checkpoints(pair, frozenset(), chunk=chunk, slots=2 + seed % 2 * (chunk == 1))
    else:
        choice = Checkpoints(pair, frozenset(), chunk=4, chunks_on_host="host" in strategy)

    register_transfers(jax.devices()[0])
    rewritten = remat_scans(graph, (choice,))
    assert any(own.how == "offload" and own.size for own in rewritten.savings) == (
        "host" in strategy
    )
    results = jax.jit(lambda *leaves: results_of(rewritten, leaves))(*arguments)
    assert_same(results, jax.tree.leaves(jax.jit(step)(*arguments)))


@cache
def fewest_steps(length, slots):
    """By trying every place for the next checkpoint."""
    if length == 1 or slots == 1:
        return length * (length - 1) // 2
    places = range(1, length)
    return min(n + fewest_steps(length - n, slots - 1) + fewest_steps(n, slots) for n in places)


@pytest.mark.parametrize("slots", [1, 2, 3, 7])
def test_no_schedule_runs_fewer_steps_than_revolve(slots):
    def steps_run(length, free):
        if length == 1:
            return 0
        first = int(advance(length, free))
        return first + steps_run(length - first, free - 1) + steps_run(first, free)

    for length in range(2, 80):
        advance = advance_rule(length, slots, np)
        assert steps_run(length, slots) == fewest_steps(length, slots)
        assert forward_steps(length, slots) == fewest_steps(length, slots)
