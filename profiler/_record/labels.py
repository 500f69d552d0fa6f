"""Numbers the sites that events refer to, and writes out what each number stands for."""

import os
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._report import NOWHERE, Frame, Label, Program, Request, Site, Stack, record


class LabelFile:
    """The file of labels. It never raises, since it is written from inside the user's calls."""

    def __init__(self, path: Path) -> None:
        self.error, self._descriptor = 0, -1
        with self._keeping_error():
            self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))

    def write(self, lines: bytes) -> None:
        with self._keeping_error():
            while lines and not self.error:
                lines = lines[os.write(self._descriptor, lines) :]

    def close(self) -> None:
        with self._keeping_error():
            os.close(self._descriptor)

    @contextmanager
    def _keeping_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error.errno or 1


class Labels:
    """Numbers frames, stacks, labels, programs and sites, for all the recordings that are open."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.files: list[LabelFile] = []
        self._numbers: dict[str, dict[Hashable, int]] = {
            kind: {} for kind in ("frame", "stack", "label", "program", "site")
        }
        self._numbers["site"][NOWHERE] = 0
        self._unwritten: list[bytes] = []
        # For a recording that starts later. The file of an earlier one may be cut short.
        self._definitions: list[bytes] = []

    def add_file(self, path: Path) -> LabelFile:
        with self._lock:
            file = LabelFile(path)
            file.write(b"".join(self._definitions))
            self.files.append(file)
        return file

    def remove_file(self, file: LabelFile) -> None:
        with self._lock:
            self.files.remove(file)
            file.close()

    def note(self, **facts: Any) -> None:
        with self._lock:
            self._unwritten.append(record("note", facts))
            self._flush()

    def number(self, site: Site) -> int:
        """The site's number. Its definition is written first, so that a killed run can be read."""
        with self._lock:
            if site not in self._numbers["site"]:
                fields = self._program(site.program), self._stack(site.stack), site.scope
                self._define("site", site, *fields)
                self._flush()
            return self._numbers["site"][site]

    def _flush(self) -> None:
        lines, self._unwritten = b"".join(self._unwritten), []
        for file in self.files:
            file.write(lines)

    def _define(self, kind: str, value: Hashable, *fields: Any) -> int:
        numbers = self._numbers[kind]
        number = len(numbers)
        self._definitions.append(record(kind, number, *fields))
        self._unwritten.append(self._definitions[-1])
        numbers[value] = number
        return number

    def _frame(self, frame: Frame) -> int:
        known = self._numbers["frame"].get(frame)
        return self._define("frame", frame, *frame) if known is None else known

    def _stack(self, stack: Stack) -> int:
        known = self._numbers["stack"].get(stack)
        return self._define("stack", stack, *map(self._frame, stack)) if known is None else known

    def _label(self, label: Label) -> int:
        if (known := self._numbers["label"].get(label)) is not None:
            return known
        return self._define("label", label, *label[:3], self._stack(label.stack), *label[4:])

    def _program(self, program: Program) -> int:
        if (known := self._numbers["program"].get(program)) is not None:
            return known
        requests = self._requests(program.requests)
        other, arguments = self._label(program.other), list(map(self._label, program.arguments))
        facts = program.facts
        if facts and program.jit_requests:
            facts = facts | {"jit_requests": self._requests(program.jit_requests)}
        rest = program.devices, program.purpose, facts
        return self._define("program", program, program.name, other, requests, arguments, *rest)

    def _requests(self, requests: Sequence[Request]) -> list[Any]:
        written = []
        for size, buffers, result in requests:
            numbered = [(self._label(label), *place) for label, *place in buffers]
            written.append((size, numbered, result))
        return written
