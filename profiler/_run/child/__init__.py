"""Runs a command so that whoever started us can't tell it from us, but outlives it."""

import sys

if sys.platform == "win32":
    from .windows import exit_as, run_child
else:
    from .posix import exit_as, run_child

__all__ = ["exit_as", "run_child"]
