"""Writes LLVM IR as text, from values that carry their type and take Python's operators.

Nothing here makes `undef` or `poison` from defined operands, as long as shift amounts are in range
and divisors are not zero: LLVM could otherwise drop a bounds check that depended on one.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias


class Type(NamedTuple):
    kind: str
    """`s`igned, `u`nsigned, `f`loat or `p`ointer."""
    bits: int

    def __str__(self) -> str:
        if self.kind == "f":
            return {16: "half", 32: "float", 64: "double"}[self.bits]
        return "ptr" if self.kind == "p" else f"i{self.bits}"

    @property
    def size(self) -> int:
        return -(-self.bits // 8)

    @property
    def unsigned(self) -> Type:
        return Type("u", self.bits)

    @property
    def wide(self) -> Type:
        return Type(self.kind, 2 * self.bits)

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.kind == "s" else 0

    @property
    def highest(self) -> int:
        return (1 << self.bits - (self.kind == "s")) - 1


BOOL, U8, U16, U32, U64 = (Type("u", bits) for bits in (1, 8, 16, 32, 64))
S8, S16, S32, S64 = (Type("s", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("f", bits) for bits in (16, 32, 64))
POINTER = Type("p", 64)

ATTRIBUTES = 'attributes #0 = { nounwind "prefer-vector-width"="512" "probe-stack"="inline-asm" }'
"""For functions marked `#0`."""

Term: TypeAlias = "Value | int | float"


class Builder:
    """Appends instructions to `lines`. Every name that it makes is new."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self._numbers = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def let(self, type: Type, instruction: str) -> Value:
        name = self.fresh("%v")
        self.lines.append(f"{name} = {instruction}")
        return Value(self, type, name)

    def constant(self, type: Type, number: float) -> Value:
        if type.kind != "f":
            return Value(self, type, str(int(number) % (1 << type.bits)))
        if type == F32:
            (number,) = struct.unpack("f", struct.pack("f", number))
        return Value(self, type, "0x" + struct.pack(">d", number).hex())

    def call(self, result: Type, function: str, *arguments: Value) -> Value:
        types = ", ".join(str(argument.type) for argument in arguments)
        self.declarations.setdefault(function, f"declare {result} @{function}({types})")
        return self.let(result, f"call {result} @{function}({', '.join(map(str, arguments))})")

    def fill(self, target: Value, byte: int, size: Term) -> None:
        length = size if isinstance(size, Value) else self.constant(U64, size)
        self.declarations["memset"] = "declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)"
        self.do(f"call void @llvm.memset.p0.i64({target}, i8 {byte}, {length}, i1 0)")

    def copy(self, target: Value, source: Value, size: Term) -> None:
        length = size if isinstance(size, Value) else self.constant(U64, size)
        self.declarations["memmove"] = "declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)"
        self.do(f"call void @llvm.memmove.p0.p0.i64({target}, {source}, {length}, i1 0)")

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def branch(self, condition: Value, yes: str, no: str) -> None:
        self.do(f"br {condition}, label %{yes}, label %{no}")

    @contextlib.contextmanager
    def into(self, lines: list[str]) -> Iterator[None]:
        outer, self.lines = self.lines, lines
        try:
            yield
        finally:
            self.lines = outer


