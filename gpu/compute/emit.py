"""Writes kernels as CUDA C++. Names from the pipeline appear only in comments."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from gpu.compute.geometry import BLOCK, TILE, RowLaunch, row_launch
from gpu.compute.kernels import (
    AlongRows,
    Elementwise,
    Kernel,
    Rows,
    Scans,
    Store,
    Tiles,
    passes_for,
)
from gpu.compute.operations import held_as, is_half, stored_as
from gpu.compute.scratch import Scratch
from gpu.compute.terms import (
    AlarmNumber,
    Atom,
    Digit,
    Fold,
    Index,
    Memory,
    Operand,
    Term,
    reachable,
)
from gpu.compute.trace import Catalogue
from gpu.pipeline.expressions import ONE, ZERO, cdiv, integer
from gpu.pipeline.model import STATUS, Argument, Reference, Scalar, Shape

_WIDTH = 100
_MAX_QUOTES = 16
_FLAT_BLOCK = (integer(BLOCK),)


class Launch(NamedTuple):
    args: tuple[Argument, ...]
    grid: Shape
    block: Shape


class Function(NamedTuple):
    """One kernel's text without its name, so that equal ones can be found."""

    kind: str
    parameters: list[str]
    body: list[str]
    launches: list[Launch]
    overwrites: frozenset[str]
    comments: list[str]


