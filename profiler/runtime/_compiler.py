"""Turns stages into executables. Stages that do the same to other values share one."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from .. import _jax
from .._ir import LIBRARY_CALLS, Graph, Stage, evaluate_on_mesh
from .._passes import ops_to_compile
from ..plan._identity import Identities
from ..pool._arena import ceiling
from ..pool._library import UNLIMITED
from ._devices import Devices

# A recomputed bfloat16 value must round as the first one did, wherever the stages are cut.
_STAGE_OPTIONS = {"xla_allow_excess_precision": False}
# A command buffer is rebuilt whenever an address changes, which in a shared stage is every call.
_LAUNCHED = {"xla_gpu_enable_command_buffer": ""}
# XLA leaves convolutions out of its graphs, so the runs of kernels between them are short.
_REPLAYED = {"xla_gpu_graph_min_graph_size": 3}
# The default order keeps cores busy with independent work, and takes twice the memory for it.
_CPU_STAGE_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# The autotuner pads each of its buffers with 16 MiB of guards. They can be thin, but must stay:
# without them, a launch that is refused one block never frees those that it already got.
_THIN_GUARDS = {"xla_gpu_redzone_padding_bytes": 32 << 10}
_UNTUNED = {"xla_gpu_autotune_level": 0}
# cuBLAS takes 32 MiB for any product, and XLA would keep that pick even for an untuned stage.
_FOR_SMALL_PIECES = {
    "xla_gpu_cublas_fallback": False,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
}
# Only the first process compiles the stages that the planner tries out.
_AMONG_PROCESSES = {"xla_gpu_shard_autotuning": False}
_NOTHING = jax.core.ShapedArray((0,), bool)


@dataclass(frozen=True, eq=False)
class Executable:
    call: jax.stages.Compiled
    argument_bytes: int
    output_bytes: int
    """Without those that take a donated argument's memory."""
    temporary_bytes: int
    lacked_room: bool = False
    """Whether its algorithms were to be tried out, and couldn't be."""

    @cached_property
    def launch(self) -> Callable[..., Any]:
        return _jax.direct_call(self.call)

    @property
    def working_bytes(self) -> int:
        """What a call takes beside its arguments."""
        return self.output_bytes + self.temporary_bytes


