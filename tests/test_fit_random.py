"""`fit` against `jax.jit` on random graphs, in a pool whose limit is the budget."""

import jax
import pytest
from steps import assert_same, on_host, random_step

from shoehorn.profiler import BudgetError, fit, install, profile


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
