"""Reading, changing and applying equations."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import (
    ad_util,
    config,
    source_info_util,
    util,
)
from jax._src import core as _jax_core
from jax._src.interpreters.partial_eval import lower_jaxpr2
from jax._src.lax import lax as _jax_lax
from jax._src.lib.mlir.dialects import hlo
from jax.extend import core
from jax.interpreters import mlir, partial_eval

Jaxpr = Any
"""A `ClosedJaxpr` in JAX 0.10, and a `Jaxpr` that holds its constants after that."""

ShardingTypeError = _jax_core.ShardingTypeError
_WITH_SHARDINGS = {"jit", "shard_map", "sharding_constraint", "device_put"}
_WIDE_TYPES = frozenset(map(np.dtype, ("float64", "int64", "uint64", "complex128")))
_CALLS = {"jit", "remat2", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"}


def abstract_argument(aval: Any) -> jax.ShapeDtypeStruct:
    """The aval as a `ShapeDtypeStruct`. One that is that already keeps its sharding."""
    if isinstance(aval, jax.ShapeDtypeStruct):
        return aval
    with x64_if_needed([aval.dtype]):
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def aval_of_struct(struct: Any) -> Any:
    """The inverse of `abstract_argument`."""
    return (
        _jax_core.shaped_abstractify(struct) if isinstance(struct, jax.ShapeDtypeStruct) else struct
    )


def x64_if_needed(dtypes: Iterable[Any]) -> AbstractContextManager[Any]:
    """Turns on 64-bit mode if these types need it. A step may turn it on for a few lines, and its
    equations don't record that."""
    return nullcontext() if _WIDE_TYPES.isdisjoint(dtypes) else jax.enable_x64(True)


def dtypes_of(avals: Iterable[Any]) -> list[Any]:
    return [aval.dtype for aval in avals if hasattr(aval, "dtype")]


def convert(dtype: Any, weak_type: bool, x: Any) -> jax.Array:
    return _jax_lax._convert_element_type(x, dtype, weak_type)


def typed_as(aval: Any, x: Any) -> Any:
    actual = jax.typeof(x)
    is_same = (actual.dtype, actual.weak_type) == (aval.dtype, aval.weak_type)
    return x if is_same else convert(aval.dtype, aval.weak_type, x)


operand_types = _jax_lax.get_algorithm_compute_types
"""The types in which a product's algorithm computes, given those of its operands and result."""


def is_partitionable(equation: core.JaxprEqn) -> bool:
    """What `jax_threefry_partitionable` was at the line that made it."""
    with equation.ctx.manager:
        return config.threefry_partitionable.value


def unpack_jaxpr(jaxpr: Jaxpr) -> tuple[Any, Sequence[Any]]:
    """The open jaxpr, and the values of its `constvars`."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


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


def inlined(
    equation: core.JaxprEqn, callers: Sequence[core.JaxprEqn], scope: str = ""
) -> core.JaxprEqn:
    """The equation with its callers' scopes, and the nearest line of the user's. `callers` has the
    innermost first."""
    sources = [origin.source_info for origin in (equation, *callers)]
    scopes = source_info_util.NameStack(sum((info.name_stack.stack for info in sources[::-1]), ()))
    users = (info for info in sources if source_info_util.user_frame(info.traceback))
    source = next(users, sources[0])
    scopes = scopes.extend(scope) if scope else scopes
    return equation.replace(source_info=source.replace(name_stack=scopes))


def source_context(origins: Sequence[core.JaxprEqn]) -> AbstractContextManager[Any]:
    """Gives new equations the line and scopes of `origins`: an equation, and then its callers."""
    if not origins:
        return nullcontext()
    source = inlined(origins[0], origins[1:]).source_info
    return source_info_util.user_context(source.traceback, name_stack=source.name_stack)


def bind_with(equation: core.JaxprEqn, inputs: Sequence[Any], changes: dict[str, Any]) -> Any:
    """Applies an equation's primitive with some other parameters."""
    primitive = equation.primitive
    return primitive.bind(*inputs, **primitive.get_bind_params(equation.params | changes))


def retyped(
    equation: core.JaxprEqn, avals: Sequence[Any], changes: dict[str, Any]
) -> core.JaxprEqn:
    """The equation with new avals for its operands and then its outputs. Nothing is checked."""
    variables: list[Any] = list(map(core.Var, avals))
    count, parameters = len(equation.invars), equation.params | changes
    return equation.replace(invars=variables[:count], outvars=variables[count:], params=parameters)


def pruned(equation: core.JaxprEqn, used: list[bool]) -> tuple[core.JaxprEqn, list[int], list[int]]:
    """A scan or a `cond` cut down to the `used` outputs, with the indices of the operands and the
    outputs that it keeps."""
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
        return jax.make_jaxpr(partial(typed, **parameters))(*avals).out_avals[0]

    @wraps(function)
    def typed(*operands: Any, **parameters: Any) -> Any:
        with x64_if_needed(dtypes_of(operands)):
            return function(*operands, **parameters)

    primitive = core.Primitive(function.__name__)
    primitive.def_impl(typed)
    primitive.def_abstract_eval(cache(abstract))
    mlir.register_lowering(primitive, mlir.lower_fun(typed, multiple_results=False))
    return primitive.bind


