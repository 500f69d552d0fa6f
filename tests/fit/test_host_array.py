"""State that `offload_state` leaves on the host works where a NumPy array does."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from libraries import library

from shoehorn.profiler import HostArray, fit

SIDE = 256 if jax.default_backend() == "cpu" else 2048
VALUES = np.random.default_rng(0).random((SIDE, SIDE), np.float32)
doubled = fit(lambda s: [2 * x for x in s], 6 * VALUES.nbytes, offload_state=True, donate_argnums=0)


def streamed():
    state = doubled([VALUES / 2] * 12)
    return state, next(x for x in state if isinstance(x, HostArray))


@pytest.fixture(scope="module")
def on_the_host():
    return streamed()[1]


USES = {
    "an argument": jax.jit(lambda x: x + 1),
    "a closure": lambda x: jax.jit(lambda y: x * y + jnp.tanh(x))(2.0),
    "jnp": lambda x: jnp.concatenate([x, jnp.asarray(x), jnp.where(x > 0.5, x, 0)]).sum(0),
    "device_put": lambda x: jax.device_put({"x": x})["x"],
    "grad": jax.grad(lambda x: (x**2).sum()),
    "indexing": lambda x: x[1:, ::2][3] + x[jnp.array(1), 2] + x[x > 0.5].size,
    "arithmetic": lambda x: (1 - x) * abs(-x) / 2 + (VALUES + x) @ x.T,
    "with a jax.Array": lambda x: (x + jnp.ones(SIDE)).at[0].set(0) * x,
    "astype": lambda x: x.astype(jnp.bfloat16).astype(np.float32),
    "methods": lambda x: x.reshape(-1, 4).mean(0) + len(x) + sum(x).max(),
    "NumPy": lambda x: np.stack([np.exp(x), copy.deepcopy(x)]),
    "its address": lambda x: safetensors.numpy.load(safetensors.numpy.save({"x": x}))["x"],
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_gives_what_numpy_gives(on_the_host, use):
    ours, theirs = use(on_the_host), use(VALUES)
    assert type(ours) is type(theirs)
    np.testing.assert_array_equal(ours, theirs)


def test_no_change_is_lost_in_silence_and_no_later_call_changes_what_was_read():
    state, x = streamed()
    with pytest.raises(TypeError, match="item assignment"):
        x[0] = 1
    with pytest.raises(ValueError, match="read-only"):
        x.fill(1)
    y, read = x, [x[:], x.T.T, np.asarray(x)]
    y += 1
    np.testing.assert_array_equal(y, x + 1)
    doubled(state)
    for array in read:
        np.testing.assert_array_equal(array, VALUES)
    with pytest.raises(RuntimeError, match="deleted"):
        x + 1


def test_orbax_saves_it_while_the_next_call_runs(tmp_path):
    orbax, (state, _) = library("orbax.checkpoint"), streamed()
    orbax.v1.save(tmp_path / "new", state)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", state)
        state = doubled(state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "old", state)
    for array in (*restored, *orbax.v1.load(tmp_path / "new")):
        np.testing.assert_array_equal(array, VALUES)
    np.testing.assert_array_equal(doubled(restored)[0], 2 * VALUES)
