"""Reductions and scans."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpu.compute.codegen.module import indent
from gpu.compute.codegen.runs import SINGLE, Changes, Run, best_run
from gpu.compute.codegen.writer import Context, Use, Writer, closure
from gpu.compute.geometry import BLOCK, WARP, Grid, row_launch, starts_next
from gpu.compute.kernels import SHORT_ROW, AlongRows, Rows, Scans, passes_for
from gpu.compute.operations import held_as, stored_as
from gpu.compute.scratch import Workspace
from gpu.compute.sizes import power_of_two
from gpu.compute.stages import Stage, roots_of
from gpu.compute.terms import (
    Atom,
    Element,
    Fold,
    Operand,
    Term,
    Variable,
    loads_in,
    raises_alarms,
    reachable,
)
from gpu.compute.trace import Catalogue
from gpu.pipeline.expressions import ONE, Expression, cdiv, integer, minimum
from gpu.pipeline.model import Reference, Step

MAX_HELD_ELEMENTS = 64
"""How many elements of a row a thread may keep in registers from pass to pass."""
_MAX_HELD_BYTES = 320
_HELD_LANE_ELEMENTS = 16
_FOLD_WORDS = 4
_MANY_ROWS = 128


class RowCode:
    """The passes of a reduction over the rows of one block."""

    def __init__(self, writer: Writer, stage: Stage) -> None:
        assert isinstance(stage.kernel, Rows)
        self._writer, self._stage, self.kernel = writer, stage, stage.kernel
        self._per_row = {name: store for name, store in stage.stores.items() if store.per_row}
        self._per_element = {name: s for name, s in stage.stores.items() if not s.per_row}
        self._terms = reachable(stage.roots)
        self._folds = [term for term in self._terms if isinstance(term, Fold)]
        self.passes = max(map(passes_for, stage.stores.values()))
        self.run = self._best_run()

    def _best_run(self) -> Run:
        catalogue, kernel = self._writer.catalogue, self.kernel
        if not kernel.strided:
            sources = [fold.operands[0] for fold in self._folds]
            return best_run("col", self._per_element, catalogue, sources)
        # Each row of the run needs accumulators of its own.
        plain = len(self._folds) <= 2 and not any(map(_is_ranked, self._folds))
        if self.passes > 1 or not plain or (kernel.rows.constant or _MANY_ROWS) < _MANY_ROWS:
            return SINGLE
        widest = max((fold.dtype.itemsize for fold in self._folds), default=1)
        return best_run("row.index", self._stage.stores, catalogue, most=8 * _FOLD_WORDS // widest)

    @property
    def can_hold(self) -> bool:
        """Whether a row is read in several passes, and is known to fit in a block's registers."""
        columns = self.kernel.columns.constant or SHORT_ROW + 1
        return self.passes > 1 and self.run.variable == "col" and columns <= SHORT_ROW

    def lines(
        self, lanes: Expression, *, hold: bool, wait: str = "", grid: Grid | None = None
    ) -> list[str]:
        """They follow the declaration of `row`. With a `wait`, constants are held before it."""
        writer, lines = self._writer, []
        held: dict[Term, str] = {}
        each = "row.each([&](Index col, int count) {"
        if hold and self.can_hold and lanes.constant:
            rounds = cdiv(self.kernel.columns, lanes * self.run.length).constant or 0
            each = f"row.each<{rounds}>([&](Index col, int count, int round) {{"
            early, late = self._worth_holding(rounds, constants=bool(wait))
            lines += [*self._hold(early, rounds, each, held), wait]
            lines += self._hold(late, rounds, each, held)
        else:
            lines.append(wait)
        for number in range(1, self.passes + 1):
            uses, names = [], []
            for fold in self._folds_of(number):
                names.append(writer.fresh("fold"))
                declaration, use = self._accumulate(fold, names[-1])
                lines.append(declaration)
                uses.append(use)
            stores = self._per_element if number == self.passes else {}
            lines += [each, *indent(writer.block(stores, uses, self.run, held)), "});"]
            lines += self._combine(names, lanes, grid)
            if number < self.passes:
                lines += writer.hoist(self._of_totals_alone(number))
        if self._stage.loads & self._per_row.keys():
            lines.append("__syncthreads();  // The row's other threads read what is stored next.")
        if self._per_row:
            run = self.run if self.kernel.strided else SINGLE
            count = ["const int count = row.count();"] * (run.length > 1)
            last = [*count, *writer.block(self._per_row, run=run)]
            lines += ["if (row.leads()) {", *indent(last), "}"]
        return list(filter(None, lines))

    @property
    def may_split(self) -> bool:
        return self.passes == 1 and bool(self._folds or not self._per_row)

    def _folds_of(self, number: int) -> list[Fold]:
        return [fold for fold in self._folds if fold.passes == number]

    def _of_totals_alone(self, passes: int) -> list[Term]:
        """Arithmetic on the totals so far, which is the same for a whole row and always safe."""
        known: dict[Term, bool] = {}
        for term in self._terms:
            if isinstance(term, Fold | Atom):
                if term.passes <= passes and not isinstance(term, Variable):
                    known[term] = False
            elif all(operand in known for operand in term.operands):
                known[term] = True
        return [term for term, is_arithmetic in known.items() if is_arithmetic]

    def _accumulate(self, fold: Fold, name: str) -> tuple[str, Use]:
        """The accumulator's declaration, and the line that adds an element to it."""
        kind, test = fold.template, ""
        own = name
        if self.run.variable == "row.index":
            kind, own = f"Folds<{kind}, {self.run.length}>", f"{name}[slot]"
        elif self.run.length > 1:
            test = "if (slot < count) "
        self._writer.folds[fold] = f"{own}.{'index' if _is_ranked(fold) else 'value'}"
        rank = (", col + slot" if self.run.length > 1 else ", col") * _is_ranked(fold)
        return f"{kind} {name};", Use(f"{test}{own}.add({{{{{{0}}{rank}}}}});", fold.operands)

    def _combine(self, folds: list[str], lanes: Expression, grid: Grid | None) -> list[str]:
        if not folds or grid is None or grid.splits == ONE:
            return [f"row.combine({fold});" for fold in folds]
        memory = self._writer.workspace(
            _workspace(self._writer, self._stage, lanes, grid, len(folds))
        )
        return [f"if (!row.combine_split({', '.join([*memory, *folds])})) return;"]

    def _worth_holding(
        self, rounds: int, *, constants: bool
    ) -> tuple[list[Element], list[Element]]:
        """The constants to load before the wait, and what else several passes read."""
        changes, passes = Changes(self.run, self._terms), Counter[Element]()
        for number in range(1, self.passes + 1):
            roots: list[Operand] = [fold.operands[0] for fold in self._folds_of(number)]
            roots += roots_of(self._per_element.values()) if number == self.passes else []
            terms = reachable(roots, through_folds=False)
            passes.update(t for t in terms if isinstance(t, Element) and changes.is_run(t))
        early: list[Element] = []
        late: list[Element] = []
        elements = rounds * self.run.length
        room = _MAX_HELD_BYTES if elements <= MAX_HELD_ELEMENTS else 0
        for load, count in passes.most_common():
            is_early = constants and is_constant(load, self._writer.catalogue)
            size = elements * load.dtype.itemsize
            if not load.passes and (is_early or count > 1) and size <= room:
                (early if is_early else late).append(load)
                room -= size
        return early, late

    def _hold(
        self, loads: Sequence[Element], rounds: int, each: str, held: dict[Term, str]
    ) -> list[str]:
        writer, changes = self._writer, Changes(self.run, self._terms)
        lines, loop = [], writer.declarations(load.address for load in loads)
        for load in loads:
            name = writer.fresh("held")
            lines.append(f"Run<{stored_as(load.dtype)}, {self.run.length}> {name}[{rounds}];")
            loop.append(f"{name}[round] = {writer.load_run(load, changes)};")
            held[load] = f"{name}[round]"
        return [*lines, each, *indent(loop), "});"] if loads else []


