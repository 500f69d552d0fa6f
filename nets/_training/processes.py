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
# The others wait while the first tests. A dead one is noticed by its heartbeat.
_SHUTDOWN_TIMEOUT_SECONDS = 86_400
_SECONDS_FOR_LAST_WORDS = 2
_SIGNS_OF_LOSS = re.compile(r"gloo|nccl|coordination|unavailable|heartbeat", re.I)
_MEND = "Start all of them again with --resume, to go on from the last checkpoint."
# Prints its argument if its input ends without a byte. On Windows, Ctrl-C reaches it too.
_WITNESS = """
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

    def each(self, numbers: list[int]) -> list[list[int]]:
        """Those of every process, in their order."""
        if self.processes == 1:
            return [numbers]
        words = np.array(numbers, np.int64).view(np.uint32)
        return np.array(multihost_utils.process_allgather(words)).view(np.int64).tolist()

    def most(self, numbers: list[int]) -> list[int]:
        return list(map(max, zip(*self.each(numbers), strict=True)))

    def check_same(self, checkpoint: Checkpoint) -> None:
        settings = repr(replace(checkpoint.settings, data="")).encode()
        mean = b"" if checkpoint.mean is None else checkpoint.mean.tobytes()
        first, *others = self.each([len(checkpoint.losses), zlib.crc32(settings + mean)])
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
        """A process that fails ends at once. At a usual exit it would wait for the others."""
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
        # Where JAX notices the loss first, it aborts, and no Python runs after that.
        ended = (
            f"Error: Process {self.process_id} was killed, or has lost another process.\n{_MEND}"
        )
        witness = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WITNESS, ended],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            try:
                yield
            finally:
                witness.communicate(b"\n")
        except StoppedError:
            raise
        except BaseException as error:
            print(self._last_words(error), file=sys.stderr, flush=True)
            # XLA aborts the others when the coordinator goes, and they may have as much to say.
            time.sleep(0 if self.process_id else _SECONDS_FOR_LAST_WORDS)
            os._exit(1)

    def _last_words(self, error: BaseException) -> str:
        is_xlas = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
        if is_xlas and not isinstance(error, DataError) and _SIGNS_OF_LOSS.search(str(error)):
            lost = f"Error: Process {self.process_id} has lost another process."
            return "\n".join([str(error).splitlines()[0], lost, _MEND])
        if isinstance(error, ValueError | MemoryError | OSError):
            return f"Error: {error}"
        return "".join(traceback.format_exception(error))


SINGLE_PROCESS = ProcessGroup(None, 1, 0)
