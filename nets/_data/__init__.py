"""A classifier's data: converted or synthetic images, and the batches made of them."""

from .batches import ordered_batches, shuffled_batches
from .datasets import DataSet, Split, held_out_indices, synthetic_data
from .folder import open_folder
from .prefetch import prefetched
from .sources import SYNTHETIC, data_location, open_data

__all__ = [
    "SYNTHETIC",
    "DataSet",
    "Split",
    "data_location",
    "held_out_indices",
    "open_data",
    "open_folder",
    "ordered_batches",
    "prefetched",
    "shuffled_batches",
    "synthetic_data",
]
