"""Which arguments each result of a compiled module depends on, and where its backward pass lies.

Tuples are followed element by element, so that a barrier or a loop doesn't make all that passes
through it depend on all else.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .hlo import Index, Module, is_backward

_Value = tuple[int, Index]
"""An instruction's number, and an element of what it returns."""

# A value's sources are a bit set: this bit, and above it one for each argument.
_BACKWARD = 1


@dataclass(frozen=True)
class Dependencies:
    sources: list[int]
    """For each result."""
    direct_sources: list[int]
    """For each result, the arguments that reach it without going through the backward pass."""
    sources_of_backward_pass: int

    def needs_backward_pass(self, result: int) -> bool:
        return bool(self.sources[result] & _BACKWARD)

    def needs_argument(self, result: int, argument: int) -> bool:
        return bool(self.sources[result] & _bit(argument))

    def updates(self, result: int, argument: int) -> bool:
        """Whether the result reads the argument as `weight - rate * gradient` reads the weight."""
        return bool(self.direct_sources[result] & _bit(argument))

    def needs_only(self, result: int, argument: int) -> bool:
        return self.sources[result] == _bit(argument)

    def feeds_backward_pass(self, argument: int) -> bool:
        return bool(self.sources_of_backward_pass & _bit(argument))


def dependencies_of(module: Module) -> Dependencies:
    results = [(module.root.id, index) for index in module.result_indices]
    readers = _readers(module, results)
    arguments: dict[_Value, int] = {}
    for parameter in module.parameters:
        arguments[parameter.id, ()] = _bit(parameter.parameter)
    backward = {value for value in readers if _computes_gradient(module.instructions[value[0]])}
    sources = _propagate(arguments | dict.fromkeys(backward, _BACKWARD), readers)
    direct = _propagate(arguments, {v: readers[v] for v in readers if v not in backward})

    of_backward_pass = 0
    for value in backward:
        of_backward_pass |= sources[value]
    return Dependencies(
        [sources[result] for result in results],
        [direct[result] for result in results],
        of_backward_pass,
    )


def _propagate(seeds: dict[_Value, int], readers: dict[_Value, list[_Value]]) -> dict[_Value, int]:
    """Passes each value's bits on to its readers, until nothing changes."""
    sources = defaultdict(int, seeds)
    changed = deque(sources)
    waiting = set(changed)
    while changed:
        value = changed.popleft()
        waiting.remove(value)
        for reader in readers.get(value, ()):
            if sources[value] & ~sources[reader]:
                sources[reader] |= sources[value]
                if reader not in waiting:
                    waiting.add(reader)
                    changed.append(reader)
    return sources


def _bit(argument: int) -> int:
    return _BACKWARD << (argument + 1)


def _computes_gradient(instruction: Any) -> bool:
    """Leaves out what only passes values on: a backward loop or barrier also carries others."""
    passes_on = instruction.opcode in ("tuple", "get-tuple-element", "parameter", "opt-barrier")
    runs_a_body = instruction.opcode in ("fusion", "call", "while", "conditional")
    return is_backward(instruction) and not passes_on and not runs_a_body


def _readers(module: Module, results: list[_Value]) -> dict[_Value, list[_Value]]:
    """For each value that those results need, the values that are computed from it."""
    readers: dict[_Value, list[_Value]] = {result: [] for result in results}
    unvisited = list(readers)
    while unvisited:
        value = unvisited.pop()
        for operand in _operands(module, *value):
            if operand not in readers:
                readers[operand] = []
                unvisited.append(operand)
            readers[operand].append(value)
    return readers


def _operands(module: Module, number: int, index: Index) -> Iterator[_Value]:
    instruction = module.instructions[number]
    operands = instruction.operands
    match instruction.opcode:
        case "tuple" if index:
            yield operands[index[0]], index[1:]
        case "get-tuple-element":
            yield operands[0], (instruction.element, *index)
        case "opt-barrier" | "copy":
            yield operands[0], index
        case "fusion" | "call" | "while":
            yield module.root_of(instruction.called[0]).id, index
            if instruction.opcode == "while":
                yield operands[0], index
        case "conditional":
            for branch in instruction.called:
                yield module.root_of(branch).id, index
        case "parameter":
            if caller := module.caller_of(instruction):
                yield _passed_in(module, caller, instruction), index
        case _:
            for operand in operands:
                yield operand, ()


def _passed_in(module: Module, caller: Any, parameter: Any) -> int:
    """The instruction whose value a called computation gets as that parameter."""
    if caller.opcode == "while":
        # The loop stands for its carry: both the first one, and what the body returns.
        return caller.id
    if caller.opcode == "conditional":
        return caller.operands[1 + list(caller.called).index(module.computation_of(parameter))]
    return caller.operands[parameter.parameter]
