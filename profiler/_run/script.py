"""Inside the script of `shoehorn run`.

Scripts set variables before they import JAX or NumPy, and options before JAX starts. So this
imports neither, records from the script's own import of JAX, and installs the pool as JAX starts.
"""

import atexit
import json
import os
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from .._imports import after_import

SETTINGS = "SHOEHORN_RUN"

# JAX keeps ten frames of each operation. And with its cache on, it would reuse an executable whose
# lines are those of an earlier version of the script.
_JAX_OPTIONS = {
    "jax_traceback_in_locations_limit": 64,
    "jax_compilation_cache_include_metadata_in_key": True,
}


def start() -> None:
    """Arranges to record once JAX is imported. It restores the environment, so that the script's
    children aren't recorded."""
    settings = json.loads(os.environ.pop(SETTINGS))
    del os.environ["PYTHONPATH"]
    if (path := settings.pop("python_path")) is not None:
        os.environ["PYTHONPATH"] = path
    after_import("jax", partial(_record, os.getpid(), **settings))


def _record(
    process: int, folder: str | None, limit: int | None, fits: bool, package: str | None
) -> None:
    if os.getpid() != process:
        return
    import jax

    from .._record import note_device, open_recorder, own_packages
    from .._report import ending_of, note
    from ..pool._xla import install_when_jax_starts

    own_packages.update(filter(None, [package]))
    for name, value in _JAX_OPTIONS.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)
    if fits:
        from .._fit import fit_whole_process

        fit_whole_process()
    if folder is None:
        # The disk is full. The limit holds all the same.
        install_when_jax_starts(limit)
        return
    stack = ExitStack()
    recorder = stack.enter_context(open_recorder(Path(folder)))

    def close() -> None:
        if os.getpid() != process:
            return
        recorder.labels.note(**ending_of(getattr(sys, "last_value", None)))
        stack.close()
        if recorder.stopped:
            with suppress(OSError):
                note(Path(folder), stopped=recorder.stopped)

    atexit.register(close)
    install_when_jax_starts(limit, then=lambda: note_device(recorder.labels))
