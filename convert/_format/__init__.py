"""The files that the converters write and training reads: images, labels, means, `classes.txt`.

`__init__.pyi` lists what other folders may use. Each name is imported when it is first used, since
only the readers need NumPy.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
