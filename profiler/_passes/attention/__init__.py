"""Swaps attention that is written out for cuDNN's fused kernel, which stores no weights."""

from .loops import fuse_attention

__all__ = ["fuse_attention"]
