"""`fit` takes and returns what `jax.jit` does, whether a step fits as it is or needs a plan."""

from contextlib import nullcontext
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from steps import ROWS, WIDTH, assert_same, layers, mlp_arguments, mlp_loss, mlp_step

from shoehorn.profiler import fit, fit_every_jit, install

pytestmark = pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")

TIGHT = 10 * ROWS * WIDTH * 4
either_way = pytest.mark.parametrize("budget", [None, TIGHT], ids=["whole", "planned"])


@jax.tree_util.register_dataclass
@dataclass
class Batch:
    x: jax.Array
    nothing: None = None


@either_way
def test_pytrees_keywords_statics_and_numpy(budget):
    def step(mode, weights, *, batch, scale, name):
        gradients = jax.grad(mlp_loss)(weights, batch.x * scale)
        return {name: gradients[0] if mode == "first" else gradients[1]}

    options = {"static_argnums": 0, "static_argnames": "name"}
    weights, x = jax.tree.map(np.array, mlp_arguments())
    fitted, jitted = fit(step, budget, **options), jax.jit(step, **options)
    for mode, scale in [("first", 2.0), ("first", 0.5), ("second", 2)]:
        keywords = {"scale": scale, "name": "out", "batch": Batch(x)}
        assert_same(fitted(mode, weights, **keywords), jitted(mode, weights, **keywords))


def test_numpy_arguments_in_any_layout_share_no_memory_with_the_results():
    memory = np.zeros(8192, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][:4096]
    arrays = aligned, np.arange(6.0).reshape(2, 3).T, np.broadcast_to(True, (2, 2)), np.zeros(0)
    expected = jax.jit(lambda x: x)([a.copy() for a in arrays])
    results = jax.block_until_ready(fit(lambda x: x)(list(arrays)))
    aligned[:] = 1
    assert_same(results, expected)


@either_way
@pytest.mark.parametrize("donated", [(), (0, 2)])
def test_results_that_no_operation_makes(budget, donated):
    table = np.arange(5.0, dtype=np.float32)

    def step(weights, x, pair, unused):
        gradients = jax.grad(mlp_loss)(weights, x)
        return gradients, gradients[0], pair[::-1], pair[0], 3, 1.5, table, None, jnp.zeros((0, 2))

    def arguments():
        return *mlp_arguments(), (jnp.arange(3), jnp.arange(3) + 5), jnp.ones(2)

    ours = fit(step, budget, donate_argnums=donated)(*arguments())
    theirs = jax.jit(step, donate_argnums=donated)(*arguments())
    assert_same(ours, theirs)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)


@either_way
def test_closed_over_arrays_and_integer_gradients(budget):
    weights, x = mlp_arguments()
    shift = np.linspace(0, 1, WIDTH, dtype=np.float32)

    def loss(weights, count):
        return mlp_loss(weights, x + shift) * count

    step = jax.grad(loss, (0, 1), allow_int=True)
    ours, theirs = fit(step, budget)(weights, 3), jax.jit(step)(weights, 3)
    assert_same(ours[0], theirs[0])
    assert ours[1].dtype == theirs[1].dtype == jax.dtypes.float0


@pytest.mark.parametrize("policy", ["recompute", "offload"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float64", 1e-9)])
def test_other_precisions(policy, dtype, tolerance):
    with jax.enable_x64(dtype == "float64"):
        arguments = jax.tree.map(lambda array: array.astype(dtype), mlp_arguments(20))
        step = jax.grad(mlp_loss)
        fitted = fit(step, 14 * arguments[1].nbytes, policy=policy)
        assert_same(fitted(*arguments), jax.jit(step)(*arguments), tolerance)
        assert "one executable" not in str(fitted.plan(*arguments))


def test_donated_numpy_arguments_stay_as_they_were():
    weights, x = jax.tree.map(np.array, mlp_arguments())
    before = [weight.copy() for weight in weights]
    fit(jax.grad(mlp_loss), TIGHT, donate_argnums=0)(weights, x)
    np.testing.assert_array_equal(weights, before)


def unaligned_ones(count):
    """XLA has to copy it, which for a large array goes on after `device_put` has returned."""
    spare = np.ones(count + 1, np.float32)
    return spare[:-1] if spare.ctypes.data % 8 else spare[1:]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU frees in its stream's order")
@pytest.mark.parametrize("pending", ["numpy", "device_put"])
def test_pending_work_takes_no_memory_from_a_call_under_a_limit(pending, pool):
    weights, x = mlp_arguments()
    step = fit(lambda weights, x, large: mlp_step(weights, x * large[0]))
    large = unaligned_ones(1 << 23)
    arguments = {
        "numpy": lambda: large,
        "device_put": lambda: jax.device_put(large),
    }
    install(limit=pool.stats().live_bytes + large.nbytes + layers(30))
    losses = [step(weights, x, arguments[pending]())[1] for _ in range(5)]
    assert len(set(map(float, losses))) == 1


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU frees in its stream's order")
@pytest.mark.parametrize("form", ["outer jit", "outer executable", "block"])
def test_calls_dont_overlap_under_somebody_elses_jit(form):
    """A call whose arguments are still being copied runs on another thread."""
    (weights, x), large = mlp_arguments(), unaligned_ones(1 << 23)
    inner = mlp_step if form == "block" else fit(mlp_step, TIGHT + large.nbytes)
    step = jax.jit(lambda weights, x, large: inner(weights, x * large[0]))
    if form == "outer executable":
        step = step.lower(weights, x, large).compile()
    with fit_every_jit() if form == "block" else nullcontext():
        for _ in range(3):
            assert step(weights, x, large)[1].is_ready()


def test_as_a_decorator_and_on_a_method():
    @fit(budget="64MiB")
    def double(x):
        """Twice."""
        return 2 * x

    class Scaler:
        @fit(static_argnums=0)
        def triple(self, x):
            return 3 * x

    assert (double(2), double.__doc__, fit(jnp.negative)(1), Scaler().triple(2)) == (
        4,
        "Twice.",
        -1,
        6,
    )


def test_it_traces_once_for_each_shape():
    shapes = []
    step = fit(lambda x: shapes.append(x.shape) or x + 1)
    for size in (2, 2, 3, 2):
        step(np.ones(size, np.float32))
        step.plan(jax.ShapeDtypeStruct((size,), np.float32))
    assert shapes == [(2,), (3,)]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"budget": 0.5}, "50%"), ({"budget": "lots"}, "not a size"), ({"policy": "fast"}, "offload")],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        fit(jnp.sum, **options)


def test_an_argument_that_is_no_array_is_named():
    with pytest.raises(TypeError, match="static_argn"):
        fit(lambda x, mode: x)(1.0, "train")
