"""Plans and timings on disk, in a folder inside JAX's compilation cache. Without that, none."""

import contextlib
import hashlib
import json
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import jax

from .. import _jax

_FORMAT = 1


class DiskCache:
    """An entry is its own checksum, a newline, and JSON. Any other is as good as missing."""

    def __init__(self, device: jax.Device) -> None:
        root = _jax.compilation_cache_folder()
        self._folder = root and root / "shoehorn"
        self._setting = root and (
            _FORMAT,
            _own_code(),
            _jax.compiler_version(device),
            os.environ.get("XLA_FLAGS"),
            device.device_kind,
            # A shared home folder serves machines with other processors and links.
            os.uname().nodename if device.platform == "cpu" else None,
            len(os.sched_getaffinity(0)),
        )

    def __bool__(self) -> bool:
        return bool(self._folder)

    def read(self, *key: Any) -> Any:
        if not self._folder:
            return None
        try:
            checksum, _, body = self._path(key).read_bytes().partition(b"\n")
        except OSError:
            return None
        return json.loads(body) if checksum == self._checksum(key, body) else None

    def write(self, value: Any, *key: Any) -> None:
        """A cache that is full or read-only is no reason to fail a step."""
        if not self._folder:
            return
        path, body = self._path(key), json.dumps(value).encode()
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                written = Path(scratch, path.name)
                written.write_bytes(self._checksum(key, body) + b"\n" + body)
                written.replace(path)

    def _path(self, key: tuple[Any, ...]) -> Path:
        assert self._folder
        return self._folder / f"{key[0]}-{self._checksum(key, b'').decode()}"

    def _checksum(self, key: tuple[Any, ...], body: bytes) -> bytes:
        return hashlib.sha256(repr((self._setting, key)).encode() + body).hexdigest().encode()


@cache
def _own_code() -> str:
    """Plans refer to what this very planner makes of a step, so no other may read them."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
