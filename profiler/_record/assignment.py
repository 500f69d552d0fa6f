"""Reads an executable's buffer assignment: the blocks that it asks for, and the buffers in each."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, get_args

from .. import _jax
from .._ir import FATE_SCOPE, TRANSFER, Fate
from .._report import COPIED_IN, Buffer, Label, Program, Request, Role, Stack, plain_scope, role_of
from .gpu_executable import module_and_assignment
from .hlo import Index, Module, result_number
from .protos import parse, shape_text
from .sources import Place, stack_of, without_ours
from .state import pair_state

_TABLE = Label("XLA's table of results", role="workspace")

_FATE = re.compile(rf"\b(?:{FATE_SCOPE}({'|'.join(get_args(Fate))})|rematted_computation)\b")


def describe(launcher: _jax.Launcher) -> Program:
    try:
        return _Reader(_jax.executable_of(launcher)).program()
    # XLA's formats are its own to change, and the user's program must run all the same.
    except Exception as error:
        reason = f"a function that couldn't be opened ({type(error).__name__}: {error})"
        return Program("", Label(reason[:200]))


class _Reader:
    def __init__(self, executable: Any) -> None:
        if assignment := executable.get_compiled_memory_stats().serialized_buffer_assignment_proto:
            proto = parse("Module", executable.hlo_modules()[0].as_serialized_hlo_module_proto())
            self._assignment = parse("Assignment", assignment)
        else:
            proto, self._assignment = module_and_assignment(executable.serialize())
        if not self._assignment.allocations:
            raise ValueError("it has no buffer assignment")
        self._module, self._devices = Module(proto), len(executable.local_devices())
        self._compiled_under = [p[2] for p in without_ours(_jax.places(executable.traceback))]
        self._stacks: dict[int, Stack] = {}
        self._definitions = {
            buffer.id: (buffer.location.instruction, tuple(buffer.location.index))
            for buffer in self._assignment.buffers
        }

    def program(self) -> Program:
        module = self._module
        names = [parameter.metadata.name.replace("\\", "") for parameter in module.parameters]
        pairs = pair_state(module)
        paired = set(pairs.values())
        arguments = []
        for number, parameter in enumerate(module.parameters):
            role: Role = "input" if module.takes_gradient else "other"
            if number in paired:
                role = "state"
            shape = shape_text(parameter.shape)
            arguments.append(Label("argument", shape, role=role, name=names[number]))
        state = {result: names[argument] for result, argument in pairs.items()}
        requests = []
        for allocation in self._assignment.allocations:
            exists_already = allocation.is_parameter or allocation.is_constant
            is_outside_pool = allocation.is_thread_local or allocation.memory_space
            if allocation.size and not exists_already and not is_outside_pool:
                requests.append(self._request(allocation, state))
        # JAX's own small functions have no line of the user's, and their arguments no names.
        if not (pairs or any(self._stacks.values())):
            arguments = []
        name = module.proto.name.removeprefix("jit_")
        return Program(name, COPIED_IN, tuple(requests), tuple(arguments), self._devices)

    def _request(self, allocation: Any, state: dict[int, str]) -> Request:
        if not allocation.is_result:
            return Request(allocation.size, self._buffers(allocation))
        root = self._module.root
        aliases = (alias for assigned in allocation.assigned for alias in self._aliases(assigned))
        index = next((index for number, index in aliases if number == root.id), ())
        if root.shape.elements and not index:
            return Request.of(allocation.size, _TABLE, -1)
        label, result = self._label(root.id, index), result_number(index)
        if result in state:
            role = label.role if label.role == "gradient" else "state"
            label = label._replace(role=role, name=state[result])
        elif self._module.takes_gradient and label.role in ("activation", "other"):
            label = label._replace(role="output")
        return Request.of(allocation.size, label, result)

    def _buffers(self, allocation: Any) -> tuple[Buffer, ...]:
        at_offset: dict[int, list[Buffer]] = defaultdict(list)
        for assigned in allocation.assigned:
            aliases = self._aliases(assigned)
            if assigned.size and aliases[0][0] in self._module.positions:
                label = self._label(*aliases[0])
                if label.role == "other" and not self._module.takes_gradient:
                    label = label._replace(role="activation")
                buffer = Buffer(label, assigned.offset, assigned.size, *self._lifetime(aliases))
                at_offset[buffer.offset].append(buffer)
        # An operation in place, or a loop, takes its operand's bytes over while that is in use.
        buffers = []
        for alike in at_offset.values():
            alike.sort(key=lambda buffer: buffer.first)
            for earlier, later in pairwise(alike):
                buffers.append(earlier._replace(end=min(earlier.end, later.first)))
            buffers.append(alike[-1])
        return tuple(buffer for buffer in buffers if buffer.first < buffer.end)

    def _aliases(self, assigned: Any) -> list[tuple[int, Index]]:
        return self._module.aliases(*self._definitions[assigned.buffer])

    def _lifetime(self, aliases: Sequence[tuple[int, Index]]) -> tuple[int, int]:
        last = max(self._module.last_use(number) for number, _ in aliases)
        return self._module.positions[aliases[0][0]], last + 1

    def _label(self, number: int, index: Index) -> Label:
        module = self._module
        instruction = module.instructions[number]
        shape = instruction.shape
        for element in index:
            shape = shape.elements[element]
        text, maker, prefix = shape_text(shape), module.maker(instruction, index), ""
        if maker is None:
            maker, is_later = module.neighbour(instruction)
            prefix = f"{module.opcode(instruction, index)} {'for' if is_later else 'of'} "
        if maker is None:
            return Label(module.opcode(instruction, index), text)
        # XLA joins the names of operations that it merges.
        name_stack = maker.metadata.name.split(";")[0]
        *scopes, op = name_stack.partition("/")[2].split("/")
        role = role_of(maker.metadata.name)
        is_last = index == (len(instruction.shape.elements) - 1,)
        if instruction.opcode == "custom-call" and is_last and text.startswith(("u8[", "i8[")):
            prefix, role = "workspace for ", "workspace"
        # The innermost scope has the last word. `jax.checkpoint` names its own.
        fates = [found or "recomputed" for found in _FATE.findall(name_stack)]
        fate: Any = fates[-1] if fates and role != "workspace" else ""
        if op == TRANSFER:
            op, fate = "prefetch", "prefetched"
        op = prefix + (plain_scope(op) or maker.opcode)
        return Label(op, text, plain_scope("/".join(scopes)), self._stack(maker), role, fate)

    def _stack(self, instruction: Any) -> Stack:
        if (frame := instruction.metadata.frame) not in self._stacks:
            self._stacks[frame] = stack_of(
                self._inside(without_ours(self._module.places(instruction)))
            )
        return self._stacks[frame]

    def _inside(self, places: list[Place]) -> list[Place]:
        """Drops the callers that the function was compiled under, which later calls may not
        share."""
        functions, outer = [place[2] for place in places], self._compiled_under
        counts = range(min(len(functions), len(outer)), 0, -1)
        return places[next((n for n in counts if functions[:n] == outer[-n:]), 0) :]
