"""What one thread computes: scalar terms, and the algebra of the indices that they load from.

Terms are interned, so equal work is one term, and two addresses are the same element exactly when
they compare equal. Fusion rests on that.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple, TypeAlias

from gpu.compute.sizes import elements, strides
from gpu.compute.values import INT64
from gpu.pipeline.expressions import ONE, ZERO, Expression
from gpu.pipeline.model import Scalar, Shape
from gpu.pipeline.types import DType


class Index(NamedTuple):
    """A sum of scaled terms, which the device knows, and an offset, which the host knows."""

    parts: tuple[tuple[Term, Expression], ...] = ()
    offset: Expression = ZERO


class Memory(NamedTuple):
    tensor: str


class AlarmNumber(NamedTuple):
    number: int


class Rounded(NamedTuple):
    """An integer that the host passes as a double."""

    integer: Expression


Operand: TypeAlias = "Term | Index | Expression | Rounded | Scalar | Memory | AlarmNumber"
Coordinates: TypeAlias = tuple[Index, ...]


@dataclass(eq=False)
class Term:
    """A C++ expression: `template`, filled with its operands."""

    template: str
    dtype: DType
    operands: tuple[Operand, ...]
    number: int
    """Greater than that of every term that it uses."""
    passes: int
    """How many passes over a row must be complete before it is known."""
    variables: frozenset[str]

    def uses(self) -> list[Term]:
        return terms_in(self.operands)


class Atom(Term):
    """So short that it needs no variable: a literal, an argument, or a thread's position."""


class Variable(Atom):
    """A thread's position. Its template is its name."""


class Given(Atom):
    """The total that a scan or a product hands to the work after it."""


class Element(Term):
    """A load: its operands are a `Memory` and an `Index`."""

    @property
    def tensor(self) -> str:
        assert isinstance(self.operands[0], Memory)
        return self.operands[0].tensor

    @property
    def address(self) -> Index:
        assert isinstance(self.operands[1], Index)
        return self.operands[1]


class Pointer(Element):
    """Its address itself, from which other terms read on."""


class Digit(Term):
    """`flat / stride % size`: one coordinate of a flat index. The first needs no size."""


class Fold(Term):
    """Its operand, reduced along the row. Its template is the type of the accumulator."""


def terms_in(operands: Iterable[Operand]) -> list[Term]:
    found = []
    for operand in operands:
        if isinstance(operand, Term):
            found.append(operand)
        elif isinstance(operand, Index):
            found += [term for term, _ in operand.parts]
    return found


def reachable(
    roots: Iterable[Operand], *, through_folds: bool = True, known: Container[Term] = ()
) -> list[Term]:
    """The terms that `roots` need, each after those that it uses. `known` ones need nothing."""
    seen: set[Term] = set()
    pending = terms_in(roots)
    while pending:
        term = pending.pop()
        if term not in seen:
            seen.add(term)
            if term not in known and (through_folds or not isinstance(term, Fold)):
                pending += term.uses()
    return sorted(seen, key=lambda term: term.number)


def loads_in(roots: Iterable[Operand]) -> list[Element]:
    return [term for term in reachable(roots) if isinstance(term, Element)]


def raises_alarms(roots: Iterable[Operand]) -> bool:
    return any(isinstance(o, AlarmNumber) for term in reachable(roots) for o in term.operands)


def combine(scaled: Iterable[tuple[Index, Expression]], offset: Expression = ZERO) -> Index:
    """`offset` plus the sum of the scaled indices."""
    parts: dict[Term, Expression] = {}
    for index, scale in scaled:
        offset = offset if index.offset == ZERO else offset + index.offset * scale
        for term, coefficient in index.parts:
            added = _times(coefficient, scale)
            parts[term] = parts[term] + added if term in parts else added
    kept = (part for part in parts.items() if part[1] != ZERO)
    return Index(tuple(sorted(kept, key=lambda part: part[0].number)), offset)


def _times(a: Expression, b: Expression) -> Expression:
    return b if a == ONE else a if b == ONE else a * b


def index_of(term: Term) -> Index:
    return Index(((term, ONE),))


