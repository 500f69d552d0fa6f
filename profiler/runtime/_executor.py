"""Runs a layout: launches its stages and copies, and tells the pool where each block goes."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, repeat
from typing import Any

import jax
import numpy as np

from .. import _jax
from .._ir import Action, Copy, Move, Stage, Value, tensors_of
from ..plan._planner import Layout
from ..pool._arena import Arena, as_ranges, padded
from ..pool._library import native
from ..record._steps import StepFacts, StepLabeller, StepPrograms
from ._arguments import Arguments
from ._compiler import Compiler, Executable
from ._traffic import Traffic

_RESULTS, _WORKING, _ANYWHERE = range(3)


@dataclass(slots=True)
class _Instruction:
    executable: Executable | None
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]
    copy: Copy | None = None
    rows: slice = field(init=False)
    """Of the table of blocks: one for each write, then one for the temporaries."""
    expected: list[tuple[Arena, Any]] = field(init=False)
    growth: int = 0
    """What it leaves live on a device, less what dies with it."""
    dying: list[Value] = field(default_factory=list)


class Executor:
    def __init__(
        self, layout: Layout, replayed: Sequence[Stage], compiler: Compiler, donated: Sequence[int]
    ) -> None:
        self._graph, self._placement, self._device = layout.graph, layout.placement, compiler.device
        graph, self._devices = layout.graph, compiler.devices
        put = self._devices.put
        self._constants = {v: put(array, graph.form(v)) for v, array in graph.constants.items()}
        # No value has a negative number, so the start of a part goes by its complement.
        starts = {graph.parts[value].start for value in graph.local_parts}
        self._constants |= {~at: put(np.array(at, np.uint32), compiler.start) for at in starts}
        self._blanks = {
            value: compiler.blank(graph.form(value))
            for value in graph.given.intersection(graph.returned).difference(graph.arguments)
        }
        self._layout, self._compiler, self._donated = layout, compiler, donated
        self._has_copies = bool(graph.state_below) or any(
            isinstance(a, Copy) and a.value not in graph.local_parts for a in layout.schedule
        )
        passing = [value for value in layout.offloaded if value not in self._graph.stored]
        offsets = [0, *accumulate(padded(self._graph.sizes[value]) for value in passing)]
        self._lower_offsets = dict(zip(passing, offsets, strict=False))
        self._lower_bytes = offsets[-1]
        self._knows_request_order = False

        stages = [action for action in layout.schedule if isinstance(action, Stage)]
        plain = compiler.stages(self._graph, stages, tuned=layout.tuned)
        replays = compiler.replays(self._graph, replayed, tuned=layout.tuned)
        compiled: dict[Action, Executable] = dict(
            zip([*stages, *replayed], [*plain, *replays], strict=True)
        )
        self._instructions: list[_Instruction] = []
        blocks: list[tuple[int, int, int]] = []
        for position, action in enumerate(layout.schedule):
            if isinstance(action, Copy):
                instruction = self._copying(action)
            else:
                instruction = _Instruction(compiled[action], action.reads, action.writes)
            first_row = len(blocks)
            if instruction.executable:
                sizes: dict[Value | None, int] = {v: graph.new_bytes[v] for v in instruction.writes}
                sizes[None] = instruction.executable.temporary_bytes
                blocks += [(*self._locate(position, key), size) for key, size in sizes.items()]
            instruction.rows = slice(first_row, len(blocks))
            self._instructions.append(instruction)
        for tensor in tensors_of(self._graph, layout.schedule):
            self._instructions[tensor.first].growth += graph.new_bytes[tensor.value]
            if tensor.last < len(layout.schedule):
                self._instructions[tensor.last].dying.append(tensor.value)
                self._instructions[tensor.last].growth -= graph.new_bytes[tensor.value]

        self._blocks = np.array(blocks, np.int64).reshape(-1, 3)
        self._addresses = {a: np.zeros((len(blocks), 2), np.int64) for a in self._devices.arenas}
        for instruction in self._instructions:
            instruction.expected = [
                (arena, as_ranges(own[instruction.rows])) for arena, own in self._addresses.items()
            ]

    def _copying(self, copy: Copy) -> _Instruction:
        graph, compiler, value = self._graph, self._compiler, copy.value
        if value not in graph.local_parts:
            blank = compiler.blank(graph.form(value)) if copy.move is Move.PREFETCH else None
            return _Instruction(blank, (), copy.writes, copy)
        array, axis, start = graph.parts[value]
        form = graph.form(array), graph.form(value), axis
        if copy.move is Move.PREFETCH:
            return _Instruction(compiler.part_reader(*form), (array, ~start), (value,))
        if copy.move is Move.OFFLOAD:
            return _Instruction(compiler.part_writer(*form), (array, ~start, value), (array,))
        return _Instruction(None, (), ())

    def programs(self, labeller: StepLabeller, facts: StepFacts) -> StepPrograms:
        executables = [i.executable.call if i.executable else None for i in self._instructions]
        lower = self._lower_offsets, self._lower_bytes
        return labeller.staged(
            facts, self._layout, executables, *lower, self._device.platform == "gpu"
        )

    def __call__(self, arguments: Arguments, sites: Sequence[int]) -> list[Any]:
        """While a recording is open, there is a site for each action, or 0 to pass it over."""
        # A failure halfway would come after some of the state has been overwritten.
        arguments.check_alive_and_distinct(self._donated)
        env = self._constants | dict(enumerate(arguments.leaves))
        traffic = Traffic(self._graph, self._devices.local) if self._has_copies else None
        try:
            self._take_in(arguments, env, traffic)
            self._lease_addresses()
            self._run(env, traffic, sites)
            self._knows_request_order = True
            env |= traffic.results() if traffic else {}
            results = [env[value] for value in self._graph.returned]
            self._close(env, traffic, failed=False)
        except BaseException as error:
            self._close(env, traffic, failed=True)
            # Whoever keeps the exception would keep the failed stage's inputs with it.
            traceback.clear_frames(error.__traceback__)
            results = []
            raise
        return results

    def _take_in(
        self, arguments: Arguments, env: dict[Value, Any], traffic: Traffic | None
    ) -> None:
        if traffic:
            traffic.reserve(self._lower_offsets, self._lower_bytes, arguments.leaves)
            if traffic.move_state_down():
                self._devices.trim()
        for value in arguments.absent + arguments.astray:
            if value not in self._graph.streamed:
                env[value] = self._devices.put(env[value], self._graph.form(value))
        env |= {value: blank.launch()[0] for value, blank in self._blanks.items()}
        arguments.delete_host_arrays(self._donated)
        self._compiler.wait_for_pending_work(env[value] for value in self._graph.given)

    def _close(self, env: dict[Value, Any], traffic: Traffic | None, *, failed: bool) -> None:
        """It may be interrupted itself, and is then called again."""
        native.shoehorn_advance(0)
        if traffic:
            traffic.close(failed=failed)
        env.clear()
        for arena in self._devices.arenas:
            arena.end_leases()

    def _run(self, env: dict[Value, Any], traffic: Traffic | None, sites: Sequence[int]) -> None:
        devices, read = self._devices, env.__getitem__
        on_cpu, frees_late = self._device.platform == "cpu", devices.frees_late
        for instruction, site in zip(self._instructions, sites or repeat(0), strict=False):
            before = devices.live_bytes() if frees_late else 0
            if instruction.executable:
                for arena, blocks in instruction.expected:
                    arena.expect(blocks, site)
                call = instruction.executable.launch
                env.update(
                    zip(instruction.writes, call(*map(read, instruction.reads)), strict=True)
                )
                if on_cpu:
                    # Neither a copy nor the next stage's blocks may overtake it.
                    jax.block_until_ready([env[value] for value in instruction.writes[-1:]])
                if not self._knows_request_order:
                    self._learn_request_order(instruction, env)
            elif site:
                native.shoehorn_advance(site)
            if traffic and instruction.copy:
                traffic.perform(instruction.copy, env[instruction.copy.value])
            for value in instruction.dying:
                del env[value]
            if frees_late:
                devices.settle(before, instruction.growth)

    def _locate(self, position: int, value: Value | None) -> tuple[int, int]:
        offset = self._placement.offsets.get((position, value))
        if offset is None:
            return _ANYWHERE, 0
        border = self._placement.results_bytes
        return (_RESULTS, offset) if offset < border else (_WORKING, offset - border)

    def _lease_addresses(self) -> None:
        """Working memory comes from the top, where arrays made between steps don't reach it."""
        leases, offsets, sizes = self._blocks.T
        # Devices that share an arena have their copies of a block side by side.
        sharers = self._devices.sharers
        for arena, addresses in self._addresses.items():
            starts = np.zeros(3, np.int64)
            if size := self._placement.results_bytes:
                starts[_RESULTS] = arena.lease(sharers * size, from_top=False)
            if size := self._placement.working_bytes:
                starts[_WORKING] = arena.lease(sharers * size, from_top=True)
            addresses[:, 0], addresses[:, 1] = starts[leases] + sharers * offsets, sizes
            if self._devices.count > 1:
                arena.share_expectations(sharers)

    def _learn_request_order(self, instruction: _Instruction, env: dict[Value, Any]) -> None:
        """The pool tells blocks of one size apart only by the order in which XLA asks for them."""
        granted = instruction.expected[0][0].granted()
        asked = {address: turn for turn, (address, _) in enumerate(granted)}
        turns = [
            max(asked.pop(address, -1) for address in _jax.addresses_of(env[value]))
            if self._graph.new_bytes[value]
            else -1
            for value in instruction.writes
        ]
        turns.append(max(asked.values(), default=-1))
        self._blocks[instruction.rows] = self._blocks[instruction.rows][np.argsort(turns)]
