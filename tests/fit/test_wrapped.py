"""`fit` around a function that is jitted already, and under JAX's transformations."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from steps import assert_same, layers, mlp_arguments, mlp_loss, mlp_step, need_of, on_host, peak_of
from test_mesh import mesh_of

from shoehorn.profiler import BudgetError, fit

DEPTH, TIGHT, AMPLE = 8, layers(7.5), layers(100)


def arguments():
    return mlp_arguments(DEPTH)


@pytest.fixture(scope="module")
def expected():
    return on_host(jax.jit(mlp_step)(*arguments()))


def test_a_jit_keeps_its_donation_and_static_arguments_and_stays_as_it_was(expected):
    jitted = jax.jit(mlp_step, donate_argnums=0, static_argnames="activation")
    fitted, (weights, x) = fit(jitted, TIGHT), arguments()
    jitted(*arguments(), activation=jnp.tanh)
    before = peak_of(jitted, *arguments(), activation=jnp.tanh)
    assert peak_of(fitted, *arguments(), activation=jnp.tanh) <= TIGHT < before
    assert peak_of(jitted, *arguments(), activation=jnp.tanh) == before
    assert need_of(fitted, weights, x, jnp.tanh) <= TIGHT < need_of(jitted, weights, x, jnp.tanh)
    assert_same(fitted(weights, x, activation=jnp.tanh), expected)
    assert weights[0].is_deleted()


def test_a_jit_keeps_its_shardings(expected):
    rows = NamedSharding(mesh := mesh_of(), P("data"))
    jitted = jax.jit(mlp_step, in_shardings=(None, rows), out_shardings=(rows, None))
    given = on_host(arguments())
    weights, loss = fit(jitted, "70%")(*given)
    assert_same((weights, loss), expected)
    assert weights[0].sharding.is_equivalent_to(NamedSharding(mesh, P("data")), 2)


def test_a_librarys_jit_has_a_plan_and_a_curve():
    fitted = fit(eqx.filter_jit(mlp_step), "60%")
    given = *mlp_arguments(DEPTH), jnp.tanh
    plan, curve = fitted.plan(*given), fitted.curve(*given)
    assert curve[0].budget_bytes < plan.budget_bytes < curve[-1].budget_bytes
    assert plan.jit_bytes == curve[-1].peak_bytes


class Model(eqx.Module):
    weights: list
    name: str = "no array"

    @eqx.filter_jit
    def step(self, x):
        return mlp_step(self.weights, x)


def test_arguments_that_are_bound_to_a_jit(expected):
    weights, x = arguments()
    for bound in (Model(weights).step, partial(jax.jit(mlp_step), weights)):
        assert_same(fit(bound, TIGHT)(x), expected)
        assert fit(bound, TIGHT).plan(x).recomputed_ops


def test_with_options_of_its_own_or_a_transformation_between_it_compiles_all(expected):
    weights, x = arguments()
    assert_same(fit(jax.jit(mlp_step), TIGHT, donate_argnums=0)(weights, x), expected)
    assert weights[0].is_deleted()
    assert need_of(fit(jax.grad(jax.jit(mlp_loss)), TIGHT), *arguments()) <= TIGHT


def test_only_a_jit_is_taken_for_one_and_each_is_found_whatever_its_name():
    class Triangle:
        def lower(self, x):
            return jnp.tril(x)

        def __call__(self, x):
            return self.lower(x).sum(0)

    x, columns = jnp.ones((1, 3)), partial(jnp.sum, axis=0)
    for function in (
        Triangle(),
        jax.jit(columns),
        eqx.filter_jit(columns),
        eqx.filter_pmap(columns),
    ):
        assert_same(fit(function)(x), function(x))
        with pytest.raises(BudgetError):
            fit(function, 1)(x)


def test_of_two_fits_the_least_budget_holds():
    inner = fit(mlp_step, TIGHT, donate_argnums=0)
    assert fit(inner, AMPLE).plan(*arguments()).budget_bytes == TIGHT
    with pytest.raises(BudgetError, match="the budget is 1 B"):
        fit(inner, 1)(*arguments())


def scanned(step):
    return lambda weights, x: jax.lax.scan(lambda w, _: step(w, x), weights, length=2)


def mapped(step):
    return lambda weights, x: jax.vmap(step, (None, 0))(weights, x.reshape(2, -1, x.shape[1]))


@pytest.mark.parametrize(
    ("function", "transform"),
    [
        (mlp_step, jax.jit),
        (jax.jit(mlp_step), scanned),
        (mlp_step, mapped),
        (mlp_loss, jax.value_and_grad),
        (eqx.filter_jit(mlp_loss), jax.grad),
        (mlp_loss, lambda loss: jax.jit(jax.grad(loss))),
    ],
    ids=["jit", "scan", "vmap", "grad", "grad of a library's jit", "jit of grad"],
)
def test_the_program_that_is_compiled_in_the_end_gets_the_budget(function, transform):
    budget, fitted = layers(8.5), transform(fit(function, layers(8.5)))
    assert peak_of(fitted, *arguments()) <= budget + layers(1) * (transform is mapped)
    assert peak_of(transform(function), *arguments()) > budget + layers(1)
    assert_same(fitted(*arguments()), transform(function)(*arguments()))


def test_the_least_of_several_budgets_and_shares_holds():
    def both(first, second):
        return jax.jit(jax.grad(lambda w, x: first(w[:4], x) + second(w, x)))

    plain = need_of(both(mlp_loss, mlp_loss), *arguments())
    assert need_of(both(fit(mlp_loss, AMPLE), fit(mlp_loss, AMPLE)), *arguments()) == plain
    assert need_of(both(fit(mlp_loss, AMPLE), fit(mlp_loss, "70%")), *arguments()) <= 0.7 * plain
    with pytest.raises(BudgetError, match="the budget is 1 B"):
        both(fit(mlp_loss, 1), fit(mlp_loss, "70%"))(*arguments())


def test_a_share_under_grad_is_of_both_passes():
    gradient = jax.grad(fit(mlp_loss, "70%"))
    assert peak_of(gradient, *arguments()) <= 0.7 * peak_of(
        jax.grad(jax.jit(mlp_loss)), *arguments()
    )


def test_shapes_exports_and_closures_need_no_plan():
    fitted, given = fit(mlp_loss, 1), jax.eval_shape(arguments)
    assert jax.eval_shape(fitted, *given).shape == fitted.eval_shape(*given).shape == ()
    assert jax.export.export(jax.jit(fitted))(*given).out_avals[0].shape == ()
    assert_same(jax.grad(lambda x: fit(lambda: (x**2).sum())())(jnp.ones(3)), jnp.full(3, 2.0))
