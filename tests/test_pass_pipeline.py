"""The pure passes at real sizes, with a GPU's constants and no GPU."""

import subprocess
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from test_planner import random_graph

from shoehorn.profiler._ir import HARDWARE, Copy, Move, flatten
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


def assert_can_run(candidate):
    """Each group finds its operands on the device, and each copy ends as it should."""
    graph, in_flight, on_host = candidate.graph, {}, set()
    on_device = set(graph.given)
    for action in candidate.schedule:
        if not isinstance(action, Copy):
            assert on_device.issuperset(action.reads)
            on_device.update(action.writes)
        elif action.move in (Move.OFFLOAD, Move.PREFETCH):
            assert action.value in (on_device if action.move is Move.OFFLOAD else on_host)
            assert in_flight.setdefault(action.value, action) is action
            if action.move is Move.PREFETCH:
                on_device.discard(action.value)
        else:
            start = in_flight.pop(action.value).move
            assert start is (Move.OFFLOAD if action.move is Move.RELEASE else Move.PREFETCH)
            (on_host if action.move is Move.RELEASE else on_device).add(action.value)
    assert not in_flight
    assert on_device.issuperset(graph.results)


@pytest.mark.parametrize("scanned", [False, True])
def test_time_rises_smoothly_as_the_budget_falls(scanned):
    graph, own = language_model(32, 65_536, scanned=scanned), planner()
    unchanged = own.unchanged(graph)
    assert unchanged.peak_bytes > 100 * GIB
    times = [unchanged.seconds]
    for free in (90, 60, 35, 18, 10):
        candidate = own.plan(graph, free * GIB)
        assert candidate.peak_bytes <= free * GIB
        assert_can_run(candidate)
        assert len(candidate.graph.ops) < 4 * len(graph.ops) + 1000
        times.append(candidate.seconds)
    for roomier, tighter in pairwise(times):
        assert 0.9 * roomier < tighter < 1.3 * roomier
    assert times[-1] < 1.7 * times[0]


def test_the_host_limit_holds():
    graph = language_model(32, 65_536, scanned=True)
    assert planner("offload").plan(graph, 100 * GIB).offloaded_bytes > 50 * GIB
    assert not planner("offload", 50 * GIB).plan(graph, 100 * GIB)
    assert planner("auto", GIB).plan(graph, 12 * GIB).offloaded_bytes <= GIB


@pytest.mark.parametrize("seed", range(6))
def test_the_leanest_plan_of_a_random_graph_can_run(seed):
    policy = ("auto", "recompute", "offload")[seed % 3]
    own = Planner(HARDWARE["cpu"], policy, GIB)
    leanest = own.leanest(random_graph(seed))
    assert_can_run(leanest)
    assert leanest.peak_bytes < own.unchanged(random_graph(seed)).peak_bytes
    forbidden = {"recompute": "offload", "offload": "recompute"}.get(policy)
    assert not any(s.size or s.recomputed_ops for s in leanest.savings if s.how == forbidden)


def test_our_declarations_of_the_ffi_agree_with_jaxlibs():
    native = Path(__file__).parents[1] / "profiler" / "pool" / "native"
    source = Path(__file__).with_name("native") / "ffi_layout.cc"
    includes = f"-I{native}", f"-I{jax.ffi.include_dir()}"
    command = ["c++", "-std=c++17", "-fsyntax-only", "-fpermissive", "-w", *includes, source]
    compiled = subprocess.run(command, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
