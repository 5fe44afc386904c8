"""Steps that were checked against real signatures. Given values, each becomes an op of a plan."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gpu.errors import Failure
from gpu.pipeline.expressions import Expression
from gpu.pipeline.formulas import Formula
from gpu.pipeline.geometry import Geometry
from gpu.pipeline.model import Scalar
from gpu.pipeline.modules import Kernel
from gpu.pipeline.plan import (
    Address,
    Copy,
    Fill,
    Home,
    Launch,
    Op,
    Operand,
    Patched,
    Product,
    Struct,
    Values,
)
from gpu.pipeline.sizes import Check, Count, ProductSizes, float_of, value_of
from gpu.pipeline.types import DTYPES, DType, encode


class Place(NamedTuple):
    """An address whose offset is still symbolic."""

    home: Home
    name: str
    offset: Expression

    @property
    def names(self) -> frozenset[str]:
        return self.offset.names

    def resolve(self, values: Values) -> Address:
        return Address(self.home, self.name, value_of(self.offset, values, self.name))


class Number(NamedTuple):
    """A value that depends on the request, and the type that it is passed as."""

    value: Expression | Scalar | Formula
    dtype: DType
    field: str
    signless: bool = False
    """Where only the size is known, an unsigned `dtype` takes negative values too."""

    @property
    def names(self) -> frozenset[str]:
        return self.value.names

    def resolve(self, values: Values) -> bytes:
        if isinstance(self.value, Scalar):
            return encode(values[self.value.name], self.dtype, self.field)
        if isinstance(self.value, Formula):
            return encode(float_of(self.value, values, self.field), self.dtype, self.field)
        number = value_of(self.value, values, self.field)
        dtype = DTYPES[self.dtype.name[1:]] if self.signless and number < 0 else self.dtype
        return encode(number, dtype, self.field)


class Packed(NamedTuple):
    """A struct or a vector of which some parts depend on the request, or are addresses."""

    data: bytes
    numbers: tuple[tuple[int, Number], ...]
    places: tuple[tuple[int, Place], ...]
    """Each of these two goes into `data` at that offset."""
    read_only: tuple[int, ...] = ()

    @property
    def names(self) -> frozenset[str]:
        names = [number.names for _, number in self.numbers]
        return frozenset[str]().union(*names, *(place.names for _, place in self.places))

    def resolve(self, values: Values) -> bytes | Struct:
        data = bytearray(self.data)
        for offset, number in self.numbers:
            data[offset : offset + number.dtype.itemsize] = number.resolve(values)
        if not self.places:
            return bytes(data)
        addresses = tuple([(offset, place.resolve(values)) for offset, place in self.places])
        return Struct(bytes(data), addresses, self.read_only)


Slot: TypeAlias = bytes | Place | Number | Packed
Measure: TypeAlias = Count | Geometry | ProductSizes


@dataclass(frozen=True, kw_only=True, slots=True)
class Action:
    """One node."""

    step: str | None
    statement: str | None = None
    requires: tuple[Check, ...] = ()
    reads: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()
    overwrites: frozenset[str] = frozenset()
    """What it writes whole without reading, so that its earlier contents do not matter."""

    @property
    def measure(self) -> Measure:
        """The sizes that a graph is captured for."""
        raise NotImplementedError

    @property
    def slots(self) -> tuple[Slot | Check, ...]:
        """What a patch evaluates again."""
        raise NotImplementedError

    def _op(self, values: Values) -> Op | None:
        raise NotImplementedError

    @property
    def names(self) -> frozenset[str]:
        """All that its op depends on at given sizes."""
        parts = (*self.slots, *self.requires)
        return frozenset[str]().union(*(p.names for p in parts if not isinstance(p, bytes)))

    def make(self, values: Values) -> Op | None:
        """None where there is nothing to do."""
        for check in self.requires:
            check.verify(values)
        try:
            return self._op(values)
        except Failure as failure:
            failure.step = self.step
            raise

    def patch(self, op: Op, scalars: Set[str], captured: Values, values: Values) -> Patched:
        """`op`, which was made from `captured`, at the same sizes for other `scalars`."""
        patched = self.make({**captured, **values}) or op
        assert not isinstance(patched, Product), "all that it depends on is in the key"
        return patched


@dataclass(frozen=True, kw_only=True, slots=True)
class LaunchAction(Action):
    kernel: Kernel
    geometry: Geometry
    args: tuple[Slot, ...]
    read_only: tuple[int, ...] = ()
    checks: tuple[Check, ...] = ()
    """Unlike `requires`, these need not hold where the launch is skipped."""

    @property
    def measure(self) -> Measure:
        return self.geometry

    @property
    def slots(self) -> tuple[Slot | Check, ...]:
        return *self.args, *self.checks

    def _op(self, values: Values) -> Launch | None:
        if (sizes := self.geometry.measure(values)) is None:
            return None
        for check in self.checks:
            check.verify(values)
        args = tuple([arg if isinstance(arg, bytes) else arg.resolve(values) for arg in self.args])
        (name, module, signature, *_), (grid, block, shared) = self.kernel, sizes
        return Launch(
            module,
            signature.symbol,
            name,
            grid,
            block,
            shared,
            args,
            self.read_only,
            waits=signature.waits,
            cooperative=self.geometry.cooperative,
            cluster=self.geometry.cluster,
            statement=self.statement,
        )

    def patch(self, op: Op, scalars: Set[str], captured: Values, values: Values) -> Patched:
        """Evaluates no more than it must, since a replay waits for it."""
        assert isinstance(op, Launch)
        values, args = {**captured, **values}, list(op.args)
        for check in (*self.requires, *self.checks):
            if not scalars.isdisjoint(check.names):
                check.verify(values)
        try:
            for index, arg in enumerate(self.args):
                if not (isinstance(arg, bytes) or scalars.isdisjoint(arg.names)):
                    args[index] = arg.resolve(values)
        except Failure as failure:
            failure.step = self.step
            raise
        return Launch(*op[:6], tuple(args), *op[7:])


@dataclass(frozen=True, kw_only=True, slots=True)
class ProductAction(Action):
    places: tuple[Place, ...]
    """The target, then the left and the right side."""
    transposed: tuple[bool, ...]
    sizes: ProductSizes
    dtype: str
    result: str
    tf32: bool

    @property
    def measure(self) -> Measure:
        return self.sizes

    @property
    def names(self) -> frozenset[str]:
        return frozenset()

    def _op(self, values: Values) -> Op | None:
        if (shape := self.sizes.measure(values)) is None:
            return None
        (m, n, k, batch), leading, strides, _ = shape
        addresses = [place.resolve(values) for place in self.places]
        target, left, right = map(Operand, addresses, leading, strides, self.transposed)
        return Product(
            target, left, right, m, n, k, batch, self.dtype, self.result, self.tf32, self.statement
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class CopyAction(Action):
    target: Place
    source: Place
    size: Count

    @property
    def measure(self) -> Measure:
        return self.size

    @property
    def slots(self) -> tuple[Slot | Check, ...]:
        return self.target, self.source

    def _op(self, values: Values) -> Copy | None:
        size = self.size.measure(values)
        return (
            Copy(self.target.resolve(values), self.source.resolve(values), size) if size else None
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class FillAction(Action):
    target: Place
    element: bytes | Number
    size: Count

    @property
    def measure(self) -> Measure:
        return self.size

    @property
    def slots(self) -> tuple[Slot | Check, ...]:
        return self.target, self.element

    def _op(self, values: Values) -> Fill | None:
        if not (size := self.size.measure(values)):
            return None
        element = self.element if isinstance(self.element, bytes) else self.element.resolve(values)
        value = int.from_bytes(element, "little")
        return Fill(self.target.resolve(values), value, len(element), size // len(element))


@dataclass(frozen=True)
class Unroll:
    count: Count
    variable: str | None
    body: tuple[Task, ...]


@dataclass(frozen=True)
class Choice:
    selector: Count
    options: tuple[tuple[Task, ...], ...]


@dataclass(frozen=True)
class Decision:
    """An `if`, or a `while` where it has a `retest`. A test's first argument is the condition."""

    test: LaunchAction
    retest: LaunchAction | None
    progress: str
    """The tensor in which the tests leave their decision."""
    bodies: tuple[tuple[Task, ...], ...]


Task: TypeAlias = Action | Unroll | Choice | Decision
