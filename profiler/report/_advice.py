"""What to write to put a step under `fit`, which depends on what compiles it now."""

from itertools import pairwise
from pathlib import PurePath
from typing import Literal

from .._nnx_form import typical_form
from ._format import Site

Wrapper = Literal["jax.jit", "nnx.jit", "eqx.filter_jit", "jax.pmap", "library", "eager"]

WRAPPER_FILES: dict[str, Wrapper] = {
    "/flax/nnx/transforms/": "nnx.jit",
    "/equinox/_jit.py": "eqx.filter_jit",
    "/jax/_src/pmap.py": "jax.pmap",
    "/keras/": "library",
}
"""Parts of paths. The stack of a call that goes through such a file ends in a frame of it."""

_CONTROL_FLOW = ("scan", "while", "cond")
_EQUINOX_FORM = """\
    from equinox.internal import Static

    @fit
    def pure_step(arrays, static):
        result = {name}(*eqx.combine(arrays, static.value))
        arrays, static = eqx.partition(result, eqx.is_array)
        return arrays, Static(static)

    def fitted(*args):
        arrays, static = eqx.partition(args, eqx.is_array)
        arrays, static = pure_step(arrays, Static(static))
        return eqx.combine(arrays, static.value)"""


def wrapper_of(site: Site) -> Wrapper:
    """Is "eager" where the recording can't tell, since the advice for that suits any arrays."""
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


def how_to_fit(site: Site) -> str:
    program = site.program
    name = program.name if program.purpose == "call" and program.name.isidentifier() else "step"
    match wrapper_of(site):
        case "jax.jit":
            return f"Use shoehorn.profiler.fit({name}) in place of jax.jit({name})."
        case "jax.pmap":
            return "Keep the pmap, and wrap it: shoehorn.profiler.fit(jax.pmap(...))."
        case "nnx.jit":
            return (
                "shoehorn.profiler.fit doesn't update NNX objects as nnx.jit does. Give it this "
                "form, with the step's own objects for model and optimizer:\n\n"
                + typical_form(name)
            )
        case "eqx.filter_jit":
            return (
                "shoehorn.profiler.fit takes only arrays, where eqx.filter_jit takes anything. "
                f"Call fitted in place of {name}:\n\n{_EQUINOX_FORM.format(name=name)}"
            )
        case "library":
            return (
                f"Here {_library(site) or 'a library'} makes the call itself. Lower the batch "
                "size, or write the step as a function of arrays and give that to "
                "shoehorn.profiler.fit."
            )
        case "eager":
            return (
                "Make the whole step one function of arrays, with any grad or vmap inside it, and "
                "call shoehorn.profiler.fit(step)."
            )


def how_to_donate(site: Site) -> str | None:
    """The option of the user's wrapper, if there is one to give."""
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
