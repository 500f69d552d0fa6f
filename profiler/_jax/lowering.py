"""How `jax.jit` traces a function and lowers it."""

import math
import os
import re
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import (
    config,
    pjit,
    sharding_impls,
    util,
)
from jax._src import core as _jax_core
from jax._src.interpreters import ad, mlir, partial_eval
from jaxlib.mlir import ir, passmanager

from .jaxpr import Jaxpr, dtypes_of, unpack_jaxpr, x64_if_needed

_Function = TypeVar("_Function", bound=Callable[..., Any])

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_SHARDED_AXIS, _AXIS_NAME = re.compile(r"\{([^}]*)\}"), re.compile(r'"([^"]*)"')


class Lowering:
    """A program that `jax.jit` is about to lower, with all that it has resolved for the call."""

    def __init__(
        self, lower: Callable[..., Any], arguments: Sequence[Any], parameters: dict[str, Any]
    ) -> None:
        self._lower, self._arguments, self._parameters = lower, arguments, parameters
        self.jaxpr: Jaxpr = parameters["jaxpr"]
        self.name: str = parameters["name"]
        self.donated: tuple[bool, ...] = tuple(parameters["donated_invars"])
        self.context_mesh = parameters["ctx_mesh"]
        self.options = dict(parameters["compiler_options_kvs"])
        self._resolved = pjit._resolve_in_shardings(arguments, parameters["in_shardings"])
        self.shardings = [
            None if isinstance(sharding, sharding_impls.UnspecifiedValue) else sharding
            for sharding in (*self._resolved, *parameters["out_shardings"])
        ]
        """The shardings of the arguments and then the results. None leaves the choice to XLA."""
        self.absent = frozenset(
            number
            for number, argument in enumerate(arguments)
            if getattr(argument.format, "layout", None) is None
        )
        """The arguments that lie on no device, such as NumPy arrays and mere shapes."""
        self.in_numpy = frozenset(n for n in self.absent if arguments[n].is_np_array)

    @property
    def is_for_elsewhere(self) -> bool:
        """Whether it is exported, or lowered for devices that this process doesn't have."""
        parameters = self._parameters
        if parameters["lowering_platforms"] or parameters["lowering_parameters"].for_export:
            return True
        meshes = (self.context_mesh, *(getattr(x, "mesh", None) for x in self.shardings))
        return any(isinstance(x, jax.sharding.AbstractMesh) and not x.empty for x in meshes)

    def with_separate_executables(self) -> "Lowering":
        """The same program, whose executables no plain call of `jax.jit` gets."""
        parameters = self._parameters | {"jaxpr": _copy(self.jaxpr)}
        return Lowering(self._lower, self._arguments, parameters)

    def memo(self, *key: Hashable) -> dict[Any, Any]:
        """A dict for this key and this program, which lives as long as JAX's caches keep the
        jaxpr."""
        shardings: Any = self._resolved
        parameters = self._parameters
        layouts = pjit._resolve_in_layouts(
            self._arguments, parameters["in_layouts"], shardings, self.jaxpr.in_avals
        )
        # Once one argument is committed to a device, it doesn't matter which others are.
        given = set(self.shardings[: len(shardings)]) - {None}
        if len(given) == 1 and isinstance(next(iter(given)), sharding_impls.SingleDeviceSharding):
            shardings = tuple(given)
        rest = {name: value for name, value in parameters.items() if name != "jaxpr"}
        return _memo(self.jaxpr, key, tuple(shardings), tuple(layouts), *sorted(rest.items()))

    def lower(
        self,
        jaxpr: Jaxpr,
        options: dict[str, Any],
        unread: Container[int] = (),
        empty: Container[int] = (),
    ) -> Any:
        """Lowers that jaxpr in the program's place. The computation caches its executable.

        Args:
            unread: Arguments that the executable mustn't be given.
            empty: Results in whose place the jaxpr has an empty array.
        """

        def changed(name: str, numbers: Container[int], new: Any) -> dict[str, Any]:
            old = enumerate(self._parameters[name])
            return {name: tuple(new if number in numbers else item for number, item in old)}

        changes = {"jaxpr": jaxpr, "compiler_options_kvs": tuple(options.items())}
        if unread or empty:
            changes |= changed("donated_invars", unread, False) | {"keep_unused": False}
            changes |= changed("out_shardings", empty, sharding_impls.UNSPECIFIED)
            changes |= changed("out_layouts", empty, None)
        return self._lower(self._arguments, **self._parameters | changes)


@util.weakref_lru_cache
def _memo(jaxpr: Jaxpr, *key: Hashable) -> dict[Any, Any]:
    return {}


