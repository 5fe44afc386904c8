"""The generated forms of a product, and the norm that may join one."""

from __future__ import annotations

from typing import NamedTuple

from gpu.compute.codegen.module import indent
from gpu.compute.codegen.rows import MAX_HELD_ELEMENTS, RowCode, declare_row, is_constant
from gpu.compute.codegen.runs import SINGLE, Change, Changes, Run, best_run
from gpu.compute.codegen.writer import Context, Local, Writer, boolean, closure, stored
from gpu.compute.elementwise import WHERE
from gpu.compute.forms import FewRows, Form, PlainTiles, TensorCores, fitted
from gpu.compute.geometry import starts_next
from gpu.compute.kernels import Factor, Product, Rows
from gpu.compute.operations import held_as, stored_as
from gpu.compute.sizes import power_of_two
from gpu.compute.stages import Stage, roots_of
from gpu.compute.terms import Atom, Element, Term, loads_in, reachable, strides_of
from gpu.compute.trace import Catalogue
from gpu.pipeline.expressions import ONE, ZERO, Expression, cdiv, integer
from gpu.pipeline.model import KernelStep
from gpu.pipeline.types import DType, is_float

_STATIC_BYTES = 1 << 10
"""Shared memory that a joined reduction may declare."""
_MAX_JOINED_ROWS = 32
_MAX_JOINED_BYTES = 32 << 10


class Joined(NamedTuple):
    """A reduction whose rows are a product's few side. Each block repeats it for its own rows."""

    stage: Stage
    tensor: str


def joined(norm: Stage, stage: Stage, form: Form, catalogue: Catalogue) -> Joined | None:
    """None where that would be wrong, or would take longer than the launch that it saves."""
    rows, kernel = norm.kernel, stage.kernel
    assert isinstance(kernel, Product)
    if not isinstance(rows, Rows) or rows.strided or not is_float(kernel.first.dtype):
        return None
    few, many = _sides(kernel, form)
    depth = kernel.depth.constant
    if not depth or (rows.rows, rows.columns, kernel.batches) != (few.size, kernel.depth, ONE):
        return None
    lanes = form.threads // (power_of_two(form.rows).constant or 1)
    blocks = cdiv(many.size, form.columns).constant
    if form.rows > _MAX_JOINED_ROWS or depth > lanes * MAX_HELD_ELEMENTS:
        return None
    if blocks is None or blocks > 4 * catalogue.device.multiprocessors:
        return None
    # Blocks run in any order, so none may store what another still reads.
    others = {load.tensor for load in loads_in([many.term, *roots_of(stage.stores.values())])}
    if norm.stores.keys() & (norm.loads | others) or stage.stores.keys() & {
        *norm.loads,
        *norm.stores,
    }:
        return None
    reads = [load for load in loads_in([few.term]) if load.tensor in norm.stores]
    if len(reads) != 1:
        return None
    tensor, address, store = reads[0].tensor, reads[0].address, norm.stores[reads[0].tensor]
    if form.rows * depth * reads[0].dtype.itemsize > _MAX_JOINED_BYTES:
        return None

    def row_major(row: str, column: str) -> dict[str, Expression]:
        return {column: ONE} | ({} if few.size == ONE else {row: kernel.depth})

    layouts = strides_of(address), strides_of(store.address)
    if layouts != (row_major(few.side, "k"), row_major("row.index", "col")):
        return None
    return Joined(norm, tensor) if address.offset == store.address.offset == ZERO else None


def _sides(kernel: Product, form: Form) -> tuple[Factor, Factor]:
    """The left and the right side of the product that the kernel really makes."""
    flipped = isinstance(form, FewRows) and form.flipped
    return (kernel.right, kernel.left) if flipped else (kernel.left, kernel.right)


def launch(context: Context, stage: Stage, form: Form, norm: Joined | None) -> KernelStep:
    kernel, catalogue = stage.kernel, context.catalogue
    assert isinstance(kernel, Product)
    writer = Writer(context, [norm.stage, stage] if norm else [stage])
    dtype, (left, right) = kernel.first.dtype, _sides(kernel, form)
    early = [boolean(is_constant(side.term, catalogue)) for side in (left, right)]
    held, shared, headers = held_as(dtype), 0, ["tiles"]
    settings: tuple[object, ...]
    norm_bytes = 0
    if norm:
        row_bytes = catalogue.tensors[norm.tensor].dtype.itemsize * (kernel.depth.constant or 0)
        norm_bytes = form.rows * row_bytes
    match form:
        case PlainTiles():
            kind, runs, last = "matmul", (SINGLE, SINGLE), SINGLE
            template = f"PlainProduct<{held}, {boolean(left.along_k)}, {boolean(right.along_k)}>"
        case FewRows():
            kind, along, last = "matmul_few_rows", Run("k", form.run), SINGLE
            runs = (along, along) if right.along_k else (SINGLE, Run(right.side, form.run))
            settings = held, kernel.depth, form.run, form.held, boolean(right.along_k), early[1]
            template = f"FewRowsProduct<{', '.join(map(str, settings))}>"
        case TensorCores():
            form, shared = fitted(
                form, kernel, catalogue.device.limits.shared_opt_in - _STATIC_BYTES - norm_bytes
            )
            kind, headers = "matmul_tensor_cores", ["halves", "tiles", "tensor_cores"]
            runs = _fetched_run(left, dtype), _fetched_run(right, dtype)
            last = best_run(
                "col", stage.stores, catalogue, most=form.rows * form.columns // form.threads
            )
            settings = stored_as(dtype), form.depth // dtype.itemsize, *form[3:], last.length
            layouts = (
                f"Operand<{boolean(s.along_k)}, {e}>"
                for s, e in zip((left, right), early, strict=True)
            )
            template = f"TensorCoreProduct<{', '.join([*map(str, settings), *layouts])}>"

    blocks = kernel.batches * cdiv(left.size, form.rows) * cdiv(right.size, form.columns)
    wait = writer.wait(
        starts_next(blocks, (form.rows + form.columns) * kernel.depth, catalogue.device)
    )
    sizes = ", ".join(map(writer.size, (left.size, right.size, kernel.depth)))
    body = [f"const Tile<Index, {form.rows}, {form.columns}> tile({sizes});"]
    body += _prefetches(writer, stage, right, form)
    if norm:
        body += _begin_with_norm(writer, norm, stage, form, shared, wait)
        headers.append("rows")
    else:
        body.append(f"auto begin = [&] {{ {wait} }};")
    for name, side, run in zip(("left", "right"), (left, right), runs, strict=True):
        lines = operand_lines(writer, side.term, dtype, run, lazy=isinstance(form, TensorCores))
        body += closure(name, f"Index {side.side}, Index k, int count", lines)
    body += finish_closure(writer, stage, held, last, (left.side, right.side))
    body.append(f"{template}::multiply(tile, left, right, finish, begin);")
    return writer.launch(
        kind, body, (blocks,), form.threads, shared=shared + norm_bytes, headers=headers
    )


