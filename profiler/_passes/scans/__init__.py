"""Rematerialisation and offload in scans, which stay loops."""

from .checkpoints import Checkpoints, ScanPair, Strategy, choose_checkpoints, scan_pairs
from .rewrite import remat_scans
from .unroll import (
    unroll_over_large_values,
    unroll_over_streamed_stacks,
    unroll_scans,
    unroll_short_scans,
)

__all__ = [
    "Checkpoints",
    "ScanPair",
    "Strategy",
    "choose_checkpoints",
    "remat_scans",
    "scan_pairs",
    "unroll_over_large_values",
    "unroll_over_streamed_stacks",
    "unroll_scans",
    "unroll_short_scans",
]
