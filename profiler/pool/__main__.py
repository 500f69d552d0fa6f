"""Prints the flags with which a C compiler finds `shoehorn.h` and links the library."""

import shlex
from pathlib import Path

from ._library import PATH

include = Path(__file__).with_name("include")
print(shlex.join([f"-I{include}", str(PATH)]))
