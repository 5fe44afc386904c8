"""Records a run of statements as tasks. A temporary stays lazy until something forces it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpu.compute.sizes import elements
from gpu.compute.syntax import LoweringError, Statement
from gpu.compute.values import Apply, Load, Reshape, Value, View, is_hidden, permuted
from gpu.driver.interface import DeviceInfo
from gpu.errors import Code
from gpu.pipeline.expressions import Expression, integer, maximum, names_in, product, symbol
from gpu.pipeline.model import Input, Reference, RepeatStep, Requirement, Shape, Tensor, WhileStep
from gpu.pipeline.plan import Alarm
from gpu.pipeline.types import INTEGER_RANGES, DType

MAX_WEIGHT = 64
"""A heavier value is stored. That bounds recursion and repeated work; and a store that is only
read in its own kernel costs nothing, since it stays in a register."""


class Task(NamedTuple):
    """`target[...] = value`, where `target` is a `Load` of `tensor` or a view of one."""

    tensor: str
    target: Value
    value: Value
    statements: tuple[Statement, ...]
    requires: tuple[Requirement, ...] = ()


class Loop(NamedTuple):
    """A loop around the tasks from `start` to before `end`. Its step holds no steps."""

    step: RepeatStep | WhileStep
    start: int
    end: int


class KeptAxis(NamedTuple):
    """One that `squeeze` kept, and that NumPy would drop in a request where its size is 1."""

    size: Expression
    leads: bool
    what: str
    blame: str


@dataclass
class Catalogue:
    """What the whole pipeline knows by name. It grows as steps are lowered."""

    tensors: dict[str, Tensor]
    scalars: dict[str, Input]
    dims: frozenset[str]
    constants: frozenset[str]
    """The tensors that no step writes, which a kernel may read before it waits for its inputs."""
    device: DeviceInfo
    tf32: bool
    state: frozenset[str]
    alarms: dict[tuple[str, str], tuple[int, Alarm]] = field(default_factory=dict)
    undeclared: set[str] = field(default_factory=set)
    """The targets that became buffers, because they outlive their run of steps."""
    ceilings: dict[Expression, Expression] = field(default_factory=dict)
    """For the size of a slice, the size of the axis that it came from."""
    lasting: set[str] = field(default_factory=set)
    """The hidden tensors that outlive a round of a loop, and so have memory of their own."""
    reshapes: list[tuple[Counter[Expression], Expression]] = field(default_factory=list)
    """The sizes of a reshape that change from round to round, and the most that they make up."""
    kept_axes: dict[Value | str, tuple[KeptAxis, ...]] = field(default_factory=dict)
    """Those of a value, or of the buffer of that name."""

    def temporary(self, dtype: DType, shape: Shape) -> Load:
        name = f"${len(self.tensors)}"
        self.tensors[name] = Tensor(dtype, shape)
        return Load(dtype, shape, name)

    def ceiling(self, shape: Shape) -> Shape:
        """Sizes whose product is enough for every round of the enclosing loops, if one is known."""
        sizes = Counter(self.ceilings.get(size, size) for size in shape)
        for varying, most in self.reshapes:
            if sizes & varying:
                sizes = sizes - varying + Counter([most])
        return tuple(sizes.elements())

    def pass_on_kept_axes(self, source: Value | str, target: Value | str) -> None:
        if source in self.kept_axes:
            self.kept_axes[target] = self.kept_axes[source]

    def alarm_number(self, alarm: Alarm) -> int:
        key = alarm.step, alarm.detail + alarm.members.get("field", "")
        return self.alarms.setdefault(key, (len(self.alarms) + 1, alarm))[0]


def stored_order(value: Value, tensors: Set[str] | None = None) -> tuple[int, ...] | None:
    """Its axes in the order that memory has them, if it is made of one of `tensors`, or of any."""
    if tensors is not None and tensors.isdisjoint(value.reads):
        return None
    match value:
        case Load() | Reshape():
            return tuple(range(value.rank))
        case View(picks=picks, source=source) if order := stored_order(source, tensors):
            axes = tuple(axis for at in order if (axis := picks[at].axis) is not None)
            return axes if sorted(axes) == list(range(value.rank)) == sorted(order) else None
        case Apply():
            whole = (each for each in value.operands if each.shape == value.shape)
            return next(filter(None, (stored_order(each, tensors) for each in whole)), None)
    return None


class Trace:
    """One run of consecutive `compute` steps."""

    statement: Statement

    def __init__(self, catalogue: Catalogue, variables: frozenset[str], naturals: frozenset[str]):
        self.catalogue = catalogue
        self.variables = variables
        """Those of the enclosing `repeat` steps."""
        self.naturals = naturals | variables
        """The names that are never negative."""
        self.tasks: list[Task] = []
        self.loops: list[Loop] = []
        """Those that `repeat` and `while_` made, outer ones first."""
        self.locals: dict[str, Value] = {}
        self.products: set[str] = set()
        """The temporaries that the kernels of products store."""
        self.reordered: set[str] = set()
        """The temporaries that are stored in another order of axes than they are read in."""
        self._readers: dict[str, dict[str, None]] = defaultdict(dict)
        self._statements: list[Statement] = []
        self._requires: dict[Requirement, None] = {}

    def begin(self, statement: Statement) -> None:
        self.statement = statement
        self._statements.append(statement)

    def finish(self) -> list[Task]:
        self._settle_requirements(0)
        return self.tasks

    def _settle_requirements(self, first: int) -> None:
        """Gives those that no task has yet to the last one, if that is `first` or later."""
        if len(self.tasks) > first and self._requires:
            last = self.tasks[-1]
            self.tasks[-1] = last._replace(requires=(*last.requires, *self._requires))
            self._requires = {}

    def variable(self, dtype: DType, shape: Shape) -> Load:
        """A tensor to `store` in, which keeps its value from round to round and after a loop."""
        variable = self.catalogue.temporary(dtype, shape)
        self.catalogue.lasting.add(variable.tensor)
        return variable

    @contextmanager
    def repeat(self, count: Expression) -> Iterator[Expression]:
        """Runs the tasks that are made inside `count` times, and gives the number of the round."""
        pointer, label = self._loop_names()
        name, outside = f"$round{pointer}", (self.variables, self.naturals)
        self.variables, self.naturals = self.variables | {name}, self.naturals | {name}
        with self._loop(
            RepeatStep(pointer=pointer, label=label, count=count, variable=name, steps=())
        ):
            yield symbol(name)
        self.variables, self.naturals = outside

    def while_(self, flag: Load, limit: Expression) -> AbstractContextManager[None]:
        """Runs the tasks that are made inside while `flag`, a variable, is set."""
        pointer, label = self._loop_names()
        return self._loop(
            WhileStep(
                pointer=pointer, label=label, flag=Reference(flag.tensor), limit=limit, steps=()
            )
        )

    def _loop_names(self) -> tuple[str, str]:
        step = self.statement.step
        return f"{step.pointer}/loops/{len(self.loops)}", step.label

    @contextmanager
    def _loop(self, step: RepeatStep | WhileStep) -> Iterator[None]:
        place, start, waiting = len(self.loops), len(self.tasks), self._requires
        self.loops.append(Loop(step, start, start))
        self._requires = {}
        yield
        self._settle_requirements(start)
        self.loops[place], self._requires = Loop(step, start, len(self.tasks)), waiting

    def require(
        self,
        value: Expression,
        low: Expression | None,
        high: Expression | None,
        what: str,
        blame: str = "",
    ) -> None:
        """`low <= value <= high`: checked now if it can be, else on every request."""
        margins = [value - low] if low is not None else []
        margins += [high - value] if high is not None else []
        if any(margin.constant is not None and margin.constant < 0 for margin in margins):
            bounds = f"from {low} to {high}" if low and high else f"at least {low}"
            bounds = str(low) if low == high else bounds if low else f"at most {high}"
            raise LoweringError(f"{what} must be {bounds}, but is {value}")
        if any(margin.constant is None for margin in margins):
            blame = blame or min(value.names, default=self.statement.target)
            step = self.statement.step.label
            self._requires[Requirement(value, low, high, blame, what, step)] = None

    def exact(self, value: Value) -> Expression:
        """An integer that the host knows. Scalars would wrap around in NumPy, so they must not."""
        assert value.exact is not None
        if isinstance(value, Apply) and value.dtype in INTEGER_RANGES:
            low, high = map(integer, INTEGER_RANGES[value.dtype])
            self.require(value.exact, low, high, f"{value.exact}, as {value.dtype.name},")
        pending = list(value.children())
        while pending:
            if (child := pending.pop()).exact is not None:
                self.exact(child)
            else:
                pending += child.children()
        return value.exact

    def alarm(self, culprit: Value, expected: str, got: str) -> int:
        """The number of an InvalidParameter that a kernel raises about `culprit`'s elements."""
        blame, step = culprit.name or self.statement.target, self.statement.step.label
        detail = f"`{self.statement.text}` needs {expected}, but got {got}"
        members = {"field": blame, "expected": expected, "got": got}
        return self.catalogue.alarm_number(Alarm(Code.InvalidParameter.name, step, detail, members))

    def spill(self, value: Value) -> Value:
        """The same value, read from a new temporary."""
        target = self.catalogue.temporary(value.dtype, value.shape)
        self.store(target.tensor, target, value)
        stored = replace(target, weak=value.weak, is_truth=value.is_truth, exact=value.exact)
        self.catalogue.pass_on_kept_axes(value, stored)
        return stored

    def spill_in_order(self, value: Value) -> Value:
        """As `spill`, but laid out as the reordered temporary that it is made from, if any."""
        order = stored_order(value, self.reordered)
        if order is None or order == tuple(range(value.rank)):
            return self.spill(value)
        stored = self.spill(permuted(value, order))
        self.reordered |= stored.reads
        result = permuted(stored, [order.index(axis) for axis in range(value.rank)])
        self.catalogue.pass_on_kept_axes(value, result)
        return result

    def note_reshape(self, old: Shape, new: Shape) -> None:
        """Bounds the memory of temporaries whose sizes a reshape takes from a loop variable."""
        most = elements(self.catalogue.ceiling(old))
        varying = [
            size for size in new if names_in(self.catalogue.ceiling((size,))) & self.variables
        ]
        if varying and not most.names & self.variables:
            # Beside a size of 0, the others could be anything.
            largest = product(maximum(size, 1) for size in varying)
            self.require(largest, None, maximum(most, 1), "the product of the sizes of a reshape")
            self.catalogue.reshapes.append((Counter(varying), maximum(most, 1)))

    def lighten(self, value: Value) -> Value:
        return self.spill_in_order(value) if value.weight > MAX_WEIGHT else value

    def settle(self, value: Value) -> Value:
        """Prepares a value that will be read many times over.

        Work on the result of an earlier kernel is better done once, at the end of that kernel.
        """
        follows_kernel = any(map(is_hidden, value.reads))
        costly = follows_kernel or value.weight > MAX_WEIGHT // 4
        return self.spill(value) if costly and not value.is_view else value

    def keep(self, value: Value, uses: int) -> Value:
        """Prepares a value that will be used so many times. It is stored where that saves work."""
        if len(value.reads) > 1:
            self.catalogue.pass_on_kept_axes(value, value := self.finish_product(value))
        shared = uses > 1 and len(value.reads) > 1 and not value.is_view
        return self.spill_in_order(value) if shared else value

    def finish_product(self, value: Value) -> Value:
        """Stores elementwise work on a product, while the product's own kernel can still do it."""
        if value.is_view or not self._follows_product(value):
            return value
        if isinstance(value, Apply) and value.operation == "cast":
            [source] = value.operands
            if source.dtype.itemsize < value.dtype.itemsize:  # Fewer bytes will do.
                return replace(value, operands=(self.finish_product(source),))
        stored = self.spill_in_order(value)
        self.products |= stored.reads
        return stored

    def _follows_product(self, value: Value) -> bool:
        in_order = isinstance(value, Apply | Reshape) or (
            isinstance(value, View) and stored_order(value, self.reordered)
        )
        if self.products.isdisjoint(value.reads) or not in_order:
            return isinstance(value, Load) and value.tensor in self.products
        whole = (each for each in value.children() if elements(each.shape) == elements(value.shape))
        return any(map(self._follows_product, whole))

    def bind(self, name: str, value: Value) -> None:
        self.locals[name] = value
        for tensor in value.reads:
            self._readers[tensor][name] = None

    def store(self, tensor: str, target: Value, value: Value, *, owner: str = "") -> None:
        """Every local but `owner` that reads `tensor` keeps the value that it has now."""
        for name in self._readers.pop(tensor, ()):
            if name in self.locals and tensor in self.locals[name].reads:
                kept = self.locals[name]
                self.bind(name, kept if name == owner else self.spill(kept))
        statements = tuple(self._statements or [self.statement])
        self.tasks.append(Task(tensor, target, value, statements, tuple(self._requires)))
        self._statements, self._requires = [], {}
