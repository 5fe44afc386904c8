"""Tensor values, kept lazy: each says how to get an element, and none has memory but a `Load`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gpu.compute.sizes import check_simple
from gpu.compute.syntax import LoweringError
from gpu.pipeline.expressions import ONE, ZERO, Expression, integer
from gpu.pipeline.model import Shape
from gpu.pipeline.types import DTYPES, DType

BOOL, INT64, UINT32, UINT64 = (DTYPES[name] for name in ("bool", "int64", "uint32", "uint64"))
FLOAT16, FLOAT32, FLOAT64 = (DTYPES[f"float{bits}"] for bits in (16, 32, 64))
MAX_RANK = 16


@dataclass(eq=False)
class Value:
    dtype: DType
    shape: Shape
    weak: bool = field(default=False, kw_only=True)
    """Like a Python number, it takes the type of the tensor that it meets."""
    exact: Expression | None = field(default=None, kw_only=True)
    """What it equals, if it is an integer that the host can work out."""
    weight: int = field(init=False)
    """Its number of nodes as a tree, which bounds the code for one element."""
    reads: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_RANK:
            raise LoweringError(f"a value may have at most {MAX_RANK} axes")
        for size in self.shape if self.exact is None else [self.exact]:
            check_simple(size)
        children = self.children()
        self.weight = 1 + sum(child.weight for child in children)
        self.reads = frozenset[str]().union(*(child.reads for child in children))

    def children(self) -> tuple[Value, ...]:
        return ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_view(self) -> bool:
        """Whether an element costs one load and no arithmetic."""
        return False

    @property
    def name(self) -> str:
        """A tensor that the user would know it by, or nothing."""
        return min((name for name in self.reads if not is_hidden(name)), default="")

    def __str__(self) -> str:
        shape = f"[{', '.join(map(str, self.shape))}]"
        if self.is_view and self.name:
            return f"'{self.name}' {shape}"
        return f"the value {shape}" + (f" from '{self.name}'" if self.name else "")


@dataclass(eq=False)
class Literal(Value):
    number: bool | int | float


@dataclass(eq=False)
class Count(Value):
    """An expression over dims and loop variables: `exact`, sent as a kernel argument."""

    exact: Expression = field(kw_only=True)


@dataclass(eq=False)
class ScalarInput(Value):
    input: str


@dataclass(eq=False)
class Load(Value):
    tensor: str

    def __post_init__(self) -> None:
        super().__post_init__()
        self.reads = frozenset([self.tensor])

    @property
    def is_view(self) -> bool:
        return True


@dataclass(eq=False)
class Position(Value):
    """0, 1, 2 and so on, along its one axis."""


@dataclass(eq=False)
class Apply(Value):
    """One C++ expression for each element, over operands that broadcast to its shape."""

    template: str
    operands: tuple[Value, ...]
    alarm: int | None = None
    """The alarm that the template may raise. It gets that as a last operand."""

    def children(self) -> tuple[Value, ...]:
        return self.operands


class Pick(NamedTuple):
    """Where a view reads one axis of its source: at `start + step * index[axis]`, or at `ids`."""

    axis: int | None = None
    start: Expression = ZERO
    step: Expression = ONE
    ids: Value | None = None
    """Already checked. It broadcasts to the view's shape."""


@dataclass(eq=False)
class View(Value):
    """A slice, transpose, broadcast or gather."""

    source: Value
    picks: tuple[Pick, ...]

    def children(self) -> tuple[Value, ...]:
        return self.source, *(pick.ids for pick in self.picks if pick.ids)

    @property
    def is_view(self) -> bool:
        return self.source.is_view


@dataclass(eq=False)
class Reshape(Value):
    source: Value

    def children(self) -> tuple[Value, ...]:
        return (self.source,)

    @property
    def is_view(self) -> bool:
        return self.source.is_view


@dataclass(eq=False)
class Collective(Value):
    """Threads work on it together, so it is never lazy: it is only ever the root of a task."""


@dataclass(eq=False)
class AlongAxes(Collective):
    source: Value
    axes: tuple[int, ...]
    fold: str
    """A struct of `device/rows.cuh`."""

    def children(self) -> tuple[Value, ...]:
        return (self.source,)


@dataclass(eq=False)
class Reduction(AlongAxes):
    pass


@dataclass(eq=False)
class Scan(AlongAxes):
    pass


@dataclass(eq=False)
class MatrixProduct(Collective):
    left: Value
    right: Value

    def children(self) -> tuple[Value, ...]:
        return self.left, self.right


def is_hidden(tensor: str) -> bool:
    return tensor.startswith("$")


def count(expression: Expression) -> Value:
    """A weak integer."""
    if expression.constant is None:
        return Count(INT64, (), weak=True, exact=expression)
    return Literal(INT64, (), expression.constant, weak=True, exact=expression)


def number(value: bool | int | float) -> Value:
    """A Python number."""
    if isinstance(value, bool):
        return Literal(BOOL, (), value)
    if isinstance(value, int):
        return count(integer(value))
    return Literal(FLOAT64, (), value, weak=True)
