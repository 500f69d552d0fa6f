"""A run's checkpoint: one safetensors file, replaced whole.

`docs/reference/runs.md` has its layout.
"""

import json
import shutil
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from shoehorn.convert import DataError
from shoehorn.convert._system import move, sync

from .._layers import Tree, block_names
from .._models import NETWORKS, ImageShape, Model, Recipe, State

CHECKPOINT_FILE, FORMAT = "checkpoint.safetensors", 1
UNFINISHED = ".unfinished-checkpoint"

Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Detection:
    """The settings that only a detector has."""

    pretrained: str | None
    train_split: str
    test_split: str | None
    """None if the run tests on held-out training images."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that decides what a run computes, except the mean image."""

    network: str
    recipe: Recipe
    steps: int
    seed: int
    validation: float
    data: str
    fingerprint: int
    """A checksum of the training data, so that a run can't resume on other data."""
    image_shape: ImageShape
    """For a detector: the channels, the short side, and the most for the long side."""
    classes: tuple[str, ...]
    detection: Detection | None = None

    @property
    def command(self) -> str:
        return "shoehorn detect train" if self.detection else "shoehorn train"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    settings: Settings
    mean: NDArray[np.float32] | None
    losses: tuple[float, ...] = ()
    """One for each step that is done."""
    seconds: float = 0
    arrays: Arrays = field(default_factory=dict)
    """The state, by name. It is empty before the first step, since the seed determines it."""

    def model(self, *, scan_blocks: bool = True) -> Model:
        settings = self.settings
        return Model(
            replace(NETWORKS[settings.network], recipe=settings.recipe),
            settings.image_shape,
            len(settings.classes),
            mean=self.mean,
            seed=settings.seed,
            steps=settings.steps,
            scan_blocks=scan_blocks,
        )

    def restore(self, like: State) -> State:
        """The saved state as NumPy arrays, in the structure of `like`."""

        def find(name: str, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
            array = self.arrays.get(name)
            if array is None or (array.shape, array.dtype) != (shape, dtype):
                raise DataError(
                    f"The checkpoint has no {name} of the shape {shape}.\n"
                    f"It wasn't made for this Shoehorn's {self.settings.network}."
                )
            return array

        def restored(path: tuple[Any, ...], leaf: Any) -> NDArray[Any]:
            name = _stored_name(path)
            if not name:
                # An optimiser's count isn't stored, since it equals the number of steps.
                return np.array(len(self.losses), leaf.dtype)
            rows = [find(row, leaf.shape[1:], leaf.dtype) for row in block_names(name)]
            return np.stack(rows) if rows else find(name, leaf.shape, leaf.dtype)

        return jax.tree.map_with_path(restored, like)


def copy_to_host(state: Tree) -> Arrays:
    """The state's arrays in NumPy, by their names in a checkpoint."""
    arrays: dict[str, NDArray[Any]] = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        name = _stored_name(path)
        if not name:
            continue
        # A view would keep the next step from overwriting the state.
        array = np.array(leaf, order="C")
        if rows := block_names(name):
            arrays.update(zip(rows, array, strict=True))
        else:
            arrays[name] = array
    return arrays


def refuse_linked_checkpoint(run: Path) -> None:
    if (run / CHECKPOINT_FILE).is_symlink():
        raise DataError(
            f"{run / CHECKPOINT_FILE} is a link, which Shoehorn didn't make, so it won't be "
            "replaced.\nPut a copy of the checkpoint in its place, or name another --out."
        )


def save_checkpoint(run: Path, checkpoint: Checkpoint) -> None:
    arrays = {**checkpoint.arrays, "losses": np.array(checkpoint.losses, np.float32)}
    if checkpoint.mean is not None:
        arrays["mean"] = checkpoint.mean
    settings = {
        key: value for key, value in asdict(checkpoint.settings).items() if value is not None
    }
    about = json.dumps(settings | {"seconds": checkpoint.seconds})
    metadata = {"format": str(FORMAT), "run": about, "crc32": _checksum(about, arrays)}
    scratch = run / UNFINISHED
    try:
        scratch.mkdir(exist_ok=True)
        save_file(arrays, scratch / CHECKPOINT_FILE, metadata)
        # The library leaves a file that only its owner can read.
        (scratch / CHECKPOINT_FILE).chmod(scratch.stat().st_mode & 0o666)
        sync(scratch / CHECKPOINT_FILE)
        move(scratch / CHECKPOINT_FILE, run / CHECKPOINT_FILE)
        sync(run)
    except (SafetensorError, OSError) as error:
        raise DataError(
            f"{run / CHECKPOINT_FILE} can't be written: {error}.\n"
            "An earlier checkpoint is still whole. Make room, and add --resume."
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def load_checkpoint(run: Path) -> Checkpoint:
    if not (path := run / CHECKPOINT_FILE).is_file():
        raise DataError(
            f"{run} has no {CHECKPOINT_FILE}.\nName a folder that shoehorn train left one in."
        )
    mend = "Put back a copy of it, or train again."
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if (version := int(metadata["format"])) > FORMAT:
                raise DataError(
                    f"{path} has format {version}, and this Shoehorn reads format {FORMAT}.\n"
                    "Upgrade Shoehorn."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(metadata["run"], arrays) != metadata["crc32"]:
            raise DataError(f"{path} is damaged: its checksum is wrong.\n{mend}")
    except DataError:
        raise
    except (SafetensorError, KeyError, ValueError):
        raise DataError(f"{path} is cut short, damaged or not Shoehorn's.\n{mend}") from None

    about = json.loads(metadata["run"])
    seconds, losses, mean = about.pop("seconds"), arrays.pop("losses"), arrays.pop("mean", None)
    about |= {name: tuple(about[name]) for name in ("image_shape", "classes")}
    if "detection" in about:
        about["detection"] = Detection(**about["detection"])
    settings = Settings(**about | {"recipe": Recipe(**about["recipe"])})
    if not settings.detection and settings.network not in NETWORKS:
        raise DataError(f"{path} is of the network {settings.network}.\nUpgrade Shoehorn.")
    return Checkpoint(settings, mean, tuple(losses.tolist()), seconds, arrays)


def load_trained(run: Path, *, of_detector: bool) -> Checkpoint:
    """Loads a checkpoint that has weights, and is of the kind that the command takes."""
    checkpoint = load_checkpoint(run)
    if checkpoint.settings.detection and not of_detector:
        raise DataError(
            f"{run} holds a detector.\nUse shoehorn detect eval or shoehorn detect demo."
        )
    if of_detector and not checkpoint.settings.detection:
        raise DataError(f"{run} holds a classifier.\nUse shoehorn eval or shoehorn predict.")
    if not checkpoint.arrays:
        raise DataError(
            f"{run} has saved no weights yet.\n"
            f"Wait for it, or go on with {checkpoint.settings.command} --resume."
        )
    return checkpoint


def _stored_name(path: tuple[Any, ...]) -> str | None:
    """A leaf's name in the checkpoint, or None for an optimiser's step count.

    The name leaves out how optax nests its transformations, which may change between versions.
    """
    keys = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
    if keys[0] != "solver":
        return "/".join(keys)
    first = next(place for place, key in enumerate(keys) if place and not key.isdigit())
    return None if keys[-1] == "count" else "/".join(["solver", *keys[first:]])


def _checksum(about: str, arrays: Arrays) -> str:
    value = zlib.crc32(about.encode())
    for name in sorted(arrays):
        value = zlib.crc32(arrays[name].data, zlib.crc32(name.encode(), value))
    return f"{value:08x}"
