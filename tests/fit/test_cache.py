"""Fitted programs on disk, beside JAX's compilation cache."""

import json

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
