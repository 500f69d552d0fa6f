"""Finding, unzipping and safely replacing files, whatever data they hold.

`__init__.pyi` lists what other folders may use. Each name is imported when it is first used, since
a conversion from a folder starts sooner without gzip.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
