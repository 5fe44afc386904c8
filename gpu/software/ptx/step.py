"""One instruction as its handler sees it, and the table of handlers.

A handler takes the modifiers and operands that it understands. Whatever it leaves makes the module
fail to load, so nothing is ever ignored by accident.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from gpu.driver.interface import DriverError
from gpu.software.ir import BOOL, F32, F64, U64, Type, Value
from gpu.software.ptx import special
from gpu.software.ptx.emitter import Emitter
from gpu.software.ptx.image import CheckInfo
from gpu.software.ptx.syntax import (
    TYPE_BITS,
    Address,
    Group,
    Instruction,
    Name,
    Negated,
    Operand,
    Real,
    Register,
    Variable,
    malformed,
    unsupported,
)
from gpu.software.ptx.tokens import bits_of

SIGNED = ("s16", "s32", "s64")
INTEGERS = (*SIGNED, "u16", "u32", "u64")
BITS = ("b16", "b32", "b64")
BYTES = ("b8", "s8", "u8")
FLOATS = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f64")

Handler: TypeAlias = Callable[["Step"], None]
HANDLERS: dict[str, Handler] = {}
FLOAT_HANDLERS: dict[str, Handler] = {}
"""These come first for an instruction whose last type is a float."""


def handles(*opcodes: str, floats: bool = False) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        (FLOAT_HANDLERS if floats else HANDLERS).update(dict.fromkeys(opcodes, handler))
        return handler

    return register


def type_named(name: str) -> Type:
    """Bit strings, packed pairs and the formats that LLVM lacks are unsigned integers."""
    kind = "s" if name in (*SIGNED, "s8") else "u"
    return {"f32": F32, "f64": F64}.get(name) or Type(kind, TYPE_BITS[name])


class Step:
    """Operands are given by position, or as themselves when they come out of a group."""

    def __init__(self, emitter: Emitter, instruction: Instruction) -> None:
        self.emitter = emitter
        self.instruction = instruction
        self.opcode = instruction.opcode
        self.count = len(instruction.operands)
        self._modifiers = list(instruction.modifiers)
        self._operands_taken = 0

    def malformed(self, what: str) -> DriverError:
        return malformed(self.instruction.line, f"{self.instruction}: {what}")

    def unsupported(self, feature: str | None = None) -> DriverError:
        name = f"{feature} ({self.instruction})" if feature else str(self.instruction)
        return unsupported(self.instruction.line, name)

    def check(self, status: int, what: str) -> CheckInfo:
        return CheckInfo(status, self.emitter.source, what)

    def finish(self) -> None:
        if self._modifiers:
            raise self.unsupported()
        if self._operands_taken < self.count:
            raise self.malformed("too many operands")

    # Modifiers

    def take(self, *choices: str) -> str | None:
        for modifier in self._modifiers:
            if modifier in choices:
                self._modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *choices: str) -> str:
        if choice := self.take(*choices):
            return choice
        if self._modifiers:
            raise self.unsupported()
        raise self.malformed(f"expected one of .{', .'.join(choices)}")

    def type(self, *choices: str) -> Type:
        return type_named(self.need(*choices))

    def ignore(self, hints: Collection[str]) -> None:
        self._modifiers = [each for each in self._modifiers if each not in hints]

    # Operands

    def operand(self, position: int) -> Operand:
        if position >= self.count:
            raise self.malformed("too few operands")
        self._operands_taken = max(self._operands_taken, position + 1)
        return self.instruction.operands[position]

    def group(self, position: int, *lengths: int) -> Sequence[Operand]:
        operand = self.operand(position)
        items = operand.items if isinstance(operand, Group) else (operand,)
        if len(items) not in lengths:
            raise self.malformed(f"operand {position + 1} has {len(items)} elements")
        return items

    def read(self, position: int, type: Type, *, loose: bool = False) -> Value:
        return self.value(self.operand(position), type, loose=loose)

    def sources(self, *types: Type) -> list[Value]:
        """The operands after the first."""
        return [self.read(position, type) for position, type in enumerate(types, 1)]

    def write(self, value: Value, *, loose: bool = False) -> None:
        self.assign(self.operand(0), value, loose=loose)

    def write_pair(self, first: Value, second: Value) -> None:
        """To `a|b`, where `b` may be left out."""
        for target, value in zip(self.group(0, 1, 2), (first, second), strict=False):
            self.assign(target, value)

    def value(self, operand: Operand, type: Type, *, loose: bool = False) -> Value:
        """With `loose`, a register may be wider than the type."""
        emitter = self.emitter
        match operand:
            case Register():
                value = emitter.get(self._fitting(operand, type, loose))
                if value.type.bits == type.bits:
                    return value.view(type)
            case Negated(register) if type == BOOL:
                return ~self.value(register, BOOL)
            case int() if type == BOOL:
                return emitter.constant(BOOL, operand != 0)
            case int() | Real():
                bits = bits_of(operand, f"{type.kind}{type.bits}", type.bits)
                if bits is None:
                    raise self.malformed("the literal does not fit the type")
                value = emitter.constant(type.unsigned, bits)
            case Variable():
                value = self.address_of(operand)
            case Address(Variable() as variable, offset):
                value = self.address_of(variable) + offset
            case Name(text):
                value = self._named(text)
            case _:
                raise self.malformed("expected a register or a constant")
        return value.bits.to(type.unsigned).view(type)

    def assign(self, target: Operand, value: Value, *, loose: bool = False) -> None:
        if isinstance(target, Name) and target.text == "_":
            return
        if not isinstance(target, Register):
            name = f"{target.text} is not a declared register" if isinstance(target, Name) else None
            raise self.malformed(name or "expected a register to write")
        bits = TYPE_BITS[self._fitting(target, value.type, loose).type]
        if bits > value.type.bits:
            value = (value if value.type.kind == "s" else value.bits).to(Type("u", bits))
        self.emitter.set(target, value)

    def _fitting(self, register: Register, type: Type, loose: bool) -> Register:
        bits = TYPE_BITS[register.type]
        if bits != type.bits and not (loose and bits > type.bits):
            raise self.malformed(f"{register.name} is .{register.type}, not {type.bits} bits wide")
        return register

    def _named(self, name: str) -> Value:
        addresses = self.emitter.layout.calls.addresses
        if name in addresses:
            return self.emitter.constant(U64, addresses[name])
        if value := special.special_register(self.emitter, name):
            return value
        if special.LEFT_OUT.match(name):
            feature = "clusters" if "cluster" in name else "this register"
            raise unsupported(self.instruction.line, f"{feature} ({name})")
        raise self.malformed(f"{name} is not declared")

    def space_of(self, variable: Variable) -> str:
        """Parameters live in local memory, but for the kernel's own."""
        in_frame = (
            variable.space == "param" and variable not in self.emitter.layout.kernel.parameters
        )
        return "local" if in_frame else variable.space

    def address_of(self, variable: Variable) -> Value:
        """Its address in its own space."""
        emitter, layout = self.emitter, self.emitter.layout
        if variable in layout.calls.variables:
            entry = 8 * layout.calls.variables[variable]
            return emitter.hoisted(
                variable, lambda: (emitter.program("variables") + entry).load(U64)
            )
        offset = emitter.constant(U64, layout.offsets[variable])
        return emitter.frame_base() + offset if self.space_of(variable) == "local" else offset