def is_constant(term: Term, catalogue: Catalogue) -> bool:
    """Whether it may be worked out before the kernel waits for its inputs."""
    tensors = {load.tensor for load in loads_in([term])}
    return tensors <= catalogue.constants and not raises_alarms([term])


def _is_ranked(fold: Term) -> bool:
    return fold.template.startswith("Arg")


def declare_row(
    writer: Writer,
    kernel: AlongRows,
    run: Run,
    threads: int,
    lanes: Expression,
    first: str,
    end: str = "",
) -> str:
    """The block takes the rows from `first` on, as many as fit, and none from `end` on."""
    order = "STRIDED" if kernel.strided else "CONTIGUOUS"
    sizes = end or writer.size(kernel.rows), writer.size(kernel.columns), writer.size(lanes)
    return f"const Row<Index, {order}, {threads}, {run.length}> row({first}, {', '.join(sizes)});"


def _declare_for_grid(writer: Writer, kernel: AlongRows, run: Run, lanes: Expression) -> str:
    rows = integer(BLOCK) // lanes * (run.length if kernel.strided else 1)
    return declare_row(
        writer, kernel, run, BLOCK, lanes, f"Index(blockIdx.x) * {writer.size(rows)}"
    )


def _wait(writer: Writer, kernel: AlongRows, lanes: Expression, grid: Grid) -> str:
    elements = cdiv(kernel.columns, lanes * grid.splits) * BLOCK
    return writer.wait(starts_next(grid.groups * grid.splits, elements, writer.catalogue.device))


