"""Stages run as CUDA graphs where launches bound a step."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from steps import assert_fits, assert_same, layers, mlp_arguments, mlp_step, on_host
from test_fit_loops import descent
from test_planner import Estimates, graph_of, lay_out

from shoehorn.profiler import fit
from shoehorn.profiler.runtime._chooser import Chooser
from shoehorn.profiler.runtime._compiler import Compiler
from shoehorn.profiler.runtime._meter import Timing
from shoehorn.profiler.runtime._replays import choose_replays

LAUNCH_BOUND, BUSY, REPLAYED = Timing(4e-3, 3.9e-3), Timing(4e-3, 1e-3), Timing(3e-3, 6e-4)


class Clock:
    def __init__(self, plain, replayed):
        self.timings = lambda graph, stages, tuned: dict.fromkeys(stages, plain)
        self.replay_timings = lambda graph, stages, tuned: dict.fromkeys(stages, replayed)


def with_stages_of(seconds, layout):
    each = dict.fromkeys(layout.schedule, seconds)
    return replace(layout, costs=replace(layout.costs, seconds=each))


@pytest.fixture(scope="module")
def layout():
    graph = graph_of(mlp_step, mlp_arguments, (0,))
    return with_stages_of(1e-5, lay_out(graph, layers(6), "recompute", Estimates()))


@pytest.fixture
def replayed(monkeypatch):
    """The stages that the latest plan replays, and their executables."""
    latest, real = {}, Compiler.replays

    def noted(self, graph, stages, *, tuned):
        latest.clear()
        latest.update(zip(stages, real(self, graph, stages, tuned=tuned), strict=True))
        return list(latest.values())

    monkeypatch.setattr(Compiler, "replays", noted)
    return latest


def test_stages_are_replayed_only_where_that_pays(layout):
    def chosen(plain, replayed):
        return choose_replays(layout, Clock(plain, replayed), 2**40)

    assert chosen(LAUNCH_BOUND, REPLAYED) == dict.fromkeys(layout.schedule, REPLAYED.seconds)
    assert not chosen(BUSY, REPLAYED)
    assert not chosen(LAUNCH_BOUND, Timing(8e-3, 6e-4))
    assert not chosen(Timing(1e-4, 1e-4), Timing(5e-5, 5e-5))


def test_a_step_of_long_kernels_is_not_even_timed(layout):
    assert not choose_replays(with_stages_of(1e-2, layout), None, 2**40)


def test_a_step_of_very_many_operations_gets_no_graphs(layout):
    long = {replace(stage, ops=stage.ops * 1000): 1e-5 for stage in layout.schedule}
    layout = replace(layout, schedule=list(long), costs=replace(layout.costs, seconds=long))
    assert not choose_replays(layout, Clock(LAUNCH_BOUND, REPLAYED), 2**40)


def test_replays_take_only_what_the_device_has_to_spare(layout):
    clock = Clock(LAUNCH_BOUND, REPLAYED)
    counts = [len(choose_replays(layout, clock, spare)) for spare in (0, *2 ** np.arange(16, 32))]
    assert counts == sorted(counts)
    assert counts[0] == 0
    assert set(counts) > {0, len(layout.schedule)}


def test_stages_that_look_alike_get_executables_of_their_own(monkeypatch, replayed):
    def loss(weight, x, key):
        def advance(carry, _):
            x, key = carry
            key, own = jax.random.split(key)
            return (jnp.sin(x @ weight) + jax.random.uniform(own, x.shape[1:])[None], key), None

        return jnp.mean(lax.scan(advance, (x, key), length=300)[0][0] ** 2)

    def arguments():
        (weight,), x = mlp_arguments(1)
        return weight / 2, x[: len(x) // 16], jax.random.key(0)

    monkeypatch.setattr(Chooser, "_replays", lambda self, layout, _: layout.costs.seconds)
    assert_fits(descent(loss), arguments, "25%", policy="recompute")
    calls = [made.call for made in replayed.values()]
    assert len({call.as_text() for call in calls}) < len(calls) == len(set(map(id, calls)))


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="Only CUDA has graphs.")
@pytest.mark.parametrize("donated", [(0,), ()])
def test_replays_follow_arrays_that_move(pool, replayed, donated):
    def loss(kernels, x):
        for kernel in kernels:
            y = lax.conv_general_dilated(
                x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            )
            x += jnp.tanh(jax.nn.standardize(y, (0, 1, 2))) / 8
        return jnp.mean(x**2)

    def losses_and_state(step):
        rng, batches, losses = np.random.default_rng(0), [], []
        state = [jnp.array(rng.standard_normal((1, 1, 32, 32), np.float32)) for _ in range(80)]
        for _ in range(6):
            # Each is kept, so that the next lies elsewhere. A trim maps other pages in.
            batches.append(jnp.array(rng.standard_normal((8, 32, 32, 32), np.float32)))
            state, value = step(state, batches[-1])
            losses.append(value.block_until_ready())
            pool.trim()
        return on_host((losses, state))

    expected = losses_and_state(jax.jit(descent(loss), donate_argnums=donated))
    assert_same(losses_and_state(fit(descent(loss), "50%", donate_argnums=donated)), expected)
    assert replayed
