"""The tier below a device, and the copies to and from it that run beside the computation."""

import ctypes
import os
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from ._arena import Arena
from ._library import native


class Link(Protocol):
    lower: Arena
    name: str

    def start(self, to_lower: bool, device_address: int, lower_address: int, size: int) -> Any:
        """Starts a copy, after the work that was launched so far. Returns its ticket."""

    def fence(self, ticket: Any) -> None:
        """Work that is launched from now on runs after the copy. Uses the ticket up."""

    def synchronize(self) -> None:
        """Waits for all launched work and all fenced copies."""


class FileLink:
    """Below the CPU lies a file, since moving bytes within RAM would save nothing.

    The file has no name, so it is private and goes when the process does.
    """

    def __init__(self, folder: Path) -> None:
        self.name = f"a file in {folder}"
        self._file = tempfile.TemporaryFile(prefix="shoehorn-", dir=folder)  # noqa: SIM115
        self.lower = Arena(native.shoehorn_file_arena(self._file.fileno()))
        self._lanes = {to_lower: ThreadPoolExecutor(1, "shoehorn-copy") for to_lower in (0, 1)}

    def start(
        self, to_lower: bool, device_address: int, lower_address: int, size: int
    ) -> Future[None]:
        block = memoryview((ctypes.c_char * size).from_address(device_address))
        return self._lanes[to_lower].submit(self._copy, to_lower, block, lower_address)

    def fence(self, ticket: Future[None]) -> None:
        ticket.result()

    def synchronize(self) -> None:
        """Nothing is pending: dispatch on the CPU is synchronous, and so is a fence."""

    def _copy(self, to_lower: bool, block: memoryview, offset: int) -> None:
        move = os.pwritev if to_lower else os.preadv
        while block:
            done = move(self._file.fileno(), [block], offset)
            if not done:
                raise OSError(f"The offloaded tensors in {self.name} were cut short.")
            block, offset = block[done:], offset + done


class CudaLink:
    """Below a GPU lies pinned host memory, reached on two streams of our own."""

    name = "pinned host memory"

    def __init__(self, device: int) -> None:
        self._device = device
        self.lower = Arena(native.shoehorn_cuda_arena(device, True))

    def start(
        self, to_lower: bool, device_address: int, lower_address: int, size: int
    ) -> ctypes.c_void_p:
        ticket = ctypes.c_void_p()
        _check(
            native.shoehorn_cuda_copy(
                self._device, to_lower, device_address, lower_address, size, ticket
            )
        )
        return ticket

    def fence(self, ticket: ctypes.c_void_p) -> None:
        _check(native.shoehorn_cuda_fence(self._device, ticket))

    def synchronize(self) -> None:
        _check(native.shoehorn_cuda_synchronize(self._device))


def _check(result: int) -> None:
    if result:
        raise RuntimeError(f"A copy between the GPU and the host failed with CUDA error {result}.")
