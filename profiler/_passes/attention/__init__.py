"""Swaps written-out attention for cuDNN's FlashAttention kernel, which stores no weights.

`match` finds attention in a graph, `rewrite` replaces it, and `loops` does both inside scans too.
"""

from .loops import fuse_attention

__all__ = ["fuse_attention"]
