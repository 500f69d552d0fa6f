"""`fit` as one program, against `jax.jit` and in a pool whose limit is the budget."""

import jax
import jax.numpy as jnp
import pytest
import split_steps
from jax import lax
from jax.sharding import AxisType
from steps import (
    assert_same,
    layers,
    mlp_step,
    on_host,
    random_step,
)
from test_fit_loops import (
    accumulation,
    cell_arguments,
    descent,
    layer,
    simulation,
    stacked_arguments,
)
from test_fit_mesh import SHARERS, by_hand, mesh_of, sharded_arguments

from shoehorn.profiler import BudgetError, install
from shoehorn.profiler._fit import fit
from shoehorn.profiler.pool._pool import arena_of, link_below


def assert_fits(step, arguments, budget, tolerance=2e-4, sharers=1, **options):
    """Returns the plan."""

    def two_steps(function, budget_bytes):
        state, *batch = jax.block_until_ready(jax.tree.map(jnp.copy, arguments()))
        given = sum(leaf.on_device_size_in_bytes() for leaf in jax.tree.leaves((state, batch)))
        for _ in range(2):
            # XLA's threads may still hold what made the arguments.
            install(limit=arena_of().stats().held - given + sharers * budget_bytes)
            state, *shown = jax.block_until_ready(function(state, *batch))
            install(limit=2**62)
            shown = on_host(shown)
        return on_host(state), shown

    expected = two_steps(jax.jit(step, donate_argnums=0), 2**50)
    fitted = fit(step, budget, donate_argnums=0, **options)
    plan = fitted.plan(*jax.tree.map(jnp.copy, arguments()))
    lower = link_below(jax.devices()[0]).lower
    below = lower.stats()
    assert_same(two_steps(fitted, plan.budget_bytes), expected, tolerance)
    assert plan.peak_bytes <= plan.budget_bytes < plan.jit_bytes
    assert lower.stats().live <= below.live
    assert (lower.stats().allocations > below.allocations) == (plan.offloaded_bytes > 0)
    return plan


@pytest.mark.parametrize("seed", range(3))
def test_the_least_budget_of_a_random_step_works(seed, pool):
    step, arguments = random_step(seed)
    policy = ("auto", "recompute", "offload")[seed % 3]
    with pytest.raises(BudgetError) as refusal:
        fit(step, 1, policy=policy, donate_argnums=0).plan(*jax.eval_shape(arguments))
    plan = assert_fits(step, arguments, refusal.value.minimum_bytes, policy=policy)
    assert not plan.offloaded_bytes or policy != "recompute"
    assert not plan.recomputed_ops or policy != "offload"


def test_a_step_trains_in_less_than_its_largest_value(pool):
    plan = assert_fits(*split_steps.language_model(), split_steps.SCALE * 7 << 20, 1e-3)
    assert " tiled " in str(plan)


@pytest.mark.parametrize("policy", ["recompute", "offload"])
def test_a_scan_over_layers_stays_a_scan(policy, pool):
    step = descent(lambda stacked, x: jnp.mean(lax.scan(layer, x, stacked)[0] ** 2))
    assert_fits(step, stacked_arguments, "35%", policy=policy)
    lowered = fit(step, "35%", policy=policy).lower(*stacked_arguments())
    assert lowered.as_text().count("dot_general") <= 5


@pytest.mark.parametrize("policy", ["recompute", "auto"])
def test_a_simulation_of_prime_length_with_less_than_a_carry_a_step(policy, pool):
    turns = []

    def observe(turn):
        jax.debug.callback(lambda turn: turns.append(int(turn)), turn, ordered=True)

    assert_fits(simulation(211, observe), cell_arguments, layers(211 / 16 / 3), policy=policy)
    jax.effects_barrier()
    assert turns == 4 * list(range(211))


def test_the_body_of_a_loop_is_planned(pool):
    plan = assert_fits(*accumulation(14), "60%", policy="offload")
    assert plan.offloaded_bytes or " tiled " in str(plan)


@pytest.mark.parametrize(
    ("kind", "policy", "is_manual"),
    [
        (AxisType.Auto, "offload", False),
        (AxisType.Explicit, "recompute", False),
        (AxisType.Explicit, "offload", True),
    ],
)
def test_the_budget_is_that_of_each_device(kind, policy, is_manual, pool):
    mesh = mesh_of(kind)
    with jax.set_mesh(mesh):
        step = by_hand(mesh) if is_manual else mlp_step
        options = {"policy": policy, "sharers": SHARERS}
        plan = assert_fits(step, lambda: sharded_arguments(mesh), "45%", **options)
    assert plan.jit_bytes < layers(30)