class Value:
    """Integer arithmetic wraps. `==` is left alone: `eq` and `ne` compare in the program."""

    __slots__ = ("builder", "name", "type")

    def __init__(self, builder: Builder, type: Type, name: str) -> None:
        self.builder = builder
        self.type = type
        self.name = name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, term: Term) -> Value:
        return term if isinstance(term, Value) else self.builder.constant(self.type, term)

    def _apply(self, other: Term, signed: str, unsigned: str = "", real: str = "") -> Value:
        opcode = {"u": unsigned, "f": real}.get(self.type.kind) or signed
        type = BOOL if "cmp" in opcode else self.type
        return self.builder.let(type, f"{opcode} {self}, {self.like(other).name}")

    def __add__(self, other: Term) -> Value:
        if self.type == POINTER:
            offset = other if isinstance(other, Value) else f"i64 {other}"
            return self.builder.let(POINTER, f"getelementptr i8, {self}, {offset}")
        return self._apply(other, "add", real="fadd")

    def __sub__(self, other: Term) -> Value:
        return self._apply(other, "sub", real="fsub")

    def __rsub__(self, other: Term) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Term) -> Value:
        return self._apply(other, "mul", real="fmul")

    def __truediv__(self, other: Term) -> Value:
        """Integers round toward zero."""
        return self._apply(other, "sdiv", "udiv", "fdiv")

    def __mod__(self, other: Term) -> Value:
        return self._apply(other, "srem", "urem")

    def __and__(self, other: Term) -> Value:
        return self._apply(other, "and")

    def __or__(self, other: Term) -> Value:
        return self._apply(other, "or")

    def __xor__(self, other: Term) -> Value:
        return self._apply(other, "xor")

    def __lshift__(self, other: Term) -> Value:
        return self._apply(other, "shl")

    def __rshift__(self, other: Term) -> Value:
        return self._apply(other, "ashr", "lshr")

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return self.builder.let(self.type, f"fneg {self}") if self.type.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.type.kind == "f" else self.max(-self)

    def __lt__(self, other: Term) -> Value:
        return self._apply(other, "icmp slt", "icmp ult", "fcmp olt")

    def __le__(self, other: Term) -> Value:
        return self._apply(other, "icmp sle", "icmp ule", "fcmp ole")

    def __gt__(self, other: Term) -> Value:
        return self._apply(other, "icmp sgt", "icmp ugt", "fcmp ogt")

    def __ge__(self, other: Term) -> Value:
        return self._apply(other, "icmp sge", "icmp uge", "fcmp oge")

    def eq(self, other: Term) -> Value:
        return self._apply(other, "icmp eq", real="fcmp oeq")

    def ne(self, other: Term) -> Value:
        return self._apply(other, "icmp ne", real="fcmp une")

    def is_nan(self) -> Value:
        return self.ne(self)

    def where(self, condition: Value, replacement: Term) -> Value:
        """This value, or `replacement` where the condition holds."""
        operands = f"{condition}, {self.like(replacement)}, {self}"
        return self.builder.let(self.type, f"select {operands}")

    def intrinsic(self, name: str, *others: Term) -> Value:
        suffix = f"f{self.type.bits}" if self.type.kind == "f" else self.type
        return self.builder.call(self.type, f"llvm.{name}.{suffix}", self, *map(self.like, others))

    def min(self, other: Term) -> Value:
        return self.intrinsic(f"{self.type.kind}min", other)

    def max(self, other: Term) -> Value:
        return self.intrinsic(f"{self.type.kind}max", other)

    def leading_zeros(self) -> Value:
        return self.intrinsic("ctlz", self.builder.constant(BOOL, False))

    def trailing_zeros(self) -> Value:
        return self.intrinsic("cttz", self.builder.constant(BOOL, False))

    def view(self, type: Type) -> Value:
        """The same bits as another type of the same width."""
        if (type.kind == "f") == (self.type.kind == "f"):
            return Value(self.builder, type, self.name)
        return self.builder.let(type, f"bitcast {self} to {type}")

    @property
    def bits(self) -> Value:
        return self.view(self.type.unsigned)

    def to(self, type: Type) -> Value:
        """Converts as C does, but a float too large for an integer saturates."""
        source = self.type
        if source.kind == "f" and type.kind != "f":
            return self.builder.call(type, f"llvm.fpto{type.kind}i.sat.{type}.f{source.bits}", self)
        if source.kind != "f" and type.kind == "f":
            opcode = f"{source.kind}itofp"
        elif source.bits == type.bits:
            return self.view(type)
        elif source.bits > type.bits:
            opcode = "fptrunc" if type.kind == "f" else "trunc"
        else:
            opcode = {"f": "fpext", "s": "sext", "u": "zext"}[source.kind]
        return self.builder.let(type, f"{opcode} {self} to {type}")

    def split(self, part: Type) -> list[Value]:
        """Its fields of that type, from the lowest."""
        whole = self.bits
        starts = range(0, self.type.bits, part.bits)
        return [(whole >> at if at else whole).to(part.unsigned).view(part) for at in starts]

    def load(self, type: Type, suffix: str = "") -> Value:
        return self.builder.let(type, f"load {type}, {self}, align 1{suffix}")

    def store(self, value: Value, suffix: str = "") -> None:
        self.builder.do(f"store {value}, {self}, align 1{suffix}")


def join(parts: list[Value]) -> Value:
    """The inverse of `Value.split`."""
    width = parts[0].type.bits
    whole = parts[0].bits.to(Type("u", width * len(parts)))
    for index, part in enumerate(parts[1:], 1):
        whole |= part.bits.to(whole.type) << index * width
    return whole
