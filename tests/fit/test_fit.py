"""What `fit` does with a budget."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from settling import settle
from steps import assert_same, layers, mlp_arguments, mlp_step, on_host

from shoehorn.profiler import BudgetError, fit, install, profile
from shoehorn.profiler._fit import measure
from shoehorn.profiler._passes import Planner
from shoehorn.profiler.pool._xla.pool import arena_of, host_arena_of

pytestmark = pytest.mark.usefixtures("whole_operations")


def jit_need(function, *arguments, **options):
    memory = jax.jit(function, **options).lower(*arguments).compile().memory_analysis()
    need = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return need + memory.temp_size_in_bytes - memory.alias_size_in_bytes


@pytest.mark.parametrize("policy", ["auto", "recompute", "offload"])
def test_a_policy_holds_the_budget_as_planned(policy, pool):
    others = pool.stats().live_bytes
    weights, x = mlp_arguments()
    expected = on_host(jax.jit(mlp_step)(weights, x))
    step = fit(mlp_step, layers(9), policy=policy)
    plan = step.plan(weights, x)
    assert_same(step(weights, x), expected)

    settle()
    with profile() as recording:
        assert_same(step(weights, x), expected)
    assert recording.peak_bytes - others == pytest.approx(plan.peak_bytes, rel=0.02)
    assert recording.peak_bytes - others <= layers(9) < plan.jit_bytes
    assert plan.recomputed_ops or plan.offloaded_bytes
    assert not {"recompute": plan.offloaded_bytes, "offload": plan.recomputed_ops}.get(policy)


def test_offloaded_values_really_go_to_the_host():
    lower = host_arena_of(jax.devices()[0])
    step, arguments = fit(mlp_step, layers(9), policy="offload"), mlp_arguments()
    plan = step.plan(*arguments)
    allocations = lower.stats().allocations
    step(*arguments)
    assert lower.stats().allocations > allocations
    assert lower.stats().reserved >= plan.offloaded_bytes >= layers(3)
    assert lower.stats().live == 0


def test_host_limit_caps_offload(pool):
    install(host_limit=4096)
    with pytest.raises(BudgetError):
        fit(mlp_step, layers(9), policy="offload").plan(*mlp_arguments())
    assert not fit(mlp_step, layers(9)).plan(*mlp_arguments()).offloaded_bytes


def test_liveness_alone_refuses_what_would_take_eviction():
    with pytest.raises(BudgetError, match="policy"):
        fit(mlp_step, layers(9), policy="none")(*mlp_arguments())


def test_without_a_budget_the_step_is_one_executable(pool):
    others = pool.stats().live_bytes
    weights, x = mlp_arguments()
    step = fit(mlp_step, policy="none")
    plan = step.plan(weights, x)
    with profile() as recording:
        jax.block_until_ready(step(weights, x))
    assert "Nothing is recomputed" in str(plan)
    assert plan.peak_bytes == pytest.approx(jit_need(mlp_step, weights, x), rel=0.01)
    assert recording.peak_bytes - others == pytest.approx(plan.peak_bytes, rel=0.01)


def test_the_default_budget_is_the_limit(pool):
    weights, x = mlp_arguments()
    expected = on_host(jax.jit(mlp_step)(weights, x))
    step = fit(mlp_step)
    assert not step.plan(weights, x).recomputed_ops
    install(limit=layers(10))
    assert_same(step(weights, x), expected)
    assert step.plan(weights, x).budget_bytes == layers(10)


def test_a_share_is_of_what_jit_needs_with_the_same_donation():
    arguments = mlp_arguments()
    plan = fit(mlp_step, "70%", donate_argnums=0).plan(*jax.eval_shape(lambda: arguments))
    need = jit_need(mlp_step, *arguments, donate_argnums=0)
    assert (plan.jit_bytes, plan.budget_bytes) == (need, need * 70 // 100)
    assert plan.seconds > 0
    assert "steps.py:" in str(plan)


def test_a_plans_time_leaves_out_a_slow_first_run(monkeypatch):
    starts_and_ends = iter([0.0, 60.0, 60.0, 60.5])
    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=starts_and_ends.__next__))
    assert fit(jnp.sin, layers(9)).plan(jax.ShapeDtypeStruct((8,), jnp.float32)).seconds == 0.5


def test_a_printed_plan_says_when_jits_need_is_an_estimate():
    arguments = mlp_arguments()
    far_over = fit(mlp_step, layers(9), policy="recompute").plan(*arguments)
    assert "(estimated)" in str(far_over)
    assert "(estimated)" not in str(fit(mlp_step, layers(99)).plan(*arguments))


def test_the_least_budget_holds_arguments_that_lie_scattered(pool):
    others, page = arena_of().stats().held, arena_of().stats().page
    # Each array ends just inside a page, and the hole after it keeps the next out of that one.
    arrays = [jnp.zeros((24 * page + 512) // 4) + 1 for _ in range(48)][::2]
    total = partial(fit, lambda arrays: sum(array.sum() for array in arrays))
    with pytest.raises(BudgetError) as refusal:
        total(1)(arrays)
    install(limit=others + refusal.value.minimum_bytes)
    assert total(refusal.value.minimum_bytes)(arrays) == pytest.approx(24 * arrays[0].size)


def test_a_refusal_names_the_operation_and_donates_nothing():
    weights, x = mlp_arguments()
    with pytest.raises(BudgetError, match=r"(?s)needs about .* steps\.py:\d+") as refusal:
        fit(mlp_step, layers(2), donate_argnums=0)(weights, x)
    assert not any(weight.is_deleted() for weight in weights)
    minimum = pickle.loads(pickle.dumps(refusal.value)).minimum_bytes
    assert layers(2) < minimum < layers(9)
    expected = on_host(jax.jit(mlp_step)(weights, x))
    assert_same(fit(mlp_step, minimum, donate_argnums=0)(weights, x), expected)


def test_a_pool_that_is_full_of_other_arrays_is_named(pool):
    arguments = mlp_arguments()
    step = fit(mlp_step, layers(9))
    step(*arguments)
    install(limit=layers(12))
    ballast = jnp.zeros(layers(9), np.uint8)
    with pytest.raises(BudgetError, match="Delete other arrays"):
        step(*arguments)
    del ballast
    assert np.isfinite(step(*arguments)[1])


def test_shapes_get_the_plan_that_a_step_is_running_by(pool):
    others = pool.stats().live_bytes
    weights, x = mlp_arguments()
    step = fit(mlp_step, layers(9), policy="recompute")
    # There is no room for a second batch.
    install(limit=others + step.plan(weights, x).peak_bytes + layers(0.9))
    step(weights, x)
    running = step.plan(weights, x)
    assert step.plan(*jax.eval_shape(mlp_arguments)) is running
    assert step.plan(weights, x) is running


@pytest.fixture
def taken_while_planning(pool, monkeypatch):
    """Limits the pool to a budget, of which an array takes some once the first plan is made."""

    def arrange(budget, taken):
        plan, ballast = Planner.plan, []

        def plan_and_take(*arguments, **options):
            candidate = plan(*arguments, **options)
            ballast[:] = ballast or [jnp.zeros(taken, np.uint8).block_until_ready()]
            return candidate

        monkeypatch.setattr(Planner, "plan", plan_and_take)
        install(limit=budget)

    return arrange


def test_room_that_is_taken_while_planning_is_planned_around(taken_while_planning):
    arguments = mlp_arguments()
    expected = on_host(jax.jit(mlp_step)(*arguments))
    taken_while_planning(layers(13), layers(4))
    assert_same(fit(mlp_step, layers(13))(*arguments), expected)


def test_too_much_taken_while_planning_is_refused_before_donation(taken_while_planning):
    weights, x = mlp_arguments()
    taken_while_planning(layers(13), layers(10))
    with pytest.raises(BudgetError, match="Delete other arrays"):
        fit(mlp_step, layers(13), donate_argnums=0)(weights, x)
    assert not any(weight.is_deleted() for weight in weights)


@pytest.mark.parametrize("options", [{"donate_argnums": 0}, {"donate_argnames": "weights"}])
def test_donated_arguments_are_overwritten(options):
    weights, x = mlp_arguments()
    addresses = [weight.unsafe_buffer_pointer() for weight in weights]
    step = fit(mlp_step, layers(9), **options)
    updated, _ = step(weights, x)
    assert all(weight.is_deleted() for weight in weights)
    assert [weight.unsafe_buffer_pointer() for weight in updated] == addresses
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        step(weights, x)
    with pytest.raises(Exception, match="donat"):
        step([updated[0]] * len(updated), x)


def test_repeated_steps_leak_nothing(pool):
    weights, x = mlp_arguments()
    step, live = fit(mlp_step, layers(9), donate_argnums=0), set()
    for _ in range(4):
        weights, _ = jax.block_until_ready(step(weights, x))
        settle()
        live.add(pool.stats().live_bytes)
    assert len(live) == 1


def test_effects_run_once_and_in_order():
    calls = []

    def noisy_tanh(x):
        jax.debug.callback(partial(lambda n, _: calls.append(n), next(numbers)), x[0], ordered=True)
        return jnp.tanh(x)

    numbers = iter(range(100))
    step = fit(partial(mlp_step, activation=noisy_tanh), layers(9), policy="recompute")
    assert step.plan(*mlp_arguments()).recomputed_ops
    assert not calls
    step(*mlp_arguments())
    jax.effects_barrier()
    assert calls == list(range(12))


def test_recomputation_really_repeats_work():
    calls = []

    def counted(x):
        calls.append(None)
        return np.asarray(x)

    @jax.custom_jvp
    def identity(x):
        return jax.pure_callback(counted, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    identity.defjvp(lambda primals, tangents: (identity(*primals), *tangents))
    step = partial(mlp_step, activation=lambda x: jnp.tanh(identity(x)))
    jax.block_until_ready(fit(step, layers(9), policy="recompute")(*mlp_arguments()))
    assert 12 < len(calls) < 36


def test_the_curve_runs_from_the_least_budget_to_the_whole_step():
    arguments = mlp_arguments()
    with pytest.raises(BudgetError) as refusal:
        fit(mlp_step, 1).plan(*arguments)
    curve = fit(mlp_step).curve(*arguments)
    budgets = [plan.budget_bytes for plan in curve]
    assert budgets[0] == refusal.value.minimum_bytes
    assert len(budgets) > 3
    assert budgets == sorted(budgets)
    assert all(plan.peak_bytes <= plan.budget_bytes and plan.seconds > 0 for plan in curve)
    assert "Nothing is recomputed" in str(curve[-1])


def test_threads_take_turns():
    arguments = mlp_arguments()
    step = fit(mlp_step, layers(9))
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda _: step(*arguments), range(6)))
    for result in results:
        assert_same(result, jax.jit(mlp_step)(*arguments))
