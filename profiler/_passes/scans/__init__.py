"""Rematerialisation and offload in scans, which stay loops."""

from .checkpoints import Checkpoints, ScanPair, Way, choose_checkpoints, scan_pairs
from .rewrite import remat_scans
from .unroll import (
    unroll,
    unroll_over_large_values,
    unroll_over_streamed_stacks,
    unroll_short_scans,
)

__all__ = [
    "Checkpoints",
    "ScanPair",
    "Way",
    "choose_checkpoints",
    "remat_scans",
    "scan_pairs",
    "unroll",
    "unroll_over_large_values",
    "unroll_over_streamed_stacks",
    "unroll_short_scans",
]