@util.weakref_lru_cache
def _copy(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr.replace()


function_name = util.fun_name
"""The name that `jax.jit` gives a function's program."""


def cached_by_jaxpr(function: _Function) -> _Function:
    """Caches a function whose first argument is a jaxpr, for as long as that jaxpr lives."""
    cached: Any = util.weakref_lru_cache(function)
    return cached


def computation_of(lowered: jax.stages.Lowered) -> Any:
    """The computation inside a `Lowered`, of the kind that `Lowering.lower` returns."""
    return lowered._lowering


def module_of(computation: Any) -> bytes:
    """The computation's StableHLO bytecode, with the source lines."""
    return mlir.module_to_bytecode(computation.stablehlo())


def calls_python(computation: Any) -> bool:
    """Whether the computation has a host callback, from any primitive."""
    return bool(computation.compile_args["host_callbacks"])


def can_take_module(computation: Any, other: Any) -> bool:
    """Whether `computation` would call the other's module with the same arguments as the other."""
    ours, theirs = computation.compile_args, other.compile_args
    is_plain = not (calls_python(computation) or computation.const_args or other.const_args)
    return is_plain and ours["kept_var_idx"] == theirs["kept_var_idx"]


def replace_module(computation: Any, module: bytes) -> None:
    """Swaps the computation's StableHLO. It must not have been compiled yet."""
    computation._hlo = ir.Module.parse(module, mlir.make_ir_context())


def launcher_for(computation: Any) -> Any:
    """Compiles it. The result takes the leaves of all arguments, and gives those of the results."""
    return computation.compile().unsafe_call


def zero_arguments(computation: Any) -> list[Any]:
    """Zeros for each argument that the computation reads, and None for the others."""
    executable = computation.compile()
    read = iter(zip(executable.in_avals, executable._in_shardings, strict=True))
    arguments = []
    for number in range(len(executable._all_args_info.in_avals)):
        aval, sharding = next(read) if number in executable._kept_var_idx else (None, None)
        if aval is None or aval.dtype == jax.dtypes.float0:
            arguments.append(aval and np.zeros(aval.shape, aval.dtype))
        else:
            with x64_if_needed([aval.dtype]):
                arguments.append(jax.numpy.zeros(aval.shape, aval.dtype, device=sharding))
    return arguments


def argument_sizes(computation: Any) -> list[int]:
    """Each argument's bytes on one device, or 0 if the computation doesn't read it."""
    executable = computation.compile()
    sizes = [0] * len(executable._all_args_info.in_avals)
    read = sorted(executable._kept_var_idx), executable.in_avals, executable._in_shardings
    for number, aval, sharding in zip(*read, strict=True):
        sizes[number] = math.prod(sharding.shard_shape(aval.shape)) * aval.dtype.itemsize
    return sizes


def is_jax_internal(jaxpr: Jaxpr) -> bool:
    """Whether it is traced from one of JAX's functions, as an eager operation is."""
    source = unpack_jaxpr(jaxpr)[0].debug_info.func_src_info
    # `jax.pmap` gives the user's function to `jit` inside one of its own.
    return _JAX_FOLDER in source and "pmap.py" not in source


def donations_of(traced: jax.stages.Traced) -> tuple[bool, ...]:
    """Whether each argument of the traced jaxpr is donated."""
    return tuple(traced._params["donated_invars"])


def propagate_shardings(
    jitted: Any, arguments: Sequence[Any]
) -> tuple[list[Any], list[list[tuple[str, ...]]]]:
    """Runs Shardy's propagation, without compiling. Returns each result's aval, and the mesh axes
    along each of its dimensions."""
    with config.use_shardy_partitioner(True):
        with x64_if_needed(dtypes_of(arguments)):
            traced = jitted.trace(*arguments)
        module = traced.lower().compiler_ir()
    with module.context:
        copy = module.operation.clone()
        passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(copy)
        main: Any = ir.SymbolTable(copy)["main"].attributes
        # Tokens come first.
        avals = list(traced.jaxpr.out_avals)
        results = list(main["res_attrs"])[-len(avals) :] if avals else []
        texts = [str(attrs["sdy.sharding"]) if "sdy.sharding" in attrs else "" for attrs in results]
    along = (_SHARDED_AXIS.findall(text.rpartition("[")[2].partition("]")[0]) for text in texts)
    return avals, [[tuple(_AXIS_NAME.findall(axis)) for axis in axes] for axes in along]


def is_tracing() -> bool:
    return not _jax_core.trace_ctx.is_top_level()


def is_under_eager_grad() -> bool:
    """Whether a backward pass is being prepared, and no `jit` or loop around it is being traced."""
    trace, kinds = _jax_core.trace_ctx.trace, set()
    while trace:
        kinds.add(type(trace))
        trace = getattr(trace, "parent_trace", None)
    return ad.LinearizeTrace in kinds and partial_eval.DynamicJaxprTrace not in kinds
