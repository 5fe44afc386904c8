"""The kinds of kernel, and which tasks each can take on.

A kernel is a pure function of memory as it was at the launch: it keeps one pending store for each
tensor, and a later task that reads that element gets the stored term instead. A task fits if every
tensor that the kernel writes is touched at one address only, hence by one thread only.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gpu.compute.operations import held_as, is_half, rounded, spell_literal
from gpu.compute.sizes import elements, is_unit
from gpu.compute.terms import (
    AlarmNumber,
    Atom,
    Coordinates,
    Element,
    Fold,
    Given,
    Index,
    Memory,
    Pointer,
    Rounded,
    Term,
    Terms,
    combine,
    index_of,
    terms_in,
    unit_variables,
)
from gpu.compute.trace import Task
from gpu.compute.values import (
    INT64,
    AlongAxes,
    Apply,
    Attention,
    Collective,
    Count,
    Literal,
    Load,
    MatrixProduct,
    Position,
    Ranking,
    Reduction,
    Reshape,
    RoundedCount,
    RowStart,
    ScalarInput,
    Scan,
    Total,
    Value,
    View,
)
from gpu.pipeline.expressions import ONE, Expression
from gpu.pipeline.model import Scalar, Shape

_MAX_TERMS = 400
_MAX_TASKS = 256
_MAX_PASSES = 5
"""Each pass over a row works out again what the earlier ones did."""
SHORT_ROW = 8192
_MANY_ROWS = 16


class Store(NamedTuple):
    address: Index
    term: Term
    whole: bool
    per_row: bool = False
    """In a row kernel: once for the row, and not for each of its elements."""


class Body:
    """Turns the values of one task into terms, and notes what they read."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.terms = kernel.terms
        self.reads: list[tuple[Load, Index]] = []
        self._known: dict[tuple[Value, Coordinates], Term] = {}

    def element(self, value: Value, at: Coordinates) -> Term:
        if (value, at) not in self._known:
            self._known[value, at] = self._element(value, at)
        return self._known[value, at]

    def _element(self, value: Value, at: Coordinates) -> Term:
        make = self.terms.make
        match value:
            case Literal():
                return make(spell_literal(value.number, value.dtype), value.dtype, kind=Atom)
            case Count():
                return make("{0}", INT64, value.exact, kind=Atom)
            case RoundedCount():
                return make("{0}", value.dtype, Rounded(value.integer), kind=Atom)
            case ScalarInput():
                return make("{0}", value.dtype, Scalar(value.input), kind=Atom)
            case Position():
                return make("{0}", INT64, at[0])
            case Total():
                total = make("total", INT64, kind=Given)
                return make(rounded("{0}", value.dtype), value.dtype, total)
            case Apply():
                operands = [self.broadcast(operand, at, value.shape) for operand in value.operands]
                if value.template == "{0}":
                    return operands[0]
                alarm = [AlarmNumber(value.alarm)] if value.alarm else []
                return make(value.template, value.dtype, *operands, *alarm)
            case RowStart(source=Load() as load):
                address = self.terms.ravel((*at[:-1], Index()), load.shape)
                # Two addresses, so that no kernel that stores the tensor can take this on.
                self.reads += [(load, address), (load, address._replace(offset=ONE))]
                return make("&{0}[{1}]", value.dtype, Memory(load.tensor), address, kind=Pointer)
            case Load():
                address = self.terms.ravel(at, value.shape)
                self.reads.append((value, address))
                pending = self.kernel.stores.get(value.tensor)
                if pending and pending.address == address:
                    return pending.term
                template = "float({0}[{1}])" if is_half(value.dtype) else "{0}[{1}]"
                return make(template, value.dtype, Memory(value.tensor), address, kind=Element)
        return self.element(*self._source(value, at))

    def broadcast(self, value: Value, at: Coordinates, shape: Shape) -> Term:
        """The element of `value` that stretches to `at` in `shape`."""
        extra = len(shape) - value.rank
        own = zip(at[extra:], shape[extra:], value.shape, strict=True)
        return self.element(
            value, tuple(Index() if a != b and is_unit(b) else i for i, a, b in own)
        )

    def address(self, target: Value, at: Coordinates) -> Index:
        while not isinstance(target, Load):
            target, at = self._source(target, at)
        return self.terms.ravel(at, target.shape)

    def _source(self, view: Value, at: Coordinates) -> tuple[Value, Coordinates]:
        if isinstance(view, Reshape):
            return view.source, self.terms.regroup(at, view.shape, view.source.shape)
        assert isinstance(view, View)
        picked = []
        for pick in view.picks:
            if pick.ids:
                picked.append(index_of(self.broadcast(pick.ids, at, view.shape)))
            else:
                moved = [] if pick.axis is None else [(at[pick.axis], pick.step)]
                picked.append(combine(moved, pick.start))
        return view.source, tuple(picked)

    def runs_along(self, variable: str, across: str) -> bool:
        """Whether the largest tensor read `across` has neighbouring elements along `variable`."""

        def guessed_size(read: tuple[Load, Index]) -> int:
            return math.prod(size.constant or 1024 for size in read[0].shape)

        moving = [r for r in self.reads if any(across in t.variables for t in terms_in([r[1]]))]
        return bool(moving) and variable in unit_variables(max(moving, key=guessed_size)[1])


