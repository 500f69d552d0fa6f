"""Fitted programs on disk, beside JAX's compilation cache."""

import json

import jax
import pytest

PROGRAM = """
    import json, os
    import jax, jax.numpy as jnp
    from functools import partial
    from shoehorn.profiler import fit, install
    install()
    from shoehorn.profiler._passes import Planner
    from steps import assert_same, layers, mlp_arguments, mlp_step

    work, plan = [], Planner.plan
    Planner.plan = lambda *given, **options: work.append("plan") or plan(*given, **options)

    def run(activation, budget):
        work.clear()
        step, arguments = partial(mlp_step, activation=activation), mlp_arguments(10)
        fitted = fit(step, layers(budget), policy="offload")
        assert_same(fitted(*arguments), jax.jit(step)(*arguments))
        return fitted.plan(*arguments).peak_bytes, sorted(set(work))

    cases = [(jnp.tanh, 8), (jnp.tanh, 9), (lambda x: jnp.tanh(2 * x), 8)]
    print(json.dumps([run(*case) for case in cases[: int(os.environ["CASES"])]]))
"""


@pytest.mark.slow
def test_a_second_process_plans_only_what_is_new_or_damaged(python, tmp_path):
    def run(cases):
        folder = str(tmp_path)
        return json.loads(python(PROGRAM, JAX_COMPILATION_CACHE_DIR=folder, CASES=str(cases)))

    ((plan, work),) = run(1)
    assert work == ["plan"]
    same, other_budget, other_step = run(3)
    assert same == [plan, []]
    assert "plan" in other_budget[1]
    assert other_step[1] == work

    for number, entry in enumerate(sorted((tmp_path / "shoehorn").iterdir())):
        whole = entry.read_bytes()
        entry.write_bytes(
            [b"", whole[:-3], whole[:65] + whole[65:].replace(b"0", b"1")][number % 3]
        )
    assert run(1)[0][1] == work


CONVOLVING = """
    import os
    import jax, jax.numpy as jnp, numpy as np
    from shoehorn.profiler import fit, install
    if os.environ["ALLOCATOR"] == "pool":
        install()
    from steps import assert_same, on_host

    def loss(kernels, x):
        options = {"padding": "SAME", "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
        for kernel in kernels:
            x = jnp.tanh(jax.lax.conv_general_dilated(x, kernel, (1, 1), **options))
        return jnp.sum(x**2)

    rng, gradient = np.random.default_rng(0), jax.grad(loss)
    x = jnp.array(rng.standard_normal((32, 56, 56, 64), np.float32))
    sides = [1, 3, 5] * 4
    kernels = [rng.standard_normal((n, n, 64, 64), np.float32) / (8 * n) for n in sides]
    fitted = fit(gradient, 12 * x.nbytes)
    # Before anything else has run a convolution, and then replayed.
    results = [on_host(fitted(kernels, x)) for _ in range(2)]
    for found in results:
        assert_same(found, jax.jit(gradient)(kernels, x), tolerance=1e-2)
    plan = fitted.plan(kernels, x)
    print(plan.peak_bytes < plan.jit_bytes)
"""


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs cuDNN")
@pytest.mark.parametrize("allocator", ["pool", "XLA's"])
def test_cached_convolutions_run_in_a_process_that_has_tuned_none(python, tmp_path, allocator):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "ALLOCATOR": allocator}
    for _ in range(2):
        assert python(CONVOLVING, **settings) == "True\n"
