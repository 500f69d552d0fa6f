"""Linear algebra, FFTs, keys and custom kernels give the whole's values in tiles of any length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas
from jax.lax import linalg
from tilings import check_rules

from shoehorn.profiler._fit.dispatch import hook_into_jit

on_gpu = jax.default_backend() == "gpu"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def with_gradients(function):
    def loss(*arguments):
        outputs = jax.tree.leaves(function(*arguments))
        return sum(jnp.sin(abs(x) / 4).sum() for x in outputs if x.dtype.kind in "fc"), outputs

    return lambda *x: jax.grad(loss, tuple(range(len(x))), has_aux=True)(*x)


def positive(x):
    return x @ x.mT + 4 * jnp.eye(4)


def triangular(side):
    def solve(x):
        root = jnp.tril(positive(x))
        return linalg.triangular_solve(root, x, left_side=side, lower=True, transpose_a=side)

    return solve


def windows(x, fold=lambda a, b: a + b + a * b / 8):
    return lax.reduce_window(abs(x) / 8, 0.0, fold, (1, 2, 1), (1, 1, 1), "SAME")


def keys_of(x):
    return jax.vmap(jax.random.key)(jnp.arange(len(x)))


# The primitive, a function of five matrices, and how many rules its first call has.
WITH_GRADIENTS = [
    ("cholesky", lambda x: linalg.cholesky(positive(x)), 1),
    ("eigh", lambda x: jnp.linalg.eigvalsh(positive(x)), 1),
    ("lu", lambda x: jnp.linalg.solve(positive(x), x), 1),
    ("qr", jnp.linalg.qr, 1),
    ("svd", jnp.linalg.svdvals, 1),
    ("triangular_solve", triangular(True), 2),
    ("triangular_solve", triangular(False), 2),
    (
        "tridiagonal_solve",
        lambda x: linalg.tridiagonal_solve(*(x[:, n] / 4 + 3 * (n == 1) for n in range(3)), x),
        2,
    ),
    ("fft", jnp.fft.fft2, 1),
    ("fft", lambda x: jnp.fft.irfft(jnp.fft.rfft(x) ** 2), 2),
    ("bessel_i0e", jax.scipy.special.i0e, 3),
]
WITHOUT = [
    ("eig", lambda x: abs(jnp.linalg.eigvals(x)), 1),
    ("geqrf", lambda x: jnp.linalg.qr(x, "raw"), 1),
    ("hessenberg", linalg.hessenberg, 1),
    ("householder_product", lambda x: linalg.householder_product(x, x[:, 0]), 1),
    ("lu_pivots_to_permutation", lambda x: linalg.lu_pivots_to_permutation(x.argmax(1), 4), 1),
    ("ormqr", lambda x: linalg.ormqr(x, x[:, 0], x), 2),
    ("ormqr", lambda x: linalg.ormqr(x, x[:, 0], x, left=False), 2),
    ("schur", linalg.schur, 1),
    ("symmetric_product", lambda x: linalg.symmetric_product(x, x, symmetrize_output=True), 1),
    ("tridiagonal", lambda x: linalg.tridiagonal(positive(x)), 1),
    ("approx_top_k", lambda x: lax.approx_max_k(x, 2), 2),
    (
        "reduce",
        lambda x: lax.reduce((x, -x), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), (1,)),
        2,
    ),
    ("reduce_window", windows, 2),
    (
        "select_and_gather_add",
        lambda x: jax.jvp(
            lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1, 1, 1), "SAME"),
            (x,),
            (-x,),
        ),
        2,
    ),
    ("optimization_barrier", lambda x: lax.optimization_barrier((x, -x)), 3),
    ("random_seed", lambda x: jax.random.key_data(keys_of(x)), 1),
    ("random_unwrap", lambda x: jax.random.key_data(keys_of(x)), 1),
    ("random_wrap", lambda x: jax.vmap(jax.random.bits)(x[:, 0, :2].view(np.uint32)), 1),
    ("random_split", lambda x: jax.random.key_data(jax.vmap(jax.random.split)(keys_of(x))), 1),
    (
        "random_fold_in",
        lambda x: jax.random.key_data(
            jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), x.argmax(1)[:, 0])
        ),
        1,
    ),
    ("random_gamma", lambda x: jax.vmap(jax.random.gamma)(keys_of(x), 1 + x**2), 1),
]


@pytest.mark.parametrize(("name", "function", "count"), WITH_GRADIENTS)
def test_with_gradients(name, function, count):
    rules = check_rules(with_gradients(function), [normal(5, 4, 4)], [name])[name]
    assert len(rules) >= count


@pytest.mark.parametrize(("name", "function", "count"), WITHOUT)
def test_without_gradients(name, function, count):
    if on_gpu and name in ("hessenberg", "schur"):
        pytest.skip("JAX has it only on the CPU")
    assert len(check_rules(function, [normal(5, 4, 4)], [name])[name]) == count


@pytest.mark.parametrize("sizes", [(4, 0, 7), (0, 11, 0), (1, 2, 3)])
def test_ragged_products_with_empty_groups_and_rows_in_none(sizes):
    product = with_gradients(lambda x, w: lax.ragged_dot(x, w, jnp.array(sizes)))
    rules = check_rules(product, [normal(11, 5), normal(3, 5, 4)], ["ragged_dot_general"])
    assert len(rules["ragged_dot_general"]) == 9


def test_ragged_products_under_vmap():
    sizes = jnp.array([[4, 0, 3], [1, 1, 5], [0, 7, 0], [2, 2, 2]])
    product = with_gradients(lambda x, w: jax.vmap(lax.ragged_dot)(x, w, sizes))
    rules = check_rules(product, [normal(4, 7, 5), normal(4, 3, 5, 2)], ["ragged_dot_general"])
    assert len(rules["ragged_dot_general"]) == 12


def on_the_host(method):
    def call(x, y):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(lambda x, y: np.matmul(x, y), like, x, y, vmap_method=method)

    return call


def factorised(x, _):
    """By the kernel that JAX itself calls."""
    likes = jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct((), np.int32)
    call = jax.ffi.ffi_call("lapack_spotrf_ffi", likes, vmap_method="expand_dims")
    return call(positive(x), uplo=np.uint8(ord("L")))


def in_pallas(x, y):
    def kernel(x, y, out):
        out[...] = jnp.cumsum(x[...], 0) * y[...] + pallas.program_id(0)

    rows = pallas.BlockSpec((2, 4), lambda n: (n, 0))
    specs = {"grid": (2,), "in_specs": [rows, rows], "out_specs": rows}
    return pallas.pallas_call(kernel, jax.typeof(x), **specs, interpret=True)(x, y)


KERNELS = [
    ("pure_callback", on_the_host("expand_dims")),
    ("pure_callback", on_the_host("broadcast_all")),
    pytest.param("ffi_call", factorised, marks=pytest.mark.skipif(on_gpu, reason="calls LAPACK")),
    ("pallas_call", in_pallas),
]


@pytest.mark.parametrize(("name", "kernel"), KERNELS)
def test_a_custom_kernel_is_tiled_only_along_the_axes_of_vmap(name, kernel):
    hook_into_jit()
    x, y = normal(5, 4, 7, 4), normal(4, 4)
    jnp.linalg.cholesky(positive(y))  # loads LAPACK
    twice = jax.vmap(jax.jit(jax.vmap(kernel, (1, None))), (0, None))
    assert sorted(rule.length for rule in check_rules(twice, [x, y], [name])[name]) == [5, 7]
    unmapped = jax.vmap(lambda x, y: x.sum() + kernel(y, y)[0], (0, None))
    assert not check_rules(unmapped, [x, y], [name])


@pytest.mark.skipif(not on_gpu, reason="needs cuDNN")
@pytest.mark.parametrize(
    ("key_heads", "bias"), [(5, None), (5, (4, 10)), (10, (1, 10)), (5, "lengths")]
)
def test_cudnns_attention_by_batch_and_head(key_heads, bias):
    shapes = [(4, 64, heads, 32) for heads in (10, key_heads, key_heads)]
    shapes += [(*bias, 64, 64)] if isinstance(bias, tuple) else []
    lengths = jnp.array([64, 40, 9, 33]) if bias == "lengths" else None
    options = {"is_causal": True, "implementation": "cudnn", "key_value_seq_lengths": lengths}
    attend = with_gradients(lambda *x: jax.nn.dot_product_attention(*x, **options).astype("f"))
    names = [f"dot_product_attention_{way}_wrapper" for way in ("fwd", "bwd")]
    arguments = [normal(*shape, seed=n).astype(jnp.bfloat16) for n, shape in enumerate(shapes)]
    rules = check_rules(attend, arguments, names, tolerance=2e-2)
    assert [rule.length for rule in rules[names[0]]] == [4, key_heads]
    assert key_heads in [rule.length for rule in rules[names[1]]]
