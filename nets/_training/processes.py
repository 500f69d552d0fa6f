"""The processes of one run, which `jax.distributed` joins."""

import os
import re
import subprocess
import sys
import time
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from shoehorn.convert import DataError

from .checkpoint import Checkpoint
from .loop import StoppedError

_ADDRESS = re.compile(r".+:([1-9]\d{0,4})", re.ASCII)
_HEARTBEAT_TIMEOUT_SECONDS = 30
# The others wait at shutdown while process 0 tests. Heartbeats still reveal a dead process.
_SHUTDOWN_TIMEOUT_SECONDS = 86_400
_SECONDS_FOR_OTHERS_TO_REPORT = 2
_LOST_PEER = re.compile(r"gloo|nccl|coordination|unavailable|heartbeat", re.I)
_ADVICE = "Start all of them again with --resume, to go on from the last checkpoint."
# A child process that prints its argument if the parent dies, which closes the child's input
# without a byte. It ignores Ctrl-C, which on Windows reaches it too.
_WATCHDOG = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
if not os.read(0, 1):
    print(sys.argv[1], file=sys.stderr)
"""


@dataclass(frozen=True)
class ProcessGroup:
    coordinator: str | None
    processes: int
    process_id: int

    def __post_init__(self) -> None:
        if self.processes is None or self.process_id is None or self.process_id >= self.processes:
            raise ValueError(
                "--coordinator needs --processes, and a --process-id below that.\n"
                "Start the same command in each process, with the ids 0, 1 and so on."
            )
        match = _ADDRESS.fullmatch(self.coordinator or "")
        if self.coordinator is not None and not (match and int(match[1]) < 2**16):
            raise ValueError(
                f"The coordinator {self.coordinator!r} is no address.\n"
                "Give process 0's host and a free port, such as 127.0.0.1:7000."
            )

    def folder(self, run: Path) -> Path:
        """Where this process records."""
        return run / f"process-{self.process_id}" if self.process_id else run

    def all_gather(self, numbers: list[int]) -> list[list[int]]:
        """Every process's numbers, in the order of the processes."""
        if self.processes == 1:
            return [numbers]
        # JAX would cut 64-bit integers to 32 bits.
        words = np.array(numbers, np.int64).view(np.uint32)
        return np.array(multihost_utils.process_allgather(words)).view(np.int64).tolist()

    def all_max(self, numbers: list[int]) -> list[int]:
        """The elementwise maximum of every process's numbers."""
        return list(map(max, zip(*self.all_gather(numbers), strict=True)))

    def check_same(self, checkpoint: Checkpoint) -> None:
        """Raises unless all processes start at the same step, with the same settings."""
        settings = repr(replace(checkpoint.settings, data="")).encode()
        mean = b"" if checkpoint.mean is None else checkpoint.mean.tobytes()
        first, *others = self.all_gather([len(checkpoint.losses), zlib.crc32(settings + mean)])
        for number, (step, digest) in enumerate(others, 1):
            if step != first[0]:
                raise DataError(
                    f"Process 0 starts after step {first[0]:,}, and process {number} after step "
                    f"{step:,}.\nLet all of them see the same checkpoint in --out."
                )
            if digest != first[1]:
                raise DataError(
                    f"Processes 0 and {number} have other options or other data.\n"
                    "Start the same command in each, but for --process-id."
                )

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Connects to the other processes. On an error in the block, this process exits at once.

        A normal exit would wait for the others, which are waiting for this one.
        """
        if self.processes == 1:
            yield
            return
        jax.distributed.initialize(
            self.coordinator,
            self.processes,
            self.process_id,
            coordinator_bind_address=self.coordinator,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
            shutdown_timeout_seconds=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        # If JAX is the first to notice a lost process, it aborts, and no Python runs after that.
        ended = (
            f"Error: Process {self.process_id} was killed, or has lost another process.\n{_ADVICE}"
        )
        watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG, ended],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            try:
                yield
            finally:
                watchdog.communicate(b"\n")
        except StoppedError:
            raise
        except BaseException as error:
            print(self._failure_message(error), file=sys.stderr, flush=True)
            # XLA aborts the others when the coordinator goes, so let them report first.
            time.sleep(0 if self.process_id else _SECONDS_FOR_OTHERS_TO_REPORT)
            os._exit(1)

    def _failure_message(self, error: BaseException) -> str:
        may_be_from_xla = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
        if may_be_from_xla and not isinstance(error, DataError) and _LOST_PEER.search(str(error)):
            lost = f"Error: Process {self.process_id} has lost another process."
            return "\n".join([str(error).splitlines()[0], lost, _ADVICE])
        if isinstance(error, ValueError | MemoryError | OSError):
            return f"Error: {error}"
        return "".join(traceback.format_exception(error))


SINGLE_PROCESS = ProcessGroup(None, 1, 0)
