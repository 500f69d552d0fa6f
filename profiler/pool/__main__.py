"""Prints the flags with which GCC or Clang finds `shoehorn.h` and links the library."""

import shlex
import sys
from pathlib import Path

from ._bindings import IS_BUILT, PATH, NoNativeLibraryError

if not IS_BUILT:
    sys.exit(str(NoNativeLibraryError("The C interface")))
flags = [f"-I{Path(__file__).with_name('include').as_posix()}", PATH.as_posix()]
# Windows looks for a program's libraries in the folders of PATH.
if sys.platform != "win32":
    flags.append(f"-Wl,-rpath,{PATH.parent}")
print(shlex.join(flags))