def _prefetches(writer: Writer, stage: Stage, right: Factor, form: Form) -> list[str]:
    """Starts the constants that the last step needs, such as a bias, on their way to the cache."""
    loads = [
        load
        for load in loads_in(roots_of(stage.stores.values()))
        if load.variables == {right.side} and is_constant(load, writer.catalogue)
    ]
    lines = writer.declarations(load.address for load in loads)
    lines += [f"prefetch({writer.address_of(load)});" for load in loads]
    test = f"threadIdx.x < {form.columns} && {right.side} < tile.width"
    head = f"if (const Index {right.side} = tile.left + threadIdx.x; {test}) {{"
    return [head, *indent(lines), "}"] if loads else []


def _fetched_run(side: Factor, dtype: DType) -> Run:
    return Run("k" if side.along_k else side.side, 16 // dtype.itemsize)


def _begin_with_norm(
    writer: Writer, norm: Joined, stage: Stage, form: Form, offset: int, wait: str
) -> list[str]:
    """The block's rows go to shared memory, `offset` bytes in, where `left` then reads them."""
    code, element = (
        RowCode(writer, norm.stage),
        stored_as(writer.catalogue.tensors[norm.tensor].dtype),
    )
    start = f"tile.top * {code.kernel.columns}"
    writer.locals[norm.tensor] = Local("joined", start, also_global=norm.tensor not in stage.spent)
    writer.store_condition = "tile.left == 0"
    lanes = integer(form.threads) // power_of_two(form.rows)
    row = declare_row(writer, code.kernel, code.run, form.threads, lanes, "tile.top", "tile.bottom")
    if isinstance(form, FewRows) and form.rows > 1:  # The weights have most of the registers.
        lines = [wait, row, *code.lines(lanes, hold=True)]
    else:
        lines = [row, *code.lines(lanes, hold=True, wait=wait)]
    writer.store_condition = ""
    return [
        f"{element}* joined = reinterpret_cast<{element}*>(dynamic_shared + {offset});",
        *closure("begin", "", [*lines, "__syncthreads();"]),
    ]


def operand_lines(writer: Writer, term: Term, dtype: DType, run: Run, *, lazy: bool) -> list[str]:
    """Return a run of `term` as `dtype`; if `lazy`, only its address where that is enough."""
    changes, element = Changes(run, reachable([term])), stored_as(dtype)
    match term:  # Padding: a run is either all there, or all zero.
        case Term(operands=(Term() as inside, Element() as load, Atom(template="0.0f"))) if (
            lazy
            and (term.template, load.dtype, changes.of(inside)) == (WHERE, dtype, Change.NONE)
            and changes.is_run(load)
            and load.tensor not in writer.locals
        ):
            lines = writer.declarations([inside, load.address])
            kind = f"Stored<{element}, {boolean(changes.is_aligned(load.address))}>"
            return [*lines, f"return {kind}{{{writer.address_of(load)}, {writer.spell(inside)}}};"]
    if isinstance(term, Element) and term.dtype == dtype and changes.is_run(term):
        lines = writer.declarations([term.address])
        if not lazy or term.tensor in writer.locals:
            return [*lines, f"return {writer.load_run(term, changes)};"]
        kind = f"Stored<{element}, {boolean(changes.is_aligned(term.address))}>"
        return [*lines, f"return {kind}{{{writer.address_of(term)}}};"]
    use = stored(dtype, term).assigned_to("run[{slot}]")
    return [f"Run<{element}, {run.length}> run;", *writer.block({}, [use], run), "return run;"]


def finish_closure(
    writer: Writer, stage: Stage, total: str, run: Run, sides: tuple[str, str] = ("row", "col")
) -> list[str]:
    parameters = f"Index {sides[0]}, Index {sides[1]}, int count, Run<{total}, {run.length}> total"
    return closure("finish", parameters, writer.block(stage.stores, run=run))
