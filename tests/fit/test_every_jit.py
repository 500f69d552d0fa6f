"""`fit_every_jit` gives a budget to whatever is called in its block, and to nothing else."""

import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from recordings import summary_of
from settling import settle
from steps import assert_same, layers, mlp_arguments, mlp_step, need_of, on_host, peak_of

from shoehorn.profiler import BudgetError, fit, fit_every_jit, install, profile
from shoehorn.profiler._ir import unfused_peak
from shoehorn.profiler.pool._xla.pool import arena_of

TIGHT, LOOSE = layers(7.5), layers(11)
step = jax.jit(mlp_step)


@pytest.fixture(scope="module")
def given():
    return mlp_arguments()


@pytest.fixture(scope="module")
def plain_peak(given):
    # On a GPU, the first call's peak is the autotuner's.
    jax.block_until_ready(step(*given))
    peak = peak_of(step, *given)
    assert peak > LOOSE
    return peak


def test_what_was_compiled_before_gets_the_budget_and_is_as_it_was_afterwards(given, plain_peak):
    expected = on_host(step(*given))
    with fit_every_jit(TIGHT):
        for _ in range(3):
            assert peak_of(step, *given) <= TIGHT
        assert_same(step(*given), expected)
        assert peak_of(step.lower(*given).compile(), *given) <= TIGHT
    assert peak_of(step, *given) == plain_peak == pytest.approx(need_of(step, *given), rel=0.01)


def test_blocks_nest_and_the_least_budget_holds(given, plain_peak):
    with fit_every_jit(LOOSE):
        with fit_every_jit(TIGHT):
            assert peak_of(step, *given) <= TIGHT
            with fit_every_jit():
                assert peak_of(step, *given) <= TIGHT
        assert TIGHT < peak_of(step, *given) <= LOOSE
        assert fit(mlp_step, 2 * plain_peak).plan(*given).budget_bytes == LOOSE


def test_other_threads_have_their_own_budgets(given, plain_peak):
    def within_a_block():
        with fit_every_jit(TIGHT):
            return peak_of(step, *given)

    with ThreadPoolExecutor(1) as thread, fit_every_jit(1):
        assert thread.submit(peak_of, step, *given).result() == plain_peak
        assert thread.submit(within_a_block).result() <= TIGHT
        with pytest.raises(BudgetError) as refusal:
            step(*given)
    assert "the program mlp_step" in refusal.value.__notes__[0]
    assert peak_of(step, *given) == plain_peak


def test_a_block_may_end_inside_a_recording_that_began_in_it(given, plain_peak, tmp_path):
    block = fit_every_jit(TIGHT)
    block.__enter__()
    with profile(tmp_path):
        step(*given)
        block.__exit__(None, None, None)
        step(*given)
    summary = summary_of(tmp_path)
    assert summary["peak_lines"][0]["line"].startswith("steps.py:")
    (changed,) = summary["changed_programs"]
    assert (changed["name"], changed["calls"]) == ("mlp_step", 1)
    assert changed["peak_bytes"] <= TIGHT < changed["jit_bytes"]


def test_the_policy_holds(given):
    with fit_every_jit(TIGHT, policy="none"), pytest.raises(BudgetError, match="policy auto"):
        step(*given)


def test_what_fits_is_neither_planned_nor_traced_nor_compiled_again(given, plain_peak, caplog):
    def work():
        return on_host((step(*given), jnp.arange(5) * 2, jax.grad(jnp.sin)(1.0)))

    expected = work()
    with caplog.at_level(logging.INFO, "shoehorn"), jax.log_compiles(), fit_every_jit("1GiB"):
        assert_same(work(), expected, 0)
    assert not caplog.records


def test_a_program_is_planned_again_when_other_arrays_leave_it_less(pool, given):
    own = jax.jit(lambda weights, x: mlp_step(weights, x))
    expected = on_host(step(*given))
    settle()
    install(limit=arena_of().stats().held + layers(17))
    peaks, others = [], []
    with fit_every_jit():
        for _ in range(3):
            peaks += [peak_of(own, *given) for _ in range(3)]
            others.append(jnp.ones(layers(3.5) // 4))
        assert_same(own(*given), expected)
    assert peaks[0] == peaks[2] > LOOSE > peaks[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "50%"}, "is a share"),
        ({"budget": "lots"}, "not a size"),
        ({"policy": ""}, "auto"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message), fit_every_jit(**options):
        pass


def test_the_unfused_peak_counts_what_is_live_inside_calls_and_loops():
    def chain(x):
        return jnp.sin(jnp.sin(jnp.sin(x)))

    def peak(function, donated=False):
        return unfused_peak(jax.make_jaxpr(function)(jnp.ones(250)), [donated]) // 1000

    assert peak(chain) == peak(jax.jit(chain)) == 3
    assert peak(chain, donated=True) == 2
    assert peak(lambda x: jax.lax.scan(lambda c, _: (chain(c), c), x, length=5)[1]) == 1 + 6 + 2
