"""What goes into the compiler and what comes out, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import msgspec

Dim3: TypeAlias = tuple[int, int, int]

LARGEST_CODE = 256 << 20


class Source(msgspec.Struct, frozen=True, tag=True):
    """One CUDA C++ translation unit."""

    text: str
    kernels: tuple[str, ...] = ()
    """The C++ names of the kernels wanted, such as `ns::reduce<float, 256>`. All else is left out
    of the binary, unless no kernel and no variable is named."""
    variables: tuple[str, ...] = ()
    """The C++ names of the variables wanted."""
    headers: Mapping[str, str] = msgspec.field(default_factory=dict)
    defines: Mapping[str, str] = msgspec.field(default_factory=dict)
    options: tuple[str, ...] = ()
    file: str = "source.cu"
    optional: bool = False
    """Whether to leave out a name that it lacks, instead of failing."""
    trust_waits: bool = False
    """Whether a kernel's own `griddepcontrol.wait` is known to stand early enough."""


class Ptx(msgspec.Struct, frozen=True, tag=True):
    """A PTX module. Its members mean what those of `Source` do; a name may also be a symbol."""

    text: str
    kernels: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    optional: bool = False


class Cubin(msgspec.Struct, frozen=True, tag=True):
    """A cubin or a fatbin. Its other members mean what those of `Ptx` do."""

    data: bytes
    kernels: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    optional: bool = False


Unit: TypeAlias = Source | Ptx | Cubin


@dataclass(frozen=True)
class Parameter:
    size: int
    spelling: str | None = None
    """Its C++ type, such as `const float*`. Of this and what follows, PTX gives only the dtype
    of a float."""
    pointer: bool = False
    const: bool = False
    """Whether it points to const."""
    dtype: str | None = None
    """The NumPy name of the value, or of what it points to; `char` for plain char, which takes
    either 8-bit type. None for void and for structs. A vector such as float4 has its lanes'."""
    lanes: int = 1
    alignment: int = 1
    """What a pointer's address, or an integer, must be a multiple of."""


@dataclass(frozen=True)
class Signature:
    symbol: str
    """The mangled name."""
    parameters: tuple[Parameter, ...]
    static_shared: int = 0
    registers: int | None = None
    spills: int = 0
    """The bytes that a thread stores and loads for want of registers."""
    local: int = 0
    """The stack that a thread needs, with what it calls, but without the depth of recursion."""
    recursive: bool = False
    max_threads: int | None = None
    """From `__launch_bounds__`."""
    block: Dim3 | None = None
    """The only block that it may have: `.reqntid`."""
    cluster: Dim3 | None = None
    """From `__cluster_dims__`."""
    cooperative: bool = False
    """Whether it synchronizes its whole grid."""
    waits: bool = False
    """Whether it runs `griddepcontrol.wait` before it touches what another kernel may write."""
    reads: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()
    """The symbols of the module variables that it, or anything it calls, may read or write."""


def overload_name(name: str, index: int) -> str:
    return f"{name} #{index}"


@dataclass(frozen=True)
class Variable:
    symbol: str
    size: int
    writable: bool
    """Whether any kernel of the module may write it."""
    dtype: str | None = None
    """That of its elements, as for a parameter. Known for those asked for in C++."""


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    """Empty where only the driver can assemble the PTX, as for a card newer than the tools."""
    ptx: str
    """Empty where the user gave machine code alone."""
    kernels: Mapping[str, Signature]
    """By the name they were asked for. The overloads of `k` are `k #0`, `k #1` and so on."""
    variables: Mapping[str, Variable]
    """Those asked for, by that name, and every other that they write, by its symbol."""

    def overloads(self, name: str) -> list[Signature]:
        """The kernels that go by this name."""
        if name in self.kernels:
            return [self.kernels[name]]
        return [kernel for key, kernel in self.kernels.items() if key.startswith(f"{name} #")]
