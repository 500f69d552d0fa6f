"""State and weights that are larger than the budget."""

import contextlib
import pickle
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from settling import settle
from steps import assert_same, mlp_loss, on_host

from shoehorn.profiler import BudgetError, HostArray, fit, install, profile
from shoehorn.profiler.pool._xla.pool import arena_of, host_arena_of

ON_CPU = jax.default_backend() == "cpu"
SIDE, DEPTH = (256, 12) if ON_CPU else (2048, 12)
WEIGHT = SIDE * SIDE * 4
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3, eps=1e-3))


def host_arguments():
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((DEPTH, SIDE, SIDE), np.float32) / np.float32(SIDE**0.5)
    return list(weights), rng.standard_normal((8, SIDE), np.float32)


def adam_step(state, x):
    weights, moments = state
    loss, gradients = jax.value_and_grad(mlp_loss)(weights, x)
    updates, moments = OPTIMIZER.update(gradients, moments)
    return (optax.apply_updates(weights, updates), moments), loss


def adam_arguments():
    weights, x = host_arguments()
    return on_host((weights, OPTIMIZER.init(weights))), x


def host_arrays(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, HostArray)]


@pytest.fixture(scope="module")
def streaming_step():
    return fit(adam_step, 12 * WEIGHT, offload_state=True, donate_argnums=0)


def test_state_streams_through_a_third_of_its_size(streaming_step, pool):
    state, x = adam_arguments()
    expected = state
    for _ in range(3):
        expected, _ = on_host(jax.jit(adam_step)(expected, x))

    settle()
    pool.trim()
    others = pool.stats()
    install(limit=12 * WEIGHT + others.reserved_bytes)
    with profile() as recording:
        for _ in range(3):
            state, _ = streaming_step(state, x)
    assert recording.peak_bytes - others.live_bytes <= 12 * WEIGHT
    assert len(host_arrays(state)) >= 2 * DEPTH
    assert_same(state, expected)
    del state
    assert host_arena_of(jax.devices()[0]).stats().live == 0


def test_state_on_the_device_moves_down_and_is_deleted(streaming_step, pool):
    others = pool.stats().live_bytes
    first, x = jax.tree.map(jnp.array, adam_arguments())
    state, _ = streaming_step(first, x)
    assert all(weight.is_deleted() for weight in first[0])
    assert pool.stats().live_bytes - others < 12 * WEIGHT
    assert host_arrays(state)


def test_a_host_array_is_read_pickled_and_donated(streaming_step):
    state, x = adam_arguments()
    state, _ = streaming_step(state, x)
    array = host_arrays(state)[0]
    values = np.asarray(array)
    assert (array.shape, array.dtype, array.nbytes) == (values.shape, np.float32, WEIGHT)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(array)), values)
    np.testing.assert_allclose(fit(jnp.sum)(array), values.sum(), rtol=1e-3, atol=1e-3)
    streaming_step(state, x)
    assert array.is_deleted()
    with pytest.raises(RuntimeError, match="deleted"):
        streaming_step(state, x)


def test_numpy_weights_stream_in_inference(pool):
    weights, x = host_arguments()
    expected = on_host(jax.jit(mlp_loss)(weights, x))
    with pytest.raises(BudgetError, match="stream the arguments with offload_state"):
        fit(mlp_loss, 6 * WEIGHT)(weights, x)
    settle()
    others = pool.stats().live_bytes
    with profile() as recording:
        assert_same(fit(mlp_loss, 6 * WEIGHT, offload_state=True)(weights, x), expected)
    assert recording.peak_bytes - others <= 6 * WEIGHT


def test_a_host_too_small_for_the_state_donates_nothing(pool):
    install(host_limit=4 * WEIGHT)
    state, x = jax.tree.map(jnp.array, adam_arguments())
    with pytest.raises(BudgetError, match="host_limit"):
        fit(adam_step, 12 * WEIGHT, offload_state=True, donate_argnums=0)(state, x)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(state))


