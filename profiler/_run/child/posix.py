"""Linux and macOS. Signals are passed on, unless they have reached the command too."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

assert sys.platform != "win32"

_PASSED_ON = {
    signal.Signals[f"SIG{name}"]
    for name in (
        "HUP",
        "INT",
        "QUIT",
        "TERM",
        "USR1",
        "USR2",
        "ALRM",
        "ABRT",
        "XCPU",
        "URG",
        "WINCH",
    )
}
_PR_SET_PDEATHSIG = 1
# A scheduler signals the processes of a job one by one.
_SECONDS_TO_REACH_ALL = 0.05

# A terminal or a scheduler signals the whole group, and the command must not get that twice. The
# witness is in the group too, and says whether a signal has reached it. A zero dismisses it. If its
# input ends before that, we were killed, and it kills the process that its argument names.
_WITNESS = f"""
import os, signal, sys, time
while (asked := os.read(0, 1)) and asked[0]:
    if asked[0] not in signal.sigpending():
        time.sleep({_SECONDS_TO_REACH_ALL})
    if has_come := asked[0] in signal.sigpending():
        signal.sigwait(asked)
    os.write(1, bytes([has_come]))
if not asked and sys.argv[1:]:
    os.kill(int(sys.argv[1]), signal.SIGKILL)
"""
# With this, Linux itself kills the command when we die.
_prctl = getattr(ctypes.CDLL(None), "prctl", None)


def run_child(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns its exit status, or minus the signal that ended it."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    # If that is ignored, a child leaves no status. And macOS drops it unless it has a handler.
    signal.signal(signal.SIGCHLD, lambda *_: None)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def prepare() -> None:
        if _prctl:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
        asking = [sys.executable, "-I", "-S", "-c", _WITNESS, *([] if _prctl else [str(child.pid)])]
        with subprocess.Popen(asking, 0, stdin=pipe, stdout=pipe) as witness:
            assert witness.stdin
            assert witness.stdout
            while child.poll() is None:
                if (number := signal.sigwait(awaited)) == signal.SIGCHLD:
                    continue
                if witness.poll() is None:
                    witness.stdin.write(bytes([number]))
                if witness.stdout.read(1) != b"\1":
                    child.send_signal(number)
            witness.communicate(b"\0")
        # What was sent to the group, and has ended the child, mustn't end us before the report.
        _discard(awaited)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return child.returncode


def _discard(blocked: set[signal.Signals]) -> None:
    """Consumes these blocked signals until no more come. macOS has no `sigtimedwait`."""
    while True:
        for number in signal.sigpending() & blocked:
            signal.sigwait([number])
        time.sleep(_SECONDS_TO_REACH_ALL)
        if not signal.sigpending() & blocked:
            return


def exit_as(status: int) -> NoReturn:
    if status < 0:
        # The child's core dump is the one that matters.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)