def trace_in_context(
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

    with equation_context(origin, region, avals):
        return _traced(function, map(typed, avals))


def _traced(function: Callable[..., Any], avals: Iterable[Any]) -> Jaxpr:
    """Traces a function, and expands high-level primitives as JAX does before it lowers a
    program."""
    jaxpr = jax.make_jaxpr(function)(*avals)
    return lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr


@contextmanager
def equation_context(
    origin: core.JaxprEqn | None, region: core.JaxprEqn | None = None, avals: Sequence[Any] = ()
) -> Iterator[None]:
    """Restores the settings and the source line under which `origin` was traced, inside the
    `shard_map` of `region`, and with 64-bit mode if `avals` need it."""
    with ExitStack() as context:
        made = [var.aval for var in origin.outvars] if origin else []
        context.enter_context(x64_if_needed(dtypes_of([*avals, *made])))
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
        yield


def as_function(jaxpr: Jaxpr) -> Callable[..., Any]:
    inner, constants = unpack_jaxpr(jaxpr)
    return partial(_jax_core.eval_jaxpr, inner, constants)


def retraced(jaxpr: Jaxpr, function: Callable[..., Any]) -> Jaxpr:
    """Traces a function with the jaxpr's signature, and keeps the jaxpr's debug names."""
    inner = unpack_jaxpr(jaxpr)[0]
    new = _traced(function, (var.aval for var in inner.invars))
    named = unpack_jaxpr(new)[0].replace(debug_info=inner.debug_info)
    return named if unpack_jaxpr(new)[0] is new else new.replace(jaxpr=named)


def without_sources(jaxpr: Jaxpr) -> Jaxpr:
    """Strips the source lines, so that its equations get their caller's wherever it is inlined."""
    inner, nowhere = unpack_jaxpr(jaxpr)[0], source_info_util.new_source_info()
    new = inner.replace(eqns=[equation.replace(source_info=nowhere) for equation in inner.eqns])
    return new if inner is jaxpr else jaxpr.replace(jaxpr=new)


def zeros(aval: Any) -> jax.Array:
    """Zeros with the aval's sharding, and inside a `shard_map` with its varying axes."""
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return jax.lax.full(aval.shape, 0, aval.dtype)
    return ad_util.zeros_like_aval(aval)


def barrier(values: Sequence[Any]) -> Sequence[Any]:
    """Unlike `lax.optimization_barrier`, it leaves each type as it is inside a `shard_map`."""
    return _barrier.bind(*values)


_barrier = core.Primitive("optimization_barrier")
_barrier.multiple_results = True
_barrier.def_abstract_eval(lambda *avals: avals)
mlir.register_lowering(_barrier, lambda _, *values: hlo.OptimizationBarrierOp(values).results)


def has_effects(equation: core.JaxprEqn) -> bool:
    """Ignores the effect that JAX gives a collective, which may be run again like any operation."""
    return any(not isinstance(effect, _jax_core.NamedAxisEffect) for effect in equation.effects)


def all_equations(equations: Iterable[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """These equations and those inside them, at any depth. A shared body comes only once."""
    waiting, seen = list(equations)[::-1], set[int]()
    while waiting:
        equation = waiting.pop()
        yield equation
        for inner in list(core.jaxprs_in_params(equation.params))[::-1]:
            if id(inner) not in seen:
                seen.add(id(inner))
                waiting += inner.eqns[::-1]


def shard_map_options(region: core.JaxprEqn) -> dict[str, Any]:
    """The keywords of `jax.shard_map`, but for the specs."""
    mesh, axes, check_vma = map(region.params.get, ("mesh", "newly_manual_axes", "check_vma"))
    return {"mesh": mesh, "axis_names": axes, "check_vma": check_vma}


def varying_axes(aval: Any) -> frozenset[str] | None:
    """The mesh axes that a value inside a `shard_map` varies along. None for a partial sum, and for
    anything but an array."""
    if not isinstance(aval, jax.core.ShapedArray) or aval.mat.unreduced or aval.mat.reduced:
        return None
    return aval.mat.varying


def mesh_within(jaxpr: Jaxpr) -> jax.sharding.Mesh | None:
    """The first concrete mesh that any of the jaxpr's equations names."""
    for equation in all_equations(unpack_jaxpr(jaxpr)[0].eqns):
        parameters = equation.params.values() if equation.primitive.name in _WITH_SHARDINGS else ()
        for parameter in parameters:
            for thing in parameter if isinstance(parameter, tuple) else (parameter,):
                mesh = getattr(thing, "mesh", thing)
                if isinstance(mesh, jax.sharding.Mesh) and not mesh.empty:
                    return mesh
    return None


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


def name_stack(equation: core.JaxprEqn) -> str:
    return str(equation.source_info.name_stack)


def scopes_of(equation: core.JaxprEqn) -> list[str]:
    """The very objects that `jax.named_scope` was given, among the names of transformations."""
    return [scope.name for scope in equation.source_info.name_stack.stack]


def argument_names(jaxpr: Jaxpr) -> Sequence[str]:
    """A name for each leaf of the arguments, such as `state.params['w']`."""
    inner = unpack_jaxpr(jaxpr)[0]
    return inner.debug_info.safe_arg_names(len(inner.invars))


def shape_text(aval: Any) -> str:
    if not hasattr(aval, "dtype"):
        return ""
    return jax.core.ShapedArray(aval.shape, aval.dtype).str_short(short_dtypes=True)


def frames_of(equation: core.JaxprEqn) -> Iterator[tuple[str, int]]:
    """The files and lines outside JAX that led to it, innermost first."""
    for frame in source_info_util.user_frames(equation.source_info.traceback):
        yield frame.file_name, frame.start_line
