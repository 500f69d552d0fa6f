"""All that leans on JAX's private modules or differs between its versions."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import jaxlib

SUPPORTED = (
    "Shoehorn works on Linux with the stock wheels of JAX 0.10.2 and later: on the CPU, and on "
    "NVIDIA GPUs with jax[cuda12] or jax[cuda13]. The newest that it was tested with is 0.12."
)
if jax.__version_info__ < (0, 10, 2):
    raise ImportError(f"JAX {jax.__version__} is too old.\n{SUPPORTED}")
try:
    from jax._src import api_util, config, source_info_util, util, xla_bridge
    from jax._src import array as _jax_array
    from jax.extend import core
except ImportError as error:
    raise ImportError(f"JAX {jax.__version__} lacks a module that we use.\n{SUPPORTED}") from error

Jaxpr = Any
"""A `ClosedJaxpr` in JAX 0.10, and a `Jaxpr` that holds its constants after that."""

Array = _jax_array.ArrayImpl
"""The type of a concrete `jax.Array`, which is far quicker to test for."""

_CALLS = {"jit", "remat2", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"}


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


def committed_shardings(leaves: Iterable[Any]) -> set[jax.sharding.Sharding]:
    """Of the concrete arrays among them."""
    return {leaf._sharding for leaf in leaves if type(leaf) is Array and leaf._committed}


def compilation_cache_folder() -> Path | None:
    """If JAX has one, and it isn't in a cloud's bucket."""
    folder = config.enable_compilation_cache.value and config.compilation_cache_dir.value
    return Path(folder) if folder and "://" not in str(folder) else None


def caching_quick_compilations() -> AbstractContextManager[Any]:
    """JAX's own threshold is meant for whole programs, and would pass over nearly every stage."""
    return config.persistent_cache_min_compile_time_secs(0.0)


def compiler_version(device: jax.Device) -> tuple[str, ...]:
    return jax.__version__, jaxlib.__version__, device.client.platform_version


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
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]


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


def trace_as(origin: core.JaxprEqn, function: Callable[..., Any], avals: Sequence[Any]) -> Jaxpr:
    """Traces a function as if the line that made an equation had called it."""
    source = origin.source_info
    with source_info_util.user_context(source.traceback), origin.ctx.manager:
        return jax.make_jaxpr(function)(*map(abstract_argument, avals))


def scan_operands(scan: core.JaxprEqn, operands: Sequence[Any]) -> list[list[Any]]:
    """The constants, the carry and what is scanned over."""
    if "ft_in" in scan.params:
        return list(map(list, scan.params["ft_in"].update(operands).unpack()))
    consts, carry = scan.params["num_consts"], scan.params["num_carry"]
    return [list(part) for part in util.split_list(operands, [consts, carry])]


def source_line(equation: core.JaxprEqn) -> str | None:
    frame = source_info_util.user_frame(equation.source_info.traceback)
    return f"{Path(frame.file_name).name}:{frame.start_line}" if frame else None


def is_gradient(equation: core.JaxprEqn) -> bool:
    return "transpose(" in str(equation.source_info.name_stack)


def closed_over(traced: jax.stages.Traced) -> list[Any]:
    """Enclosing tracers are hoisted out of the jaxpr's own constants."""
    return [*opened(traced.jaxpr)[1], *getattr(traced, "_consts", ())]