@pytest.mark.slow
@pytest.mark.skipif(not ON_CPU, reason="A GPU offloads to resident memory.")
def test_resident_memory_falls_once_the_state_is_offloaded(python):
    fall = python("""
        import resource
        import jax.numpy as jnp
        from shoehorn.profiler import fit

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

        halve = lambda state: [part / 2 for part in state]
        step = fit(halve, "40MiB", offload_state=True, donate_argnums=0)
        state = [jnp.ones(2**21) for _ in range(32)]
        step.plan(state)
        before = resident()
        state = step(step(state))
        print((before - resident()) >> 20)
    """)
    assert int(fall) > 256 - 40 - 16


def test_a_donated_array_that_is_given_twice_is_refused_before_any_is_taken(streaming_step):
    (weights, moments), x = jax.tree.map(jnp.array, adam_arguments())
    with pytest.raises(ValueError, match="twice"):
        streaming_step(([*weights[1:], weights[-1]], moments), x)
    assert not any(weight.is_deleted() for weight in weights)


def test_it_can_be_lowered_and_compiled_first(streaming_step):
    state, x = adam_arguments()
    compiled = streaming_step.lower(state, x).compile()
    memory = compiled.memory_analysis()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes <= 12 * WEIGHT
    twice = compiled(compiled(state, x)[0], x)
    assert_same(twice, jax.jit(adam_step)(jax.jit(adam_step)(state, x)[0], x))


def may_be_finalising(frame):
    """An exception there is only reported, and pytest's report keeps the callers' arrays alive."""
    if frame.f_code.co_name == "<genexpr>":
        return True
    for caller in traceback.extract_stack(frame, 4):
        if caller.filename.endswith("weakref.py") or caller.name == "_on_collection":
            return True
    return False


def test_an_interrupt_at_any_call_leaves_no_block_behind(pool):
    step = fit(
        lambda state: [a / 2 for a in state], 4 * WEIGHT, offload_state=True, donate_argnums=0
    )
    state, on_host = host_arguments()[0][:5], host_arena_of(jax.devices()[0])
    step(state)
    settle()
    live = pool.stats().live_bytes, on_host.stats().live

    def run_until(turn):
        """Returns how many calls into Shoehorn there were."""
        calls = 0

        def interrupt(frame, event, _):
            nonlocal calls
            if event == "call" and frame.f_globals["__name__"].startswith("shoehorn"):
                if may_be_finalising(frame):
                    return
                calls += 1
                if calls == turn:
                    raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            step(state)
        finally:
            sys.setprofile(None)
        return calls

    for turn in range(1, run_until(-1) - 8):
        with contextlib.suppress(KeyboardInterrupt):
            run_until(turn)
        settle()
        assert (pool.stats().live_bytes, on_host.stats().live) == live, turn
    assert_same(step(state), [a / 2 for a in state])


@pytest.mark.skipif(not ON_CPU, reason="A GPU's callback fails only after later work has started.")
def test_a_run_that_fails_before_it_stores_anything_leaves_the_state_whole(caplog):
    caplog.set_level("CRITICAL", "jax._src.callback")

    def step(state, divisor):
        factor = jax.pure_callback(lambda d: np.float32(1 / float(d)), divisor, divisor)
        return [array * factor for array in state]

    fitted = fit(step, 4 * WEIGHT, offload_state=True, donate_argnums=0)
    first = host_arguments()[0][:6]
    state = fitted(first, np.float32(1))
    with pytest.raises(Exception, match="division by zero"):
        fitted(state, np.float32(0))
    assert_same(host_arrays(state)[-1], first[-1])


def test_an_update_without_intermediates_streams_when_other_arrays_leave_too_little(pool):
    weights, _ = host_arguments()
    others = jax.block_until_ready(jnp.zeros(2 * DEPTH * WEIGHT, jnp.uint8))
    settle()
    install(limit=arena_of().stats().held + (DEPTH - 1) * WEIGHT)
    step = fit(lambda state: [x / 2 for x in state], offload_state=True, donate_argnums=0)
    halves = step(weights)
    assert host_arrays(halves)
    assert_same(halves, [x / 2 for x in weights])
    del others


def test_an_optimisers_state_is_made_without_lying_on_the_device(streaming_step, pool):
    expected, x = adam_arguments()
    weights, _ = host_arguments()
    settle()
    others = pool.stats().live_bytes
    with profile() as recording:
        moments = fit(OPTIMIZER.init, 4 * WEIGHT, offload_state=True)(weights)
    assert recording.peak_bytes - others <= 4 * WEIGHT
    assert len(host_arrays(moments)) == 2 * DEPTH
    assert_same(streaming_step((weights, moments), x), jax.jit(adam_step)(expected, x))


