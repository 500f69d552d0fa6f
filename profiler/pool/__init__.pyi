from ._block import Block, copy
from ._sharing import share_with_cupy, share_with_torch
from ._tier import Tier

__all__ = ["Block", "Tier", "copy", "share_with_cupy", "share_with_torch"]
