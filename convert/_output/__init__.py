"""Writes a conversion's shards, and decides whether they may replace earlier ones.

`__init__.pyi` lists what other folders may use. Each name is imported when it is first used, since
only pictures need NumPy and Pillow.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
