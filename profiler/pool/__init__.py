"""One allocator for the memory of GPUs, the host and files. It needs no JAX.

`__init__.pyi` lists the public names. Each is imported when it is first used, so that
`shoehorn run` can ask `_bindings` without NumPy, whose threads would take the script's signals.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
