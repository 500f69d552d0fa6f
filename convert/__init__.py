"""Data sets in, one container format out. Nothing here imports JAX.

`__init__.pyi` lists the public names. Each is imported when it is first used, since importing NumPy
takes as long as converting CIFAR-10, which has no need of it.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
