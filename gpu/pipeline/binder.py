"""Turns steps into actions: finds each kernel, checks its arguments, and adds hidden tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from dataclasses import replace
from typing import Any, TypeVar

from gpu.compiler.binary import Variable
from gpu.driver.interface import DeviceInfo
from gpu.errors import Code, Failure
from gpu.pipeline.actions import (
    Action,
    Choice,
    CopyAction,
    Decision,
    FillAction,
    LaunchAction,
    Number,
    Packed,
    Place,
    ProductAction,
    Slot,
    Task,
    Unroll,
)
from gpu.pipeline.arguments import Arguments, Window, holds, number_as, window_of, written_by
from gpu.pipeline.expressions import (
    ONE,
    ZERO,
    Expression,
    ExpressionError,
    cdiv,
    integer,
    maximum,
    minimum,
    names_in,
    product,
)
from gpu.pipeline.geometry import Geometry
from gpu.pipeline.model import (
    STATUS,
    ChoiceStep,
    CopyStep,
    FillStep,
    IfStep,
    KernelStep,
    Parsed,
    ProductStep,
    Reference,
    RepeatStep,
    Requirement,
    Scalar,
    Step,
    Tensor,
    WhileStep,
    loop_limit,
    marks_of,
    spell,
    walk,
)
from gpu.pipeline.modules import FILL64, TEST_IF, TEST_WHILE, Modules
from gpu.pipeline.overloads import choose, parameters_for
from gpu.pipeline.plan import PIECE, Home
from gpu.pipeline.problems import Problems, child
from gpu.pipeline.sizes import Check, Count, ProductSizes, open_checks
from gpu.pipeline.types import DTYPES, brief, encode, is_float, misfit

_Part = TypeVar("_Part")
_BYTE, _WORD, _LONG = DTYPES["uint8"], DTYPES["uint32"], DTYPES["uint64"]


def writes_of(step: Step, modules: Modules) -> Set[str]:
    """The tensors that a step may write, outside its nested steps and `compute` text."""
    if isinstance(step, CopyStep | FillStep | ProductStep):
        return {step.target.tensor}
    if not isinstance(step, KernelStep):
        return set()
    overloads = modules.overloads(step)
    if len(overloads) == 1:
        return written_by(step, parameters_for(step, overloads[0].signature))
    # Any of them may be meant: the choice needs the tensors' types, which lowering may add.
    return {name for each in overloads for name in written_by(step, each.signature.parameters)}


class Binder:
    def __init__(self, parsed: Parsed, modules: Modules, device: DeviceInfo) -> None:
        self._parsed = parsed
        self._modules = modules
        self._device = device
        self._problems = Problems()
        self._windows: dict[Reference, Window] = {}
        self._geometries: dict[Geometry, Geometry] = {}
        self._parts: dict[Any, Any] = {}
        self._variables: set[str | None] = set()
        self.alarms = list(parsed.alarms)
        self.hidden: dict[str, Tensor] = {}
        self.by_value: set[str] = set()
        """The input tensors whose elements some kernel gets as an argument."""
        self.exclusive = False
        """Whether a replay changes module variables."""

        writes = [writes_of(step, modules) for step in walk(parsed.steps)]
        self._written = set[str]().union(*writes)
        self.state_written = frozenset(self._written & parsed.state.keys())
        self.state_marked = self.state_written - {
            name for names in writes for name in names if marks_of(name) not in names
        }
        self.fresh = frozenset(self._written & parsed.constants.keys())
        """The constants of which each lane needs its own copy."""
        self._tensors = {**parsed.tensors, STATUS: Tensor(_WORD, (ONE,))}
        for name, (tensor, _) in parsed.state.items():
            pieces = cdiv(product(tensor.shape) * tensor.dtype.itemsize, PIECE)
            marks = Window(Place(Home.MARKS, name, ZERO), Tensor(_BYTE, (pieces,)), pieces, True)
            self._windows[Reference(marks_of(name))] = marks
        for name in parsed.outputs:
            if name not in self._written:
                self._problems.add(child("/outputs", name), f"no step writes the output '{name}'")
        tasks = self._tasks(parsed.steps)
        self.tasks = (*self._set_variables(), *tasks)
        self._problems.raise_if_any()
        if self.alarms:
            self.hidden[STATUS] = self._tensors[STATUS]

    def _window(self, reference: Reference) -> Window:
        if reference not in self._windows:
            name, home = reference.tensor, Home.LANE
            if name in self._parsed.state:
                home = Home.STATE
            elif name in self._parsed.constants and name not in self.fresh:
                home = Home.CONSTANT
            self._windows[reference] = window_of(reference, self._tensors[name], home)
        return self._windows[reference]

    def _hide(self, name: str, tensor: Tensor) -> Window:
        self.hidden[name] = self._tensors[name] = tensor
        return self._window(Reference(name))

    def _tasks(self, steps: Iterable[Step]) -> tuple[Task, ...]:
        tasks: list[Task] = []
        for step in steps:
            try:
                tasks += self._bind(step)
            except ExpressionError as error:
                self._problems.add(step.pointer, str(error))
            except Failure as failure:
                if failure.code is Code.InvalidParameter:
                    failure.step = failure.step or step.label
                raise
        return tuple(tasks)

    def _bind(self, step: Step) -> Iterator[Task]:
        match step:
            case KernelStep():
                yield self._launch(step)
            case ProductStep():
                yield self._product(step)
            case CopyStep():
                yield from self._copies(step)
            case FillStep():
                yield self._fill(self._window(step.target), step.value, step.label)
            case RepeatStep():
                self._variables.add(step.variable)
                count = Count(step.count, "repeat", step.label)
                if not count.names:
                    count.measure({})
                yield Unroll(count, step.variable, self._tasks(step.steps))
            case ChoiceStep():
                selector = Count(step.selector, "choice", step.label)
                yield Choice(selector, tuple(map(self._tasks, step.options)))
            case WhileStep() | IfStep():
                yield self._decision(step)

    def _launch(self, step: KernelStep) -> LaunchAction:
        inputs = self._parsed.inputs
        overload = choose(step, self._modules.overloads(step), inputs, self._window)
        kernel = self._modules.use(step.kernel, overload)
        parameters = parameters_for(step, kernel.signature)
        arguments = Arguments(step, parameters, inputs, self._window)
        for name in sorted(arguments.by_value & self._written):
            detail = f"'{name}' goes by value, as the request sent it, so no step may write it"
            self._problems.add(child(step.pointer, "args"), detail)
        self.by_value |= arguments.by_value
        written = written_by(step, parameters)
        slots = [_protected(slot, written) for slot in arguments.slots]
        geometry = Geometry.of(step, kernel.signature, self._device)
        if (known := self._geometries.setdefault(geometry, geometry)) is geometry:
            geometry.check_fixed_sizes()
        return LaunchAction(
            step=step.label,
            kernel=kernel,
            geometry=known,
            args=tuple(map(self._share, slots)),
            read_only=_unwritten(slots, written),
            requires=open_checks(step.requires, step.label),
            checks=open_checks(arguments.requirements, step.label),
            reads=self._share(kernel.reads.union(arguments.tensors)),
            # Alarms are raised by an atomic, so their order does not matter.
            writes=self._share(kernel.writes | written - {STATUS}),
            overwrites=step.overwrites,
            statement=step.statement,
        )

    def _product(self, step: ProductStep) -> ProductAction:
        matrices = step.target, step.left, step.right
        windows = [self._window(Reference(matrix.tensor)) for matrix in matrices]
        places = tuple(
            window.place._replace(offset=matrix.offset * window.tensor.dtype.itemsize)
            for matrix, window in zip(matrices, windows, strict=True)
        )
        requires = open_checks(step.requires, step.label)
        named = names_in(place.offset for place in places).union(*(c.names for c in requires))
        sizes = ProductSizes(
            extents=(step.m, step.n, step.k, step.batch),
            leading=tuple(matrix.leading for matrix in matrices),
            strides=tuple(matrix.stride for matrix in matrices),
            scalars=named.intersection(self._parsed.inputs),
            step=step.label,
        )
        return ProductAction(
            step=step.label,
            places=places,
            transposed=tuple(matrix.transposed for matrix in matrices),
            sizes=sizes,
            dtype=windows[1].tensor.dtype.name,
            result=windows[0].tensor.dtype.name,
            tf32=step.tf32,
            requires=requires,
            reads=frozenset([step.left.tensor, step.right.tensor]),
            writes=frozenset([step.target.tensor]),
            overwrites=step.overwrites,
            statement=step.statement,
        )

    def _share(self, part: _Part) -> _Part:
        """One copy of what many steps have alike keeps a long program small and quick to send."""
        shared: _Part = self._parts.setdefault(part, part)
        return shared

    def _support(
        self, name: str, step: str | None, threads: Expression, *args: Slot
    ) -> LaunchAction:
        kernel = self._modules.support(name)
        block = ONE if threads == ONE else integer(256)
        sizes = (threads,), (block,), True, ZERO, None, False
        geometry = Geometry(*sizes, kernel.signature, self._device, name, step)
        return LaunchAction(step=step, kernel=kernel, geometry=geometry, args=args)

    def _copies(self, step: CopyStep) -> Iterator[Task]:
        source, target = self._window(step.source), self._window(step.target)
        if source.tensor.dtype != target.tensor.dtype:
            self._problems.add(
                step.pointer,
                f"cannot copy {spell(*source.tensor)} to {spell(*target.tensor)}; "
                "a compute step converts between types",
            )
            return
        what = f"the number of elements of {step.target}, to hold {step.source},"
        fits = Requirement(
            target.elements, source.elements, source.elements, step.target.tensor, what
        )
        checks = open_checks((*source.requirements, *target.requirements, fits), step.label)
        if not _may_overlap(source, target):
            yield _copy(target, source, step.label, checks)
            return
        # A memcpy between overlapping ranges is undefined, so this one goes by way of scratch.
        room = product(source.tensor.shape)
        if not source.elements.names & self._variables:
            room = maximum(minimum(source.elements, room), 0)
        scratch = self._hide(f"${step.source.tensor}[{room}]", Tensor(source.tensor.dtype, (room,)))
        yield _copy(scratch, source, step.label, checks)
        yield _copy(target, scratch._replace(elements=source.elements), step.label, checks)

    def _fill(
        self, target: Window, value: Scalar | Expression | float | bool, step: str | None
    ) -> Action:
        dtype, name = target.tensor.dtype, target.place.name
        field = (value.name if isinstance(value, Scalar | Expression) else None) or "value"
        element = number_as(value, dtype, self._parsed.inputs, field)
        if element is None:
            got = "a float scalar" if isinstance(value, Scalar) else brief(value)
            raise misfit(field, f"of a kind that {dtype.name} takes", got)
        if isinstance(element, bytes) and element[:4] == element[4:]:
            element = element[:4]
        action: Action
        if (len(element) if isinstance(element, bytes) else dtype.itemsize) <= 4:
            size = Count(target.size, name, step)
            action = FillAction(step=step, target=target.place, element=element, size=size)
        else:
            count = Number(target.elements, _LONG, name)
            action = self._support(FILL64, step, target.elements, target.place, element, count)
        return replace(
            action,
            requires=open_checks(target.requirements, step),
            writes=frozenset([name]),
            overwrites=frozenset([name] if target.whole else []),
        )

    def _decision(self, step: WhileStep | IfStep) -> Decision:
        flag, requirements = self._flag(step)
        progress = self._hide(f"$progress{step.pointer}", Tensor(_LONG, (integer(2),))).place
        width = encode(flag.tensor.dtype.itemsize, _WORD, "width")

        def test(kernel: str, *more: Slot) -> LaunchAction:
            condition = b""  # Unrolling puts in a new one for each node.
            return replace(
                self._support(
                    kernel, step.label, ONE, condition, progress, flag.place, width, *more
                ),
                checks=open_checks(requirements, step.label),
                reads=frozenset([flag.place.name, *([STATUS] if more else [])]),
                writes=frozenset([progress.name]),
            )

        if isinstance(step, IfStep):
            bodies = self._tasks(step.steps), self._tasks(step.otherwise)
            return Decision(test(TEST_IF), None, progress.name, bodies)
        limit = Number(step.limit, _LONG, "max")
        if not limit.names:
            limit.resolve({})
        self.alarms.append(loop_limit(step))
        rest = limit, Place(Home.LANE, STATUS, ZERO), encode(len(self.alarms), _WORD, "alarm")
        first, again = test(TEST_WHILE, *rest, b"\1"), test(TEST_WHILE, *rest, b"\0")
        return Decision(first, again, progress.name, (self._tasks(step.steps),))

    def _flag(self, step: WhileStep | IfStep) -> tuple[Window, tuple[Requirement, ...]]:
        flag, name = self._window(step.flag), step.flag.tensor
        pointer = child(step.pointer, "if" if isinstance(step, IfStep) else "while")
        if is_float(flag.tensor.dtype) or flag.elements.constant not in (1, None):
            detail = f"a flag is one integer or bool, but '{name}' is {spell(*flag.tensor)}"
            self._problems.add(pointer, detail)
            return flag, ()
        starts_at_zero = name in self._parsed.buffers or name in self._parsed.outputs
        if starts_at_zero and name not in self._written:
            self._problems.add(pointer, f"no step sets the flag '{name}'")
        what = f"the number of elements of the flag {step.flag}"
        return flag, (*flag.requirements, Requirement(flag.elements, ONE, ONE, name, what))

    def _set_variables(self) -> Iterator[Task]:
        """Each replay starts with them at their initial or `symbols` values."""
        modules, setters = self._modules, {}
        changing = set(modules.written)
        for name, variable, symbol, filler in self._symbols():
            dtype = (self._tensors.get(filler) or self._parsed.inputs[filler]).dtype
            if not holds(variable.dtype, dtype):
                failure = misfit(filler, f"of {variable.dtype}, to fill '{symbol}'", dtype.name)
                failure.hint = "Declare it with the variable's element type."
                raise failure
            setters[name] = self._setter(self._variable(Home.VARIABLE, name), symbol, filler)
            if filler in self._parsed.inputs:
                changing.add(name)
        self.exclusive = bool(changing)
        for name in sorted(changing):
            if not (name in setters and setters[name].overwrites):
                initial = self._variable(Home.INITIAL, name)
                yield _copy(self._variable(Home.VARIABLE, name), initial, None)
        yield from setters.values()

    def _symbols(self) -> Iterator[tuple[str, Variable, str, str]]:
        """Each variable that is filled: its name here, itself, its key, and what fills it."""
        for at, module in self._parsed.modules.items():
            holder = child("/modules", at) if at else ""
            for symbol, filler in module.symbols.items():
                if not (found := self._modules.variables_named(at, symbol)):
                    pointer = child(holder, "symbols", symbol)
                    self._problems.add(pointer, f"no variable {brief(symbol)}")
                yield from ((name, variable, symbol, filler) for name, variable in found.items())

    def _variable(self, home: Home, name: str) -> Window:
        size = integer(self._modules.variables[name].size)
        return Window(Place(home, name, ZERO), Tensor(_BYTE, (size,)), size, whole=True)

    def _setter(self, variable: Window, symbol: str, filler: str) -> Action:
        what = f"the size in bytes of '{filler}', to fill '{symbol}',"
        if filler not in self._tensors:
            dtype = self._parsed.inputs[filler].dtype
            cell = variable._replace(tensor=Tensor(dtype, (ONE,)), elements=ONE)
            Check(Requirement(cell.size, variable.size, variable.size, filler, what), None).verify(
                {}
            )
            return self._fill(cell, Scalar(filler), None)
        source = self._window(Reference(filler))
        fits = Requirement(source.size, None, variable.size, filler, what)
        target = variable._replace(whole=source.size == variable.size)
        return _copy(target, source, None, open_checks([fits], None))


def _unwritten(slots: Iterable[Slot], written: Set[str]) -> tuple[int, ...]:
    places = ((index, slot) for index, slot in enumerate(slots) if isinstance(slot, Place))
    return tuple(index for index, place in places if place.name not in written)


def _protected(slot: Slot, written: Set[str]) -> Slot:
    if not isinstance(slot, Packed):
        return slot
    return slot._replace(read_only=_unwritten((place for _, place in slot.places), written))


def _copy(
    target: Window, source: Window, step: str | None, checks: tuple[Check, ...] = ()
) -> CopyAction:
    return CopyAction(
        step=step,
        target=target.place,
        source=source.place,
        size=Count(source.size, source.place.name, step),
        requires=checks,
        reads=frozenset([source.place.name]),
        writes=frozenset([target.place.name]),
        overwrites=frozenset([target.place.name] if target.whole else []),
    )


def _may_overlap(source: Window, target: Window) -> bool:
    if source.place.name != target.place.name:
        return False
    gap = target.place.offset - source.place.offset
    margins = (gap - source.size).constant, (-gap - source.size).constant
    return not any(margin is not None and margin >= 0 for margin in margins)
