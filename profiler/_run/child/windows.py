"""Windows. The console sends Ctrl-C to each of its processes, so there is nothing to pass on."""

import ctypes
import signal
import struct
import subprocess
import sys
from collections.abc import Mapping, Sequence
from ctypes.wintypes import HANDLE
from typing import NoReturn

assert sys.platform == "win32"

_KILL_ON_JOB_CLOSE, _SILENT_BREAKAWAY_OK = 0x2000, 0x1000
_EXTENDED_LIMIT_INFORMATION = 9
# A JOBOBJECT_EXTENDED_LIMIT_INFORMATION with only its LimitFlags.
_LIMITS = struct.pack("16xI124x", _KILL_ON_JOB_CLOSE | _SILENT_BREAKAWAY_OK)
_PROCESS_SET_QUOTA, _PROCESS_TERMINATE = 0x100, 0x1


def run_child(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns its exit status, which has 32 bits."""
    earlier = {n: signal.signal(n, signal.SIG_IGN) for n in (signal.SIGINT, signal.SIGBREAK)}
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
        _end_with_us(child.pid)
        return child.wait()
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def exit_as(status: int) -> NoReturn:
    # Python takes a signed number, and the status of a crash has its top bit set.
    sys.exit(ctypes.c_int32(status).value)


def _end_with_us(process_id: int) -> None:
    """Makes the child end with this process, through a job object that only this process holds.

    The child's own children stay out of the job. If Windows refuses, the child runs all the same.
    """
    kernel = ctypes.WinDLL("kernel32")
    kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = HANDLE
    job = HANDLE(kernel.CreateJobObjectW(None, None))
    process = HANDLE(kernel.OpenProcess(_PROCESS_SET_QUOTA | _PROCESS_TERMINATE, False, process_id))
    if kernel.SetInformationJobObject(job, _EXTENDED_LIMIT_INFORMATION, _LIMITS, len(_LIMITS)):
        kernel.AssignProcessToJobObject(job, process)
    kernel.CloseHandle(process)
