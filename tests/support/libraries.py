"""Short trainings as each library's users write them. None of them knows of Shoehorn.

Each has dropout, batch statistics or metrics where its library does, and a short last batch. It
returns its losses and its final state. `python libraries.py FILE LIBRARY` saves those.
"""

import importlib
import os
import pickle
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

WIDTH = 32
# A GPU has larger pages, and XLA fuses more there.
ROWS, DEPTH = (2048, 5) if jax.default_backend() == "cpu" else (131_072, 8)
BUDGET = 11 * ROWS * WIDTH * 4
X = np.random.default_rng(0).standard_normal((2 * ROWS + ROWS // 8, WIDTH), np.float32)
BATCHES = [X[start : start + ROWS] for start in range(0, len(X), ROWS)]


def library(name):
    """Flax NNX can lag behind the newest JAX. Any other failure is one, and in CI that is too."""
    os.environ["KERAS_BACKEND"] = "jax"
    os.environ.setdefault("KERAS_HOME", tempfile.gettempdir())
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if name == "flax.nnx" and jax.__version_info__ >= (0, 12) and not os.environ.get("CI"):
            reason = f"Flax NNX can't be imported with JAX {jax.__version__}: {error}"
            pytest.skip(reason, allow_module_level=True)
        raise


def in_numpy(tree):
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array | np.ndarray)]
    return [np.array(x) for x in arrays if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)]


def nnx_loss(model, x):
    return ((model(x) - x) ** 2).mean()


def nnx_parts(width=WIDTH, loss_of=nnx_loss, **options):
    nnx = library("flax.nnx")
    rngs, layers = nnx.Rngs(0), []
    for _ in range(DEPTH):
        layers += [nnx.Linear(width, width, rngs=rngs), nnx.gelu, nnx.BatchNorm(width, rngs=rngs)]
    model = nnx.Sequential(*layers, nnx.Dropout(0.1, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)

    @nnx.jit(**options)
    def train_step(model, optimizer, metrics, x):
        loss, grads = nnx.value_and_grad(loss_of)(model, x)
        optimizer.update(model, grads)
        metrics.update(values=loss)
        return loss

    return train_step, (model, optimizer, nnx.metrics.Average())


def train_nnx(decorate=lambda step: step, batches=BATCHES, **options):
    step, objects = nnx_parts(batches[0].shape[1], **options)
    step = decorate(step)
    losses = [step(*objects, x) for x in batches]
    return in_numpy((losses, objects))


def train_equinox(decorate=lambda step: step, batches=BATCHES, **options):
    eqx, optimizer, width = library("equinox"), optax.sgd(0.1, 0.9), batches[0].shape[1]

    def make_model():
        layers = []
        for key in jax.random.split(jax.random.key(0), DEPTH):
            layers += [eqx.nn.Linear(width, width, key=key), eqx.nn.Lambda(jax.nn.gelu)]
        norm = eqx.nn.BatchNorm(width, "batch", mode="batch")
        return eqx.nn.Sequential([*layers, norm, eqx.nn.Dropout(0.1)])

    def loss_of(model, state, x, key):
        def one(x, key):
            return model(x, state, key=key)

        keys = jax.random.split(key, len(x))
        y, state = jax.vmap(one, out_axes=(0, None), axis_name="batch")(x, keys)
        return ((y - x) ** 2).mean(), state

    @decorate
    @eqx.filter_jit(**options)
    def make_step(model, state, opt_state, x, key):
        (loss, state), grads = eqx.filter_value_and_grad(loss_of, has_aux=True)(
            model, state, x, key
        )
        updates, opt_state = optimizer.update(grads, opt_state)
        return eqx.apply_updates(model, updates), state, opt_state, loss

    model, state = eqx.nn.make_with_state(make_model)()
    opt_state, losses = optimizer.init(eqx.filter(model, eqx.is_array)), []
    for number, x in enumerate(batches):
        model, state, opt_state, loss = make_step(
            model, state, opt_state, x, jax.random.key(number)
        )
        losses.append(loss)
    return in_numpy((losses, model, state, opt_state))


def train_keras():
    keras = library("keras")
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((WIDTH,))])
    for number in range(DEPTH):
        model.add(keras.layers.Dense(WIDTH, "gelu", name=f"hidden_{number}"))
        model.add(keras.layers.BatchNormalization())
    model.add(keras.layers.Dropout(0.1))
    model.compile(keras.optimizers.SGD(0.1, 0.9), "mse", metrics=["mae"])
    history = model.fit(X, X, batch_size=ROWS, epochs=2, shuffle=False, verbose=0).history
    variables = [variable.value for variable in (*model.variables, *model.optimizer.variables)]
    return in_numpy((np.array([history["loss"], history["mae"]]), variables))


def train_numpyro():
    numpyro = library("numpyro")
    normal = numpyro.distributions.Normal

    def model(x):
        y = x
        for weight in numpyro.sample("w", normal().expand((DEPTH, WIDTH, WIDTH)).to_event(3)):
            y = jax.nn.gelu(y @ weight / WIDTH**0.5)
        numpyro.sample("y", normal(y.mean(1)).to_event(1), obs=x[:, 0])

    guide = library("numpyro.infer.autoguide").AutoNormal(model)
    svi = numpyro.infer.SVI(model, guide, optax.sgd(1e-4), numpyro.infer.Trace_ELBO())
    state = jax.jit(svi.init)(jax.random.key(0), jnp.asarray(X[:8]))
    # One loop for all the steps, and then one call for each.
    first = svi.run(None, 2, jnp.asarray(BATCHES[0]), progress_bar=False, init_state=state)
    last = svi.run(None, 2, jnp.asarray(BATCHES[-1]), init_state=first.state)
    return in_numpy((first.losses, last.losses, last.params))


TRAININGS = {
    "flax.nnx": train_nnx,
    "equinox": train_equinox,
    "keras": train_keras,
    "numpyro": train_numpyro,
}

if __name__ == "__main__":
    with open(sys.argv[1], "wb") as file:
        pickle.dump(TRAININGS[sys.argv[2]](), file)
