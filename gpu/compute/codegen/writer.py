"""Spells terms as C++, and collects the parameters that they need."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from gpu.compute.codegen.module import Function, Module, indent
from gpu.compute.codegen.runs import SINGLE, Change, Changes, Run
from gpu.compute.kernels import Store
from gpu.compute.operations import held_as, is_half, stored_as, unrounded
from gpu.compute.scratch import Scratch, Workspace
from gpu.compute.sizes import elements
from gpu.compute.stages import Stage, quotes
from gpu.compute.terms import (
    AlarmNumber,
    Atom,
    Digit,
    Element,
    Fold,
    Given,
    Index,
    Operand,
    Pointer,
    Rounded,
    Term,
    Variable,
    reachable,
)
from gpu.compute.trace import Catalogue
from gpu.compute.values import INT64
from gpu.pipeline.expressions import ONE, ZERO, Expression, Factor, integer, names_in
from gpu.pipeline.model import (
    STATUS,
    Argument,
    KernelStep,
    Origin,
    Reference,
    Scalar,
    Shape,
    Step,
    marks_of,
)
from gpu.pipeline.plan import PIECE
from gpu.pipeline.types import INTEGER_RANGES, DType

_SMALL_STATE = 16 << 10
"""Up to this many bytes, a state tensor is as quickly committed whole."""
_SIZE_OPERATIONS = {
    **{sign: f"({{}} {sign} {{}})" for sign in "*&|^"},
    "**": "power<int64>({}, {})",
    "//": "quotient<int64>({}, {})",
    "%": "modulo<int64>({}, {})",
    "<<": "shift_left<int64>({}, {})",
    ">>": "shift_right<int64>({}, {})",
    "cdiv": "ceiling_quotient({}, {})",
    "min": "minimum<int64>({}, {})",
    "max": "maximum<int64>({}, {})",
}


class Context(NamedTuple):
    """What all the kernels of a pipeline share."""

    catalogue: Catalogue
    scratch: Scratch
    module: Module


class Local(NamedTuple):
    """A tensor, or its elements from `start` on, in shared memory."""

    name: str
    start: str = ""
    also_global: bool = False


class Use(NamedTuple):
    """A line for each element of a run. `{slot}` is its place in the run."""

    template: str
    operands: tuple[Operand, ...]

    def assigned_to(self, target: str) -> Use:
        return self._replace(template=f"{target} = {self.template};")


def stored(dtype: DType, term: Term) -> Use:
    """A term as memory holds it. One that ends by rounding to 16 bits is not rounded again."""
    if not is_half(dtype):
        return Use("{0}", (term,))
    inner = unrounded(term.template, dtype)
    return Use(f"{dtype.name}::nearest({inner or '{0}'})", term.operands if inner else (term,))


class Writer:
    """Writes one kernel. A parameter is made when the body first needs it."""

    def __init__(self, context: Context, stages: Sequence[Stage]) -> None:
        self.catalogue, self.scratch, self._module = context
        self.locals: dict[str, Local] = {}
        self.store_condition = ""
        """C++ that must be true for a store to reach global memory."""
        self.rounds: dict[str, str] = {}
        """The C++ name of each variable of a loop that the kernel runs itself."""
        self.evaluated: dict[Expression, None] = {}
        """What it works out from those variables, in place of the host."""
        self.folds: dict[Term, str] = {}
        self._stages = stages
        self._written = {tensor for stage in stages for tensor in stage.stores}
        self.marked = frozenset(filter(self._is_marked, self._written & self.catalogue.state))
        """The state tensors whose stores it notes, so that a commit need not compare them."""
        self._variables = frozenset[str]().union(*(stage.variables for stage in stages))
        tasks = [task for stage in stages for task in stage.kernel.tasks]
        self._narrow = all(t.value.fits_32_bits and t.target.fits_32_bits for t in tasks)
        self._parameters: dict[Hashable, tuple[str, str, Argument]] = {}
        self._counts: dict[str, int] = {}
        self._names: dict[Term, str] = {}
        self._hoisted: set[Term] = set()
        self._along: Changes | None = None
        """Set while the lines are those for one element of a run."""

    def _is_marked(self, tensor: str) -> bool:
        size = (
            elements(self.catalogue.tensors[tensor].shape) * self._dtype(tensor).itemsize
        ).constant
        stores = (stage.stores.get(tensor) for stage in self._stages)
        return (size or 0) > _SMALL_STATE and not any(store and store.whole for store in stores)

    def _marks(self, tensor: str, *indexes: str) -> list[str]:
        if tensor not in self.marked:
            return []
        marks = self.parameter(("marks", tensor), "uint8*", "marks", Reference(marks_of(tensor)))
        piece = PIECE // self._dtype(tensor).itemsize
        return [f"{marks}[uint64({index}) / {piece}] = 1;" for index in indexes]

    def block(
        self,
        stores: Mapping[str, Store],
        uses: Sequence[Use] = (),
        run: Run = SINGLE,
        held: Mapping[Term, str] | None = None,
    ) -> list[str]:
        """Lines that work out the stored and the used terms for a run, and only then store.

        A run has `count` elements. `held` names the runs that are in registers already.
        """
        runs = dict(held or {})
        values = {name: stored(self._dtype(name), store.term) for name, store in stores.items()}
        roots: list[Operand] = [store.address for store in stores.values()]
        roots += [operand for use in (*values.values(), *uses) for operand in use.operands]
        changes = Changes(run, reachable(roots))
        terms = reachable(roots, through_folds=False, known={*runs, *self._hoisted})
        terms = [t for t in terms if not isinstance(t, Atom | Fold) and t not in self._hoisted]
        lines = [self._declare(term) for term in terms if changes.of(term) is not Change.OTHER]
        if run.length == 1:
            lines += [self._use(use, "0") for use in uses]
            for tensor, store in stores.items():
                value = self._use(values[tensor], "0")
                places = self._destinations(tensor, self.spell(store.address))
                lines += [f"{test}{pointer}[{index}] = {value};" for test, pointer, index in places]
                lines += self._marks(tensor, self.spell(store.address))
            return lines

        for term in terms:
            if isinstance(term, Element) and changes.is_run(term) and term not in runs:
                runs[term] = self.fresh("run")
                lines.append(f"const auto {runs[term]} = {self.load_run(term, changes)};")
        uses = list(uses)
        after: list[str] = []
        for tensor, store in stores.items():
            declared, filled, last = self._store_run(tensor, store, values[tensor], changes)
            lines, uses, after = lines + declared, uses + filled, after + last
        self._along = changes
        each = [self._declare(t, runs.get(t)) for t in terms if changes.of(t) is Change.OTHER]
        each += [self._use(use, "slot") for use in uses]
        self._along = None
        if any(" + e" in line for line in each):
            each.insert(0, "const int e = min(slot, count - 1);")
        loop = f"for (int slot = 0; slot < {run.length}; ++slot) {{"
        return [*lines, "#pragma unroll", loop, *indent(each), "}", *after]

    def _store_run(
        self, tensor: str, store: Store, value: Use, changes: Changes
    ) -> tuple[list[str], list[Use], list[str]]:
        """What comes before, in and after the loop over a run's elements."""
        dtype, length, result = self._dtype(tensor), changes.run.length, self.fresh("result")
        declared = [f"Run<{stored_as(dtype)}, {length}> {result};"]
        filled = [value.assigned_to(f"{result}[{{slot}}]")]
        if changes.of(store.address) is Change.BY_ONE:
            call = f"store<{boolean(changes.is_aligned(store.address))}>"
            last = [
                f"{test}{call}({pointer} + ({index}), {result}, count);"
                for test, pointer, index in self._destinations(tensor, self.spell(store.address))
            ]
            # A run is shorter than a piece, so it is in two at most.
            start = self.spell(store.address)
            return declared, filled, last + self._marks(tensor, start, f"{start} + count - 1")
        filled += [Use(line, (store.address,)) for line in self._marks(tensor, "{0}")]
        last = []
        for test, pointer, index in self._destinations(tensor, "{0}"):
            places = self.fresh("places")
            declared.append(f"Run<Index, {length}> {places};")
            filled.append(Use(f"{places}[{{slot}}] = {index};", (store.address,)))
            last.append(f"{test}scatter({pointer}, {places}, {result}, count);")
        return declared, filled, last

    def load_run(self, load: Element, changes: Changes) -> str:
        aligned = boolean(changes.is_aligned(load.address))
        return f"load<{changes.run.length}, {aligned}>({self.address_of(load)}, count)"

    def address_of(self, load: Element) -> str:
        return "{} + ({})".format(*self._place(load.tensor, self.spell(load.address)))

    def declarations(self, roots: Iterable[Operand]) -> list[str]:
        """Lines that work out `roots` for one element, or for the first of a run."""
        terms = reachable(roots, through_folds=False)
        return [self._declare(term) for term in terms if not isinstance(term, Atom | Fold)]

    def hoist(self, terms: Iterable[Term]) -> list[str]:
        """Lines that work out `terms` once, for all the blocks that follow."""
        fresh = [term for term in terms if term not in self._hoisted]
        self._hoisted.update(fresh)
        return [self._declare(term) for term in fresh]

    def _declare(self, term: Term, run: str | None = None) -> str:
        if isinstance(term, Pointer):
            text = self.address_of(term)
        elif isinstance(term, Element):
            if run is None:
                text = "{}[{}]".format(*self._place(term.tensor, self.spell(term.address)))
            else:
                text = f"{run}[slot]"
            text = f"float({text})" if is_half(term.dtype) else text
        else:
            text = self._fill(term)
        if term not in self._names:
            self._names[term] = self.fresh("at" if isinstance(term, Digit) else "v")
        kind = "Index" if isinstance(term, Digit) else held_as(term.dtype)
        kind = "auto*" if isinstance(term, Pointer) else kind
        return f"const {kind} {self._names[term]} = {text};"

    def _use(self, use: Use, slot: str) -> str:
        return use.template.format(*map(self.spell, use.operands), slot=slot)

    def _fill(self, term: Term) -> str:
        texts = [self.spell(operand) for operand in term.operands]
        if isinstance(term, Digit) and " " in texts[0]:
            texts[0] = f"({texts[0]})"
        return term.template.format(*texts)

    def spell(self, operand: Operand) -> str:
        match operand:
            case Given():
                return "total[slot]" if self._along else "total[0]"
            case Fold():
                return self.folds[operand]
            case Variable() | Digit():
                return self._position(operand)
            case Atom():
                return self._fill(operand)
            case Term():
                return self._names[operand]
            case Index():
                return self._index(operand)
            case Scalar(name):
                held = held_as(self.catalogue.scalars[name].dtype)
                return self.parameter(("scalar", name), held, "scalar", operand)
            case Rounded(value):
                return self.parameter(("rounded", value), "double", "real", value)
            case AlarmNumber(number):
                status = self.parameter("status", "uint32*", "status", Reference(STATUS))
                alarm = self.parameter(("alarm", number), "uint32", "alarm", integer(number))
                return f"Alarm{{{status}, {alarm}}}"
        assert isinstance(operand, Expression)
        return self.size(operand)

    def _position(self, term: Term) -> str:
        """A variable or a digit. Their C++ variables hold the value for the first of a run."""
        name = term.template if isinstance(term, Variable) else self._names[term]
        if self._along and self._along.of(term) is Change.BY_ONE:
            return f"({name} + e)"
        if self._along and name == self._along.run.variable:
            return f"({name} + e * {self._along.run.spacing})"
        return name

    def size(self, value: Expression, name: str = "") -> str:
        """A size that is declared is a constant, and any other a parameter, perhaps `name`."""
        if value.constant is not None and abs(value.constant) <= INTEGER_RANGES[INT64][1]:
            return str(value.constant)
        if value.names & self.rounds.keys():
            return self._evaluate(value)
        return self.parameter(name or value, "int64", name or "n", value)

    def _evaluate(self, value: Expression) -> str:
        """The host works out what it can, and the kernel the rest."""
        self.evaluated[value] = None

        def varies(factor: Factor) -> bool:
            names = {factor} if isinstance(factor, str) else names_in(factor.operands)
            return not names.isdisjoint(self.rounds)

        def spelt(factor: Factor) -> str:
            if isinstance(factor, str):
                return self.rounds[factor]
            operands = [self.size(operand) for operand in factor.operands]
            if factor.name == "clog2":
                return f"clog2({operands[0]})"
            return reduce(_SIZE_OPERATIONS[factor.name].format, operands)

        terms = []
        for factors, coefficient in value.terms:
            fixed = Expression(((tuple(f for f in factors if not varies(f)), coefficient),))
            parts = [spelt(factor) for factor in factors if varies(factor)]
            terms.append(
                " * ".join(parts if parts and fixed == ONE else [*parts, self.size(fixed)])
            )
        return f"({' + '.join(terms)})"

    def _index(self, index: Index) -> str:
        parts = [
            self.spell(term) + ("" if scale == ONE else f" * {self.size(scale)}")
            for term, scale in index.parts
        ]
        if index.offset != ZERO:
            if index.offset.names & self.rounds.keys():
                offset = self.size(index.offset)
            else:  # An argument even if fixed: `w[1]` and `w[2]` share a kernel.
                offset = self.parameter(("offset", index.offset), "int64", "offset", index.offset)
            parts.append(f"Index({offset})" if self._narrow else offset)
        return " + ".join(parts) or "0"

    def _place(self, tensor: str, index: str) -> tuple[str, str]:
        if local := self.locals.get(tensor):
            return local.name, f"{index} - {local.start}" if local.start else index
        return self.pointer(tensor), index

    def _destinations(self, tensor: str, index: str) -> list[tuple[str, str, str]]:
        """For each copy of an element: the `if` before its store, the pointer and the index."""
        local = self.locals.get(tensor)
        found = [("", *self._place(tensor, index))] if local else []
        if not local or local.also_global:
            test = f"if ({self.store_condition}) " if self.store_condition else ""
            found.append((test, self.pointer(tensor), index))
        return found

    def _dtype(self, tensor: str) -> DType:
        return self.catalogue.tensors[tensor].dtype

    def pointer(self, tensor: str) -> str:
        """The tensor in global memory."""
        self.scratch.reserve(tensor, self._variables)
        element = stored_as(self._dtype(tensor))
        key, argument = ("tensor", tensor), Reference(tensor)
        if tensor in self._written:
            return self.parameter(key, f"{element}*", "out", argument)
        return self.parameter(key, f"const {element}*", "in", argument)

    def workspace(self, workspace: Workspace) -> tuple[str, str]:
        return (
            self.parameter("partials", "void*", "partials", Reference(workspace.partials)),
            self.parameter("tickets", "uint32*", "tickets", Reference(workspace.tickets)),
        )

    def wait(self, starts_next: Expression) -> str:
        return f"await_inputs({self.size(starts_next, 'start_next')});"

    def parameter(self, key: Hashable, spelling: str, stem: str, argument: Argument) -> str:
        """One with a text for its key is named just that, and needs no place in the legend."""
        if key not in self._parameters:
            name = stem if isinstance(key, str) else self.fresh(stem)
            self._parameters[key] = spelling, name, argument
        return self._parameters[key][1]

    def fresh(self, stem: str) -> str:
        self._counts[stem] = self._counts.get(stem, -1) + 1
        return f"{stem}{self._counts[stem]}"

    def launch(
        self,
        kind: str,
        body: Sequence[str],
        grid: Shape,
        threads: int,
        *,
        shared: int = 0,
        headers: Iterable[str] = (),
        overwrites: frozenset[str] | None = None,
        named_after: Step | None = None,
    ) -> KernelStep:
        """Adds the kernel to the module, and returns the step that launches it."""
        ordered = sorted(self._parameters.values(), key=lambda p: ("*" not in p[0], p[1][:2]))
        function = Function(
            kind,
            threads,
            parameters=tuple(f"{spelling} {name}" for spelling, name, _ in ordered),
            body=(f"using Index = {'int32' if self._narrow else 'int64'};", *body),
            headers=frozenset(headers),
            quotes=quotes(self._stages),
            legend=[(name, argument) for _, name, argument in ordered if name[-1].isdigit()],
        )
        if overwrites is None:
            overwrites = frozenset[str]().union(*(stage.overwrites for stage in self._stages))
        step = named_after or self._stages[-1].statement.step
        return KernelStep(
            pointer=step.pointer,
            label=step.label,
            kernel=self._module.add(function),
            args=tuple(argument for _, _, argument in ordered),
            grid=grid,
            block=(integer(threads),),
            shared=integer(shared),
            origin=Origin.GENERATED,
            statement="; ".join(function.quotes),
            overwrites=frozenset(n for n in overwrites if ("tensor", n) in self._parameters),
        )


def boolean(flag: bool) -> str:
    return str(flag).lower()


def closure(name: str, parameters: str, lines: Iterable[str]) -> list[str]:
    return [f"auto {name} = [&]({parameters}) {{", *indent(lines), "};"]
