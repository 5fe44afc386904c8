"""A pipeline at one shape, unrolled and ordered: all that the runtime needs, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu.driver.interface import Dim3

Values: TypeAlias = Mapping[str, int | float]
"""A request's dims and scalars, by name."""

PIECE = 256
"""The bytes of state that a commit moves at a time."""
WORKSPACE = 32 << 20
"""The memory that a lane with products keeps for cuBLAS."""


class Home(Enum):
    """Who owns a piece of memory."""

    LANE = auto()
    """Inputs, outputs, buffers, and fresh copies of constants that a step may write."""
    CONSTANT = auto()
    STATE = auto()
    MARKS = auto()
    """A byte for each `PIECE` of that state tensor, which a kernel sets to 1 as it stores there."""
    VARIABLE = auto()
    """A `__device__` or `__constant__` variable."""
    INITIAL = auto()
    """The value that such a variable had when its module was loaded."""
    STAGING = auto()
    """The lane's pinned host memory, as its `Layout` divides it. Its name is empty."""


class Address(NamedTuple):
    home: Home
    name: str
    offset: int = 0


class Region(NamedTuple):
    """A tensor's place in host memory."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int
    size: int

    def view(self, memory: Any, start: int = 0) -> np.ndarray[Any, Any]:
        return np.ndarray(self.shape, self.dtype, memory, start + self.offset)


class Extent(NamedTuple):
    """Bytes of a blob file."""

    path: Path
    offset: int
    size: int


class Repeated(NamedTuple):
    """One element, over and over."""

    element: bytes
    size: int


class Converted(NamedTuple):
    """An array in blobs, which is cast and transposed as it is loaded."""

    extents: tuple[Extent, ...]
    source: np.dtype[Any]
    target: np.dtype[Any]
    shape: tuple[int, ...] = (-1,)
    axes: tuple[int, ...] = (0,)
    """With one axis, any whole number of elements can be converted by itself."""

    @property
    def size(self) -> int:
        stored = sum(extent.size for extent in self.extents)
        return stored // self.source.itemsize * self.target.itemsize

    def convert(self, data: bytes) -> bytes:
        array = np.frombuffer(data, self.source).reshape(self.shape).transpose(self.axes)
        with np.errstate(over="ignore"):
            return array.astype(self.target, order="C").tobytes()


Contents: TypeAlias = bytes | Repeated | Converted | tuple[Extent, ...]
"""The first value of a constant or of state."""


class ModuleVariable(NamedTuple):
    module: int
    symbol: str
    size: int


class Alarm(NamedTuple):
    """A failure that the device itself raises, by storing its number, from 1, in the status."""

    code: str
    step: str
    detail: str
    members: Mapping[str, Any]


@dataclass(frozen=True)
class Layout:
    """The staging memory of one shape: the packed scalars at 0, then inputs, status, outputs."""

    key: Hashable
    """Equal for two requests exactly when one graph serves both."""
    size: int
    inputs: Mapping[str, Region]
    outputs: Mapping[str, Region]
    status: int | None
    """The offset of the uint32 status, if the pipeline has alarms."""
    device_size: int
    """The device memory that a lane needs."""
    nodes: int
    """About how many nodes the graph has."""


class Condition(NamedTuple):
    """An argument of 16 bytes: a conditional node's handle, then 1; all zeros outside a graph."""

    number: int


class Struct(NamedTuple):
    """An argument by value that holds addresses."""

    data: bytes
    addresses: tuple[tuple[int, Address], ...]
    """Each goes into the 8 bytes of `data` at that offset."""
    read_only: tuple[int, ...]
    """Which of them point to memory that must not be written."""


class Launch(NamedTuple):
    module: int
    symbol: str
    kernel: str
    """The name that the user knows it by."""
    grid: Dim3
    block: Dim3
    shared: int
    args: tuple[bytes | Address | Condition | Struct, ...]
    read_only: tuple[int, ...]
    waits: bool = False
    """Whether the kernel waits for those before it by itself, so that it may start early."""
    cooperative: bool = False
    cluster: Dim3 | None = None
    """The blocks of a cluster, if the step sets them."""
    statement: str | None = None
    """The `compute` text that it carries out."""


class Operand(NamedTuple):
    """A batch of row-major matrices, with distances in elements."""

    address: Address
    leading: int
    stride: int
    transposed: bool


class Product(NamedTuple):
    """`target = left @ right`, of [m, k] by [k, n], `batch` times. It is never patched."""

    target: Operand
    left: Operand
    right: Operand
    m: int
    n: int
    k: int
    batch: int
    dtype: str
    """The NumPy name of the elements of `left` and `right`."""
    result: str
    tf32: bool
    statement: str | None = None


class Copy(NamedTuple):
    target: Address
    source: Address
    size: int


class Fill(NamedTuple):
    target: Address
    value: int
    width: int
    """Bytes an element: 1, 2 or 4."""
    elements: int


Patched: TypeAlias = Launch | Copy | Fill
Op: TypeAlias = Patched | Product


class Conditional(NamedTuple):
    """A `while` or an `if`.

    An ordinary launch before it in its block, and another that ends a loop's body, sets the
    condition and stores the same uint32 at `decision`, for a run without a graph.
    """

    condition: Condition
    loop: bool
    decision: Address
    bodies: tuple[Block, ...]


Rounds: TypeAlias = tuple[tuple[str, int], ...]
"""For each enclosing `repeat`, outermost first: its step, and its turn from 0."""


class Node(NamedTuple):
    op: Op | Conditional
    after: tuple[int, ...]
    """The earlier nodes of its block that it waits for."""
    step: str | None
    """None for uploads, zeroing and downloads."""
    scalars: frozenset[str] = frozenset()
    rebind: Callable[[Values], Patched] | None = None
    """The op for other values of `scalars`, at the same key. Raises InvalidParameter."""
    rounds: Rounds = ()


Block: TypeAlias = tuple[Node, ...]


@dataclass(frozen=True)
class Plan:
    tensors: Mapping[str, int]
    """The size of each tensor at home in the lane. It may be 0; no op has size 0."""
    nodes: Block
    """One whole replay, from staging to staging, in an order that is right on one stream."""
