"""All that leans on JAX's private modules or differs between its versions."""

import ctypes
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial, wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

SUPPORTED = (
    "Shoehorn works on Linux with the stock wheels of JAX 0.10.2 and later: on the CPU, and on "
    "NVIDIA GPUs with jax[cuda12] or jax[cuda13]. The newest that it was tested with is 0.12."
)
if jax.__version_info__ < (0, 10, 2):
    raise ImportError(f"JAX {jax.__version__} is too old.\n{SUPPORTED}")
try:
    from jax._src import (
        api_util,
        compiler,
        config,
        distributed,
        source_info_util,
        traceback_util,
        tree_util,
        util,
        xla_bridge,
    )
    from jax._src import array as _jax_array
    from jax._src import core as _jax_core
    from jax._src import mesh as _jax_mesh
    from jax._src.interpreters import pxla
    from jax._src.lax import lax as _jax_lax
    from jax._src.lib import _jax as _jaxlib
    from jax._src.lib import xla_client
    from jax.extend import core
    from jax.interpreters import mlir, partial_eval
    from jaxlib.mlir import ir, passmanager
except ImportError as error:
    raise ImportError(f"JAX {jax.__version__} lacks a module that we use.\n{SUPPORTED}") from error

Jaxpr = Any
"""A `ClosedJaxpr` in JAX 0.10, and a `Jaxpr` that holds its constants after that."""

Array = _jax_array.ArrayImpl
"""The type of a concrete `jax.Array`, which is far quicker to test for."""

_CALL_IN_CPP = _jaxlib.PjitFunction.__call__

Launcher = Any
"""What runs one executable from Python."""

Where = tuple[Any, tuple[Any, ...]]
"""A traceback and the named scopes around it. It is quick to get and to hash."""

ShardingTypeError = _jax_core.ShardingTypeError

_Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
_FLAGS_OFFSET, _HAS_VECTORCALL = 168, 1 << 11  # in a type of Python 3.11
_WITH_SHARDINGS = {"jit", "shard_map", "sharding_constraint", "device_put"}
_SHARDED_AXIS, _AXIS_NAME = re.compile(r"\{([^}]*)\}"), re.compile(r'"([^"]*)"')
_WIDE_TYPES = frozenset(map(np.dtype, ("float64", "int64", "uint64", "complex128")))
_DAY_IN_MILLISECONDS = 86_400_000
_CALLS = {"jit", "remat2", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"}


def backends_have_started() -> bool:
    return xla_bridge.backends_are_initialized()


def ask_for_cpu_devices(total: int, most_each: int) -> None:
    """Among all processes, unless JAX has started or its user has chosen a number."""
    each = -(-total // distributed.global_state.num_processes)
    is_chosen = jax.config.jax_num_cpu_devices >= 0  # type: ignore[attr-defined]
    is_chosen |= "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if each <= most_each and not is_chosen and not backends_have_started():
        jax.config.update("jax_num_cpu_devices", each)


def local_devices() -> list[jax.Device]:
    """Starts JAX. This may be called while JAX looks up its back end, which its cache forbids."""
    return xla_bridge._get_backend_uncached(None).local_devices()


def put_at_once(array: Any, device: jax.Device) -> jax.Array:
    """Under any transformation, and past JAX's caches."""
    aval = jax.core.ShapedArray(array.shape, array.dtype)
    return xla_client.batched_device_put(aval, sharding_on(device), [array], [device])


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


explicit_transfers = config.explicit_device_put_scope
"""Within it, a transfer guard takes NumPy arguments for calls of `jax.device_put`."""


def copy_in(array: Any, device: jax.Device) -> jax.Array:
    """As `jax.device_put` of a NumPy array, but without its Python, and never in place."""
    with explicit_transfers():
        return xla_client.batched_device_put(
            jax.typeof(array),
            sharding_on(device),
            [array],
            [device],
            device != default_device(),
            host_buffer_semantics=xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
        )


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
    """What is abstract already stays as it is, with its sharding."""
    if isinstance(aval, jax.ShapeDtypeStruct):
        return aval
    with allowing_types([aval.dtype]):
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def allowing_types(dtypes: Iterable[Any]) -> AbstractContextManager[Any]:
    """A step may turn 64-bit mode on for a few lines, and its equations don't record that."""
    return nullcontext() if _WIDE_TYPES.isdisjoint(dtypes) else jax.enable_x64(True)


def types_of(avals: Iterable[Any]) -> list[Any]:
    return [aval.dtype for aval in avals if hasattr(aval, "dtype")]


def convert(dtype: Any, weak_type: bool, x: Any) -> jax.Array:
    return _jax_lax._convert_element_type(x, dtype, weak_type)


operand_types = _jax_lax.get_algorithm_compute_types
"""Of a product's algorithm, and the types of its operands and its result."""


def is_partitionable(equation: core.JaxprEqn) -> bool:
    """What `jax_threefry_partitionable` was at the line that made it."""
    with equation.ctx.manager:
        return config.threefry_partitionable.value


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


def called_name(equation: core.JaxprEqn) -> str:
    return equation.params["name"] if equation.primitive.name == "jit" else ""


def bind(equation: core.JaxprEqn, inputs: Sequence[Any], scope: str = "") -> Sequence[Any]:
    """Applies an equation to other inputs, with its source line and its context."""
    primitive, source = equation.primitive, equation.source_info
    names = source.name_stack.extend(scope) if scope else source.name_stack
    with (
        source_info_util.user_context(source.traceback, name_stack=names),
        equation.ctx.manager,
    ):
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def inlined(equation: core.JaxprEqn, callers: Sequence[core.JaxprEqn]) -> core.JaxprEqn:
    """With the scopes of the calls around it, innermost first, and the user's nearest line."""
    sources = [own.source_info for own in (equation, *callers)]
    scopes = source_info_util.NameStack(sum((own.name_stack.stack for own in sources[::-1]), ()))
    source = next(
        (own for own in sources if source_info_util.user_frame(own.traceback)), sources[0]
    )
    return equation.replace(source_info=source.replace(name_stack=scopes))


def bind_with(equation: core.JaxprEqn, inputs: Sequence[Any], changes: dict[str, Any]) -> Any:
    """Applies an equation's primitive with some other parameters."""
    primitive = equation.primitive
    return primitive.bind(*inputs, **primitive.get_bind_params(equation.params | changes))


def retyped(
    equation: core.JaxprEqn, avals: Sequence[Any], changes: dict[str, Any]
) -> core.JaxprEqn:
    """For other types of its operands and then its outputs. Nothing is traced or checked."""
    variables: list[Any] = list(map(core.Var, avals))
    count, parameters = len(equation.invars), equation.params | changes
    return equation.replace(invars=variables[:count], outvars=variables[count:], params=parameters)


def pruned(equation: core.JaxprEqn, used: list[bool]) -> tuple[core.JaxprEqn, list[int], list[int]]:
    """A scan or a branch for these outputs, and the numbers of its operands and outputs."""
    alone = retyped(equation, [var.aval for var in (*equation.invars, *equation.outvars)], {})
    template = next(iter(core.jaxprs_in_params(equation.params)))
    parts = {"invars": alone.invars, "outvars": alone.outvars, "eqns": [alone], "constvars": []}
    jaxpr, reads = partial_eval.dce_jaxpr(template.replace(**parts), used)
    (smaller,) = jaxpr.eqns
    outputs = [number for number, var in enumerate(alone.outvars) if var in smaller.outvars]
    return smaller, [number for number, is_read in enumerate(reads) if is_read], outputs


def as_primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes one equation of a function of arrays, whose keywords are its parameters."""

    def abstract(*avals: Any, **parameters: Any) -> Any:
        with allowing_types(types_of(avals)):
            output = jax.eval_shape(partial(function, **parameters), *map(abstract_argument, avals))
        return avals[0].update(shape=output.shape, dtype=output.dtype, weak_type=output.weak_type)

    @wraps(function)
    def typed(*operands: Any, **parameters: Any) -> Any:
        with allowing_types(types_of(operands)):
            return function(*operands, **parameters)

    primitive = core.Primitive(function.__name__)
    primitive.def_impl(typed)
    primitive.def_abstract_eval(cache(abstract))
    mlir.register_lowering(primitive, mlir.lower_fun(typed, multiple_results=False))
    return primitive.bind


def trace_as(
    origin: core.JaxprEqn | None,
    region: core.JaxprEqn | None,
    function: Callable[..., Any],
    avals: Sequence[Any],
) -> Jaxpr:
    """Traces a function as if the line that made an equation had called it, in that `shard_map`."""

    def typed(aval: Any) -> jax.ShapeDtypeStruct:
        if aval.sharding.mesh.empty:
            return abstract_argument(aval)
        more = {"sharding": aval.sharding, "manual_axis_type": aval.mat}
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, **more)

    with ExitStack() as context:
        made = [var.aval for var in origin.outvars] if origin else []
        context.enter_context(allowing_types(types_of([*avals, *made])))
        # The user's rules for promotion are for the user's own code.
        context.enter_context(jax.numpy_dtype_promotion("standard"))
        context.enter_context(jax.numpy_rank_promotion("allow"))
        if origin:
            context.enter_context(source_info_util.user_context(origin.source_info.traceback))
            context.enter_context(origin.ctx.manager)
        if region:
            options = shard_map_options(region)
            sizes = [(n, s) for n, s in options["mesh"].shape_tuple if n in options["axis_names"]]
            context.enter_context(_jax_core.extend_axis_env_nd(sizes))
            context.enter_context(config._check_vma(options["check_vma"]))
        return jax.make_jaxpr(function)(*map(typed, avals))


def has_effects(equation: core.JaxprEqn) -> bool:
    """A collective has one in JAX's books, but may be run again like any other operation."""
    return any(not isinstance(effect, _jax_core.NamedAxisEffect) for effect in equation.effects)


def all_equations(equations: Iterable[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """With those inside them, at any depth. A body that several share comes once."""
    waiting, seen = list(equations)[::-1], set[int]()
    while waiting:
        yield (equation := waiting.pop())
        for inner in list(core.jaxprs_in_params(equation.params))[::-1]:
            if id(inner) not in seen:
                seen.add(id(inner))
                waiting += inner.eqns[::-1]


def shard_map_options(region: core.JaxprEqn) -> dict[str, Any]:
    """The keywords of `jax.shard_map`, but for the specs."""
    mesh, axes, check_vma = map(region.params.get, ("mesh", "newly_manual_axes", "check_vma"))
    return {"mesh": mesh, "axis_names": axes, "check_vma": check_vma}


def varying_axes(aval: Any) -> frozenset[str] | None:
    """Of a value inside a `shard_map`. None for a partial sum, and for what is no array."""
    if not isinstance(aval, jax.core.ShapedArray) or aval.mat.unreduced or aval.mat.reduced:
        return None
    return aval.mat.varying


def context_mesh() -> jax.sharding.Mesh | None:
    """That of `jax.set_mesh`."""
    mesh = _jax_mesh.get_concrete_mesh()
    return None if mesh.empty else mesh


def mesh_within(jaxpr: Jaxpr) -> jax.sharding.Mesh | None:
    """One with devices that an operation names."""
    for equation in all_equations(opened(jaxpr)[0].eqns):
        parameters = equation.params.values() if equation.primitive.name in _WITH_SHARDINGS else ()
        for parameter in parameters:
            for thing in parameter if isinstance(parameter, tuple) else (parameter,):
                mesh = getattr(thing, "mesh", thing)
                if isinstance(mesh, jax.sharding.Mesh) and not mesh.empty:
                    return mesh
    return None


def propagate_shardings(
    jitted: Any, arguments: Sequence[Any]
) -> tuple[list[Any], list[list[tuple[str, ...]]]]:
    """The type of each result, and the mesh's axes along each of its own. Nothing is compiled."""
    with config.use_shardy_partitioner(True):
        with allowing_types(types_of(arguments)):
            traced = jitted.trace(*arguments)
        module = traced.lower().compiler_ir()
    with module.context:
        copy = module.operation.clone()
        passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(copy)
        main: Any = ir.SymbolTable(copy)["main"].attributes
        # Tokens come first.
        count = len(avals := list(traced.jaxpr.out_avals))
        results = list(main["res_attrs"])[-count:] if count else []
        texts = [str(own["sdy.sharding"]) if "sdy.sharding" in own else "" for own in results]
    along = (_SHARDED_AXIS.findall(text.rpartition("[")[2].partition("]")[0]) for text in texts)
    return avals, [[tuple(_AXIS_NAME.findall(axis)) for axis in axes] for axes in along]


def store_for_peers(key: str, text: str) -> None:
    distributed.global_state.client.key_value_set(key, text)  # type: ignore[union-attr]


def wait_for_peer(key: str) -> str:
    """`jax.distributed` itself ends the wait if that process dies."""
    client: Any = distributed.global_state.client
    return client.blocking_key_value_get(key, _DAY_IN_MILLISECONDS)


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
    return "transpose(" in name_stack(equation)


def closed_over(traced: jax.stages.Traced) -> list[Any]:
    """Enclosing tracers are hoisted out of the jaxpr's own constants."""
    return [*opened(traced.jaxpr)[1], *getattr(traced, "_consts", ())]


def name_stack(equation: core.JaxprEqn) -> str:
    return str(equation.source_info.name_stack)


def argument_names(jaxpr: Jaxpr) -> Sequence[str]:
    """Such as `state.params['w']`, one for each leaf."""
    inner = opened(jaxpr)[0]
    return inner.debug_info.safe_arg_names(len(inner.invars))


def shape_text(aval: Any) -> str:
    if not hasattr(aval, "dtype"):
        return ""
    return jax.core.ShapedArray(aval.shape, aval.dtype).str_short(short_dtypes=True)


def where() -> Where:
    """In a backward pass outside `jit`, it is where the forward operation was."""
    source = source_info_util._source_info_context.context
    return source.traceback or xla_client.Traceback.get_traceback(), source.name_stack.stack


def scope_text(place: Where) -> str:
    return str(source_info_util.NameStack(place[1]))


def places(traceback: Any) -> list[tuple[str, int, str]]:
    """The file, line and function of each frame that JAX takes for the user's, outermost first."""
    frames = source_info_util.user_frames(traceback)
    return [(frame.file_name, frame.start_line, frame.function_name) for frame in frames][::-1]


def hide_frames(file: str) -> None:
    """From JAX's source lines and its filtered tracebacks."""
    source_info_util.register_exclusion(file)
    traceback_util.register_exclusion(file)


def is_tracing() -> bool:
    return not _jax_core.trace_ctx.is_top_level()


def forget_executables(jitted: Any) -> None:
    """Its next call goes through Python, which still has them."""
    jitted._clear_cache()


def launcher_of(compiled: jax.stages.Compiled) -> Launcher:
    return compiled._executable.unsafe_call  # type: ignore[attr-defined]


def direct_call(compiled: Any) -> Callable[..., Any]:
    """Goes straight to C++, past the Python of JAX's own and that of `intercepting`."""
    call = compiled._call or compiled._executable.create_cpp_call(compiled._params)
    return partial(_CALL_IN_CPP, call) if isinstance(call, _jaxlib.PjitFunction) else compiled


def executable_of(launcher: Launcher) -> Any:
    return launcher.xla_executable


def parameters_of(launcher: Launcher, arguments: Sequence[Any]) -> list[Any]:
    """In the order of the executable's own."""
    used = [x for number, x in enumerate(arguments) if number in launcher.kept_var_idx]
    return [None] * token_count(launcher) + used


def token_count(launcher: Launcher) -> int:
    """They order its effects, and come first among both its parameters and its results."""
    return len(launcher.ordered_effects)


def buffers_of(array: Any) -> list[tuple[jax.Device, int]]:
    """The device and the address of each shard. What is no plain array has none."""
    shards = array._arrays if type(array) is Array else ()
    return [(shard.device, shard.unsafe_buffer_pointer()) for shard in shards]


def addresses_of(array: Any) -> list[int]:
    """Of each shard, for an array of random keys too."""
    return [address for _, address in buffers_of(getattr(array, "_base_array", array))] or [0]


@contextmanager
def replacing(owner: Any, name: str, wrap: _Wrap) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


def when_backends_start(wrap: _Wrap) -> AbstractContextManager[None]:
    """Wraps the first thing that JAX does whenever it is asked for them."""
    return replacing(xla_bridge, "_discover_and_register_pjrt_plugins", wrap)


@contextmanager
def intercepting(
    *,
    jitted: _Wrap,
    launch: _Wrap,
    returned: Callable[[Any], Callable[[Sequence[Any]], None] | None],
    put: _Wrap,
    copy: _Wrap,
    compile: _Wrap,
) -> Iterator[None]:
    """Wraps each way in which JAX makes XLA take memory.

    Args:
        jitted: The call of a jitted or compiled function.
        launch: The launch of an executable from Python, which C++ takes over after the first.
        returned: Is given that executable, and says what C++ calls with each launch's results.
    """

    def with_notice(fast_path: Callable[..., Any]) -> Callable[..., Any]:
        def make(executable: Any, tree: Any, *rest: Any) -> Any:
            if notify := returned(executable):
                tree = tree_util.dispatch_registry.flatten(_Notice(notify, tree))[1]
            return fast_path(executable, tree, *rest)

        return make

    kind = _jaxlib.PjitFunction
    with (
        replacing(kind, "__call__", jitted),
        replacing(pxla.ExecuteReplicated, "__call__", launch),
        replacing(pxla, "MeshExecutableFastpathData", with_notice),
        replacing(xla_client, "batched_device_put", put),
        replacing(xla_client, "batched_copy_array_to_devices_with_sharding", copy),
        replacing(compiler, "compile_or_get_cached", compile),
    ):
        if sys.version_info < (3, 12):
            _stop_vectorcalls(kind)
        # Every function's next call goes through Python. Nothing is traced or compiled again.
        _jaxlib.PjitFunctionCache.clear_all()
        try:
            yield
        finally:
            _jaxlib.PjitFunctionCache.clear_all()


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class _Notice:
    """Rebuilding the results' tree is the one thing for which C++ calls back into Python."""

    notify: Callable[[Sequence[Any]], None]
    tree: Any

    def tree_flatten(self) -> tuple[list[int], "_Notice"]:
        return [0] * self.tree.num_leaves, self

    @staticmethod
    def tree_unflatten(notice: "_Notice", leaves: Sequence[Any]) -> Any:
        notice.notify(leaves)
        return notice.tree.unflatten(leaves)


def _stop_vectorcalls(kind: type) -> None:
    """They pass `__call__` by. From 3.12 on, Python stops them itself when that is replaced."""
    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_OFFSET)
    assert flags.value == kind.__flags__
    flags.value &= ~_HAS_VECTORCALL
