"""An operation that gives other values each time is run once."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from large_steps import SCALE

from shoehorn.profiler import BudgetError, fit
from shoehorn.profiler._ir.from_jaxpr import flatten
from shoehorn.profiler._passes.fuse import fusion_groups
from shoehorn.profiler._passes.prune import last_chances_to_recompute

SHAPE = 256 * SCALE, 256


def drawn(shape=SHAPE):
    return lax.rng_uniform(0.0, 1.0, shape)


SOURCES = {
    "alone": drawn,
    "scan": lambda: lax.scan(lambda c, _: (c, drawn(SHAPE[1:])), 0, length=SHAPE[0])[1],
    "cond": lambda: lax.cond(jnp.sin(1.0) > 0, drawn, lambda: jnp.zeros(SHAPE)),
    "while": lambda: lax.while_loop(lambda x: x.max() <= 0, lambda _: drawn(), jnp.zeros(SHAPE)),
    "exported": lambda: jax.export.export(jax.jit(drawn))().call(),
}


@pytest.mark.parametrize("name", SOURCES)
def test_the_planner_may_not_recompute_it(name):
    def step(w):
        return jnp.tanh(SOURCES[name]() @ w) @ w

    graph, groups = fusion_groups(flatten(jax.jit(step).trace(np.eye(256, dtype="f")).jaxpr))
    deadlines = last_chances_to_recompute(graph, groups)
    first = next(group for group in groups if group.ops[-1].name == "dot_general")
    (source,) = set(first.reads) - {0}
    assert deadlines[source] == -1


def test_an_uninitialised_array_has_the_same_contents_whenever_it_is_made():
    graph = flatten(jax.jit(lambda: lax.empty((3,), np.float32)).trace().jaxpr)
    assert [op.name for op in graph.ops] == ["broadcast_in_dim"]


@pytest.mark.parametrize("name", ["alone", "scan"])
def test_a_draw_without_a_key_has_one_value_and_differs_from_the_next(pool, name):
    def step(w):
        u = SOURCES[name]()
        before = u.max(1)
        h = jnp.fft.fft(jnp.tanh(jnp.tanh(u @ w) @ w)).real.sum()
        return ((h * 0 + u).max(1) != before).sum(), (SOURCES[name]().max(1) == before).mean()

    w = np.eye(256, dtype=np.float32)
    with pytest.raises(BudgetError) as refusal:
        fit(step, 1, policy="recompute").plan(w)
    changed, repeated = fit(step, refusal.value.minimum_bytes, policy="recompute")(w)
    assert changed == 0
    assert repeated < 0.1


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs cuDNN")
@pytest.mark.parametrize("flags", ["", "--xla_gpu_enable_command_buffer="])
def test_cudnns_dropout_has_one_mask_for_a_value_and_its_gradient(flags):
    def run(way):
        command = [sys.executable, Path(__file__).parents[1] / "support" / "cudnn_dropout.py", way]
        environment = os.environ | {"XLA_FLAGS": flags, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    if (plain := run("jit")).returncode < 0:
        pytest.skip(f"XLA itself ends the process: {plain.stderr[:300]}")
    fitted = run("auto")
    assert fitted.returncode == 0, fitted.stderr
    assert list(map(float, fitted.stdout.split())) == pytest.approx([2, 2], rel=0.02)
