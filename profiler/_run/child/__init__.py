"""Runs a child that gets this process's streams and signals, and passes its exit status on."""

import sys

if sys.platform == "win32":
    from .windows import exit_as, run_child
else:
    from .posix import exit_as, run_child

__all__ = ["exit_as", "run_child"]
