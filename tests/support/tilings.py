"""Runs a function whole, and with each of its operations tiled by each rule."""

import itertools
from collections import Counter, defaultdict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from graphs import graph_of
from steps import assert_same

from shoehorn.profiler import _jax
from shoehorn.profiler._ir import LOOPS, Builder, flatten
from shoehorn.profiler._ir.graph import evaluate, needed_ops
from shoehorn.profiler._passes.tile.axes import Cut, Cuts, Division, choose_cuts
from shoehorn.profiler._passes.tile.control_flow import control_flow_rules
from shoehorn.profiler._passes.tile.loop import TileLoop
from shoehorn.profiler._passes.tile.rules import tiling_rules
from shoehorn.profiler._passes.tile.unroll import _Unroller


def tiled_forms(graph, counts, only=None):
    for op, count in itertools.product(graph.ops, counts):
        for rule in tiling_rules(graph, op):
            if not only or only(op, rule):
                cuts = {op: Cut(rule, Division(count), 0)}
                whole = frozenset(op.outputs)
                yield op, rule, _Unroller(graph, Cuts(cuts, {}, frozenset(), whole)).graph()


def unrolled(graph, tile_bytes):
    """Into any number of tiles, and then once more."""
    for _ in range(2):
        graph = _Unroller(graph, choose_cuts(graph, tile_bytes)).graph()
    return graph


def check_exactly(function, arguments, counts=(3,), *, only=None, expected=None):
    """The results have `jax.jit`'s types, and its bits unless others are expected. Whole numbers
    make the sums exact. Returns how many rules each primitive had."""
    graph = flatten(jax.jit(function).trace(*arguments).jaxpr)
    forms, ops, tried = [], [], Counter()
    for op, _, form in tiled_forms(graph, counts, only):
        forms.append(form)
        ops.append(op)
        tried[op.name] += 1

    def run(*arguments):
        given = dict(enumerate(arguments))
        envs = [evaluate(form.ops, form.constants | given) for form in forms]
        tiled = [[env[value] for value in graph.results] for env in envs]
        return jax.tree.leaves(function(*arguments)), tiled

    # As plans are compiled, so that XLA mends no rounding.
    options = {"xla_allow_excess_precision": False}
    whole, tiled = jax.jit(run, compiler_options=options)(*arguments)
    for op, results in zip(ops, tiled, strict=True):
        compared = zip(graph.results, results, whole, expected or whole, strict=True)
        for result, ours, theirs, values in compared:
            assert jax.typeof(ours) == jax.typeof(theirs)
            # What isn't tiled is XLA's own, and cuDNN rounds some partial sums to bfloat16.
            if op in needed_ops(graph.ops, [result]):
                assert_same_bits(ours, values)
    return tried


def check_rules(function, arguments, names, count=3, tolerance=2e-4):
    """Runs each rule of those primitives as a loop, and unrolled. Returns the rules by name."""
    graph, forms, found = graph_of(function, lambda: arguments, ()), [], defaultdict(list)
    for op in (op for op in graph.ops if op.name in names):
        for rule in (control_flow_rules if op.name in LOOPS else tiling_rules)(graph, op):
            found[op.name].append(rule)
            forms.append(_in_a_loop(graph, op, rule, count))
    forms += [form for _, _, form in tiled_forms(graph, [count], lambda op, _: op.name in names)]

    def run(*tree):
        return [results_of(form, jax.tree.leaves(tree)) for form in (graph, *forms)]

    expected = jax.tree.leaves(jax.jit(function)(*arguments))
    for results in jax.jit(run)(*arguments):
        assert list(map(jax.typeof, results)) == list(map(jax.typeof, expected))
        assert_same(results, expected, tolerance)
    return found


def _in_a_loop(graph, tiled, rule, count):
    builder = Builder(graph)
    loop = TileLoop(graph, {tiled: rule}, [v for v in tiled.outputs if v in graph.read_values])
    for op in graph.ops:
        if op is tiled:
            builder.define(partial(loop.run, count), loop.inputs, loop.outputs, op.origins)
        else:
            builder.ops.append(op)
    return builder.finish(graph)


def results_of(graph, leaves):
    """Reads and writes the slices as a call would."""
    env = graph.constants | dict(enumerate(leaves))
    for value in graph.fetched_slices:
        array, axis, start = graph.slices[value]
        stop = start + graph.avals[value].shape[axis]
        env[value] = jax.lax.slice_in_dim(env[array], start, stop, axis=axis)
    evaluate(graph.ops, env)
    for value in graph.stored.intersection(graph.slices):
        array, axis, start = graph.slices[value]
        whole = env.get(array, jnp.zeros(graph.avals[array].shape, graph.avals[array].dtype))
        updated = jax.lax.dynamic_update_slice_in_dim(whole, env[value], start, axis)
        env[array] = _jax.typed_as(jax.typeof(env[value]), updated)
    return [env[value] for value in graph.returned]


def compiled_results_of(graph, leaves):
    """As one program, which compiles far sooner than each operation by itself."""
    return jax.jit(partial(results_of, graph))(list(leaves))


def assert_same_bits(ours, theirs):
    """But for those of a NaN."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.dtype.kind in "biu":
        np.testing.assert_array_equal(ours, theirs)
        return
    ours, theirs = (np.stack([x.real, x.imag]).astype(float) for x in (ours, theirs))
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[ours == 0]))
