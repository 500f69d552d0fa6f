"""A step that changes NNX objects trains under `nnx.jit`, and is refused without it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from libraries import library
from steps import assert_same

from shoehorn.profiler import fit

nnx = library("flax.nnx")

pytestmark = pytest.mark.filterwarnings("ignore:Using 'Module.sow")

X = np.random.default_rng(0).standard_normal((8, 4), np.float32)


def linear():
    return nnx.Linear(4, 4, kernel_init=lambda *_: jnp.array(X[:4]), rngs=nnx.Rngs(0))


class Net(nnx.Module):
    def __init__(self):
        self.first, self.last = linear(), linear()
        self.last.kernel = self.first.kernel
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.last(self.dropout(self.norm(self.first(x))))


class Trainer(nnx.Module):
    def __init__(self):
        self.model, self.seen = linear(), jnp.zeros(())
        self.optimizer = nnx.Optimizer(self.model, optax.sgd(0.1), wrt=nnx.Param)

    def step(self, x):
        self.seen += len(x)
        return train_step(self.model, self.optimizer, x)


def train_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda net: (net(x) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def nested_step(state, power, *, metrics, x):
    loss = train_step(state["model"], state["optimizers"][0], x)
    metrics.update(values=sum([loss] * power))
    state["model"].sow(nnx.Intermediate, "loss", loss, lambda _, new: new)
    return loss


def with_optimizer(model):
    return {"model": model, "optimizer": nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)}


def nested():
    model, optimizer = with_optimizer(linear()).values()
    state = {"model": model, "optimizers": [optimizer]}
    return {"state": state, "power": 2, "metrics": nnx.metrics.Average()}


def arrays(objects):
    return jax.tree.map(jnp.asarray, jax.tree.leaves(objects))


@pytest.mark.parametrize(
    ("step", "make", "keywords", "options"),
    [
        (train_step, lambda: with_optimizer(Net()), (), {}),
        (nnx.jit(train_step), lambda: with_optimizer(linear()), (), {"donate_argnums": (0, 1)}),
        (nested_step, nested, ("metrics", "x"), {"static_argnums": 1}),
        (Trainer.step, lambda: {"self": Trainer()}, (), {}),
    ],
    ids=["tied weights, statistics and dropout", "under nnx.jit", "nested", "method"],
)
def test_the_mend_that_the_refusal_gives_trains_as_nnx_jit_does(step, make, keywords, options):
    def call(function, given):
        positional = [value for name, value in given.items() if name not in keywords]
        return function(*positional, **{name: given[name] for name in keywords})

    ours, theirs = make() | {"x": X}, make() | {"x": X}
    with pytest.raises(TypeError, match=r"only nnx\.jit would carry that back") as refusal:
        call(fit(step, "50MiB", **options), ours)
    assert_same(arrays(ours), arrays(theirs), 0)

    assert "@fit(budget=...)\n    @nnx.jit" in str(refusal.value)
    jitted = nnx.jit(step, **options)
    fitted = fit(jitted, "50MiB")
    for _ in range(3):
        assert_same(call(fitted, ours), call(jitted, theirs))
    assert_same(arrays(ours), arrays(theirs))


def descends_and_returns_gradients(it):
    gradients = jax.grad(lambda net: net(X).sum())(it)
    it.bias[...] -= gradients.bias[...]
    return gradients


def copy_kernel(pair):
    pair[0].kernel[...] = pair[1].kernel[...]


@pytest.mark.parametrize(
    ("make", "change", "named"),
    [
        (lambda: nnx.BatchNorm(4, rngs=nnx.Rngs(0)), lambda it: it(X), "it.mean, it.var in"),
        (lambda: nnx.Rngs(0), lambda it: it.normal((2,)), "it.default.count in"),
        (nnx.metrics.Average, lambda it: (it.update(values=X), it.compute()), "it.count, it.total"),
        (linear, lambda it: it.sow(nnx.Intermediate, "seen", it(X)), "it.seen"),
        (lambda: nnx.Variable(X), lambda it: it.set_value(it[...] + 1), "it in"),
        (lambda: (linear(), linear()), lambda it: copy_kernel(it), "it[0].kernel in"),
        (linear, descends_and_returns_gradients, "it.bias in"),
        (Net, lambda it: (it(X), nnx.state(it, nnx.BatchStat)), "it.dropout.rngs.count in"),
        (Net, lambda it: nnx.remat(lambda net: net(X))(it), "it.dropout.rngs.count, it.norm.mean"),
    ],
)
def test_the_refusal_names_what_would_be_lost(make, change, named):
    with pytest.raises(TypeError) as refusal:
        fit(change).plan(make())
    assert f"changes {named}" in str(refusal.value)


@pytest.mark.parametrize(
    "call",
    [
        lambda trainer: fit(trainer.step)(X),
        lambda trainer: fit(partial(train_step, trainer.model, trainer.optimizer))(X),
        lambda trainer: fit(Trainer.step, static_argnums=0)(trainer, X),
    ],
    ids=["bound", "closed over", "static"],
)
def test_an_object_that_is_no_ordinary_argument_gets_the_mend_too(call):
    trainer = Trainer()
    with pytest.raises(Exception, match=r"(?s)closes over.*@nnx\.jit"):
        call(trainer)
    np.testing.assert_array_equal(trainer.model.kernel[...], X[:4])


def test_an_object_that_is_no_pytree_trains_under_nnx_jit():
    class Opaque(nnx.Linear, pytree=False):
        pass

    given = with_optimizer(Opaque(4, 4, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match="Opaque is no pytree"):
        fit(train_step)(**given, x=X)
    loss = fit(nnx.jit(train_step))(**given, x=X)
    assert (given["model"](X) ** 2).mean() < loss


def apply(model, x):
    return model(x)


def scanned(model, batch):
    stacked = nnx.scan(nnx.remat(apply), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    return stacked(model, batch.pop("x"))


def test_a_step_that_only_reads_is_left_alone():
    model = linear()
    for step in (apply, nnx.jit(apply), nnx.remat(apply)):
        assert_same(fit(step)(model, X), model(X))
    assert_same(fit(lambda x: model(x))(X), model(X))
    twice = jax.tree.map(lambda array: jnp.stack([array, array]), model)
    assert_same(fit(scanned)(twice, {"x": X}), model(model(X)))


def returns_them(model, optimizer):
    return train_step(model, optimizer, X), model, optimizer


def returns_their_state(model, optimizer):
    return train_step(model, optimizer, X), nnx.state((model, optimizer))


def returns_new_ones(model, optimizer):
    old = nnx.clone((model, optimizer))
    is_finite = jnp.isfinite(train_step(model, optimizer, X))
    return jax.tree.map(partial(jnp.where, is_finite), (model, optimizer), old)


def returns_a_new_state(model, optimizer):
    return nnx.state(returns_new_ones(model, optimizer))


@pytest.mark.parametrize(
    "step", [returns_them, returns_their_state, returns_new_ones, returns_a_new_state]
)
def test_a_step_that_returns_its_changes_is_left_alone(step):
    given = with_optimizer(linear())
    assert_same(fit(step)(**given), jax.jit(step)(**given))


def test_a_pure_step_may_drop_changes_to_a_state_or_a_dict():
    def step(graphdef, state, batch):
        batch["x"] += 1
        return nnx.merge(graphdef, state)(batch["x"])

    given = *nnx.split(nnx.BatchNorm(4, rngs=nnx.Rngs(0))), {"x": X}
    assert_same(fit(step)(*given), jax.jit(step)(*given))
