"""Records what the pool does, and which line of the program each block is for.

`__init__.pyi` lists what other folders may use. Each name is imported when it is first used, since
`shoehorn run` needs a few before it may import NumPy or JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
