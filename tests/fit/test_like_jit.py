"""What works under `jax.jit` works under `fit` as one program, also at a tight budget."""

import logging
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from steps import assert_same, layers, mlp_arguments, mlp_loss, mlp_step, need_of
from test_mesh import mesh_of

from shoehorn.profiler import BudgetError, fit
from shoehorn.profiler.pool._xla.pool import host_arena_of

DEPTH, TIGHT = 8, layers(7.5)


def arguments():
    return mlp_arguments(DEPTH)


def test_xla_itself_says_that_the_budget_holds_and_a_call_compiles_no_more(caplog):
    caplog.set_level(logging.INFO, "shoehorn")
    fitted = fit(mlp_step, TIGHT, compiler_options={"xla_disable_hlo_passes": "zero_sized_hlo"})
    assert need_of(fitted, *arguments()) <= TIGHT < need_of(jax.jit(mlp_step), *arguments())
    assert "Fitting mlp_step: planning" in caplog.text
    caplog.clear()
    assert_same(fitted(*arguments()), jax.jit(mlp_step)(*arguments()))
    plan = fitted.plan(*arguments())
    assert not caplog.text
    assert plan.peak_bytes == need_of(fitted, *arguments())
    assert "recomputed  steps.py:" in str(plan)
    assert len(str(plan).splitlines()) < 24


def test_a_step_that_fits_is_jits_own_program():
    fitted, jitted = fit(mlp_step, "1GiB"), jax.jit(mlp_step)
    assert fitted.lower(*arguments()).as_text() == jitted.lower(*arguments()).as_text()


def test_shardings_as_options():
    rows, whole = (NamedSharding(mesh_of(), spec) for spec in (P("data"), P()))
    options = {"in_shardings": (whole, rows), "out_shardings": (rows, whole)}
    on_host = jax.tree.map(np.array, arguments())
    weights, loss = fit(mlp_step, "70%", **options)(*on_host)
    assert weights[0].sharding == rows
    assert_same((weights, loss), jax.jit(mlp_step)(*on_host))


def test_references_are_updated_once():
    closed_over = jax.new_ref(jnp.zeros(()))

    def step(count, weights, x):
        count[...] += 1
        closed_over[...] += 2
        return jax.grad(mlp_loss)(weights, x * count[...])

    count, fitted = jax.new_ref(jnp.zeros(())), fit(step, TIGHT + layers(1))
    assert_same(fitted(count, *arguments()), jax.jit(jax.grad(mlp_loss))(*arguments()))
    assert (count[...], closed_over[...]) == (1, 2)
    assert fitted.plan(count, *arguments()).recomputed_ops


def test_a_callback_runs_once_a_call_and_its_error_leaves_no_copy_in_flight():
    calls = []

    def note(loss):
        calls.append(float(loss))
        if len(calls) == 2:
            raise ValueError("the second call")
        return loss

    def step(weights, x):
        loss, pull = jax.vjp(lambda weights: mlp_loss(weights, x), weights)
        return pull(io_callback(note, jax.ShapeDtypeStruct((), loss.dtype), loss) / loss)[0]

    fitted, lower = fit(step, TIGHT, policy="offload"), host_arena_of(jax.devices()[0])
    assert fitted.plan(*arguments()).offloaded_bytes
    expected = jax.block_until_ready(fitted(*arguments()))
    live = lower.stats().live
    with pytest.raises(Exception, match="the second call"):
        jax.block_until_ready(fitted(*arguments()))
    assert_same(fitted(*arguments()), expected)
    assert len(calls) == 3
    # On the CPU, another thread may free the failed run's memory only after the next has begun.
    for _ in range(3):
        jax.block_until_ready(fitted(*arguments()))
    assert lower.stats().live <= live


def test_jaxs_switches_for_debugging_and_its_caches():
    factor = [1.0]
    fitted = fit(lambda x: jnp.log(x * factor[0]), "100%")
    assert fitted(1.0) == 0
    factor[0] = -1.0
    with jax.disable_jit():
        assert np.isnan(fitted(1.0))
    assert fitted(1.0) == 0
    fitted.clear_cache()
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        fitted(1.0)


def test_a_refusal_lists_what_is_live_at_the_peak():
    with pytest.raises(BudgetError) as refusal:
        fit(mlp_step, layers(5), policy="none")(*arguments())
    text = str(refusal.value)
    assert "the argument x" in text
    assert "steps.py:" in text
    assert "try the policy auto" in text
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert (str(copy), copy.minimum_bytes) == (text, refusal.value.minimum_bytes)


def test_arguments_that_do_not_fit_are_refused_before_anything_is_compiled(caplog):
    caplog.set_level(logging.INFO, "shoehorn")
    state = {"params": jnp.ones(1000), "opt": jnp.ones(2000)}
    with pytest.raises(BudgetError, match=r"(?s)argument state\['opt'\].*donate"):
        fit(lambda state: jax.tree.map(jnp.sin, state), 13_000)(state)
    assert not caplog.text


def test_it_offloads_on_xlas_own_allocator_after_jax_has_started(python, quick_compiler):
    program = """
        import jax, jax.numpy as jnp
        from steps import assert_same, layers, mlp_arguments, mlp_step
        arguments = mlp_arguments(8)
        # The mean keeps tiles from being enough.
        centred = lambda *arguments: mlp_step(*arguments, lambda x: jnp.tanh(x - x.mean(0)))
        expected = jax.jit(centred)(*arguments)

        from shoehorn.profiler import fit
        from shoehorn.profiler.pool._xla.pool import is_installed
        step = fit(centred, layers(8), policy="offload")
        assert_same(step(*arguments), expected, 1e-2)
        print(step.plan(*arguments).offloaded_bytes > 0, is_installed())
    """
    assert python(program) == "True False\n"


def test_the_pool_outlasts_jaxs_back_ends(python, quick_compiler):
    program = """
        import jax, jax.extend
        from shoehorn.profiler import fit, install
        pool = install()
        from steps import layers, mlp_arguments, mlp_step
        step = fit(mlp_step, layers(7.5), policy="offload")
        before = float(step(*mlp_arguments(8))[1])
        jax.extend.backend.clear_backends()
        allocations = pool.stats().allocations
        print(float(step(*mlp_arguments(8))[1]) == before)
        print(pool.stats(jax.devices()[0]).allocations > allocations)
    """
    assert python(program) == "True\nTrue\n"


def test_a_plan_never_calls_a_callback_that_is_declared_pure():
    calls, shape = [], jax.ShapeDtypeStruct((4,), np.float32)
    step = fit(buffer_callback(lambda *_: calls.append(None), shape), "1GiB")
    assert step.plan(shape).seconds > 0
    assert not calls
