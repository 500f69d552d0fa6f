"""Python imports this at start-up under `shoehorn run`, and then runs the script as usual."""

import importlib.util
import os
import sys

from shoehorn.profiler._run import script

script.start()

# The environment's own module of this name, if there is one, takes its place.
_here = os.path.dirname(__file__)
sys.path[:] = [folder for folder in sys.path if folder != _here]
_ours = sys.modules.pop(__name__)
sys.modules[__name__] = (
    importlib.import_module(__name__) if importlib.util.find_spec(__name__) else _ours
)
