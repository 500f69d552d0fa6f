"""`fit` against `jax.jit` on random graphs, in a pool whose limit is the budget."""

import random

import jax
import pytest
from graphs import graph_of
from settling import settle
from steps import WIDTH, assert_same, on_host, random_step, seeds

from shoehorn.profiler import BudgetError, fit, install, profile
from shoehorn.profiler._ir import HARDWARE
from shoehorn.profiler._passes import Planner


@pytest.mark.parametrize("seed", [0, 1, 2, 7, 8])
def test_results_match_jit_within_the_budget(seed, pool):
    step, arguments = random_step(seed)
    policy = ("auto", "recompute", "offload")[seed % 3]
    donated = (0,) if seed % 4 else ()

    def two_steps(function):
        state, x = arguments()
        for _ in range(2):
            state, *shown = function(state, x)
            shown = on_host(shown)
        return on_host(state), shown

    expected = two_steps(jax.jit(step, donate_argnums=donated))
    abstract = jax.eval_shape(arguments)
    with pytest.raises(BudgetError) as refusal:
        fit(step, 1, policy=policy, donate_argnums=donated).plan(*abstract)
    budget = int(refusal.value.minimum_bytes * (1 if seed < 6 else 1.15))

    settle()
    others = pool.stats().live_bytes
    pool.trim()
    install(limit=budget + pool.stats().reserved_bytes)
    fitted = fit(step, budget, policy=policy, donate_argnums=donated)
    with profile() as recording:
        assert_same(two_steps(fitted), expected)

    plan = fitted.plan(*abstract)
    assert recording.peak_bytes - others <= budget
    assert plan.peak_bytes <= budget
    assert not plan.offloaded_bytes or policy != "recompute"
    assert not plan.recomputed_ops or policy != "offload"
    assert "Nothing is" not in str(plan)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Its arrays are far smaller than pages.")
@pytest.mark.parametrize("seed", seeds(6))
def test_a_tiny_step_matches_jit_with_any_options(seed, least_tile):
    """Its values are tiled and its state is streamed as large ones would be."""
    rng, rows = random.Random(seed), 512
    least_tile(rng.choice([16, 32, 64]) << 10)
    step, arguments = random_step(seed, (2, 4), rows)
    donated = rng.choice([(), (0,), (0,)])
    options = {
        "policy": rng.choice(["auto", "auto", "recompute", "offload"]),
        "offload_state": rng.random() < 0.3,
        "donate_argnums": donated,
    }
    whole = Planner(HARDWARE["cpu"], "none", 0).unchanged(graph_of(step, arguments, donated))
    given = on_host(arguments()[1])
    budget = whole.graph.given_bytes + rows * WIDTH + int(rng.uniform(0.6, 1) * whole.peak_bytes)

    def run(budget):
        fitted, state = fit(step, budget, **options), arguments()[0]
        memory = fitted.lower(state, given).compile().memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        assert held + memory.temp_size_in_bytes - memory.alias_size_in_bytes <= budget
        return fitted(state, given)

    expected = jax.jit(step)(*arguments())
    try:
        results = run(budget)
    except BudgetError as refusal:
        results = run(refusal.minimum_bytes)
    assert_same(results, expected, 1e-3)
