"""A parsed PTX module, with its registers and variables resolved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from gpu.driver.interface import DriverError
from gpu.driver.status import Status

LOAD_CALL = "cuModuleLoadDataEx"

TYPE_BITS = {
    "pred": 1,
    **{f"{kind}{bits}": bits for kind in "bsu" for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), 16),
    **dict.fromkeys(("f32", "tf32", "f16x2", "bf16x2", "s16x2", "u16x2"), 32),
    "f64": 64,
    "b128": 128,
}


def malformed(line: int, what: str) -> DriverError:
    log = f"line {line}: {what}"
    return DriverError(Status.INVALID_PTX, LOAD_CALL, log, log=log, line=line)


def unsupported(line: int, feature: str) -> DriverError:
    detail = f"the software device does not support {feature} (PTX line {line})"
    return DriverError(Status.NOT_SUPPORTED, LOAD_CALL, detail, feature=feature, line=line)


@dataclass(eq=False)
class Register:
    name: str
    type: str


class Relocation(NamedTuple):
    """Where a variable's first value holds an address, or the bytes of one from `shift` up."""

    offset: int
    size: int
    symbol: str
    addend: int
    shift: int


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    size: int
    alignment: int
    line: int
    extern: bool = False
    data: bytes = b""
    """The start of its first value; the rest is zeros."""
    relocations: tuple[Relocation, ...] = ()


@dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    names: dict[str, Operand] = field(default_factory=dict)
    families: dict[str, tuple[int, str, int]] = field(default_factory=dict)
    """`.reg .b32 %r<9>` is `{"%r": (9, "b32", 1)}`, where 1 is the length of a vector."""
    labels: dict[str, Label] = field(default_factory=dict)

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


@dataclass(frozen=True)
class Name:
    """A label, a function or a special register. Labels may be defined after their use."""

    text: str
    scope: Scope

    def label(self) -> Label | None:
        found = (scope.labels.get(self.text) for scope in self.scope.outwards())
        return next(filter(None, found), None)


@dataclass(frozen=True)
class Real:
    """A floating-point literal. It is kept as bits, so that a NaN keeps its payload."""

    bits: int
    width: int


@dataclass(frozen=True)
class Address:
    """`[base + offset]`, or `variable + offset` where it is not dereferenced."""

    base: Register | Variable | None
    offset: int


@dataclass(frozen=True)
class Negated:
    register: Register


@dataclass(frozen=True)
class Group:
    """`{a, b}`, `(a, b)` or `a|b`."""

    items: tuple[Operand, ...]


Operand: TypeAlias = Register | Variable | Name | Real | Address | Negated | Group | int


class Location(NamedTuple):
    file: int
    line: int
    inlined_at: Location | None


@dataclass(eq=False)
class Instruction:
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: Operand | None
    line: int
    location: Location | None

    def __str__(self) -> str:
        return ".".join((self.opcode, *self.modifiers))


@dataclass(eq=False)
class Label:
    position: int
    """How many of the function's instructions come before it."""
    targets: tuple[Operand, ...] = ()
    """What `.branchtargets` lists."""


@dataclass(eq=False)
class Function:
    name: str
    kernel: bool
    line: int
    results: list[Register | Variable] = field(default_factory=list)
    parameters: list[Register | Variable] = field(default_factory=list)
    max_threads: int | None = None
    required_block: tuple[int, ...] | None = None
    required_cluster: tuple[int, ...] | None = None
    defined: bool = False
    body: list[Instruction] = field(default_factory=list)
    frame: list[Variable] = field(default_factory=list)
    """Its local variables, and the parameters of the calls that it makes."""


@dataclass
class Module:
    functions: dict[str, Function] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    """Those in global and constant memory."""
    files: dict[int, str] = field(default_factory=dict)


def leaves(*operands: Operand | None) -> Iterator[Operand]:
    """The registers, variables, names and literals that operands are made of."""
    for operand in operands:
        if isinstance(operand, Group):
            yield from leaves(*operand.items)
        elif isinstance(operand, Address):
            yield from leaves(operand.base)
        elif isinstance(operand, Negated):
            yield operand.register
        elif operand is not None:
            yield operand


def size_of(holder: Register | Variable) -> int:
    return holder.size if isinstance(holder, Variable) else -(-TYPE_BITS[holder.type] // 8)
