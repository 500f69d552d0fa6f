"""Every tiling rule gives the whole operation's values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from tilings import check_exactly

from shoehorn.profiler._passes.tile.rules import _RULES


def whole_numbers(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


def with_gradients(function):
    def both(*arguments):
        output, pull = jax.vjp(function, *arguments)
        return output, pull(jnp.arange(output.size, dtype=output.dtype).reshape(output.shape) % 5)

    return both


CASES = {
    "reduce_sum": lambda x: x.sum((0, 2)),
    "reduce_max": lambda x: x.max(1),
    "reduce_min": lambda x: x.min(),
    "reduce_prod": lambda x: lax.reduce_prod(x, (0,)),
    "reduce_and": lambda x: (x > -3).all(0),
    "reduce_or": lambda x: (x > 2).any(0),
    "reduce_xor": lambda x: lax.reduce_xor(x.astype(int), (1,)),
    "argmax": lambda x: x.argmax(1),
    "argmin": lambda x: x.argmin(0),
    "cumsum": lambda x: lax.cumsum(x, 1, reverse=True),
    "cummax": lambda x: lax.cummax(x, 0),
    "split": lambda x: jnp.split(x, [1, 3], 1),
    "top_k": lambda x: lax.top_k(x, 2),
    "sort": lambda x: lax.sort((x, -x), 1),
    "rev": lambda x: x[:, ::-1],
    "squeeze": lambda x: lax.squeeze(x[:, :1], (1,)),
    "unstack": lambda x: jnp.unstack(x, axis=1)[::3],
    "stack": lambda x: jnp.stack([x, -x], 1),
    "tile": lambda x: jnp.tile(x, (1, 2, 1)),
    "transpose": lambda x: x.transpose(2, 0, 1),
    "broadcast_in_dim": lambda x: lax.broadcast_in_dim(x[:, :1], (4, 2, 5, 10), (0, 2, 3)),
    "concatenate": lambda x: lax.concatenate([x, x[:, :1], -x], 1),
    "iota": lambda x: lax.broadcasted_iota(np.float32, (4, 7), 1),
    "reshape": lambda x: (x.reshape(24, 10), x.reshape(2, 1, 120), x.reshape(4, 4, 15)),
    "slice": lambda x: lax.slice(x, (1, 0, 2), (4, 6, 9), (1, 2, 3)),
    "pad": lambda x: lax.pad(x, 7.0, [(9, 0, 0), (-1, 3, 2), (0, -4, 1)]),
    "dynamic_slice": lambda x: lax.dynamic_slice(x, (2, x.argmax(), 9), (4, 2, 5)),
    "dynamic_update_slice": lambda x: lax.dynamic_update_slice(x, -x[:, :2], (1, x.argmax(), 0)),
    "dot_general": lambda x: jnp.einsum("abc,adc->abd", x, x[:, :5]),
    "mul": lambda x: lax.mul(x, x[:, :1]),
    "bitcast_convert_type": lambda x: lax.bitcast_convert_type(x, np.uint8),
    "random_bits": lambda x: [jax.random.bits(jax.random.key(3), (5, 7), t) for t in ("u1", "u4")],
}


@pytest.mark.parametrize("name", CASES)
def test_plain_operations(name):
    assert name in _RULES or name in ("mul", "bitcast_convert_type")
    assert check_exactly(CASES[name], [whole_numbers(np.random.default_rng(0), 4, 6, 10)])[name]


@pytest.mark.parametrize("seed", range(6))
def test_convolutions_and_their_gradients(seed):
    rng = np.random.default_rng(seed)
    window, strides, spacing = (tuple(map(int, rng.integers(1, 4, 2))) for _ in range(3))
    padding = rng.integers(-1, 5, (2, 2)).tolist()
    dilation, groups = ((1, 1), (2, 3))[seed % 3 == 2], 1 + (seed == 4)

    def convolve(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            x, kernel, strides, padding, dilation, spacing, layout, groups
        )

    arguments = whole_numbers(rng, 2, 13, 11, 4), whole_numbers(rng, *window, 4 // groups, 6)
    assert check_exactly(with_gradients(convolve), arguments, (4,))["conv_general_dilated"] >= 8


@pytest.mark.parametrize("seed", range(6))
def test_pooling_and_its_gradients(seed):
    rng = np.random.default_rng(seed)
    window, strides = ((1, *map(int, rng.integers(1, 4, 2))) for _ in range(2))
    window = (1, 6, 5) if seed == 4 else window
    start, fold = (0.0, lax.add) if seed % 2 else (-np.inf, lax.max)

    def pool(x):
        return lax.reduce_window(x, start, fold, window, strides, ("SAME", "VALID")[seed // 2 % 2])

    tried = check_exactly(with_gradients(pool), [whole_numbers(rng, 2, 14, 11)], (5,))
    assert tried["reduce_window_sum"] or tried["max_pool_spread"] or tried["select_and_scatter_add"]


@pytest.mark.parametrize("mode", ["clip", "fill", "promise_in_bounds"])
def test_gathers_and_scatters_with_indices_out_of_range(mode):
    rng = np.random.default_rng(0)
    spread = 0 if mode == "promise_in_bounds" else 12
    rows, columns = rng.integers(-spread, 7 + spread, (2, 7, 4))

    def pick(table):
        options = {"mode": mode, "fill_value": 9.0 if mode == "fill" else None}
        each = jax.vmap(lambda row, at: row.at[at].get(**options))(table, columns)
        return table.at[rows, columns].get(**options) + each

    tried = check_exactly(with_gradients(pick), [whole_numbers(rng, 7, 8, 3)])
    assert tried["gather"] >= 8
    assert tried["scatter-add"] >= 8
