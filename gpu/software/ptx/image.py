"""What lowering says about a module beside its code. Plain data, cached with the code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gpu.software.ptx.syntax import Variable

FUNCTION_BASE = 0x0F00_0000_0000_0000
"""A function's address is this plus its number. It is never jumped to, only compared."""


class SourceLine(NamedTuple):
    file: str | None
    """None where the PTX has no line information; the line is then the PTX's own."""
    line: int


class Follower(NamedTuple):
    """A later access that shares a check, and its distance from the first."""

    distance: int
    size: int
    source: SourceLine


class Access(NamedTuple):
    space: str
    size: int
    writes: bool
    followers: list[Follower]
    variable: str | None = None
    """The shared or local variable that the address derives from, where that is known."""
    start: int = 0
    length: int | None = None
    """Its size; None if it runs to the end of the space."""


class CheckInfo(NamedTuple):
    """One way for a thread to fail."""

    status: int
    source: SourceLine
    what: str | Access
    alignment: int = 1


class Wait(NamedTuple):
    """What a thread does at a site. The names are of functions in `gpu.software.native`."""

    release: str | None = None
    act: str | None = None
    operation: int = 0
    polls: bool = False
    table: tuple[int, ...] = ()


class SiteInfo(NamedTuple):
    symbol: str
    wait: Wait
    source: SourceLine


@dataclass(frozen=True)
class KernelImage:
    name: str
    parameters: tuple[tuple[int, int], ...]
    """Offsets and sizes."""
    static_shared: int
    dynamic_start: int
    saved_size: int
    local_size: int
    local_stride: int
    max_threads: int | None
    required_block: tuple[int, ...] | None
    required_cluster: tuple[int, ...] | None
    waits: bool
    """Whether it has a `griddepcontrol.wait`."""
    copies_async: bool
    bounded: bool
    cost: int
    sites: tuple[SiteInfo, ...]
    checks: tuple[CheckInfo, ...]
    culprit_symbol: str
    ir: bytes
    """Its own LLVM module, compressed. Empty if it is too large to optimize."""


@dataclass(frozen=True)
class Image:
    kernels: tuple[KernelImage, ...]
    variables: tuple[Variable, ...]
    functions: dict[str, int]
    """Their addresses."""
