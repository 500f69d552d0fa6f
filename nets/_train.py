"""Trains a network under a budget, evaluates it, and leaves a run folder."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from shoehorn.convert import DataError, read_mean
from shoehorn.profiler import fit, install, profile

from . import _data, _loader
from ._model import Model, State
from ._networks import NETWORKS


@dataclass(frozen=True, kw_only=True)
class Options:
    """Those of `shoehorn train`."""

    network: str
    data: str
    out: Path
    mean: Path | None
    budget: str | None
    policy: Any
    offload_state: bool
    batch_size: int | None
    epochs: int | None
    steps: int | None
    seed: int


def plans(name: str, batch_size: int, budget: str | None, **options: Any) -> list[Any]:
    """The plan for the budget, or without one the whole curve."""
    network = NETWORKS[name]
    step = fit(Model.train_step, budget, **options, static_argnums=0, donate_argnums=1)
    model = Model(network, network.image_shape, network.classes)
    arguments = model, *model.abstract_arguments(batch_size)
    return [step.plan(*arguments)] if budget else step.curve(*arguments)


def train(options: Options) -> None:
    if (options.out / "summary.json").exists():
        raise DataError(f"{options.out} already holds a run.\nName another --out, or delete it.")
    batch_size = options.batch_size or NETWORKS[options.network].batch_size
    data = _open_data(options, batch_size)
    mean = read_mean(options.mean, data.image_shape) if options.mean else None
    steps = options.steps or (options.epochs or 1) * (len(data.train) // batch_size)
    model = Model(
        NETWORKS[options.network], data.image_shape, len(data.classes), mean=mean, seed=options.seed
    )
    # State that may be larger than the budget is made before that becomes the limit.
    on_host = [jax.tree.map(np.array, model.initial_state())] if options.offload_state else []
    step, predict = _fitted(model, batch_size, options)

    with profile(options.out) as recording:
        losses: list[float] = []
        recording.note(
            network=options.network,
            batch_size=batch_size,
            policy=options.policy,
            offload_state=options.offload_state,
            seed=options.seed,
            classes=data.classes,
            losses=losses,
        )
        batches = _loader.shuffled(data.train, batch_size, steps, options.seed)
        state, step_seconds = _descend(
            step, on_host.pop if on_host else model.initial_state, batches, steps, losses
        )
        recording.note(step_seconds=step_seconds)
        state = state._replace(solver=None)
        confusion = _confusion(predict, state, data, batch_size)
        recording.note(confusion_matrix=confusion, test_accuracy=confusion.trace() / len(data.test))


def _open_data(options: Options, batch_size: int) -> _data.DataSet:
    network = NETWORKS[options.network]
    if options.data == "synthetic":
        return _data.synthetic(network.image_shape, network.classes, batch_size, options.seed)
    data = _data.open_folder(Path(options.data))
    if len(data.train) < batch_size:
        raise DataError(
            f"{options.data} has {len(data.train):,} training images, which don't fill a batch of "
            f"{batch_size:,}.\nLower --batch-size."
        )
    return data


def _fitted(model: Model, batch_size: int, options: Options) -> tuple[Any, Any]:
    """Plans both steps while the pool is empty, and before a refusal could cost any training."""
    how = {"policy": options.policy, "offload_state": options.offload_state}
    step = fit(model.train_step, options.budget, **how, donate_argnums=0)
    state, images, labels = model.abstract_arguments(batch_size)
    budget = step.plan(state, images, labels).budget_bytes
    if options.budget:
        install(limit=budget)
    predict = fit(model.predict, budget, **how)
    predict.plan(state.parameters, state.statistics, images)
    return step, predict


def _descend(
    step: Callable[..., tuple[State, jax.Array]],
    initial_state: Callable[[], State],
    batches: Iterator[_loader.Batch],
    steps: int,
    losses: list[float],
) -> tuple[State, float]:
    """Returns the trained state and the median time of a step."""
    state, ends = initial_state(), [time.perf_counter()]
    # A GPU gets its next step before we wait for the last one's loss.
    lag = 0 if jax.default_backend() == "cpu" else 1
    pending: deque[jax.Array] = deque()

    def collect(leaving: int) -> None:
        while len(pending) > leaving:
            losses.append(float(pending.popleft()))
            ends.append(time.perf_counter())
            bar.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
            bar.update()

    with tqdm(total=steps, unit=" steps", leave=False, disable=None) as bar:
        for images, labels in batches:
            state, loss = step(state, images, labels)
            pending.append(loss)
            collect(leaving=lag)
        collect(leaving=0)
    seconds = np.diff(ends).tolist()
    return state, statistics.median(seconds[1:] or seconds)


def _confusion(
    predict: Callable[..., jax.Array], state: State, data: _data.DataSet, batch_size: int
) -> NDArray[np.int64]:
    batches = _loader.in_order(data.test, batch_size)
    total = -(-len(data.test) // batch_size)
    predicted = [
        np.array(predict(state.parameters, state.statistics, images))
        for images, _ in tqdm(batches, "test", total, unit=" batches", leave=False, disable=None)
    ]
    confusion = np.zeros((len(data.classes),) * 2, np.int64)
    np.add.at(confusion, (data.test.labels, np.concatenate(predicted)[: len(data.test)]), 1)
    return confusion
