"""The cluster's file, and the choice of a split."""

import json
import math
import random
from itertools import combinations, product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import cluster, perceptron

from shoehorn.profiler import BudgetError, split
from shoehorn.profiler._cluster.choice import Driver
from shoehorn.profiler._cluster.description import read_cluster
from shoehorn.profiler._cluster.prices import MemoryOptions, Shape
from shoehorn.profiler._cluster.search import FixedCounts, prices_of
from shoehorn.profiler._cluster.trace import TrainingStep
from shoehorn.profiler._commands import main
from shoehorn.profiler._ir import flatten
from shoehorn.profiler._passes import Planner

FILE = """\
nodes = 2
devices_per_node = 4
device_memory = "16GiB"
device_tflops = 60
intra_node_gb_per_s = 200
inter_node_gb_per_s = 12.5
host_gb_per_s = 25    # optional: without it, no offload
"""


@pytest.fixture
def shoehorn_split(tmp_path):
    def run(*arguments, text=FILE):
        (tmp_path / "c.toml").write_bytes(text.encode())
        arguments = "split", *arguments, "--cluster", str(tmp_path / "c.toml"), "--no-compile"
        result = CliRunner().invoke(main, arguments)
        assert result.exception is None or isinstance(result.exception, SystemExit), result.exc_info
        return result

    return run


def planned(widths, rows, described, **options):
    step, state, batch = perceptron(widths, rows, shapes_only=True)
    return split(step, described, state, *batch, compile=False, **options)


def test_the_command_gives_the_split_and_why_the_others_lose(shoehorn_split):
    options = "alexnet", "--batch-size", "1024"
    found = json.loads(shoehorn_split(*options, "--json").output)
    assert 1 < found["speedup"] <= found["stages"] * found["replicas"] <= 8
    assert found["replicas"] * found["microbatches"] * found["microbatch_size"] == 1024
    assert sum(found["seconds_by_cause"].values()) == pytest.approx(found["step_seconds"])
    assert [own["first_layer"] - 1 for own in found["stage_plans"][1:]] == [
        own["last_layer"] for own in found["stage_plans"][:-1]
    ]
    assert len(found["runners_up"]) >= 4
    assert all(own["step_seconds"] >= found["step_seconds"] for own in found["runners_up"])
    as_notepad_saves_it = "\ufeff" + FILE.replace("\n", "\r\n")
    text = shoehorn_split(*options, text=as_notepad_saves_it).output
    assert all(own["reason"] in text for own in found["runners_up"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("nodes = 2", "", "lacks the key nodes"),
        ("device_tflops", "device_flops", "unknown key 'device_flops' (is it device_tflops?)"),
        ("nodes = 2", "[cluster]\nnodes = 2", "unknown key 'cluster'"),
        ("nodes = 2", "nodes = 0", "nodes = 0"),
        ("nodes = 2", "nodes = 1.5", "whole number"),
        ("nodes = 2", "nodes = true", "nodes = True"),
        ("nodes = 2", "nodes = 100000", "the limit is 65,536"),
        ("= 60", "= nan", "device_tflops = nan"),
        ("= 200", '= "fast"', "intra_node_gb_per_s = 'fast'"),
        ('"16GiB"', '"lots"', "device_memory 'lots' is not a size"),
        ('"16GiB"', "16GiB", "is not TOML"),
    ],
)
def test_a_fault_in_the_file_is_named(shoehorn_split, old, new, message):
    result = shoehorn_split("lenet", text=FILE.replace(old, new))
    assert result.exit_code == 1
    assert message in result.output


@settings(max_examples=60)
@given(st.integers(0, len(FILE)), st.integers(0, 8), st.text(max_size=6))
def test_any_damage_to_the_file_gives_a_cluster_or_a_message(tmp_path_factory, at, cut, text):
    path = tmp_path_factory.getbasetemp() / "damaged.toml"
    path.write_bytes((FILE[:at] + text + FILE[at + cut :]).encode(errors="replace"))
    try:
        outcome = read_cluster(path).devices > 0
    except ValueError as error:
        outcome = "damaged.toml" in str(error)
    assert outcome


@pytest.mark.parametrize("seed", range(8))
def test_the_choice_is_the_best_of_an_exhaustive_search(seed):
    rng, rows = random.Random(seed), 256
    widths = [rng.choice([64, 256, 1024, 2048]) for _ in range(rng.randint(4, 7))]
    nodes, each = rng.choice([(1, 4), (2, 2), (3, 1), (2, 3)])
    speeds = {"device_tflops": rng.choice([0.05, 1]), "host_gb_per_s": rng.choice([0.5, 20])}
    described = read_cluster(cluster(nodes * each, nodes=nodes, **speeds))
    step, state, batch = perceptron(widths, rows, shapes_only=True)
    options = MemoryOptions(1, rng.choice(["auto", "recompute"]), offload_state=seed % 4 == 3)
    search = Driver(TrainingStep(step, state, batch), described, options, FixedCounts()).search
    least, layers = search.leanest(options)[0], len(widths) - 1
    options = MemoryOptions(
        int(least * rng.choice([1.01, 1.2, 2, 20])), options.policy, options.offload_state
    )

    best = math.inf
    for replicas, turns, replicas_in_node in product(
        (1, 2, 4), 2 ** np.arange(9), range(1, each + 1)
    ):
        shape = Shape(replicas, int(turns), replicas_in_node)
        if shape.parts > rows or replicas_in_node > replicas:
            continue
        for stages in range(1, shape.most_stages(described) + 1):
            for cuts in combinations(range(1, layers), stages - 1):
                prices = prices_of(search.costs(shape, options), (0, *cuts, layers))
                seconds = [price.seconds for price in prices]
                if max(seconds) < math.inf:
                    ending = max(price.ending for price in prices)
                    best = min(best, sum(seconds) + (turns - 1) * max(seconds) + ending)
    assert search.best(options)[0].seconds == pytest.approx(best)