class Kernel:
    def __init__(self) -> None:
        self.terms = Terms()
        self.tasks: list[Task] = []
        self.stores: dict[str, Store] = {}
        self.touched: dict[str, set[Index]] = {}
        self.sources: list[Term] = []
        """What it scans or multiplies, which no stored term leads to."""

    def take(self, task: Task) -> bool:
        """Adds the task if it fits. Otherwise changes nothing that matters."""
        if self.tasks and (len(self.terms) > _MAX_TERMS or len(self.tasks) >= _MAX_TASKS):
            return False
        body = Body(self)
        store = self.place(task, body)
        if store is None:
            return False
        touched = {task.tensor: {store.address}}
        for load, address in body.reads:
            touched.setdefault(load.tensor, set()).add(address)
        for tensor, addresses in touched.items():
            addresses |= self.touched.get(tensor, set())
            if len(addresses) > 1 and (tensor == task.tensor or tensor in self.stores):
                return False
        earlier = self.stores.get(task.tensor)
        self.stores[task.tensor] = (
            store._replace(whole=True) if earlier and earlier.whole else store
        )
        self.touched |= touched
        self.tasks.append(task)
        return True

    def place(self, task: Task, body: Body) -> Store | None:
        """The task's store, if its elements can be laid over this kernel's threads."""
        raise NotImplementedError

    def _store(self, task: Task, body: Body, at: Coordinates, term: Term | None = None) -> Store:
        term = term or body.element(task.value, at)
        return Store(body.address(task.target, at), term, isinstance(task.target, Load))

    def _follow(self, task: Task, body: Body, at: Coordinates, shape: Shape) -> Store | None:
        """The store of an elementwise task, if it has one element for each of `shape`."""
        own = task.target.shape
        if isinstance(task.value, Collective) or elements(own) != elements(shape):
            return None
        return self._store(task, body, self.terms.regroup(at, shape, own))


class Elementwise(Kernel):
    """Elements that are each worked out alone, counted in one line, or else `by_rows`."""

    def __init__(self, shape: Shape, *, by_rows: bool = False) -> None:
        super().__init__()
        self.size = elements(shape)
        self.rows, self.columns = (elements(shape[:-1]), shape[-1]) if by_rows else (ONE, self.size)

    def place(self, task: Task, body: Body) -> Store | None:
        at = self.terms.variable("row", self.rows), self.terms.variable("i", self.columns)
        first = 1 if self.rows == ONE else 0
        return self._follow(task, body, at[first:], (self.rows, self.columns)[first:])


def _split(value: AlongAxes) -> tuple[Shape, Shape]:
    """The axes that count the rows, and those along a row."""
    shape = value.source.shape
    outer = tuple(size for axis, size in enumerate(shape) if axis not in value.axes)
    return outer, tuple(shape[axis] for axis in value.axes)


class AlongRows(Kernel):
    """A group of threads for each row, where a row is what the first task runs along."""

    def __init__(self, first: AlongAxes) -> None:
        super().__init__()
        self.rows, self.columns = map(elements, _split(first))
        self.row = self.terms.variable("row.index", self.rows)
        self.column = self.terms.variable("col", self.columns)
        self.shape, self.at = first.source.shape, self.coordinates(first)
        probe = Body(self)
        probe.element(first.source, self.at)
        self.strided = probe.runs_along("row.index", across="col")
        """Whether neighbours in memory belong to different rows, as in a sum down columns."""

    def coordinates(self, value: AlongAxes) -> Coordinates:
        outer, inner = _split(value)
        across = iter(self.terms.unravel(self.row, outer))
        along = iter(self.terms.unravel(self.column, inner))
        return tuple(next(along if a in value.axes else across) for a in range(value.source.rank))

    @staticmethod
    def accumulator(value: AlongAxes) -> str:
        return f"{value.fold}<{held_as(value.source.dtype)}>"


class Rows(AlongRows):
    """Reductions, with the elementwise work before, between and after them."""

    def place(self, task: Task, body: Body) -> Store | None:
        value = task.value
        if isinstance(value, Reduction):
            if tuple(map(elements, _split(value))) != (self.rows, self.columns):
                return None
            source = body.element(value.source, self.coordinates(value))
            fold = self.terms.make(self.accumulator(value), value.dtype, source, kind=Fold)
            store: Store | None = self._store(
                task, body, self.terms.unravel(self.row, value.shape), fold
            )
        else:
            store = self._follow(task, body, (self.row,), (self.rows,))
        if store:
            store = store._replace(per_row=True)
        else:
            store = self._follow(task, body, self.at, self.shape)
        most = _MAX_PASSES if self._fits_a_block() else 1
        return store if store and passes_for(store) <= most else None

    def _fits_a_block(self) -> bool:
        """Whether the GPU stays busy with each row in one block, as a second pass needs."""
        if self.columns.constant is not None and self.columns.constant <= SHORT_ROW:
            return True
        return not self.strided and (self.rows.constant or _MANY_ROWS) >= _MANY_ROWS


