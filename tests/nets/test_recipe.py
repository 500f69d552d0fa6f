import math
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoehorn.nets._models.model import Model
from shoehorn.nets._models.networks import NETWORKS
from shoehorn.nets._models.recipe import OPTIMISERS, Recipe

GRADIENTS = 0.5, -2.0, 1.0


def by_hand(optimiser, weight, decay):
    """Three steps at a rate of 0.1, by each optimiser's published rule."""
    speed = squares = 0
    for step, gradient in enumerate(GRADIENTS, 1):
        gradient += 0 if optimiser == "adamw" else decay * weight
        speed = 0.9 * speed + gradient
        kept, new = {"rmsprop": (0.9, 0.1), "adamw": (0.999, 0.001)}.get(optimiser, (1, 1))
        squares = kept * squares + new * gradient**2
        adam = 0.1 * speed / (1 - 0.9**step) / math.sqrt(squares / (1 - 0.999**step))
        weight -= (
            0.1
            * {
                "sgd": gradient,
                "momentum": speed,
                "nesterov": gradient + 0.9 * speed,
                "adagrad": gradient / math.sqrt(0.1 + squares),
                "rmsprop": gradient / math.sqrt(squares),
                "adamw": adam + decay * weight,
            }[optimiser]
        )
    return weight


@pytest.mark.parametrize("name", ["sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adamw"])
def test_an_optimiser_follows_its_rule_and_decays_only_weights(name):
    optimiser = Recipe(batch_size=1, solver=name, rate=0.1, weight_decay=0.3).make_optimiser(3)
    parameters = {"weight": np.float32(2), "bias": np.float32(2)}
    state, update = optimiser.init(parameters), jax.jit(optimiser.update)
    for gradient in GRADIENTS:
        updates, state = update(dict.fromkeys(parameters, gradient), state, parameters)
        parameters = jax.tree.map(np.add, parameters, updates)
    expected = {"weight": by_hand(name, 2, 0.3), "bias": by_hand(name, 2, 0)}
    assert parameters == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("schedule", "warmup", "factors"),
    [
        ("constant", 0, [1] * 8),
        ("constant", 0.5, [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]),
        ("step", 0, [1, 1, 1, 1, 0.1, 0.1, 0.01, 0.01]),
        ("linear", 0.5, [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", 0, (1 + np.cos(np.pi * np.arange(8) / 8)) / 2),
        ("2:0.5, 7:1e-2", 0, [1, 1, 0.5, 0.5, 0.5, 0.5, 0.5, 0.01]),
        ("linear", 0.99, [*np.arange(1, 8) / 7, 1]),
    ],
)
def test_schedules(schedule, warmup, factors):
    rate_at = Recipe(batch_size=1, rate=3, schedule=schedule, warmup=warmup).rates(8)
    np.testing.assert_allclose(jax.vmap(rate_at)(np.arange(8)), 3 * np.array(factors), rtol=1e-5)


@pytest.mark.parametrize("schedule", ["", "cos", "5", "5:", "5:nan", "9:1,5:2", "5:1,5:2", "5:-1"])
def test_what_is_no_schedule(schedule):
    with pytest.raises(ValueError, match="is not a schedule"):
        Recipe(batch_size=1, rate=1, schedule=schedule)


@given(st.from_regex(r"([0-9]{1,2}:[0-9.e-]{1,3},?){1,2}", fullmatch=True))
def test_a_schedule_is_refused_or_gives_rates(schedule):
    try:
        outcome = 0 <= Recipe(batch_size=1, rate=1, schedule=schedule).rates(9)(50) < 1e10
    except ValueError as error:
        outcome = "is not a schedule" in str(error)
    assert outcome


@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_state_made_in_numpy_is_the_optimisers_own(name):
    recipe = Recipe(batch_size=1, solver=name, rate=0.1, weight_decay=0.3)
    state = Model(replace(NETWORKS["lenet"], recipe=recipe), (1, 16, 16), 2).initial_state()
    expected = recipe.make_optimiser(9).init(state.parameters)
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), state.solver, expected)


def test_clipping_scales_all_gradients_down_together():
    optimiser = Recipe(batch_size=1, solver="sgd", rate=1, clip=5).make_optimiser(3)
    for scale, expected in ((0.1, 0.1), (100, 1)):
        gradients = {"weight": np.float32(3 * scale), "bias": np.float32(4 * scale)}
        updates = optimiser.update(gradients, optimiser.init(gradients))[0]
        assert updates == pytest.approx({"weight": -3 * expected, "bias": -4 * expected})


def test_an_adaptive_optimiser_ignores_the_networks_rate_and_takes_the_users():
    def first_update(network_rate, **options):
        recipe = Recipe(batch_size=1, rate=network_rate).with_options(options)
        optimiser, parameters = recipe.make_optimiser(3), {"bias": np.float32(1)}
        updates, _ = optimiser.update(parameters, optimiser.init(parameters), parameters)
        return float(updates["bias"])

    assert first_update(0.4, solver="sgd") == pytest.approx(-0.4)
    assert first_update(0.4, solver="adamw") == first_update(0.1, solver="adamw") < 0
    assert first_update(0.4, solver="adamw", rate=0.02) == pytest.approx(-0.02, rel=1e-4)