class Terms:
    """The terms of one kernel."""

    def __init__(self) -> None:
        self._made: dict[object, Term] = {}
        self._digits: dict[Term, tuple[Index, Expression, Expression | None]] = {}
        self._flat: dict[tuple[Coordinates, Shape], Index] = {}

    def __len__(self) -> int:
        return len(self._made)

    def make(
        self, template: str, dtype: DType, *operands: Operand, kind: type[Term] = Term
    ) -> Term:
        key = template, dtype, tuple((type(operand), operand) for operand in operands)
        if key not in self._made:
            used = terms_in(operands)
            passes = max((term.passes for term in used), default=0) + (kind is Fold)
            variables = frozenset[str]().union(*(term.variables for term in used))
            self._made[key] = kind(template, dtype, operands, len(self), passes, variables)
        return self._made[key]

    def variable(self, name: str, size: Expression) -> Index:
        """A thread's position along something of that size."""
        if size == ONE:
            return Index()
        term = self.make(name, INT64, kind=Variable)
        term.variables = frozenset([name])
        return index_of(term)

    def ravel(self, at: Coordinates, shape: Shape) -> Index:
        """The flat index of coordinates. It undoes `unravel`, so plain kernels never divide."""
        if (at, shape) not in self._flat:
            flat = combine(zip(at, strides(shape), strict=True))
            while (joined := self._join_digits(flat)) is not None:
                flat = joined
            self._flat[at, shape] = flat
        return self._flat[at, shape]

    def unravel(self, flat: Index, shape: Shape) -> Coordinates:
        at: list[Index] = []
        first = True
        for size, stride in zip(shape, strides(shape), strict=True):
            moves = size.constant not in (0, 1) and stride != ZERO
            at.append(self._digit(flat, stride, None if first else size) if moves else Index())
            first = first and not moves
        return tuple(at)

    def regroup(self, at: Coordinates, shape: Shape, into: Shape) -> Coordinates:
        """The same element in another shape. Only axes that merge or split get new coordinates."""
        result: list[Index] = []
        while shape and into:
            old, new = _first_group(shape, into)
            result += self.unravel(self.ravel(at[:old], shape[:old]), into[:new])
            at, shape, into = at[old:], shape[old:], into[new:]
        return (*result, *[Index()] * len(into))

    def _digit(self, flat: Index, stride: Expression, size: Expression | None) -> Index:
        if size is None and stride == ONE:
            return flat
        template = "{0}" + ("" if stride == ONE else " / {1}") + ("" if size is None else " % {2}")
        term = self.make(template, INT64, flat, stride, size or ONE, kind=Digit)
        self._digits[term] = flat, stride, size
        return index_of(term)

    def _join_digits(self, index: Index) -> Index | None:
        """Replaces two neighbouring digits of one flat index by a wider one, if there are such."""
        digits = [part for part in index.parts if part[0] in self._digits]
        for (high, high_scale), (low, scale) in permutations(digits, 2):
            flat, stride, size = self._digits[low]
            high_flat, high_stride, high_size = self._digits[high]
            if size is None or flat != high_flat:
                continue
            if high_stride == _times(stride, size) and high_scale == _times(scale, size):
                others = tuple(part for part in index.parts if part[0] not in (high, low))
                wider = self._digit(flat, stride, high_size and high_size * size)
                return combine([(Index(others), ONE), (wider, scale)], index.offset)
        return None


def _first_group(shape: Shape, into: Shape) -> tuple[int, int]:
    """The fewest leading axes of each shape that are known to hold as many elements."""
    prefixes = {elements(into[:new]): new for new in range(len(into), 0, -1)}
    for old in range(1, len(shape)):
        new = prefixes.get(elements(shape[:old]), len(into))
        if new < len(into):
            return old, new
    return len(shape), len(into)


def strides_of(address: Index) -> dict[str, Expression] | None:
    """How far each variable moves an address, if it depends on nothing else."""
    if not all(isinstance(term, Variable) for term, _ in address.parts):
        return None
    return {term.template: scale for term, scale in address.parts}


def unit_variables(address: Index) -> frozenset[str]:
    """The variables that move it to the neighbouring element when they grow by one."""
    found = frozenset[str]()
    for term, scale in address.parts:
        is_last = isinstance(term, Atom) or (isinstance(term, Digit) and term.operands[1] == ONE)
        if is_last and scale.constant in (1, -1):
            found |= term.variables
    return found
