"""Tensor values, kept lazy: each says how to get an element, and none has memory but a `Load`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from gpu.compute.sizes import check_simple
from gpu.compute.syntax import LoweringError
from gpu.pipeline.expressions import ONE, ZERO, Expression, integer
from gpu.pipeline.model import Shape
from gpu.pipeline.types import DTYPES, DType

BOOL, INT64, UINT32, UINT64 = (DTYPES[name] for name in ("bool", "int64", "uint32", "uint64"))
FLOAT16, FLOAT32, FLOAT64 = (DTYPES[f"float{bits}"] for bits in (16, 32, 64))
MAX_RANK = 16
_MAX_32_BIT_SIZE = 1 << 30
"""Half of what fits, since a block's last threads count on past the end."""


@dataclass(eq=False)
class Value:
    dtype: DType
    shape: Shape
    weak: bool = field(default=False, kw_only=True)
    """Like a Python number, it takes the type of the tensor that it meets."""
    is_truth: bool = field(default=False, kw_only=True)
    """Whether it is Python's own True or False, which counts as an integer beside plain numbers."""
    exact: Expression | None = field(default=None, kw_only=True)
    """What it equals, if it is an integer that the host can work out."""
    weight: int = field(init=False)
    """Its number of nodes as a tree, which bounds the code for one element."""
    reads: frozenset[str] = field(init=False)
    fits_32_bits: bool = field(init=False)
    """Whether its indexes, and those of all that it is made from, do in every request."""

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_RANK:
            raise LoweringError(f"a value may have at most {MAX_RANK} axes")
        for size in self.shape if self.exact is None else [self.exact]:
            check_simple(size)
        children = self.children()
        self.weight = 1 + sum(child.weight for child in children)
        self.reads = frozenset[str]().union(*(child.reads for child in children))
        most = math.prod(size.constant or math.inf for size in self.shape)
        self.fits_32_bits = most <= _MAX_32_BIT_SIZE and all(c.fits_32_bits for c in children)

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
class RoundedCount(Value):
    """Such an expression as a float64. The host rounds it, since it may not fit 64 bits."""

    integer: Expression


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
    operation: str = ""
    """Its name in `OPERATIONS`, or another such as `cast`, for those who look for a pattern."""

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
class RowStart(Value):
    """The address of a row of a stored tensor, for a template that may read any of the row."""

    source: Value

    def children(self) -> tuple[Value, ...]:
        return (self.source,)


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
class KeyedScan(Scan):
    """It starts afresh wherever `keys`, which never fall, rise."""

    keys: Value

    def children(self) -> tuple[Value, ...]:
        return self.source, self.keys


@dataclass(eq=False)
class Ranking(AlongAxes):
    """The positions that sort its source, or the first of them. Its `fold` is the direction."""


@dataclass(eq=False)
class MatrixProduct(Collective):
    left: Value
    right: Value
    windows: bool = False
    """Whether the rows of `left` overlap in memory, so that a copy would be many times as large."""

    def children(self) -> tuple[Value, ...]:
        return self.left, self.right


@dataclass(eq=False)
class Total(Value):
    """The sum that a kernel has just made for this element, which is in no tensor."""


@dataclass(eq=False)
class Attention(Collective):
    """`softmax(scores) @ values`, where `scores` is made of the `Total` of `queries @ keys`."""

    queries: Value
    keys: Value
    scores: Value
    values: Value
    zeroes_nans: bool
    """Whether a row whose softmax is NaN, as when all of it is masked, gives zeros."""

    def children(self) -> tuple[Value, ...]:
        return self.queries, self.keys, self.scores, self.values


def permuted(value: Value, axes: Sequence[int]) -> Value:
    picks = tuple(Pick(axes.index(axis)) for axis in range(value.rank))
    return View(value.dtype, tuple(value.shape[axis] for axis in axes), value, picks)


def gathered(value: Value, axis: int, ids: Value, shape: Shape) -> Value:
    """Reads one axis at `ids`, which are known to be in range and broadcast to `shape`."""
    picks = tuple(Pick(ids=ids) if other == axis else Pick(other) for other in range(value.rank))
    return View(value.dtype, shape, value, picks)


def _parts(value: Value) -> dict[str, Any]:
    return {each.name: getattr(value, each.name) for each in fields(value) if each.init}


def substitute(value: Value, replacement: Callable[[Load], Value]) -> Value:
    """The value, with each tensor that it reads replaced."""

    def visit(part: Any) -> Any:
        match part:
            case Load():
                return replacement(part)
            case Value() if part.reads:
                return replace(part, **{name: visit(each) for name, each in _parts(part).items()})
            case Pick():
                return part._replace(ids=visit(part.ids))
            case tuple():
                return tuple(map(visit, part))
        return part

    result: Value = visit(value)
    return result


def alike(a: Any, b: Any) -> bool:
    """Whether two values, or parts of them, are written the same way."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Value):
        return alike(tuple(_parts(a).values()), tuple(_parts(b).values()))
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(alike, a, b))
    return bool(a == b)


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
        return Literal(BOOL, (), value, is_truth=True)
    if isinstance(value, int):
        return count(integer(value))
    return Literal(FLOAT64, (), value, weak=True)
