"""Turns the graph of a step on the whole batch into that of one microbatch, with the same results.

The step is traced once, for the whole batch, so that `len(x)` and its random numbers are one
device's. `flow` follows the batch's axis through it, `sums` decides what becomes of each sum over
that axis, and the writers resize the operations.
"""

from .axes import SUM
from .batch import Batch
from .errors import UnsplittableError
from .step_writer import SAME, Microbatch

__all__ = ["SAME", "SUM", "Batch", "Microbatch", "UnsplittableError"]