class Writer:
    """Writes one kernel. A parameter is made when the body first needs it."""

    def __init__(self, stores: Mapping[str, Store], catalogue: Catalogue, scratch: Scratch) -> None:
        self._stores = stores
        self._catalogue = catalogue
        self._scratch = scratch
        self._parameters: dict[Hashable, tuple[str, str, Argument]] = {}
        self._counts: dict[str, int] = {}
        self._names: dict[Term, str] = {}
        self._loaded: set[str] = set()

    def write(self, kernel: Kernel) -> Function:
        match kernel:
            case Elementwise():
                return self._elementwise(kernel)
            case Rows():
                return self._rows(kernel)
            case Scans():
                return self._scan(kernel)
        assert isinstance(kernel, Tiles)
        return self._tiles(kernel)

    def _elementwise(self, kernel: Elementwise) -> Function:
        size = self._parameter(kernel.size, "Index", "n", kernel.size)
        body = [
            f"const Index i = Index(blockIdx.x) * {BLOCK} + threadIdx.x;",
            f"if (i >= {size}) return;",
            *self._block(self._stores),
        ]
        return self._function(kernel, "elementwise", body, (cdiv(kernel.size, BLOCK),))

    def _rows(self, kernel: Rows) -> Function:
        per_row = {name: store for name, store in self._stores.items() if store.per_row}
        per_element = {name: store for name, store in self._stores.items() if not store.per_row}
        needed = reachable(_roots(self._stores.values()), through_folds=True)
        folds = [term for term in needed if isinstance(term, Fold)]
        passes = max(map(passes_for, self._stores.values()))
        launch = row_launch(kernel.rows, kernel.columns, kernel.strided, passes == 1)
        body = [self._row(kernel)]
        for number in range(1, passes + 1):
            now = [fold for fold in folds if fold.passes == number]
            names = [self._fresh("fold") for _ in now]
            body += [f"{fold.template} {name};" for name, fold in zip(names, now, strict=True)]
            sources = [fold.operands[0] for fold in now]
            loop = self._block(per_element if number == passes else {}, sources)
            for name, fold in zip(names, now, strict=True):
                ranked = fold.template.startswith("Arg")
                loop.append(f"{name}.add({{{self._spell(fold.operands[0])}{', col' * ranked}}});")
                self._names[fold] = f"{name}.{'index' if ranked else 'value'}"
            body += ["row.each([&](Index col) {", *_indent(loop), "});"]
            body += self._combine(kernel, launch, names)
        if self._loaded & per_row.keys():
            body.append("__syncthreads();  // The row's other threads read what is stored next.")
        if per_row:
            body += ["if (!row.leads()) return;", *self._block(per_row)]
        splits = launch.splits if folds or not per_row else ONE
        return self._function(kernel, "rows", body, (launch.groups, splits), launch.block)

    def _combine(self, kernel: Rows, launch: RowLaunch, folds: list[str]) -> list[str]:
        if not folds or launch.splits == ONE:
            return [f"row.combine({fold});" for fold in folds]
        workspace = self._scratch.workspace(kernel, launch, len(folds))
        partials = self._parameter("partials", "void*", "partials", Reference(workspace.partials))
        tickets = self._parameter("tickets", "uint32*", "tickets", Reference(workspace.tickets))
        return [f"if (!row.combine_split({partials}, {tickets}, {', '.join(folds)})) return;"]

    def _scan(self, kernel: Scans) -> Function:
        launch = row_launch(kernel.rows, kernel.columns, kernel.strided, True)
        held = held_as(kernel.first.dtype)
        body = [
            self._row(kernel),
            *self._lambda("load", "Index col", kernel.source),
            f"auto store = [&](Index col, {held} total) {{",
            *_indent(self._block(self._stores)),
            "};",
        ]
        totals, stage = "nullptr", "false"
        if launch.splits != ONE:
            workspace = self._scratch.workspace(kernel, launch, 1)
            totals = self._parameter("partials", "void*", "totals", Reference(workspace.partials))
            stage = self._parameter("stage", "bool", "only_totals", False)
        body.append(
            f"row.scan<{kernel.accumulator(kernel.first)}>({totals}, {stage}, load, store);"
        )
        function = self._function(
            kernel, "scan", body, (launch.groups, launch.splits), launch.block
        )
        if launch.splits != ONE:
            args = tuple(True if arg is False else arg for arg in function.launches[0].args)
            grid = launch.split_groups, launch.splits
            function.launches.insert(0, Launch(args, grid, launch.block))
        return function

    def _tiles(self, kernel: Tiles) -> Function:
        held = held_as(kernel.first.dtype)
        sizes = ", ".join(map(self._spell, (kernel.height, kernel.width, kernel.depth)))
        layout = ", ".join(str(flag).lower() for flag in kernel.transposed)
        body = [
            f"const Tile tile({sizes});",
            *self._lambda("left", "Index row, Index k", kernel.left),
            *self._lambda("right", "Index k, Index col", kernel.right),
            f"auto store = [&](Index row, Index col, {held} total) {{",
            *_indent(self._block(self._stores)),
            "};",
            f"tile.multiply<{held}, {layout}>(left, right, store);",
        ]
        tiles = kernel.batches * cdiv(kernel.height, TILE) * cdiv(kernel.width, TILE)
        return self._function(kernel, "matmul", body, (tiles,))

    def _row(self, kernel: AlongRows) -> str:
        sizes = f"{self._spell(kernel.rows)}, {self._spell(kernel.columns)}"
        return f"const Row<{'STRIDED' if kernel.strided else 'CONTIGUOUS'}> row({sizes});"

    def _lambda(self, name: str, parameters: str, result: Term) -> list[str]:
        lines = [*self._block({}, [result]), f"return {self._spell(result)};"]
        return [f"auto {name} = [&]({parameters}) {{", *_indent(lines), "};"]

    def _block(self, stores: Mapping[str, Store], others: Sequence[Operand] = ()) -> list[str]:
        """Lines that work out `others` and the stored terms, and only then store."""
        lines = []
        for term in reachable([*_roots(stores.values()), *others], through_folds=False):
            if not isinstance(term, Atom | Fold):
                text = self._fill(term)
                if term not in self._names:
                    self._names[term] = self._fresh("at" if isinstance(term, Digit) else "v")
                lines.append(f"const {held_as(term.dtype)} {self._names[term]} = {text};")
        for tensor, store in stores.items():
            dtype, stored = self._catalogue.tensors[tensor].dtype, self._spell(store.term)
            stored = f"{dtype.name}::nearest({stored})" if is_half(dtype) else stored
            lines.append(f"{self._pointer(tensor)}[{self._spell(store.address)}] = {stored};")
        return lines

    def _fill(self, term: Term) -> str:
        texts = [self._spell(operand) for operand in term.operands]
        if isinstance(term, Digit) and " " in texts[0]:
            texts[0] = f"({texts[0]})"
        return term.template.format(*texts)

    def _spell(self, operand: Operand) -> str:
        match operand:
            case Atom():
                return self._fill(operand)
            case Term():
                return self._names[operand]
            case Index():
                return self._index(operand)
            case Memory(tensor):
                self._loaded.add(tensor)
                return self._pointer(tensor)
            case Scalar(name):
                held = held_as(self._catalogue.scalars[name].dtype)
                return self._parameter(("scalar", name), held, "scalar", operand)
            case AlarmNumber(number):
                status = self._parameter("status", "uint32*", "status", Reference(STATUS))
                alarm = self._parameter(("alarm", number), "uint32", "alarm", integer(number))
                return f"Alarm{{{status}, {alarm}}}"
        if operand.constant is not None:
            return str(operand.constant)
        return self._parameter(operand, "Index", "n", operand)

    def _index(self, index: Index) -> str:
        parts = [
            self._spell(term) + ("" if scale == ONE else f" * {self._spell(scale)}")
            for term, scale in index.parts
        ]
        if index.offset != ZERO:  # An argument even if fixed: `w[1]` and `w[2]` share a kernel.
            parts.append(self._parameter(("offset", index.offset), "Index", "offset", index.offset))
        return " + ".join(parts) or "0"

    def _pointer(self, tensor: str) -> str:
        element = stored_as(self._catalogue.tensors[tensor].dtype)
        key, argument = ("tensor", tensor), Reference(tensor)
        if tensor in self._stores:
            return self._parameter(key, f"{element}*", "out", argument)
        return self._parameter(key, f"const {element}* __restrict__", "in", argument)

    def _parameter(self, key: Hashable, spelling: str, stem: str, argument: Argument) -> str:
        if key not in self._parameters:
            name = stem if isinstance(key, str) else self._fresh(stem)
            self._parameters[key] = spelling, name, argument
        return self._parameters[key][1]

    def _fresh(self, stem: str) -> str:
        self._counts[stem] = self._counts.get(stem, -1) + 1
        return f"{stem}{self._counts[stem]}"

    def _function(
        self, kernel: Kernel, kind: str, body: list[str], grid: Shape, block: Shape = _FLAT_BLOCK
    ) -> Function:
        ordered = sorted(self._parameters.values(), key=lambda p: ("*" not in p[0], p[1][:2]))
        legend = [
            f"{name} = {argument.name if isinstance(argument, Scalar) else argument!s}"
            for _, name, argument in ordered
            if name[-1].isdigit()
        ]
        place = self._scratch.place
        args = tuple(place(arg) if isinstance(arg, Reference) else arg for _, _, arg in ordered)
        whole = {name for name, store in self._stores.items() if store.whole} - self._loaded
        overwrites = frozenset(
            arg.tensor
            for arg in args
            if isinstance(arg, Reference)
            and (arg.tensor in whole or self._scratch.needs_no_zeros(arg.tensor))
        )
        return Function(
            kind,
            [f"{spelling} {name}" for spelling, name, _ in ordered],
            body,
            [Launch(args, grid, block)],
            overwrites,
            [*_quotes(kernel), *_indent(_wrap(legend))],
        )


