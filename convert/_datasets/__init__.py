"""One converter for each kind of source: CIFAR, MNIST, class folders and listed pictures.

`__init__.pyi` lists what other folders may use. Each name is imported when it is first used, since
CIFAR converts without NumPy and Pillow.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
