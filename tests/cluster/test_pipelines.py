"""Splits that run, on the devices of one process."""

import batch_losses
import jax
import numpy as np
import pytest
from pipelines import cluster, language_model, perceptron
from settling import settle
from steps import assert_same

from shoehorn.profiler import BudgetError, install, profile, split

ON_CPU = jax.default_backend() == "cpu"
# A GPU's pages have 2 MiB, so its arrays have to be larger for a budget to mean anything.
SCALE = 1 if ON_CPU else 128
SHARE_A_POOL = ON_CPU or jax.device_count() == 1


@pytest.fixture(autouse=True)
def stages_share_a_lone_gpu(monkeypatch):
    if jax.device_count() == 1:
        for module in ("_pipeline", "_split"):
            name = f"shoehorn.profiler._cluster.{module}.devices_of"
            monkeypatch.setattr(name, lambda described: jax.devices() * described.devices)


def found_for(step, state, batch, devices, memory="1GiB", link=None, **options):
    if options.get("replicas", 1) > jax.device_count():
        pytest.skip("Replicas need devices of their own.")
    described = cluster(devices, memory, **({"host_gb_per_s": link} if link else {}))
    return split(step, described, state, *batch, compile=True, **options)


def expected_of(step, state, batch):
    jitted, shown = jax.jit(step), []
    for _ in range(2):
        state, rest = jitted(state, *batch)
        shown.append(rest)
    return state, shown


def trained(found, state, batch):
    training = found.start(state)
    shown = [training(*batch) for _ in range(2)]
    return training.state(), shown


@pytest.mark.parametrize(
    ("stages", "replicas", "microbatches"), [(4, 1, 1), (2, 2, 2), (1, 1, 2)], ids=str
)
def test_a_split_gives_what_one_device_does(pool, stages, replicas, microbatches):
    step, state, batch = language_model()
    shape = {"stages": stages, "replicas": replicas, "microbatches": microbatches}
    found = found_for(step, state, batch, stages * replicas, **shape)
    assert_same(trained(found, state, batch), expected_of(step, state, batch))


@pytest.mark.parametrize(("stages", "replicas", "microbatches"), [(2, 2, 2), (3, 1, 1)], ids=str)
def test_counts_and_other_totals_reach_every_stage_and_replica(
    pool, stages, replicas, microbatches
):
    def loss_of(weights, key, batch):
        batch = batch._replace(x=(batch.x - batch.x.mean()) / batch.x.std())
        y = batch_losses.network(weights[:1], batch.x)
        loss, _ = batch_losses.random_mask(weights[1:], key, batch._replace(x=y))
        return loss, (y.max(), (y > -0.99).all(), batch.mask.sum())

    step, (state, batch) = batch_losses.step_of(loss_of), batch_losses.arguments()
    shape = {"stages": stages, "replicas": replicas, "microbatches": microbatches}
    found = found_for(step, state, [batch], stages * replicas, **shape)
    assert_same(trained(found, state, [batch]), expected_of(step, state, [batch]))


def test_a_batch_of_one_example_is_spread_over_stages(pool):
    step, (state, batch) = batch_losses.step_of(batch_losses.masked_mean), batch_losses.arguments(1)
    found = found_for(step, state, [batch], 2, stages=2)
    assert_same(trained(found, state, [batch]), expected_of(step, state, [batch]))


@pytest.mark.parametrize(
    ("devices", "layers", "options", "plan"),
    [
        (3, 14, {"stages": 3, "microbatches": 4}, "repeats its forward pass"),
        (1, 8, {"microbatches": 2}, "recomputes"),
        (1, 11, {"microbatches": 2, "link": 20, "policy": "offload"}, "offloads"),
    ],
)
def test_each_device_keeps_its_budget(pool, devices, layers, options, plan):
    rows = 1024 * SCALE
    step, state, batch = perceptron([32] * 19, rows * options["microbatches"])
    expected = jax.tree.map(np.array, expected_of(step, state, batch))
    budget = layers * rows * 32 * 4
    found = found_for(step, state, batch, devices, budget, **options)
    assert plan in str(found)
    assert_same(within_its_prediction(pool, found, state, batch), expected)


def test_state_streams_through_a_device_that_cannot_hold_it(pool):
    side = 256 if ON_CPU else 2048
    step, state, batch = perceptron([side] * 13, 8)
    expected, budget = jax.tree.map(np.array, expected_of(step, state, batch)), 10 * side * side * 4
    with pytest.raises(BudgetError):
        split(step, cluster(1, budget), state, *batch, compile=False)
    found = found_for(step, state, batch, 1, budget, link=20, offload_state=True)
    assert_same(within_its_prediction(pool, found, state, batch), expected)


def misaligned(array):
    """The CPU would use an array that is aligned to 64 bytes in place, outside the pool."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = (16 - memory.ctypes.data) % 64
    moved = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    moved[:] = array
    return moved


def within_its_prediction(pool, found, state, batch):
    batch = jax.tree.map(misaligned, batch)
    account, sharers = found.to_dict(), found.stages if SHARE_A_POOL else 1
    settle()
    pool.trim()
    others, peaks = pool.stats(), [own["peak_bytes"] for own in account["stage_plans"]]
    install(limit=others.reserved_bytes + sharers * account["budget_bytes"])
    with profile() as recording:
        results = trained(found, state, batch)
    measured = recording.peak_bytes - others.live_bytes
    assert 0.95 * max(peaks) <= measured <= 1.05 * (sum(peaks) if SHARE_A_POOL else max(peaks))
    return results


def test_the_least_memory_of_a_compiled_split_works(pool):
    step, state, batch = perceptron([64] * 3, 4)
    with pytest.raises(BudgetError) as refusal:
        found_for(step, state, batch, 1, "1KiB")
    found = found_for(step, state, batch, 1, refusal.value.minimum_bytes)
    expected = jax.tree.map(np.array, expected_of(step, state, batch))
    assert_same(trained(found, state, batch), expected)


def test_a_wrong_batch_leaves_the_state_whole_and_a_broken_step_is_not_gone_on_with(
    pool, monkeypatch
):
    step, state, batch = perceptron([8] * 3, 4)
    found = found_for(step, state, batch, 1)
    training = found.start(state)
    with pytest.raises(
        ValueError, match=r"the shape \(3, 8\), where the split was made for \(4, 8\)"
    ):
        training(*(array[:3] for array in batch))
    assert_same(training.state(), state)
    monkeypatch.setattr("shoehorn.profiler._cluster.fitted_stage.FittedStage.run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        training(*batch)
    with pytest.raises(RuntimeError, match="cut off"):
        training.state()
