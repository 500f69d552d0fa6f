"""All that leans on JAX's private modules or differs between its versions."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax._src import api_util, config, source_info_util, xla_bridge
from jax.extend import core

Jaxpr = Any
"""A `ClosedJaxpr` in JAX 0.10, and a `Jaxpr` that holds its constants after that."""

_CALLED_JAXPR = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def backends_have_started() -> bool:
    return xla_bridge.backends_are_initialized()


def cpu_library() -> Path:
    return Path(jaxlib.__file__).with_name("libjax_common.so")


def cuda_plugins() -> list[Path]:
    """The CUDA plugins that JAX is going to load."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    spec = find_spec("jax_plugins")
    if not spec or (platforms and not {"cuda", "gpu"} & set(platforms.split(","))):
        return []
    folders = map(Path, spec.submodule_search_locations or ())
    return [path for folder in folders for path in folder.glob("xla_cuda*/xla_cuda_plugin.so")]


def default_device() -> jax.Device:
    chosen = config.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def sharding_on(device: jax.Device) -> jax.sharding.Sharding:
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return make(device) if make else jax.sharding.SingleDeviceSharding(device)


def is_under_jit() -> bool:
    return core.unsafe_am_i_under_a_jit_DO_NOT_USE()


def tracing_settings() -> Hashable:
    """The settings, such as 64-bit mode, that `jax.jit` keys its own cache by."""
    return config.trace_context()


def static_arguments(
    function: Callable[..., Any], numbers: Any, names: Any
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Both ways to name the static arguments, from either, as `jax.jit` infers them."""
    signature = api_util.fun_signature(function)
    _, _, numbers, names = api_util.resolve_argnums(function, signature, None, None, numbers, names)
    return numbers, names


def abstract_argument(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def traced_jaxpr(traced: jax.stages.Traced) -> Jaxpr:
    return traced.jaxpr


def opened(jaxpr: Jaxpr) -> tuple[Any, Sequence[Any]]:
    """The equations, and the values of their `constvars`."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def as_function(jaxpr: Jaxpr) -> Callable[..., Any]:
    return core.jaxpr_as_fun(jaxpr)


def called_jaxpr(equation: core.JaxprEqn) -> Jaxpr | None:
    """The body of an equation that does nothing but call it once."""
    parameter = _CALLED_JAXPR.get(equation.primitive.name)
    return equation.params[parameter] if parameter else None


def nested_equations(equation: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    for jaxpr in core.jaxprs_in_params(equation.params):
        yield from jaxpr.eqns


def bind(equation: core.JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
    """Applies an equation to other inputs, with its source line and its context."""
    primitive, source = equation.primitive, equation.source_info
    with (
        source_info_util.user_context(source.traceback, name_stack=source.name_stack),
        equation.ctx.manager,
    ):
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def source_line(equation: core.JaxprEqn) -> str | None:
    frame = source_info_util.user_frame(equation.source_info.traceback)
    return f"{Path(frame.file_name).name}:{frame.start_line}" if frame else None


def is_gradient(equation: core.JaxprEqn) -> bool:
    return "transpose(" in str(equation.source_info.name_stack)


def closed_over(traced: jax.stages.Traced) -> list[Any]:
    """Enclosing tracers are hoisted out of the jaxpr's own constants."""
    return [*opened(traced.jaxpr)[1], *getattr(traced, "_consts", ())]
