"""On the CPU, XLA may free a call's working memory long after its results are ready."""

import threading
from contextlib import ExitStack
from unittest import mock

import jax
import pytest
from steps import layers, mlp_arguments, mlp_step

from shoehorn.profiler import fit, install
from shoehorn.profiler._fit import headroom
from shoehorn.profiler.pool import Tier
from shoehorn.profiler.pool._xla import late_frees
from shoehorn.profiler.pool._xla.pool import arena_of

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="a GPU frees in its stream's order"
)


@pytest.fixture
def free_late(monkeypatch):
    """Takes a block as large as a step's working memory, which another thread frees."""
    monkeypatch.setattr(late_frees, "_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(late_frees, "_SHORT_TIMEOUT_SECONDS", 0)
    with ExitStack() as threads:

        def take():
            thread = threading.Timer(0.05, Tier.host().allocate(layers(9)).free)
            thread.start()
            threads.callback(thread.join)

        yield take


def calling(during_the_call):
    step = fit(lambda *given: (jax.debug.callback(during_the_call), mlp_step(*given)), layers(9))
    given = mlp_arguments()
    return lambda: step(*given)


def test_a_limit_is_set_once_the_memory_is_freed(pool, free_late):
    limit = arena_of().stats().held + layers(4)
    free_late()
    install(limit=limit)
    assert arena_of().stats().limit == limit


def test_a_call_returns_once_the_memory_is_freed_though_there_is_plenty(pool, free_late):
    call = calling(free_late)
    for _ in range(2):
        call()
        assert pool.stats().live_bytes < layers(9)


def test_memory_that_others_take_during_calls_is_waited_for_in_full_only_once(pool):
    spy = mock.patch.object(headroom, "wait_until", wraps=late_frees.wait_until)
    with ExitStack() as blocks, spy as wait_until:
        call = calling(lambda: blocks.enter_context(Tier.host().allocate(layers(9))))
        for _ in range(3):
            call()
    assert [own.kwargs["short_timeout"] for own in wait_until.mock_calls] == [False, True, True]
