"""What `--data` may name: a converter's folder, or synthetic data."""

from pathlib import Path

from .._models import NETWORKS
from .datasets import DataSet, synthetic_data
from .folder import open_folder

SYNTHETIC = "synthetic"


def open_data(data: str, network: str, batch_size: int, seed: int) -> DataSet:
    if data != SYNTHETIC:
        return open_folder(Path(data))
    published = NETWORKS[network]
    return synthetic_data(published.image_shape, published.classes, batch_size, seed)


def data_location(data: str) -> str:
    """`--data` as a checkpoint stores it, valid from any working folder."""
    return data if data == SYNTHETIC else str(Path(data).absolute())
