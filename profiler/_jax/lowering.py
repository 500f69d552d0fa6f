"""How `jax.jit` traces a function and lowers it."""

import re
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
from jax._src import (
    api_util,
    config,
    debugging,
    pjit,
    sharding_impls,
    util,
)
from jax._src import core as _jax_core
from jax.extend import core
from jaxlib.mlir import ir, passmanager

from .jaxpr import Jaxpr, allowing_types, opened, types_of

_SHARDED_AXIS, _AXIS_NAME = re.compile(r"\{([^}]*)\}"), re.compile(r'"([^"]*)"')


_NAME_AT = 7  # among the arguments of `_pjit_lower`


class Lowering:
    """A program that `jax.jit` is about to lower, with all that it has resolved for the call."""

    def __init__(
        self, lower: Callable[..., Any], jaxpr: Jaxpr, /, *args: Any, **kwargs: Any
    ) -> None:
        self._lower, self.jaxpr = lower, jaxpr
        *self._args, options = args
        self._kwargs, self.options = kwargs, dict(options)
        in_shardings, out_shardings, _, _, self.donated, self.context_mesh, *_ = args
        self.shardings = [
            None if isinstance(sharding, sharding_impls.UnspecifiedValue) else sharding
            for sharding in (*in_shardings, *out_shardings)
        ]
        """Of the arguments and then the results. None is left to XLA."""

    def lower(self, jaxpr: Jaxpr, options: dict[str, Any]) -> Any:
        """That jaxpr in the program's place. What this returns compiles only once."""
        return self._lower(jaxpr, *self._args, tuple(options.items()), **self._kwargs)


class LoweringHook:
    """While `request` is set, `rewrite` lowers the programs whose name is the request's."""

    def __init__(self, rewrite: Callable[[Any, Lowering], Any]) -> None:
        self.request: ContextVar[Any] = ContextVar("request", default=None)
        original = pjit._pjit_lower

        # A call with effects comes here each time, and `jax.clear_caches` empties this.
        @util.weakref_lru_cache
        def rewritten(jaxpr: Jaxpr, request: Any, *args: Any, **kwargs: Any) -> Any:
            token = self.request.set(None)
            try:
                return rewrite(request, Lowering(original, jaxpr, *args, **kwargs))
            finally:
                self.request.reset(token)

        def lower(*args: Any, **kwargs: Any) -> Any:
            request = self.request.get()
            # JAX has jitted functions of its own, as for sharding an argument.
            if request is None or args[_NAME_AT] != request.name:
                return original(*args, **kwargs)
            return rewritten(args[0], request, *args[1:], **kwargs)

        pjit._pjit_lower = lower  # type: ignore[assignment]


function_name = util.fun_name
"""As `jax.jit` names its program."""

debug_effect = debugging.debug_effect


def computation_of(lowered: jax.stages.Lowered) -> Any:
    """What `Lowering.lower` returned."""
    return lowered._lowering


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


def traced_jaxpr(traced: jax.stages.Traced) -> Jaxpr:
    return traced.jaxpr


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


def closed_over(traced: jax.stages.Traced) -> list[Any]:
    """Enclosing tracers are hoisted out of the jaxpr's own constants."""
    return [*opened(traced.jaxpr)[1], *getattr(traced, "_consts", ())]


def is_tracing() -> bool:
    return not _jax_core.trace_ctx.is_top_level()
