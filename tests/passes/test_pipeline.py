"""The pure passes at real sizes, with a GPU's constants and no GPU."""

import subprocess
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from graphs import replay
from jax import lax

from shoehorn.profiler._fit.offload import streamable
from shoehorn.profiler._ir import HARDWARE, Move, flatten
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_slow_plan_goes_on_to_the_size_at_which_loops_take_in_the_layers():
    """The logits are tiled at every size, and the layers only several sizes down."""

    def loss(x, layers, head, labels):
        for gate, up, down in layers:
            x += (jax.nn.silu(x @ gate) * (x @ up)) @ down
        logits = (x @ head).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    sizes = (65_536, 4096), (4096, 128_000), (4096, 14_336), (4096, 14_336), (14_336, 4096)
    x, head, *layer = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in sizes)
    labels = jax.ShapeDtypeStruct((65_536,), jnp.int32)
    graph = flatten(jax.jit(jax.grad(loss)).trace(x, [layer] * 16, head, labels).jaxpr)
    own = planner("recompute")
    times = [own.plan(graph, graph.given_bytes + free * GIB).seconds for free in (12, 10, 9, 8)]
    assert max(times) < 1.25 * times[0]


def test_the_host_limit_holds():
    graph = language_model(8, 65_536, scanned=True)
    assert planner("offload").plan(graph, graph.given_bytes + 25 * GIB).offloaded_bytes > 12 * GIB
    assert not planner("offload", GIB).plan(graph, graph.given_bytes + GIB)
    assert planner("auto", GIB).plan(graph, graph.given_bytes + 12 * GIB).host_bytes <= GIB


def test_our_declarations_of_the_ffi_agree_with_jaxlibs():
    native = Path(__file__).parents[2] / "profiler" / "pool" / "native"
    source = Path(__file__).parents[1] / "native" / "ffi_layout.cc"
    includes = f"-I{native}", f"-I{jax.ffi.include_dir()}"
    command = ["c++", "-std=c++17", "-fsyntax-only", "-fpermissive", "-w", *includes, source]
    compiled = subprocess.run(command, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr


def tuning_all_weights(*, scanned, clips, depth=6):
    """Layers of width 2,048 under Adam, with the state streamed."""
    optimizer = optax.chain(*[optax.clip_by_global_norm(1.0)] * clips, optax.adam(1e-3))

    def layer(x, weights):
        widen, narrow = (own.astype(jnp.bfloat16) for own in weights)
        return x + jax.nn.silu(x @ widen) @ narrow, None

    def loss(weights, x):
        for own in () if scanned else weights:
            x, _ = layer(x, own)
        return (lax.scan(layer, x, weights)[0] if scanned else x).astype(jnp.float32).var()

    def step(state, x):
        updates, moments = optimizer.update(jax.grad(loss)(state[0], x), state[1])
        return optax.apply_updates(state[0], updates), moments

    stacked, sizes = (depth,) * scanned, ((2048, 8192), (8192, 2048))
    weights = [jax.ShapeDtypeStruct((*stacked, *size), jnp.float32) for size in sizes]
    state = weights if scanned else [weights] * depth
    state = state, jax.eval_shape(optimizer.init, state)
    jaxpr = jax.jit(step).trace(state, jax.ShapeDtypeStruct((8192, 2048), jnp.bfloat16)).jaxpr
    graph = flatten(jaxpr, [True] * len(jax.tree.leaves(state)))
    return replace(graph, streamed=streamable(graph, set(), 1000 * GIB)[0])


@pytest.mark.parametrize("clips", [False, True])
def test_stacked_state_streams_nearly_as_fast_as_that_of_a_python_loop(clips):
    seconds = []
    for scanned in (False, True):
        graph = tuning_all_weights(scanned=scanned, clips=clips)
        candidate = planner().plan(graph, 3 * GIB // 2)
        replay(candidate)
        assert candidate.need_bytes <= 3 * GIB // 2
        # The weights come up twice and the moments once, and all goes down once.
        state = graph.bytes_of(graph.streamed)
        assert candidate.transferred_bytes(Move.PREFETCH) < 1.7 * state
        assert candidate.transferred_bytes(Move.OFFLOAD) < 1.35 * state
        seconds.append(candidate.seconds)
    assert seconds[1] < 1.2 * seconds[0]


@pytest.mark.slow
def test_the_first_layers_leave_the_host_to_the_later_ones():
    graph = language_model(32, 65_536, scanned=False)
    budget = graph.given_bytes + 10 * GIB
    ample, scarce = (planner("auto", host * GIB).plan(graph, budget) for host in (1000, 20))
    assert scarce.host_bytes <= 20 * GIB < ample.host_bytes
    assert scarce.seconds < 1.25 * ample.seconds
