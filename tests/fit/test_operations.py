"""Programs that train no network run in a small part of `jax.jit`'s memory."""

from functools import partial

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import graph_of
from jax import lax
from jax.experimental import sparse
from settling import settle
from steps import assert_same, need_of

from shoehorn.profiler import BudgetError, fit, profile
from shoehorn.profiler._ir import HARDWARE
from shoehorn.profiler._passes import Planner
from shoehorn.profiler._passes.scans.revolve import forward_steps
from shoehorn.profiler._passes.tile.loop import TileLoop

# A GPU's pages and least tile are larger.
COUNT, WIDTH = (2003, 96) if jax.default_backend() == "cpu" else (16_001, 4096)


def points(count=COUNT):
    return np.random.default_rng(0).standard_normal((count, 4), np.float32) / 2


def attended(x, f):
    return jax.nn.softmax(x @ x.T + f) @ f


def in_a_while(x):
    step = lambda state: (attended(x, state[0]), state[1] + 1)  # noqa: E731
    return lax.while_loop(lambda state: state[1] < 3, step, (x[:, 0], 0))


def in_its_predicate(x):
    return lax.while_loop(lambda f: attended(x, f).max() < 2, lambda f: f + 0.5, x[:, 0])


def before_a_loop(x):
    kernel = jnp.exp(x @ x.T)
    return lax.fori_loop(0, 3, lambda _, u: 1 / (kernel @ (1 / (kernel.T @ u))), 1 + x[:, 0] ** 2)


def under_vmap(x):
    def root(row):
        terms = jnp.sort(x @ row)
        error = lambda at: jnp.tanh(at - terms).mean() - 0.3  # noqa: E731
        return lax.while_loop(lambda at: error(at) < -0.1, lambda at: at - error(at), 0.0)

    return jax.vmap(root)(x)


def in_branches(x):
    def loss(x):
        both_ways = lambda x: sum(jax.nn.logsumexp(x @ x.T, axis).mean() for axis in (0, 1))  # noqa: E731
        return lax.cond(x[0, 0] > 0, both_ways, lambda x: jnp.sin(x @ x.T).mean(), x)

    return jax.value_and_grad(loss)(x)


def on_the_diagonal(x):
    return jax.grad(lambda x: jnp.diag(jax.nn.log_softmax(x @ x.T)).mean())(x)


def in_a_solver(x):
    def loss(x):
        product = lambda v: v + jnp.tanh(x @ x.T) @ v / len(x)  # noqa: E731
        return (jax.scipy.sparse.linalg.cg(product, x[:, 0], maxiter=4)[0] ** 2).sum()

    return jax.value_and_grad(loss)(x)


def spectra(x):
    return abs(jnp.fft.rfft(jnp.sin(x @ x.T))).max(1)


def variances(x):
    root = jnp.linalg.cholesky(jnp.eye(128) + jnp.exp(x[:128] @ x[:128].T))
    cross = jnp.exp(x[:128] @ jnp.tile(x, (16, 1)).T)
    return (jax.scipy.linalg.solve_triangular(root, cross, lower=True) ** 2).sum(0)