@given(st.integers(1, 5), st.integers(1, 8), st.integers(1, 12), st.integers(1, 8))
def test_each_stage_of_each_replica_has_a_device_of_its_own(
    nodes, each, replicas, replicas_in_node
):
    described = read_cluster(cluster(nodes * each, nodes=nodes))
    shape = Shape(replicas, 1, min(replicas_in_node, each, replicas))
    depths = range(1, shape.most_stages(described) + 1)
    devices = [shape.device(described, *own) for own in product(range(replicas), depths)]
    assert len(set(devices) & set(range(nodes * each))) == len(devices)


@pytest.mark.parametrize("is_scanned", [False, True])
def test_one_device_is_predicted_to_take_what_fits_planner_estimates(is_scanned):
    def loss(layers, x):
        if is_scanned:
            return jnp.mean(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers[0])[0])
        for w in layers:
            x = jnp.tanh(x @ w)
        return jnp.mean(x)

    def step(layers, x):
        value, gradients = jax.value_and_grad(loss)(layers, x)
        return jax.tree.map(jnp.subtract, layers, gradients), value

    shapes = [(6, 512, 512)] if is_scanned else [(512, 512)] * 6
    *layers, x = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (*shapes, (4096, 512)))
    described = cluster(1, device_tflops=60)
    predicted = split(step, described, layers, x, microbatches=1, compile=False).step_seconds
    hardware = read_cluster(described).hardware
    graph = flatten(jax.jit(step).trace(layers, x).jaxpr)
    estimated = Planner(hardware, "none", 0).unchanged(graph).seconds + hardware.launch_seconds
    assert predicted == pytest.approx(estimated, rel=0.05)


def test_a_long_chain_is_cut_evenly_and_slow_links_favour_stages_over_replicas():
    fast, slow = (
        planned([1024] * 81, 2048, cluster(8, nodes=8, inter_node_gb_per_s=speed, device_tflops=1))
        for speed in (1000, 0.5)
    )
    assert (fast.stages, fast.replicas, slow.stages, slow.replicas) == (1, 8, 8, 1)
    plans = slow.to_dict()["stage_plans"]
    assert {own["last_layer"] - own["first_layer"] + 1 for own in plans} <= {9, 10, 11}
    assert "adding up gradients" in str(slow)


def test_when_nothing_fits_it_says_what_would_and_state_leaves_only_when_allowed():
    widths, described = [1024] * 9, cluster(2, "30MiB", host_gb_per_s=10)
    with pytest.raises(BudgetError, match="offload_state") as refusal:
        planned(widths, 64, described)
    least = refusal.value.minimum_bytes
    assert planned(widths, 64, described | {"device_memory": least}).stages == 2
    assert "One stage would need" in str(planned(widths, 64, described, budget=least))
    with pytest.raises(BudgetError):
        planned(widths, 64, described, budget=int(0.97 * least))
    assert "streams its state" in str(planned(widths, 64, described, offload_state=True))
    with pytest.raises(ValueError, match="no host_gb_per_s"):
        planned(widths, 64, cluster(2), offload_state=True)


def test_only_a_cluster_with_a_host_link_offloads():
    options = {"microbatches": 1, "budget": "80MiB"}
    alone, linked = (
        planned([256] * 25, 4096, cluster(1, **link), **options).to_dict()["stage_plans"][0]
        for link in ({}, {"host_gb_per_s": 25})
    )
    assert alone["memory_plan"].startswith("recomputes")
    assert not alone["offloaded_bytes"]
    assert linked["offloaded_bytes"]
    assert linked["microbatch_seconds"] < alone["microbatch_seconds"]


def descending(loss_of, shown=lambda w, x, loss: loss):
    def step(w, x):
        loss, gradient = jax.value_and_grad(loss_of)(w, x)
        return w - gradient, shown(w, x, loss)

    return step


def mean_square(w, x):
    return jnp.mean((x @ w) ** 2)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (descending(lambda w, x: jnp.mean(x @ w @ x.T)), "compares the examples"),
        (descending(mean_square, lambda w, x, _: x @ w), "a value for each example"),
        (
            lambda w, x: descending(mean_square)(descending(mean_square)(w, x)[0], x),
            "earlier update",
        ),
        (lambda w, x: (w, mean_square(w, x)), "no gradient"),
        (lambda w, x: descending(mean_square)(w, x)[::-1], "isn't shaped as its state"),
        (lambda w, x: descending(mean_square)(w, x)[0], "doesn't return a pair"),
    ],
)
def test_a_step_whose_batch_cannot_be_taken_apart_is_refused(step, message):
    with pytest.raises(ValueError, match=message):
        split(step, cluster(2), np.ones((4, 4), "f"), np.ones((8, 4), "f"), compile=False)


def test_what_cannot_be_met_is_said():
    with pytest.raises(ValueError, match="no split with 3 replicas for a batch of 8"):
        planned([8, 8, 8], 8, cluster(4), replicas=3)
    with pytest.raises(ValueError, match="examples on their first axis"):
        split(mean_square, cluster(2), np.ones(4), np.ones((8, 4)), jax.random.key(0))
    with pytest.raises(ValueError, match="has 128 devices, and JAX sees"):
        planned([8, 8, 8], 8, cluster(128)).start(None)
