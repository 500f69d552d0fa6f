"""`split`: spreads a training step over a cluster, as replicas of pipelined stages."""

from .api import split

__all__ = ["split"]