def _workspace(
    writer: Writer, stage: Stage, lanes: Expression, grid: Grid, folds: int
) -> Workspace:
    words = _FOLD_WORDS * folds  # For each row. A block that shares its rows has at most a warp's.
    rows = integer(BLOCK) // lanes
    return writer.scratch.workspace(grid, rows * words, WARP * words, stage.variables)


def launch_reduction(context: Context, stage: Stage) -> list[Step]:
    writer = Writer(context, [stage])
    code = RowCode(writer, stage)
    kernel, run = code.kernel, code.run
    if code.can_hold:  # The lanes must be known now, since they decide how much each holds.
        lanes = minimum(power_of_two(cdiv(kernel.columns, _HELD_LANE_ELEMENTS)), BLOCK)
        grid = Grid(cdiv(kernel.rows, integer(BLOCK) // lanes))
    else:
        lanes, grid = row_launch(
            kernel.rows, kernel.columns, run.length, kernel.strided, code.may_split
        )
    body = [
        _declare_for_grid(writer, kernel, run, lanes),
        *code.lines(lanes, hold=True, wait=_wait(writer, kernel, lanes, grid), grid=grid),
    ]
    return [writer.launch("rows", body, grid, BLOCK, headers=["rows"])]


def scan_lines(
    writer: Writer, stage: Stage, totals: str = "nullptr", only: str = "false"
) -> list[str]:
    """They follow the declaration of `row`."""
    kernel = stage.kernel
    assert isinstance(kernel, Scans)
    fold, element = kernel.accumulator(kernel.first), "{{{0}}}"
    if len(kernel.sources) > 1:
        fold, element = f"Keyed<{fold}>", f"{{{{{element}, {{1}}}}}}"
    load = writer.block({}, [Use(f"return {fold}{element};", tuple(kernel.sources))])
    total = f"Run<{held_as(kernel.first.dtype)}, 1> total"
    return [
        *closure("source", "Index col", load),
        *closure("finish", f"Index col, {total}", writer.block(stage.stores)),
        f"row.scan<{fold}>({totals}, {only}, source, finish);",
    ]


def launch_scan(context: Context, stage: Stage) -> list[Step]:
    writer, kernel = Writer(context, [stage]), stage.kernel
    assert isinstance(kernel, Scans)
    lanes, grid = row_launch(kernel.rows, kernel.columns, 1, kernel.strided, True)
    body = [_wait(writer, kernel, lanes, grid), _declare_for_grid(writer, kernel, SINGLE, lanes)]
    if grid.splits == ONE:
        body += scan_lines(writer, stage)
        return [writer.launch("scan", body, grid, BLOCK, headers=["rows"])]
    partials = _workspace(writer, stage, lanes, grid, 1).partials
    totals = writer.parameter("totals", "void*", "totals", Reference(partials))
    body += scan_lines(
        writer, stage, totals, writer.parameter("only_totals", "bool", "only_totals", False)
    )
    scan = writer.launch("scan", body, grid, BLOCK, headers=["rows"])
    args = tuple(True if arg is False else arg for arg in scan.args)
    return [replace(scan, args=args, grid=(grid.split_groups, grid.splits)), scan]
