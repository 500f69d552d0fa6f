"""What to write to put a step under `fit`, which depends on what compiles it now."""

import os
import shlex
import subprocess
from itertools import pairwise
from pathlib import PurePath
from typing import Literal

from .analysis import Analysis
from .format import KERAS, Site

Wrapper = Literal["jax.jit", "nnx.jit", "eqx.filter_jit", "jax.pmap", "library", "eager"]

WRAPPER_FILES: dict[str, Wrapper] = {
    "/flax/nnx/transforms/": "nnx.jit",
    "/equinox/_jit.py": "eqx.filter_jit",
    "/jax/_src/pmap.py": "jax.pmap",
    KERAS: "library",
}
"""Tells each wrapper by a part of its file's path. A call through one has it as its last frame."""

_CONTROL_FLOW = ("scan", "while", "cond")
_command_line = subprocess.list2cmdline if os.name == "nt" else shlex.join


def wrapper_of(site: Site) -> Wrapper:
    """What compiled the call. "eager" if the recording can't tell, since that advice suits any
    code."""
    for part, wrapper in WRAPPER_FILES.items():
        if site.stack and not site.stack[-1].is_own and part in site.stack[-1].path:
            return wrapper
    if _library(site):
        return "library"
    program = site.program
    if "jvp(" in site.scope or "vmap(" in site.scope or program.name in _CONTROL_FLOW:
        return "eager"
    # JAX compiles each eager operation too, but that has no line of the user's inside.
    labels = (buffer.label for request in program.requests for buffer in request.buffers)
    return "jax.jit" if any(label.stack for label in labels) else "eager"


def how_to_fit(analysis: Analysis, site: Site, option: str = "") -> str:
    """The code that puts the call under `fit`. Without an `option` for `fit`, it also gives the
    command that does so with no change to the script."""
    program, wrapper = site.program, wrapper_of(site)
    is_named = program.purpose == "call" and program.name.isidentifier() and wrapper != "eager"
    name = program.name if is_named else "step"
    call = f"fit({name}, {option})" if option else f"fit({name})"
    match wrapper:
        case "eager":
            return (
                "Make the whole step one function of arrays, with any grad or vmap inside it, and "
                f"call shoehorn.profiler.{call}."
            )
        case "jax.pmap":
            return "Keep the pmap, and wrap it: shoehorn.profiler.fit(jax.pmap(...))."
        case "library":
            line = next((frame.text for frame in reversed(site.stack) if frame.is_own), "...")
            text = (
                f"Here {_library(site) or 'a library'} calls jax.jit itself, so change "
                f"{analysis.line(site.stack)} to:\n\n"
                "    from shoehorn.profiler import fit_every_jit\n\n"
                f"    with fit_every_jit():\n        {line}"
            )
        case _:
            decorator = f"@fit({option})" if option else "@fit"
            text = (
                f"Put {decorator} above @{wrapper}, or after the definition write:\n\n"
                f"    from shoehorn.profiler import fit\n\n    {name} = {call}"
            )
    if option or not (command := analysis.notes.get("command")):
        return text
    budget = filter(None, ["--budget", analysis.notes.get("limit")])
    again = _command_line(["shoehorn", "run", *budget, "--out", "fitted-run", *command])
    return f"{text}\n\nOr change nothing, and run:\n\n    {again}"


def how_to_donate(site: Site) -> str | None:
    """The option that donates arguments in the user's wrapper, if it has one."""
    match wrapper_of(site):
        case "jax.jit" | "nnx.jit" | "jax.pmap":
            return "donate_argnums"
        case "eqx.filter_jit":
            return 'donate="all"'
    return None


def _library(site: Site) -> str | None:
    """The installed package that made the call, unless it is the user's."""
    if not site.stack or site.stack[-1].is_own:
        return None
    for folder, package in pairwise(PurePath(site.stack[-1].path).parts):
        if folder in ("site-packages", "dist-packages"):
            return package.removesuffix(".py")
    return None
