"""What a function's registers are made from.

A *fixed* register depends only on the thread's position and the kernel's parameters, so it is
computed again after a barrier instead of being saved, and LLVM still sees how it varies by thread.

A register's *root* is the parameter or variable that it points into. The root's bounds are looked
up once for all threads. A wrong guess can only cause a fault, never an access out of bounds.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from enum import Enum
from typing import NamedTuple, TypeAlias

from gpu.software.ptx.syntax import (
    Address,
    Function,
    Group,
    Instruction,
    Name,
    Operand,
    Register,
    Variable,
    leaves,
)

_CHEAP = {
    *("mov", "cvt", "cvta", "add", "sub", "mul", "mad", "mul24", "mad24", "neg", "min", "max"),
    *("shl", "shr", "and", "or", "xor", "not", "bfe", "bfi"),
}
_LONGEST_RECIPE = 24
_WRITES_NO_REGISTER = {"st", "red", "bra", "brx", "cp", "prefetch", "nanosleep", "stmatrix"}
_CLOCKS = ("%clock", "%globaltimer")


class Root(NamedTuple):
    holder: Register | Variable
    certain: bool
    """False for a 64-bit parameter that may yet turn out to be an integer."""


class _Kind(Enum):
    INDEX = "certainly no pointer"
    UNKNOWN = "an integer, or a pointer read from memory"
    MIXED = "made from several pointers"


_Origin: TypeAlias = Root | _Kind


def _results(instruction: Instruction) -> list[Register]:
    """The registers that it may write. Naming too many is harmless."""
    first = instruction.operands[0] if instruction.operands else None
    if instruction.opcode in _WRITES_NO_REGISTER or isinstance(first, Address):
        return []
    return [leaf for leaf in leaves(first) if isinstance(leaf, Register)]


class Origins:
    def __init__(self, function: Function, recursive: bool) -> None:
        self.function = function
        self.recursive = recursive
        self.fixed: set[Instruction] = set()
        self.readers: defaultdict[Register, list[Instruction]] = defaultdict(list)
        self._recipes: dict[Register, int] = {}
        self._origins: dict[Register, _Origin] = {}
        formals = (*function.results, *function.parameters)
        writes = Counter(each for each in formals if isinstance(each, Register))
        self._origins |= dict.fromkeys(writes, _Kind.UNKNOWN)
        writes.update(result for each in function.body for result in _results(each))
        for instruction in function.body:
            results = _results(instruction)
            sources = list(leaves(instruction.guard, *instruction.operands[bool(results) :]))
            for source in sources:
                if isinstance(source, Register):
                    self.readers[source].append(instruction)
            if results and all(writes[each] == 1 and each not in self.readers for each in results):
                self._try_to_fix(instruction, results, sources)
        self._trace()

    def root(self, operand: Operand | None) -> Register | Variable | None:
        origin = None if operand is None else self._origin(operand)
        return origin.holder if isinstance(origin, Root) else None

    def _is_parameter_load(self, instruction: Instruction) -> bool:
        source = instruction.operands[-1]
        return (
            instruction.opcode == "ld"
            and self.function.kernel
            and "param" in instruction.modifiers
            and isinstance(source, Address)
            and source.base in self.function.parameters
        )

    def _try_to_fix(
        self, instruction: Instruction, results: list[Register], sources: list[Operand]
    ) -> None:
        cheap = instruction.opcode in _CHEAP and "cc" not in instruction.modifiers
        if instruction.guard or not (cheap or self._is_parameter_load(instruction)):
            return
        length = 1
        for source in sources:
            if isinstance(source, Register):
                length += self._recipes.get(source, _LONGEST_RECIPE)
            elif (isinstance(source, Name) and source.text.startswith(_CLOCKS)) or (
                isinstance(source, Variable) and self.recursive
            ):
                return
        if length <= _LONGEST_RECIPE:
            self.fixed.add(instruction)
            self._recipes |= dict.fromkeys(results, length)

    def _varies(self, source: Operand) -> bool:
        if isinstance(source, Name):
            return source.text.startswith(_CLOCKS)
        return (
            self.recursive and isinstance(source, Variable) and source.space in ("local", "param")
        )

    def _trace(self) -> None:
        """Each register's origin only ever gets vaguer, so this ends."""
        pending = self.function.body[::-1]
        while pending:
            instruction = pending.pop()
            for result in _results(instruction):
                earlier = self._origins.get(result)
                origin = _either(earlier, self._derive(instruction, result))
                if origin and origin != earlier:
                    self._origins[result] = origin
                    pending += self.readers.get(result, ())

    def _origin(self, operand: Operand) -> _Origin | None:
        match operand:
            case Register():
                return self._origins.get(operand)
            case Variable():
                return Root(operand, True)
            case Address(base) if base:
                return self._origin(base)
        return _Kind.UNKNOWN if isinstance(operand, Group) else _Kind.INDEX

    def _derive(self, instruction: Instruction, result: Register) -> _Origin | None:
        opcode = instruction.opcode
        if opcode == "ld" and instruction in self.fixed:
            return Root(result, False) if result.type[1:] == "64" else _Kind.INDEX
        if opcode in ("mul", "shl"):
            return _Kind.INDEX
        if isinstance(instruction.operands[0], Group):
            return _Kind.UNKNOWN
        match opcode, [self._origin(operand) for operand in instruction.operands[1:]]:
            case "cvta", [Root(holder)]:
                return Root(holder, True)
            case "cvt", [Root(Variable(space="shared")) as origin]:
                return origin
            case "cvt", [origin] if origin and result.type[1:] == "64":
                return _Kind.INDEX
            case ("mov", [origin]) | ("cvt", [None as origin]) | ("cvta", [None as origin]):
                return origin
            case "selp", [a, b, _]:
                return _either(a, b)
            case "add", [a, b]:
                return a and b and _sum(a, b)
            case "mad", [_, _, c]:
                return c
            case "sub", [a, b]:
                subtracts_pointer = isinstance(b, Root) and b.certain
                return _Kind.MIXED if subtracts_pointer else a and b and _sum(a, _vague(b))
        return _Kind.UNKNOWN


def _vague(origin: _Origin) -> _Origin:
    return _Kind.UNKNOWN if isinstance(origin, Root) else origin


def _either(a: _Origin | None, b: _Origin | None) -> _Origin | None:
    if a is None or b is None or a == b:
        return a or b
    is_pointer = [
        each is _Kind.MIXED or (isinstance(each, Root) and each.certain) for each in (a, b)
    ]
    return _Kind.MIXED if any(is_pointer) else _Kind.UNKNOWN


def _sum(a: _Origin, b: _Origin) -> _Origin:
    if _Kind.INDEX in (a, b):
        return b if a is _Kind.INDEX else a
    pointers = [each for each in (a, b) if isinstance(each, Root) and each.certain]
    if _Kind.MIXED in (a, b) or len(pointers) == 2:
        return _Kind.MIXED
    return pointers[0] if pointers else _Kind.UNKNOWN
