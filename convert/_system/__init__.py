"""What the converters and training need of the operating system. Each system has one file."""

import sys

if sys.platform == "win32":
    from . import windows as _own
else:
    from . import posix as _own

NOT_IN_NAMES, NOT_IN_NAMES_TEXT = _own.NOT_IN_NAMES, _own.NOT_IN_NAMES_TEXT
FEWER_CORES = _own.FEWER_CORES
locked, move, sync, start_writing = _own.locked, _own.move, _own.sync, _own.start_writing
usable_cores, interrupts_held = _own.usable_cores, _own.interrupts_held
