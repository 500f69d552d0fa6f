"""What the processes of one step tell each other, through the store of `jax.distributed`."""

import base64
import json
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import jax

from .. import _jax

# The store takes 4 MiB in a message.
_MOST_CHARACTERS = 1 << 21
_turns = Counter[tuple[int, ...]]()


class Peers:
    """The processes that run a step. All must make the same calls in the same order."""

    def __init__(self, processes: Iterable[int]) -> None:
        self.processes = tuple(sorted(processes))

    def __bool__(self) -> bool:
        """Whether there are any beside this process."""
        return len(self.processes) > 1

    def gather(self, value: Any) -> list[Any]:
        """An all-gather of a value that JSON can hold, in the order of the processes."""
        if not self:
            return [value]
        key = self._next_key()
        _write(f"{key}/{jax.process_index()}", value)
        return [_read(f"{key}/{process}") for process in self.processes]

    def _next_key(self) -> str:
        _turns[self.processes] += 1
        group = zlib.crc32(repr(self.processes).encode())
        return f"shoehorn/{group}/{_turns[self.processes]}"


def _write(key: str, value: Any) -> None:
    text = base64.b64encode(zlib.compress(json.dumps(value).encode())).decode()
    # The last part is the one that isn't full.
    for start in range(0, len(text) + 1, _MOST_CHARACTERS):
        _jax.store_for_peers(f"{key}:{start}", text[start : start + _MOST_CHARACTERS] + ".")


def _read(key: str) -> Any:
    text = part = _jax.wait_for_peer(f"{key}:0")[:-1]
    while len(part) == _MOST_CHARACTERS:
        part = _jax.wait_for_peer(f"{key}:{len(text)}")[:-1]
        text += part
    return json.loads(zlib.decompress(base64.b64decode(text)))
