"""Which functions a kernel can reach, and where its parameters, shared memory and frames lie."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from gpu.compiler.cubin import CubinFile
from gpu.software.native.abi import MAX_LOCAL, MAX_PARAMETERS, MAX_SHARED
from gpu.software.ptx.image import FUNCTION_BASE
from gpu.software.ptx.syntax import (
    Function,
    Group,
    Instruction,
    Module,
    Name,
    Operand,
    Register,
    Variable,
    leaves,
    malformed,
    size_of,
)

_RETURN_ADDRESS = 8
RESERVED_SHARED = Variable("the driver's shared memory", "shared", 1024, 16, 0)
"""Cooperative groups keep their scratch here."""
_MAX_CODE = 1 << 20
"""Instructions in all of a module's kernels, each of which has its own copy of what it calls."""


@dataclass(frozen=True)
class Call:
    results: tuple[Operand, ...]
    target: Operand
    arguments: tuple[Operand, ...]

    @staticmethod
    def of(instruction: Instruction) -> Call:
        rest = list(instruction.operands)
        results = rest.pop(0) if rest and isinstance(rest[0], Group) else Group(())
        if not rest or not isinstance(results, Group):
            raise malformed(instruction.line, "a call needs a function")
        arguments = rest[1] if rest[1:] and isinstance(rest[1], Group) else Group(())
        return Call(results.items, rest[0], arguments.items)

    def fits(self, function: Function) -> bool:
        formals = (*function.results, *function.parameters)
        if len(self.results) != len(function.results):
            return False
        actuals = (*self.results, *self.arguments)
        return len(actuals) == len(formals) and all(
            not isinstance(actual, Register | Variable) or size_of(actual) == size_of(formal)
            for actual, formal in zip(actuals, formals, strict=True)
        )


class CallGraph:
    def __init__(self, module: Module, cubin: bytes) -> None:
        self.module = module
        self._cubin = cubin
        numbers = {function: index for index, function in enumerate(module.functions.values())}
        self.addresses = {
            name: FUNCTION_BASE + 16 * numbers[function]
            for name, function in module.functions.items()
        }
        self.variables = {variable: index for index, variable in enumerate(module.variables)}
        mentioned = {move.symbol for each in module.variables for move in each.relocations} | {
            operand.text
            for function in numbers
            for instruction in function.body
            if instruction.opcode != "call"
            for operand in instruction.operands
            if isinstance(operand, Name)
        }
        self._pointed_to = [
            function
            for name, function in module.functions.items()
            if name in mentioned and function.defined and not function.kernel
        ]
        self._callees = {
            function: [
                callee
                for instruction in function.body
                if instruction.opcode == "call"
                for callee in self.targets(Call.of(instruction))
            ]
            for function in numbers
        }
        self.code_size = 0

    def targets(self, call: Call) -> list[Function]:
        """The functions with bodies that a call may enter."""
        if isinstance(call.target, Name):
            function = self.module.functions.get(call.target.text)
            return [function] if function and function.defined and not function.kernel else []
        return [function for function in dict.fromkeys(self._pointed_to) if call.fits(function)]

    @cached_property
    def _frames(self) -> dict[str, int]:
        return CubinFile(self._cubin).frame_sizes() if self._cubin else {}

    def stack_of(self, function: Function) -> int:
        """The size of its frame on a GPU. With no cubin to say, the least that it could be."""
        arrays = sum(each.size for each in function.frame if each.space == "local")
        return self._frames.get(function.name, arrays + _RETURN_ADDRESS)

    def called_from(self, caller: Function) -> list[Function]:
        found = list(dict.fromkeys(self._callees[caller]))
        seen = set(found)
        for function in found:  # grows
            for callee in self._callees[function]:
                if callee not in seen:
                    seen.add(callee)
                    found.append(callee)
        return found


@dataclass
class Frame:
    """A function that cannot call itself has one fixed place in each thread's local memory.

    One that can gets a new frame from the stack for each call, and keeps its registers in it.
    """

    recursive: bool
    caller: Register
    """Which call to go back to."""
    start: int = 0
    size: int = 0


class Layout:
    def __init__(self, kernel: Function, calls: CallGraph) -> None:
        self.kernel = kernel
        self.calls = calls
        self.functions = [kernel, *calls.called_from(kernel)]
        self.cost = sum(len(function.body) for function in self.functions)
        self.copies_async = any(each.opcode == "cp" for f in self.functions for each in f.body)
        calls.code_size += self.cost
        self._limit("instructions", calls.code_size, _MAX_CODE)
        self.offsets: dict[Register | Variable, int] = {}
        self.parameter_size = self._pack(kernel.parameters)
        self._limit("bytes of parameters", self.parameter_size, MAX_PARAMETERS)
        self._place_shared()
        self._place_frames()

    def _limit(self, what: str, amount: int, limit: int) -> None:
        if amount > limit:
            detail = f"{self.kernel.name} needs {amount} {what}; the limit is {limit}"
            raise malformed(self.kernel.line, detail)

    def _pack(self, holders: Iterable[Register | Variable], end: int = 0) -> int:
        for holder in holders:
            end += -end % (holder.alignment if isinstance(holder, Variable) else size_of(holder))
            self.offsets[holder] = end
            end += size_of(holder)
        return end

    def _place_shared(self) -> None:
        used: dict[Variable, None] = {}
        for operand in _mentions(self.functions):
            if isinstance(operand, Variable) and operand.space == "shared":
                used[operand] = None
            elif isinstance(operand, Name) and operand.text.startswith("%reserved_smem_offset"):
                used[RESERVED_SHARED] = None
        end = self._pack(variable for variable in used if not variable.extern)
        self._limit("bytes of shared memory", end, MAX_SHARED)
        self.static_shared = end - RESERVED_SHARED.size * (RESERVED_SHARED in used)
        dynamic = [variable for variable in used if variable.extern]
        self.dynamic_start = end + -end % max([16, *(each.alignment for each in dynamic)])
        self.offsets |= dict.fromkeys(dynamic, self.dynamic_start)

    def _place_frames(self) -> None:
        self.frames: dict[Function, Frame] = {}
        self.stack_start = 0
        for function in self.functions:
            frame = Frame(function in self.calls.called_from(function), Register("caller", "u32"))
            self.frames[function] = frame
            formals = [] if function.kernel else [*function.results, *function.parameters]
            variables = [each for each in (*function.frame, *formals) if isinstance(each, Variable)]
            if frame.recursive:
                named = dict.fromkeys((frame.caller, *formals, *_mentions([function])))
                registers = [each for each in named if isinstance(each, Register)]
                end = self._pack((*variables, *registers))
                frame.size = end + -end % 16
            else:
                frame.start, end = self.stack_start, self._pack(variables, self.stack_start)
                self.stack_start = end + -end % 16
                frame.size = self.stack_start - frame.start
        deepest = max(frame.size * frame.recursive for frame in self.frames.values())
        self._limit("bytes of local memory", self.stack_start + deepest, MAX_LOCAL)
        self.local_size = MAX_LOCAL if deepest else self.stack_start


def _mentions(functions: list[Function]) -> Iterable[Operand]:
    for function in functions:
        for instruction in function.body:
            yield from leaves(instruction.guard, *instruction.operands)
