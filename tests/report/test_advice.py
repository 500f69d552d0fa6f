"""The advice for a step that runs out of memory fits what compiles it, and following it works."""

import runpy
import textwrap
from functools import partial
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from libraries import library
from recordings import opened
from settling import settle
from steps import assert_same, layers, mlp_arguments, mlp_loss, mlp_step, on_host

from shoehorn.profiler import BudgetError, fit, install, profile
from shoehorn.profiler._fit.headroom import Headroom
from shoehorn.profiler._report.refusal import last_refusal
from shoehorn.profiler._sizes import format_size
from shoehorn.profiler.pool._xla.pool import arena_of


@pytest.fixture
def advice_for(pool, tmp_path):
    """Leaves the pool at a limit that the call runs into."""

    def run(call, free_bytes=layers(10)):  # noqa: B008
        settle()
        install(limit=(limit := arena_of().stats().held + free_bytes))
        with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"), profile(tmp_path):
            jax.block_until_ready(call())
        settle()
        if jax.default_backend() == "gpu":
            # XLA keeps the blocks that a refused launch had got.
            install(limit=max(limit, arena_of().stats().held + free_bytes))
        return "\n".join(last_refusal(opened(tmp_path)).advice)

    return run


def code_in(advice):
    return textwrap.dedent(advice.partition("\n\n")[2])


def test_nnx_jit_gets_a_line_that_trains(advice_for):
    nnx = library("flax.nnx")

    @nnx.jit
    def train_step(model, optimizer, x):
        loss = nnx.value_and_grad(lambda net: mlp_loss([weight[...] for weight in net], x))
        value, gradients = loss(model)
        optimizer.update(model, gradients)
        return value

    weights, x = mlp_arguments()
    expected = on_host(jax.jit(mlp_step)(weights, x))
    model = nnx.List(map(nnx.Param, weights))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    advice = advice_for(lambda: train_step(*nnx.clone((model, optimizer)), x))
    assert "Put @fit above @nnx.jit" in advice
    exec(code_in(advice), scope := {"train_step": train_step})
    loss = scope["train_step"](model, optimizer, x)
    assert_same((jax.tree.leaves(model), loss), expected)


def test_filter_jit_gets_a_line_that_takes_and_returns_more_than_arrays(advice_for):
    @eqx.filter_jit
    def make_step(weights, x, activation):
        return mlp_step(weights, x, activation), activation

    weights, x = mlp_arguments()
    expected = on_host(jax.jit(mlp_step)(weights, x))
    advice = advice_for(lambda: make_step(weights, x, jnp.tanh))
    exec(code_in(advice), scope := {"make_step": make_step})
    results, activation = scope["make_step"](weights, x, jnp.tanh)
    assert_same(results, expected)
    assert activation is jnp.tanh


def test_jax_jit_gets_a_line_that_fits(advice_for):
    step, given = jax.jit(mlp_step), mlp_arguments()
    expected = on_host(step(*given))
    advice = advice_for(lambda: step(*given))
    assert "Put @fit above @jax.jit" in advice
    exec(code_in(advice), scope := {"mlp_step": step})
    assert_same(scope["mlp_step"](*given), expected)


def test_fit_is_not_offered_for_one_large_array_or_for_a_leak(advice_for):
    held = jnp.ones(layers(1) // 4)
    too_large = advice_for(lambda: jnp.ones(layers(20) // 4))
    assert "make them smaller" in too_large
    leak = advice_for(lambda: [jnp.sin(held).block_until_ready() for _ in range(99)])
    assert f"grows by {format_size(layers(1))} a step at test_advice.py:" in leak
    assert "fit(" not in too_large + leak


def test_a_pmap_stays_inside_fit(advice_for):
    step = jax.pmap(mlp_step, devices=jax.devices()[:1])
    given = jax.tree.map(lambda array: np.array(array)[None], mlp_arguments())
    expected = on_host(step(*given))
    assert "fit(jax.pmap(...))" in advice_for(lambda: step(*given), layers(11))
    assert_same(fit(step)(*given), expected)


@pytest.mark.parametrize("loss", [mlp_loss, jax.jit(mlp_loss)], ids=["eager", "grad of jit"])
def test_code_outside_jit_is_told_to_make_one_step(advice_for, loss):
    given, step = mlp_arguments(), jax.grad(loss)
    expected = on_host(jax.jit(step)(*given))
    advice = advice_for(lambda: step(*given))
    assert "with any grad or vmap inside it" in advice
    assert "jax.jit(" not in advice
    assert_same(fit(step)(*given), expected)


def test_a_librarys_own_jit_gets_the_users_line_in_a_block(advice_for, tmp_path):
    (folder := tmp_path / "site-packages" / "trainers").mkdir(parents=True)
    (folder / "trainer.py").write_text("def train(step, *given):\n    return step(*given)")
    train = runpy.run_path(str(folder / "trainer.py"))["train"]
    step, given, results = jax.jit(mlp_step), mlp_arguments(), []
    expected = on_host(step(*given))

    def main():
        results.append(jax.block_until_ready(train(step, *given)))

    advice = advice_for(main)
    assert "trainers calls jax.jit itself" in advice
    exec(code_in(advice), locals() | {"jax": jax})
    assert_same(results, [expected])


def test_nothing_is_promised_where_the_planner_finds_no_plan(advice_for):
    @jax.jit
    def sorted_often(x):
        return sum(jnp.sort(jnp.outer(x, x + shift).ravel())[::999] for shift in range(2))

    x = jnp.ones(int((layers(12) // 4) ** 0.5))
    advice = advice_for(lambda: sorted_often(x))
    assert "finds no plan" in advice
    assert "would help" not in advice
    with pytest.raises(BudgetError):
        fit(sorted_often)(x)


@pytest.mark.parametrize(
    ("jit", "donating", "option"),
    [
        (jax.jit, partial(jax.jit, donate_argnums=0), "donate_argnums"),
        (eqx.filter_jit, partial(eqx.filter_jit, donate="all"), 'donate="all"'),
    ],
)
def test_donation_is_offered_in_the_wrappers_own_words(advice_for, jit, donating, option):
    side = int((layers(4) // 4) ** 0.5)
    weights, x = [jnp.full((side, side), 1 / side) for _ in range(4)], jnp.ones((1, side))
    assert f"With {option}, it would" in advice_for(partial(jit(mlp_step), weights, x), layers(12))
    assert np.isfinite(donating(mlp_step)(weights, x)[1])


def test_state_that_fills_the_device_can_be_streamed_as_advised(advice_for):
    def step(state):
        return [array / 2 for array in state], jnp.arange(layers(5) // 4)

    state = [jnp.ones(layers(1) // 4) for _ in range(8)]
    in_numpy = on_host(state)
    advice = advice_for(partial(jax.jit(step, donate_argnums=0), state), layers(4))
    assert "step = fit(step, offload_state=True)" in advice
    del state
    halves, _ = fit(jax.jit(step, donate_argnums=0), offload_state=True)(in_numpy)
    assert_same(halves, [array / 2 for array in in_numpy])


def test_a_step_that_is_fitted_already_is_not_sent_to_fit(pool, tmp_path):
    step, given = fit(mlp_step, "1GiB"), mlp_arguments(2)

    def once_another_thread_has_taken_the_memory():
        step(*given)
        settle()
        install(limit=arena_of().stats().held + layers(1))
        with mock.patch.object(Headroom, "is_ample", return_value=True):
            jax.block_until_ready(step(*given))

    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED") as raised, profile(tmp_path):
        once_another_thread_has_taken_the_memory()
    assert "This step is fitted already" in raised.value.__notes__[-1]
