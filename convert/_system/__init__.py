"""What the converters and training need of the operating system. Each system has one file."""

import sys

if sys.platform == "win32":
    from . import windows as _platform
else:
    from . import posix as _platform

NOT_IN_NAMES, NOT_IN_NAMES_TEXT = _platform.NOT_IN_NAMES, _platform.NOT_IN_NAMES_TEXT
FEWER_CORES = _platform.FEWER_CORES
locked, move, sync, start_writing = (
    _platform.locked,
    _platform.move,
    _platform.sync,
    _platform.start_writing,
)
usable_cores, interrupts_held = _platform.usable_cores, _platform.interrupts_held