def experts(x):
    sizes = jnp.array([len(x) // 3, 0, len(x) - len(x) // 3])

    def loss(weights):
        hidden = jnp.tanh(lax.ragged_dot(x, weights, sizes))
        return (lax.ragged_dot(hidden, weights.mT, sizes) ** 2).mean()

    return jax.grad(loss)(jnp.stack([x.T, -x.T, x.T / 2]))


def sparse_product(x):
    entries = jnp.arange(32 * len(x))
    places = jnp.stack([entries // 32, entries * 7 % len(x)], 1)
    matrix = sparse.BCOO((jnp.sin(entries), places), shape=(len(x),) * 2)
    return jax.grad(lambda x: (jnp.tanh(matrix @ (x @ x[:WIDTH].T)) ** 2).mean())(x)


PROGRAMS = [
    *(in_a_while, in_its_predicate, before_a_loop, under_vmap, in_branches, on_the_diagonal),
    *(in_a_solver, spectra, variances, experts, sparse_product),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_runs_in_a_quarter(program, pool):
    x = jnp.asarray(points())
    expected, budget = jax.jit(program)(x), need_of(jax.jit(program), x) // 4
    fitted = fit(program, budget, policy="recompute")
    fitted.plan(x)
    jax.block_until_ready(expected)
    settle()
    before = pool.stats().live_bytes
    with profile() as recording:
        assert_same(fitted(x), expected, 1e-3)
    assert recording.peak_bytes - before <= budget


def test_the_least_budget_holds_where_xla_stores_what_could_be_fused():
    def means(x):
        widths = 1 + jax.nn.softmax(x[:, :1] * x[:, 1])

        def total(at):
            return jax.nn.sigmoid((at[:, None] - x[:, 2]) / widths).mean(1).sum()

        return lax.fori_loop(0, 2, lambda _, at: at - jax.grad(total)(at), x[:, 3])

    x = points()
    with pytest.raises(BudgetError) as refusal:
        fit(means, 1).plan(x)
    assert refusal.value.minimum_bytes < need_of(jax.jit(means), x) / 6
    assert_same(fit(means, refusal.value.minimum_bytes)(x), jax.jit(means)(x))


def test_planning_does_not_grow_with_the_tiles(monkeypatch):
    layouts, layout = [], TileLoop._layout
    monkeypatch.setattr(TileLoop, "_layout", lambda *own: layouts.append(1) or layout(*own))
    for count in (500_003, 50_000_017):
        arguments = partial(lambda count: [jnp.zeros((count, 3))], count)
        graph = graph_of(lambda x: jnp.sqrt(abs(x @ x.T)).mean(1), arguments, ())
        plan = Planner(HARDWARE["gpu"], "auto", 0).plan_with_holes(graph, 8 << 30)
        assert plan.need_bytes <= 8 << 30
    assert max(op.equation.params["length"] for op in plan.bodies) > 1_000_000
    assert len(layouts) < 1000


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="counts on the host, in small pages")
@pytest.mark.parametrize(("carries", "length"), [(20, 1000), (40, 1009)])
def test_a_long_scan_is_recomputed_about_as_seldom_as_revolve_needs(carries, length):
    runs = []

    @jax.custom_jvp
    def counted(x):
        return jax.pure_callback(lambda x: runs.append(1) or x, jax.typeof(x), x)

    counted.defjvp(lambda x, tangents: (counted(*x), *tangents))

    def loss(rate, x):
        step = lambda x, _: (x + jnp.sin(counted(x[0]) + rate * jnp.roll(x, 1)) / length, None)  # noqa: E731
        return (lax.scan(step, x, None, length)[0] ** 2).mean()

    x, gradient = jnp.linspace(0, 1, 16384), jax.grad(loss, (0, 1))
    expected = jax.block_until_ready(jax.jit(gradient)(1.0, x))
    runs.clear()
    assert_same(fit(gradient, carries * x.nbytes, policy="recompute")(1.0, x), expected)
    # The argument, its gradient, the state, its cotangent and one step's residual take five.
    assert 2 * length <= len(runs) <= 1.25 * (forward_steps(length, carries - 5) + length)


@pytest.mark.slow
def test_a_neural_ode_in_diffrax_fits_in_half():
    field = eqx.nn.MLP(2, 2, 128, 2, jax.nn.softplus, key=jax.random.key(0))
    weights, static = eqx.partition(field, eqx.is_array)

    def loss(weights, starts):
        term = diffrax.ODETerm(lambda t, y, _: eqx.combine(weights, static)(y))
        steps = {"stepsize_controller": diffrax.PIDController(rtol=1e-4, atol=1e-6)}

        def solve(start):
            # Each takes its own number of steps.
            end = 1 + 9 * start[0] ** 2
            return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, end, 0.1, start, **steps).ys

        return (jax.vmap(solve)(starts) ** 2).mean()

    arguments, step = (weights, points(COUNT // 8)[:, :2]), jax.value_and_grad(loss)
    assert_same(fit(step, "50%")(*arguments), jax.jit(step)(*arguments))
