"""Records a run of statements as tasks. A temporary stays lazy until something forces it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpu.compute.sizes import elements
from gpu.compute.syntax import LoweringError, Statement
from gpu.compute.values import Apply, Load, Reshape, Value, is_hidden
from gpu.driver.interface import DeviceInfo
from gpu.errors import Code
from gpu.pipeline.expressions import Expression, integer
from gpu.pipeline.model import Input, Requirement, Shape, Tensor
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
    kept_axes: dict[Value | str, tuple[KeptAxis, ...]] = field(default_factory=dict)
    """Those of a value, or of the buffer of that name."""

    def temporary(self, dtype: DType, shape: Shape) -> Load:
        name = f"${len(self.tensors)}"
        self.tensors[name] = Tensor(dtype, shape)
        return Load(dtype, shape, name)

    def ceiling(self, shape: Shape) -> Shape:
        """A shape that is large enough for every round of the enclosing loops, if one is known."""
        return tuple(self.ceilings.get(size, size) for size in shape)

    def pass_on_kept_axes(self, source: Value | str, target: Value | str) -> None:
        if source in self.kept_axes:
            self.kept_axes[target] = self.kept_axes[source]

    def alarm_number(self, alarm: Alarm) -> int:
        key = alarm.step, alarm.detail + alarm.members.get("field", "")
        return self.alarms.setdefault(key, (len(self.alarms) + 1, alarm))[0]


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
        self.locals: dict[str, Value] = {}
        self.products: set[str] = set()
        """The temporaries that the kernels of products store."""
        self._readers: dict[str, dict[str, None]] = defaultdict(dict)
        self._statements: list[Statement] = []
        self._requires: dict[Requirement, None] = {}

    def begin(self, statement: Statement) -> None:
        self.statement = statement
        self._statements.append(statement)

    def finish(self) -> list[Task]:
        if self.tasks and self._requires:
            last = self.tasks[-1]
            self.tasks[-1] = last._replace(requires=(*last.requires, *self._requires))
        return self.tasks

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
        if isinstance(value, Apply) and not value.weak:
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

    def lighten(self, value: Value) -> Value:
        return self.spill(value) if value.weight > MAX_WEIGHT else value

    def settle(self, value: Value) -> Value:
        """Prepares a value that will be read many times over.

        Work on the result of an earlier kernel is better done once, at the end of that kernel.
        """
        follows_kernel = any(map(is_hidden, value.reads))
        costly = follows_kernel or value.weight > MAX_WEIGHT // 4
        return self.spill(value) if costly and not value.is_view else value

    def finish_product(self, value: Value) -> Value:
        """Stores elementwise work on a product, while the product's own kernel can still do it."""
        if value.is_view or not self._follows_product(value):
            return value
        if isinstance(value, Apply) and value.operation == "cast":
            [source] = value.operands
            if source.dtype.itemsize < value.dtype.itemsize:  # Fewer bytes will do.
                return replace(value, operands=(self.finish_product(source),))
        stored = self.spill(value)
        self.products |= stored.reads
        return stored

    def _follows_product(self, value: Value) -> bool:
        if self.products.isdisjoint(value.reads) or not isinstance(value, Apply | Reshape):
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