def test_a_new_array_may_be_larger_than_the_budget():
    def initial(key):
        return jnp.zeros((64, SIDE, SIDE)), jax.random.normal(key, (64 * SIDE, SIDE)), jnp.ones(3)

    key, make = jax.random.key(0), fit(initial, 32 * WEIGHT, offload_state=True)
    made, again = make(key), make(key)
    assert [isinstance(own, HostArray) for own in made] == [True, True, False]
    assert make.plan(key).offloaded_bytes == 128 * WEIGHT
    del again
    assert_same(made, jax.jit(initial)(key))


def test_new_results_stay_on_the_device_where_they_fit():
    weights, _ = host_arguments()
    assert not host_arrays(fit(OPTIMIZER.init, 30 * WEIGHT, offload_state=True)(weights))


def test_new_results_that_the_host_cant_take_are_refused(pool):
    install(host_limit=4 * WEIGHT)
    with pytest.raises(BudgetError, match="host_limit"):
        fit(OPTIMIZER.init, 4 * WEIGHT, offload_state=True)(host_arguments()[0])


def test_a_plan_that_is_only_looked_at_takes_no_host_memory(pool):
    weights, x = jax.tree.map(jnp.array, host_arguments())
    x = jnp.tile(x, (SIDE // 2, 1))
    gradient = jax.grad(mlp_loss)
    step, arena = fit(gradient, 50 * WEIGHT, policy="offload"), host_arena_of(jax.devices()[0])
    pool.trim()
    compiled = step.lower(weights, x).compile()
    assert arena.stats().reserved < step.plan(weights, x).offloaded_bytes / 2
    assert_same(compiled(weights, x), jax.jit(gradient)(weights, x), 1e-3)
    assert arena.stats().reserved >= step.plan(weights, x).host_bytes


def test_a_host_that_has_filled_up_since_the_plan_donates_nothing(streaming_step, pool):
    state, x = jax.tree.map(jnp.array, adam_arguments())
    streaming_step.lower(state, x)
    install(host_limit=4 * WEIGHT)
    with pytest.raises(BudgetError, match="host_limit"):
        streaming_step(state, x)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_stacked_layers_stream_by_rows(reverse, pool):
    """With a stack that is cast before the scan, and a small one that stays whole."""

    def loss(stacks, x):
        def layer(x, own):
            return x + jnp.tanh(x @ own[0] + own[2]) @ own[1].astype(x.dtype), x.sum()

        weights, others, biases = stacks
        rows = weights, others.astype(jnp.float16), biases
        x, sums = jax.lax.scan(layer, x, rows, reverse=reverse)
        return jnp.mean(x**2) + jnp.sin(sums / SIDE) @ jnp.arange(DEPTH) / DEPTH

    def step(state, x):
        updates, moments = OPTIMIZER.update(jax.grad(loss)(state[0], x), state[1])
        return optax.apply_updates(state[0], updates), moments

    weights, x = host_arguments()
    stacks = np.stack(weights), np.stack(weights[::-1]) / 2, np.zeros((DEPTH, SIDE), np.float32)
    state = on_host((stacks, OPTIMIZER.init(stacks)))
    fitted = fit(step, 20 * WEIGHT, offload_state=True, donate_argnums=0)
    plan, expected = fitted.plan(state, x), jax.jit(step)(state, x)
    assert_same(fitted(state, x), expected, 2e-2)
    assert 48 * WEIGHT <= plan.bytes_to_host <= plan.bytes_to_device < 2 * 72 * WEIGHT


def test_a_plan_gives_the_host_memory_of_weights_that_are_only_read():
    weights, x = host_arguments()
    plan = fit(mlp_loss, 6 * WEIGHT, offload_state=True).plan(weights, jnp.array(x))
    assert (plan.offloaded_bytes, plan.bytes_to_host) == (0, 0)
    assert plan.host_bytes == plan.bytes_to_device == DEPTH * WEIGHT
    assert "Host memory" in str(plan)
