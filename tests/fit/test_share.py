"""A share never gives a later call fewer bytes than an earlier one."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import pytest
from steps import ROWS, assert_same, mlp_arguments, mlp_step

from shoehorn.profiler import BudgetError, fit
from shoehorn.profiler._fit.peers import Peers
from shoehorn.profiler._fit.share import RisingShare
from shoehorn.profiler._sizes import Share


def test_a_short_batch_trains_in_the_bytes_of_a_full_one(pool):
    step, (weights, x) = fit(mlp_step, "70%"), mlp_arguments(6)
    with pytest.raises(BudgetError, match=r"first call \.plan with their shapes"):
        step(weights, x[:8])
    step(weights, x)
    assert_same(step(weights, x[:8]), jax.jit(mlp_step)(weights, x[:8]))
    full, short = step.plan(weights, x), step.plan(weights, x[:8])
    assert short.budget_bytes == full.budget_bytes == full.jit_bytes * 7 // 10 > short.jit_bytes


def test_the_bytes_only_rise_with_shapes_and_static_arguments(pool):
    step = fit(lambda x, times: jnp.tile(x, times), "400%", static_argnums=1)
    largest = 0
    for rows, times in [(2, 1), (4, 1), (2, 1), (1, 1), (2, 16), (4, 1), (64, 1), (2, 16)]:
        x = jax.ShapeDtypeStruct((rows * ROWS,), jnp.float32)
        plan = step.plan(x, times)
        largest = max(largest, plan.jit_bytes)
        assert plan.budget_bytes == 4 * largest
    step.curve(x, 256)
    assert step.plan(x, 16).budget_bytes == 4 * largest


def test_what_one_process_ran_alone_does_not_make_it_plan_again_without_its_peers():
    share = RisingShare(Share(Fraction(1, 2)))
    share.give(Peers([1, 0]), 100)
    share.give(Peers([0]), 900)
    assert [share.now(Peers([0, 1])).of(need) for need in (10, 400)] == [100, 200]
