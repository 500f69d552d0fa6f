"""What `--data` may name: a converter's folder, or synthetic data."""

from pathlib import Path

from .._models import NETWORKS
from .datasets import DataSet, synthetic_data
from .folder import open_folder

SYNTHETIC = "synthetic"


def open_data(data: str, network: str, batch_size: int, seed: int) -> DataSet:
    if data != SYNTHETIC:
        return open_folder(Path(data))
    own = NETWORKS[network]
    return synthetic_data(own.image_shape, own.classes, batch_size, seed)


def data_location(data: str) -> str:
    return data if data == SYNTHETIC else str(Path(data).absolute())
