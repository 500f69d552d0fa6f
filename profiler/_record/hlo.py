"""A compiled module: the order of its instructions, and the user's operation behind each."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from .sources import Place

Index = tuple[int, ...]
"""The path to an element of nested tuples."""

_RUN_INSIDE = {"while", "conditional", "call", "async-start"}
_SAME_BYTES = {"bitcast", "opt-barrier", "add-dependency"}
_MOST_NEIGHBOURS = 64


class Module:
    def __init__(self, proto: Any) -> None:
        self.proto = proto
        self._computations = {computation.id: computation for computation in proto.computations}
        self.instructions: dict[int, Any] = {}
        self._users: dict[int, list[int]] = defaultdict(list)
        self._readers: dict[int, list[int]] = defaultdict(list)
        self._elements: dict[int, dict[int, list[int]]] = defaultdict(dict)
        self._forwarders: dict[int, list[tuple[int, str, int]]] = defaultdict(list)
        self._parameters: dict[tuple[int, int], int] = {}
        self._computation_ids: dict[int, int] = {}
        self._callers: dict[int, Any] = {}
        for computation in proto.computations:
            for instruction in computation.instructions:
                self.instructions[instruction.id] = instruction
                self._computation_ids[instruction.id] = computation.id
                self._link(instruction, computation.id)
        self.root = self.root_of(proto.entry)

    def _link(self, instruction: Any, computation: int) -> None:
        number, opcode = instruction.id, instruction.opcode
        if opcode == "parameter":
            self._parameters[computation, instruction.parameter] = number
        for called in instruction.called:
            self._callers[called] = instruction
        for place, operand in enumerate(instruction.operands):
            self._users[operand].append(number)
            if opcode == "get-tuple-element":
                self._elements[operand].setdefault(instruction.element, []).append(number)
                continue
            if opcode == "tuple" or opcode in _SAME_BYTES or opcode in _RUN_INSIDE:
                self._forwarders[operand].append((number, opcode, place))
            if opcode not in ("tuple", "bitcast"):
                self._readers[operand].append(number)

    @cached_property
    def parameters(self) -> list[Any]:
        entry = self._computations[self.proto.entry].instructions
        return sorted((i for i in entry if i.opcode == "parameter"), key=lambda i: i.parameter)

    @cached_property
    def result_shapes(self) -> list[Any]:
        return list(self.root.shape.elements or [self.root.shape])

    @cached_property
    def result_indices(self) -> list[Index]:
        """Where each result is in the root, which is a tuple unless there is only one."""
        return [(number,) for number in range(len(self.root.shape.elements))] or [()]

    @cached_property
    def donations(self) -> dict[int, int]:
        """For a result, the argument whose memory it takes."""
        entries = self.proto.aliasing.entries
        return {result_number(entry.result): entry.parameter for entry in entries}

    @cached_property
    def takes_gradient(self) -> bool:
        return any(map(is_backward, self.instructions.values()))

    def root_of(self, computation: int) -> Any:
        return self.instructions[self._computations[computation].root]

    def computation_of(self, instruction: Any) -> int:
        return self._computation_ids[instruction.id]

    def caller_of(self, instruction: Any) -> Any | None:
        """The fusion, loop, branch or call that it runs in."""
        return self._callers.get(self._computation_ids[instruction.id])

    @cached_property
    def positions(self) -> dict[int, int]:
        """Each instruction's position in the schedule. A loop or a branch comes right after its
        body."""
        sequences = {s.computation: s.sequence.instructions for s in self.proto.schedule.sequences}

        def run(computation: int) -> Iterator[int]:
            for number in sequences.get(computation, ()):
                if (instruction := self.instructions[number]).opcode in _RUN_INSIDE:
                    for called in reversed(instruction.called):
                        yield from run(called)
                yield number

        return {number: position for position, number in enumerate(run(self.proto.entry))}

    def _is_root(self, number: int) -> bool:
        return self._computations[self._computation_ids[number]].root == number

    def aliases(self, number: int, index: Index) -> list[tuple[int, Index]]:
        """Where a value is defined, and then each place that it is passed to without a copy."""
        aliases, seen = [(number, index)], {(number, index)}
        for alias in aliases:
            onward = set(self._passed_to(*alias)) - seen
            aliases += onward
            seen |= onward
        return aliases

    def _passed_to(self, number: int, index: Index) -> Iterator[tuple[int, Index]]:
        caller = self._callers.get(self._computation_ids[number])
        if caller and self._is_root(number) and caller.opcode in _RUN_INSIDE:
            is_condition = (
                caller.opcode == "while" and self._computation_ids[number] != caller.called[0]
            )
            yield from [(caller.id, index)] * (not is_condition)
        if index and number in self._elements:
            yield from ((user, index[1:]) for user in self._elements[number].get(index[0], ()))
        for user, opcode, place in self._forwarders.get(number, ()):
            if opcode == "tuple":
                yield user, (place, *index)
            elif opcode in _SAME_BYTES and not place:
                yield user, index
            elif opcode in _RUN_INSIDE:
                yield from (
                    (given, index) for given in self._parameters_for(self.instructions[user], place)
                )

    def _parameters_for(self, caller: Any, place: int) -> list[int]:
        """The parameters that receive one of the caller's operands."""
        if caller.opcode == "conditional":
            return [self._parameters[caller.called[place - 1], 0]] if place else []
        return [self._parameters[called, place] for called in caller.called]

    def places(self, instruction: Any) -> list[Place]:
        """The frames that traced an instruction, outermost first."""
        index, number, places = self.proto.frames, instruction.metadata.frame, []
        while 0 < number <= len(index.frames):
            frame = index.frames[number - 1]
            place = index.places[frame.place - 1]
            file, function = index.files[place.file - 1], index.functions[place.function - 1]
            places.append((file, place.line, function))
            number = frame.parent
        return places[::-1]

    def maker(self, instruction: Any, index: Index) -> Any | None:
        """The instruction that computes this value, if JAX traced it from the user's code."""
        return self._maker(instruction, index, False, set())

    def neighbour(self, instruction: Any) -> tuple[Any | None, bool]:
        """The nearest traced instruction to one that XLA added, and whether it comes later."""
        queue, seen = deque([(instruction, True), (instruction, False)]), {instruction.id}
        while queue and len(seen) < _MOST_NEIGHBOURS:
            near, is_later = queue.popleft()
            if (found := self.maker(near, ())) is not None:
                return found, is_later
            numbers = self._users[near.id] if is_later else near.operands
            queue += [(self.instructions[n], is_later) for n in numbers if n not in seen]
            seen.update(numbers)
        return self.caller_of(instruction), True

    def opcode(self, instruction: Any, index: Index) -> str:
        if instruction.opcode == "fusion":
            return self.opcode(self.root_of(instruction.called[0]), index)
        if instruction.opcode == "tuple" and index:
            return self.opcode(self.instructions[instruction.operands[index[0]]], index[1:])
        return instruction.opcode

    def last_use(self, number: int) -> int:
        """The position of an instruction's last reader. A loop keeps its carry to its end."""
        caller = self._callers.get(self._computation_ids[number])
        is_carry = caller and self.instructions[number].opcode == "parameter"
        uses = [*self._readers[number], caller.id if caller and is_carry else number]
        return max(self.positions.get(use, 0) for use in uses)

    def _maker(
        self, instruction: Any, index: Index, is_update: bool, seen: set[tuple[int, Index]]
    ) -> Any | None:
        if (instruction.id, index) in seen or len(seen) > _MOST_NEIGHBOURS:
            return None
        seen.add((instruction.id, index))
        is_update |= instruction.opcode == "dynamic-update-slice"
        for source, element in self._sources(instruction, index, is_update):
            if (found := self._maker(source, element, is_update, seen)) is not None:
                return found
        return instruction if _is_users(instruction) else None

    def _sources(
        self, instruction: Any, index: Index, is_update: bool
    ) -> Sequence[tuple[Any, Index]]:
        """Where a value that is only passed on comes from."""
        operands = [self.instructions[number] for number in instruction.operands]
        caller = self.caller_of(instruction)
        match instruction.opcode:
            case "tuple" if index:
                return [(operands[index[0]], index[1:])]
            case "opt-barrier":
                return [(operands[0], index)]
            case "get-tuple-element":
                return [(operands[0], (instruction.element, *index))]
            case "fusion" | "call" | "while":
                return [(self.root_of(instruction.called[0]), index)]
            case "conditional":
                return [(self.root_of(called), index) for called in instruction.called]
            case "parameter" if caller and caller.opcode == "while":
                return [(caller, index)]
            case "parameter" if caller and caller.opcode == "fusion" and is_update:
                return [(self.instructions[caller.operands[instruction.parameter]], index)]
            # What a loop stacks is what its body made.
            case "dynamic-update-slice":
                return [(operands[1], ())]
            case "bitcast" | "broadcast" if is_update or not _is_users(instruction):
                return [(operands[0], ())]
            case _ if caller and caller.opcode == "fusion" and not _is_users(instruction):
                return [(operand, ()) for operand in operands]
        return []


def result_number(index: Sequence[int]) -> int:
    """Which of the module's results lies at that index of the root."""
    return index[0] if index else 0


def is_backward(instruction: Any) -> bool:
    """JAX's name for each operation of a backward pass has the transposition that made it."""
    return "transpose(" in instruction.metadata.name


def _is_users(instruction: Any) -> bool:
    """Whether it comes from an operation that JAX traced, and wasn't added by XLA."""
    name = instruction.metadata.name
    is_passed_on = instruction.opcode == "parameter" or name.endswith("/optimization_barrier")
    return name.startswith("jit(") and not is_passed_on