def passes_for(store: Store) -> int:
    """How many passes over the row a store takes."""
    used = terms_in([store.term, store.address])
    return max(term.passes for term in used) + (not store.per_row)


class Scans(AlongRows):
    """One running total, with the elementwise work before and after it."""

    def __init__(self, first: Scan) -> None:
        super().__init__(first)
        self.first = first

    def place(self, task: Task, body: Body) -> Store | None:
        if self.tasks:
            return self._follow(task, body, self.at, self.shape)
        self.sources += [
            body.broadcast(each, self.at, self.shape) for each in self.first.children()
        ]
        return self._store(task, body, self.at, body.element(Total(task.value.dtype, ()), ()))


class Sorts(Kernel):
    """The order of each row, with the elementwise work before it."""

    def __init__(self, first: Ranking) -> None:
        super().__init__()
        self.first = first
        outer, [self.columns] = _split(first)
        self.rows, self.kept = elements(outer), first.shape[first.axes[0]]
        self._across = self.terms.unravel(self.terms.variable("row", self.rows), outer)

    def place(self, task: Task, body: Body) -> Store | None:
        if self.tasks:
            return None
        [axis], variable = self.first.axes, self.terms.variable
        read, stored = (
            (*self._across[:axis], along, *self._across[axis:])
            for along in (variable("k", self.columns), variable("col", self.kept))
        )
        self.sources.append(body.element(self.first.source, read))
        return self._store(task, body, stored, body.element(Total(INT64, ()), ()))


class Factor(NamedTuple):
    """One side of a product."""

    term: Term
    side: str
    """The variable that counts its rows or columns."""
    size: Expression
    along_k: bool
    """Whether its memory runs along the sum."""


class Tiles(Kernel):
    """A batch of matrices made in tiles, with the elementwise work before and after."""

    total: Term
    """An element of the result, before any work on it."""

    def __init__(self, shape: Shape, depth: Expression) -> None:
        super().__init__()
        self.shape, self.depth = shape, depth
        *batch, self.height, self.width = shape
        self.batches = elements(tuple(batch))
        variable = self.terms.variable
        self.batch = self.terms.unravel(variable("tile.batch", self.batches), tuple(batch))
        self.row, self.column = variable("row", self.height), variable("col", self.width)
        self.k = variable("k", depth)

    def place(self, task: Task, body: Body) -> Store | None:
        at = *self.batch, self.row, self.column
        if self.tasks:
            return self._follow(task, body, at, self.shape)
        self._read_operands(body)
        self.total = body.element(Total(task.value.dtype, ()), ())
        return self._store(task, body, at, self.total)

    def _read_operands(self, body: Body) -> None:
        raise NotImplementedError

    def _read(self, body: Body, matrix: Value, *at: Index) -> Term:
        return body.broadcast(matrix, (*self.batch, *at), self.shape[:-2] + matrix.shape[-2:])


class Product(Tiles):
    left: Factor
    right: Factor

    def __init__(self, first: MatrixProduct) -> None:
        super().__init__(first.shape, first.left.shape[-1])
        self.first = first

    def _read_operands(self, body: Body) -> None:
        def factor(matrix: Value, side: str, size: Expression, *at: Index) -> Factor:
            own = Body(self)
            term = self._read(own, matrix, *at)
            body.reads += own.reads
            self.sources.append(term)
            return Factor(term, side, size, not own.runs_along(side, across="k"))

        self.left = factor(self.first.left, "row", self.height, self.row, self.k)
        self.right = factor(self.first.right, "col", self.width, self.k, self.column)


class Attending(Tiles):
    """Its sources are a query, a key, a score and a value."""

    def __init__(self, first: Attention) -> None:
        super().__init__(first.shape, first.queries.shape[-1])
        self.first = first
        self.length = first.values.shape[-2]

    def _read_operands(self, body: Body) -> None:
        key = self.terms.variable("key", self.length)
        places = (self.row, self.k), (self.k, key), (self.row, key), (key, self.column)
        for matrix, at in zip(self.first.children(), places, strict=True):
            self.sources.append(self._read(body, matrix, *at))


def kernel_for(task: Task) -> Kernel:
    """An empty kernel of the kind that the task needs."""
    match task.value:
        case Reduction():
            return Rows(task.value)
        case Scan():
            return Scans(task.value)
        case Ranking():
            return Sorts(task.value)
        case MatrixProduct():
            return Product(task.value)
        case Attention():
            return Attending(task.value)
    return Elementwise(task.target.shape)
