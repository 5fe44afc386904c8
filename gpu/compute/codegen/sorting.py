"""The launches of a sort."""

from __future__ import annotations

from gpu.compute.codegen.writer import Context, Use, Writer, closure
from gpu.compute.geometry import BLOCK
from gpu.compute.kernels import Sorts
from gpu.compute.operations import held_as
from gpu.compute.sizes import power_of_two
from gpu.compute.stages import Stage, first_that_applies
from gpu.compute.values import UINT64
from gpu.pipeline.expressions import (
    ONE,
    ZERO,
    Expression,
    cdiv,
    clog2,
    integer,
    minimum,
    symbol,
)
from gpu.pipeline.model import Reference, RepeatStep, Step

_THREADS = 1024
_PIECE = 2 * _THREADS
_HEADERS = "functions", "sorting"
_FEW = 256
"""With no more kept than this, pieces are so short that many are merged at once."""


def launch(context: Context, stage: Stage) -> list[Step]:
    kernel, catalogue = stage.kernel, context.catalogue
    assert isinstance(kernel, Sorts)
    rows, columns, kept, dtype = kernel.rows, kernel.columns, kernel.kept, kernel.first.source.dtype
    # A key and a position share one word, where both are known to have 32 bits.
    words = 1 if dtype.itemsize <= 4 and (columns.constant or 1 << 32) < 1 << 32 else 2
    item = "uint64" if words == 1 else "unsigned __int128"
    fan_bits = 5 if (kept.constant or _FEW + 1) <= _FEW else 2
    merges = cdiv(clog2(cdiv(columns, _PIECE)), fan_bits)
    buffers = []
    if merges != ZERO:
        [most], [longest] = catalogue.ceiling((rows,)), catalogue.ceiling((columns,))
        # A last piece takes a whole piece's room, which at worst doubles a row.
        room = (
            2 * longest
            if kept.names & stage.variables
            else minimum(2 * longest, cdiv(longest, _PIECE) * kept)
        )
        size = most * room * minimum(longest // (_PIECE + 1), 1) * words
        buffers = [catalogue.temporary(UINT64, (size,)).tensor for _ in range(2)]

    def step(span: Expression, source: str | None, target: str | None) -> Step:
        writer = Writer(context, [stage])

        def buffer(name: str, spelling: str, tensor: str | None) -> str:
            if tensor is None:
                return "nullptr"
            context.scratch.reserve(tensor, stage.variables)
            return writer.parameter(name, spelling, name, Reference(tensor))

        sizes = [*map(writer.size, (rows, columns, kept)), writer.size(span, "span")]
        sizes.append(buffer("items", "void*", target))
        body = [
            writer.wait(ZERO),
            f"const Sort<int64, {item}> sort({', '.join(sizes)});",
            *closure(
                "finish", "Index row, Index col, Run<int64, 1> total", writer.block(stage.stores)
            ),
        ]
        if source is None:
            use = Use(f"return {held_as(dtype)}({{0}});", (kernel.sources[0],))
            body += closure("source", "Index row, Index k", writer.block({}, [use]))
            body.append(f"sort.sort_pieces<{kernel.first.fold}>(source, finish);")
            grid = cdiv(rows * cdiv(columns, span) * span * minimum(kept, 1), _PIECE)
            return writer.launch("sort", body, (grid,), _THREADS, headers=_HEADERS)
        body.append(
            f"sort.merge<{1 << fan_bits}>({buffer('sorted', 'const void*', source)}, finish);"
        )
        old = span >> fan_bits
        grid = cdiv(rows * cdiv(columns, old) * minimum(old, kept), BLOCK)
        return writer.launch("merge", body, (grid,), BLOCK, headers=_HEADERS)

    first = step(minimum(power_of_two(columns), _PIECE), None, buffers[0] if buffers else None)
    if not buffers:
        return [first]
    turn = symbol("$merge")
    span = integer(_PIECE) << (turn + 1) * fan_bits
    even, odd = step(span, *buffers), step(span, *buffers[::-1])
    body = first_that_applies(first, (turn % 2, [odd]), (ONE, [even]))
    loop = RepeatStep(
        pointer=first.pointer,
        label=first.label,
        count=merges,
        variable=turn.name,
        steps=tuple(body),
    )
    return [first, loop]
