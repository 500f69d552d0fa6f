"""Runs each method in a process of its own, in two phases: compiling, and then timing."""

import importlib
import json
import os
import sys
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

from methods import Measurement


class Case:
    def __init__(self, name: str, method: str, *arguments: Any) -> None:
        """`method` is a module and a function in it. It starts to compile at once."""
        self.measured: Measurement = {"name": name, "method": method}
        context = get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, method, arguments))
        self._process.start()
        theirs.close()
        self._phases_done = 0

    def compiled(self) -> Measurement:
        if not self._phases_done:
            self._receive()
        return self.measured

    def timed(self) -> Measurement:
        self.compiled()
        if self._phases_done == 1 and "failure" not in self.measured:
            self._pipe.send(None)
            self._receive()
        self._process.join()
        return self.measured

    def _receive(self) -> None:
        self._phases_done += 1
        try:
            self.measured |= self._pipe.recv()
        except EOFError:
            self.measured["failure"] = "its process died"
        print(json.dumps(self.measured), file=sys.stderr)


def _serve(pipe: Connection, method: str, arguments: tuple[Any, ...]) -> None:
    # Several cases share the GPU while they compile.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    module, function = method.split(".")
    try:
        phases = getattr(importlib.import_module(module), function)(*arguments)
        pipe.send(next(phases))
        pipe.recv()
        pipe.send(next(phases))
    except (ValueError, RuntimeError, ImportError) as error:
        pipe.send({"failure": str(error).splitlines()[0][:100]})
