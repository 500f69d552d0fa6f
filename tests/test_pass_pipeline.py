"""The pure passes at real sizes, with a GPU's constants and no GPU."""

import subprocess
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from graphs import replay
from jax import lax

from shoehorn.profiler._ir import HARDWARE, flatten
from shoehorn.profiler._passes import Planner

GIB = 1 << 30


def planner(policy="auto", host_bytes=1000 * GIB):
    return Planner(HARDWARE["gpu"], policy, host_bytes)


def language_model(depth, tokens, *, scanned):
    """Frozen layers of width 4,096 with low-rank adapters, under a vocabulary of 128,000."""

    def shapes(*sizes):
        return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in sizes]

    def layer(x, weights):
        (down, up), (widen, narrow) = weights
        return x + jax.nn.silu((x + x @ down @ up) @ widen) @ narrow, None

    def loss(adapters, frozen, head, x, labels):
        if scanned:
            x, _ = lax.scan(layer, x, (adapters, frozen))
        for weights in () if scanned else zip(adapters, frozen, strict=True):
            x, _ = layer(x, weights)
        logits = (x @ head).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    sizes = ((4096, 16), (16, 4096)), ((4096, 16384), (16384, 4096))
    if scanned:
        layers = [shapes(*((depth, *shape) for shape in own)) for own in sizes]
    else:
        layers = [[shapes(*own)] * depth for own in sizes]
    labels = jax.ShapeDtypeStruct((tokens,), jnp.int32)
    arguments = *layers, *shapes((4096, 128_000), (tokens, 4096)), labels
    return flatten(jax.jit(jax.grad(loss)).trace(*arguments).jaxpr)


@pytest.mark.parametrize("scanned", [False, True])
def test_time_rises_smoothly_as_the_budget_falls(scanned):
    graph, own = language_model(32, 65_536, scanned=scanned), planner()
    unchanged = own.unchanged(graph)
    assert unchanged.peak_bytes > 100 * GIB
    times = [unchanged.seconds]
    for free in (90, 60, 35, 18, 10):
        candidate = own.plan(graph, graph.given_bytes + free * GIB)
        assert candidate.peak_bytes <= free * GIB
        replay(candidate)
        assert len(candidate.graph.ops) < 4 * len(graph.ops) + 1000
        times.append(candidate.seconds)
    for roomier, tighter in pairwise(times):
        assert 0.9 * roomier < tighter < 1.3 * roomier
    assert times[-1] < 1.7 * times[0]


def test_the_host_limit_holds():
    graph = language_model(32, 65_536, scanned=True)
    assert planner("offload").plan(graph, graph.given_bytes + 100 * GIB).offloaded_bytes > 50 * GIB
    assert not planner("offload", GIB).plan(graph, graph.given_bytes + GIB)
    assert planner("auto", GIB).plan(graph, graph.given_bytes + 12 * GIB).offloaded_bytes <= GIB


def test_our_declarations_of_the_ffi_agree_with_jaxlibs():
    native = Path(__file__).parents[1] / "profiler" / "pool" / "native"
    source = Path(__file__).with_name("native") / "ffi_layout.cc"
    includes = f"-I{native}", f"-I{jax.ffi.include_dir()}"
    command = ["c++", "-std=c++17", "-fsyntax-only", "-fpermissive", "-w", *includes, source]
    compiled = subprocess.run(command, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