class Compiler:
    def __init__(self, devices: Devices) -> None:
        self.devices, self.device = devices, devices.first
        self.most_live_bytes = UNLIMITED
        """Tuning on a GPU takes memory. It is refused what would bring the pool above this."""
        self.is_cramped = False
        """Whether that leaves too little for the autotuner's usual guards."""
        self.has_small_room = False
        """Whether the step has so little beside its arguments that every library's bytes count."""
        self._on_gpu = self.device.platform == "gpu"
        self._executables: dict[Hashable, Executable] = {}
        self.identities = Identities()
        self.start = jax.ShapeDtypeStruct((), "uint32", sharding=devices.everywhere)
        """Of a part."""

    def whole(
        self, jaxpr: _jax.Jaxpr, donated: Sequence[int], largest: int, shardings: Sequence[Any] = ()
    ) -> Executable:
        """Just what `jax.jit` would compile, if there is room to tune it.

        `largest` is what its largest library call seems to read and write. On a mesh, the first
        call gives the shardings of the arguments that have one.
        """
        if jaxpr not in self._executables:
            avals = [var.aval for var in _jax.opened(jaxpr)[0].invars]
            for number, sharding in enumerate(shardings):
                avals[number] = _jax.abstract_argument(avals[number]).update(sharding=sharding)
            lowered = self._lower(_jax.as_function(jaxpr), avals, None, donated)
            most, made = self.most_live_bytes, None
            # XLA would tune all the other operations before it gave up.
            if self._on_gpu and largest > most:
                made = self._compile(lowered, _UNTUNED)
            if not made or made.argument_bytes + made.working_bytes <= most:
                made = self._compile(lowered, {})
            self._executables[jaxpr] = made
        return self._executables[jaxpr]

    def blank(self, aval: Any) -> Executable:
        """Makes an array for a copy to fill."""
        return self._plain(aval, lambda: (jax.lax.empty(aval.shape, aval.dtype),), [], aval, [])

    def part_reader(self, array: Any, part: Any, axis: int) -> Executable:
        """Of an array and a start."""

        def read(whole: jax.Array, start: jax.Array) -> tuple[jax.Array]:
            return (jax.lax.dynamic_slice_in_dim(whole, start, part.shape[axis], axis),)

        return self._plain(("read", array, part, axis), read, [array, self.start], part, [])

    def part_writer(self, array: Any, part: Any, axis: int) -> Executable:
        """Of an array, a start and a part. It works in place."""

        def write(whole: jax.Array, start: jax.Array, rows: jax.Array) -> tuple[jax.Array]:
            return (written(axis, whole, start, rows),)

        return self._plain(
            ("write", array, part, axis), write, [array, self.start, part], array, [0]
        )

    def wait_for_pending_work(self, arguments: Iterable[jax.Array]) -> None:
        """On the CPU, XLA moves a call that would have to wait to another thread, which frees the
        call's working memory only some time after its results are ready."""
        if not self._on_gpu:
            # The call itself says what to do about a deleted argument.
            alive = [array for array in arguments if not array.is_deleted()]
            last = () if self.devices.mesh else self.blank(_NOTHING).call()
            jax.block_until_ready([*last, *alive])

    def stages(
        self, graph: Graph, stages: Sequence[Stage], *, tuned: bool, replayed: bool = False
    ) -> list[Executable]:
        options = self._options(graph, tuned=tuned, replayed=replayed)
        keys = [(self.identities.of(graph, s), tuned and self._on_gpu, replayed) for s in stages]
        new = {key: s for key, s in zip(keys, stages, strict=True) if key not in self._executables}

        lower = partial(self._lower_stage, graph)
        # Algorithms that were timed beside other work would be picked badly. XLA remembers its
        # picks, so the stages that these nodes later join can be compiled side by side.
        for key, stage in list(new.items()):
            if tuned and self._on_gpu and _is_one_library_call(stage):
                self._executables[key] = self._compile(lower(new.pop(key)), options)

        # Tuners that take room from each other can leak blocks, so a stage that needs one waits.
        most = 0 if tuned and self._has_small_pieces(graph) else UNLIMITED
        pending: dict[Hashable, tuple[jax.stages.Lowered, Future[Executable]]] = {}
        with _threads() as threads:
            for key, stage in new.items():
                # JAX's settings belong to the calling thread, so tracing stays on it.
                lowered = lower(stage)
                pending[key] = lowered, threads.submit(self._try, lowered, options, most)
        for same, (lowered, future) in pending.items():
            failed = future.exception()
            self._executables[same] = self._compile(lowered, options) if failed else future.result()
        return [self._executables[key] for key in keys]

    def replays(self, graph: Graph, stages: Sequence[Stage], *, tuned: bool) -> list[Executable]:
        """Each stage gets an executable of its own, whose graphs keep that stage's addresses."""
        device, shared = self.device, self.stages(graph, stages, tuned=tuned, replayed=True)
        first = {made: number for number, made in reversed(list(enumerate(shared)))}
        repeated = {made for number, made in enumerate(shared) if number > first[made]}
        saved = {made: serialize(made.call) for made in repeated}

        def own(number: int, made: Executable) -> Executable:
            if number == first[made]:
                return made
            code, in_tree, out_tree = saved[made]
            loaded = deserialize_and_load(code, in_tree, out_tree, device.client, [device])
            return replace(made, call=loaded)

        with _threads() as threads:
            return list(threads.map(own, range(len(shared)), shared))

    def tune_within(self, graph: Graph, node: Stage, live_bytes: int) -> Executable | None:
        """Compiles a node with the fastest algorithm that runs within that many live bytes."""
        if (key := (self.identities.of(graph, node), True, False)) not in self._executables:
            options = self._options(graph, tuned=True) | _THIN_GUARDS
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self._executables[key] = self._try(
                    self._lower_stage(graph, node), options, live_bytes
                )
        return self._executables.get(key)

    def _plain(
        self,
        key: Hashable,
        function: Callable[..., Any],
        avals: list[Any],
        output: Any,
        donated: list[int],
    ) -> Executable:
        if key not in self._executables:
            lowered = self._lower(function, avals, [output], donated)
            self._executables[key] = self._compile(lowered, self._options(None, tuned=False))
        return self._executables[key]

    def _lower_stage(self, graph: Graph, stage: Stage) -> jax.stages.Lowered:
        avals, outputs = (list(map(graph.form, values)) for values in (stage.reads, stage.writes))
        return self._lower(_function(graph, stage), avals, outputs, range(stage.donations))

    def _has_small_pieces(self, graph: Graph) -> bool:
        return self.has_small_room and graph.is_split

    def _options(
        self, graph: Graph | None, *, tuned: bool, replayed: bool = False
    ) -> dict[str, Any]:
        if not self._on_gpu:
            return _STAGE_OPTIONS | _CPU_STAGE_OPTIONS
        options = _STAGE_OPTIONS | (_REPLAYED if replayed else _LAUNCHED)
        if self.devices.peers:
            options |= _AMONG_PROCESSES
        if not tuned:
            return options | _UNTUNED
        return options | _FOR_SMALL_PIECES if graph and self._has_small_pieces(graph) else options

    def _lower(
        self,
        function: Callable[..., Any],
        avals: Sequence[Any],
        outputs: Sequence[Any] | None,
        donated: Sequence[int],
    ) -> jax.stages.Lowered:
        """Without `outputs` it is the whole step, whose results XLA shards as it likes."""
        options: dict[str, Any] = {"keep_unused": outputs is not None}
        if self.devices.mesh:
            if outputs is not None:
                options["out_shardings"] = tuple(form.sharding for form in outputs)
        # Results on the default device stay uncommitted, as those of `jax.jit` do.
        elif self.device != _jax.default_device():
            sharding = _jax.sharding_on(self.device)
            options |= {"in_shardings": sharding, "out_shardings": sharding}
        jitted = jax.jit(function, donate_argnums=tuple(donated), **options)
        with _jax.allowing_types(_jax.types_of([*avals, *(outputs or ())])):
            traced = jitted.trace(*map(_jax.abstract_argument, avals))
        return traced.lower()

    def _compile(self, lowered: jax.stages.Lowered, options: dict[str, Any]) -> Executable:
        """Leaves the algorithms to XLA's heuristics if there is no room to try them out."""
        try:
            return self._try(lowered, options)
        except jax.errors.JaxRuntimeError:
            if not self._on_gpu:
                raise
        return replace(self._try(lowered, options | _UNTUNED), lacked_room=True)

    def _try(
        self, lowered: jax.stages.Lowered, options: dict[str, Any], live_bytes: int = UNLIMITED
    ) -> Executable:
        if self._on_gpu and self.is_cramped:
            options = _THIN_GUARDS | options
        most = min(live_bytes, self.most_live_bytes) if self._on_gpu else UNLIMITED
        with ceiling(most), _jax.caching_quick_compilations():
            compiled = lowered.compile(options or None)
        memory: Any = compiled.memory_analysis()
        return Executable(
            compiled,
            memory.argument_size_in_bytes,
            memory.output_size_in_bytes - memory.alias_size_in_bytes,
            memory.temp_size_in_bytes,
        )


def written(axis: int, whole: jax.Array, start: Any, rows: jax.Array) -> jax.Array:
    """It is as weakly typed as the rows."""
    updated = jax.lax.dynamic_update_slice_in_dim(whole, rows, start, axis)
    return _jax.convert(rows.dtype, jax.typeof(rows).weak_type, updated)


def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)), "shoehorn-compile")


def _is_one_library_call(stage: Stage) -> bool:
    return [op for op in stage.ops if op.name in LIBRARY_CALLS] == [stage.main]


def _function(graph: Graph, stage: Stage) -> Callable[..., tuple[Any, ...]]:
    def shoehorn_stage(*inputs: Any) -> tuple[Any, ...]:
        env = dict(zip(stage.reads, inputs, strict=True))
        env = evaluate_on_mesh(graph, ops_to_compile(stage), env, numbered=True)
        return tuple(env[value] for value in stage.writes)

    return shoehorn_stage