def _quotes(kernel: Kernel) -> list[str]:
    texts = list({id(s): s.text for task in kernel.tasks for s in task.statements}.values())
    left_out = len(texts) - _MAX_QUOTES
    return texts if left_out <= 0 else [*texts[:_MAX_QUOTES], f"and {left_out} more"]


def _wrap(items: Iterable[str]) -> list[str]:
    """A list with commas, over lines that break only between items."""
    lines = textwrap.wrap(
        ", ".join(item.replace(" ", "`") for item in items),
        _WIDTH - 7,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("`", " ") for line in lines]


def _roots(stores: Iterable[Store]) -> list[Operand]:
    return [operand for store in stores for operand in (store.term, store.address)]


def _indent(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


class Module:
    """The generated source: each distinct kernel once, after the templates that they need."""

    def __init__(self) -> None:
        self._functions: dict[tuple[str, ...], tuple[str, Function]] = {}

    def add(self, function: Function) -> str:
        """Returns the kernel's name."""
        name = f"{function.kind}_{len(self._functions)}"
        key = *function.parameters, *function.body
        return self._functions.setdefault(key, (name, function))[0]

    def source(self) -> str | None:
        if not self._functions:
            return None
        kernels = "\n".join(_define(*entry) for entry in self._functions.values())
        kinds = {function.kind for _, function in self._functions.values()}
        headers = {
            "scalars": True,
            "halves": any("float16" in line for key in self._functions for line in key),
            "rows": bool(kinds & {"rows", "scan"}),
            "tiles": "matmul" in kinds,
        }
        return "\n".join([*(_header(name) for name, used in headers.items() if used), kernels])


@cache
def _header(name: str) -> str:
    return (files(__package__) / "device" / f"{name}.cuh").read_text()


def _define(name: str, function: Function) -> str:
    opening = f'extern "C" __global__ void __launch_bounds__({BLOCK}) {name}('
    parameters = "\n".join(_indent(_wrap(function.parameters))) + ") {"
    lines = [*map(_comment, function.comments), opening, parameters, *_indent(function.body)]
    return "\n".join([*lines, "}", ""])


def _comment(text: str) -> str:
    """Nothing in it can end the line, or join the next one to it."""
    return "// " + re.sub(r"[^ -~]|[\\?]", "_", text)
