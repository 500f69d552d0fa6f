import json
import os
import resource
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from shoehorn.convert import DataError
from shoehorn.nets._models.recipe import Recipe
from shoehorn.nets._training.checkpoint import (
    CHECKPOINT_FILE,
    Checkpoint,
    Settings,
    copy_to_host,
    load_checkpoint,
    save_checkpoint,
)


def checkpoint_of(solver):
    """After three steps, with random numbers for a state."""
    settings = Settings(
        network="lenet",
        recipe=Recipe(batch_size=4, solver=solver, rate=0.1, weight_decay=0.1),
        steps=9,
        seed=2**70,
        validation=0,
        data="synthetic",
        fingerprint=7,
        image_shape=(1, 16, 16),
        classes=("猫", "dog"),
    )
    start, rng = Checkpoint(settings, np.ones((1, 16, 16), np.float32)), np.random.default_rng(0)
    state = jax.tree.map(
        lambda leaf: rng.random(leaf.shape, np.float32) if leaf.shape else np.int32(3),
        start.model().abstract_state,
    )
    return replace(start, losses=(3, 2, 1), seconds=0.5, arrays=copy_to_host(state)), state


@pytest.mark.parametrize(
    ("solver", "parts"),
    [
        ("sgd", []),
        ("nesterov", ["trace"]),
        ("adagrad", ["sum_of_squares"]),
        ("rmsprop", ["nu"]),
        ("adamw", ["mu", "nu"]),
    ],
)
def test_format_1_holds_the_whole_state(tmp_path, solver, parts):
    checkpoint, state = checkpoint_of(solver)
    save_checkpoint(tmp_path, checkpoint)
    loaded = load_checkpoint(tmp_path)
    assert (loaded.settings, loaded.losses) == (checkpoint.settings, (3, 2, 1))
    restored = loaded.restore(loaded.model().abstract_state)
    jax.tree.map(np.testing.assert_array_equal, restored, state)

    with safe_open(tmp_path / CHECKPOINT_FILE, "numpy") as file:
        names, metadata = set(file.keys()), file.metadata()
    assert names == {"losses", "mean"} | {
        f"{part}/{layer}/{name}"
        for part in ["parameters", *(f"solver/{part}" for part in parts)]
        for layer in (0, 2, 4, 6)
        for name in ("weight", "bias")
    }
    about = json.loads(metadata["run"])
    assert (metadata["format"], " ".join(about), " ".join(about["recipe"])) == (
        "1",
        "network recipe steps seed validation data fingerprint image_shape classes seconds",
        "batch_size solver rate schedule warmup weight_decay clip crop flip dtype",
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save_checkpoint(folder := tmp_path_factory.mktemp("run"), checkpoint_of("sgd")[0])
    return (folder / CHECKPOINT_FILE).read_bytes()


@given(place=st.integers(0, 1500) | st.integers(0, 200_000), bit=st.integers(0, 7) | st.none())
def test_a_file_that_is_cut_or_changed_anywhere_is_refused(saved, tmp_path, place, bit):
    damaged = bytearray(saved[:place] if bit is None else saved)
    if bit is not None:
        damaged[place] ^= 1 << bit
    (tmp_path / CHECKPOINT_FILE).write_bytes(damaged)
    with pytest.raises(DataError, match=r"(?i)checkpoint"):
        (loaded := load_checkpoint(tmp_path)).restore(loaded.model().abstract_state)


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("shoehorn.nets._training.checkpoint.FORMAT", 2)
        save_checkpoint(tmp_path, checkpoint_of("sgd")[0])
    with pytest.raises(DataError, match=r"format 2.*\nUpgrade"):
        load_checkpoint(tmp_path)


def test_a_full_disk_leaves_the_earlier_checkpoint(saved, tmp_path):
    (tmp_path / CHECKPOINT_FILE).write_bytes(saved)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    checkpoint = checkpoint_of("adamw")[0]
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved), limits[1]))
    try:
        with pytest.raises(DataError, match="can't be written"):
            save_checkpoint(tmp_path, checkpoint)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(tmp_path), (tmp_path / CHECKPOINT_FILE).read_bytes()) == (
        [CHECKPOINT_FILE],
        saved,
    )
