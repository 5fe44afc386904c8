"""The two forms of attention."""

from __future__ import annotations

from gpu.compute.codegen.products import finish_closure, operand_lines
from gpu.compute.codegen.runs import SINGLE, Run, best_run
from gpu.compute.codegen.writer import Context, Writer, boolean, closure
from gpu.compute.forms import NARROW, has_tensor_cores, slab_bytes
from gpu.compute.geometry import BLOCK, WARP, split_grid, starts_next
from gpu.compute.kernels import Attending
from gpu.compute.operations import is_half, stored_as
from gpu.compute.sizes import at_most, power_of_two
from gpu.compute.stages import Stage, first_that_applies
from gpu.compute.terms import reachable
from gpu.compute.values import FLOAT32, FLOAT64
from gpu.pipeline.expressions import ONE, ZERO, cdiv, integer, maximum, minimum
from gpu.pipeline.model import Step
from gpu.pipeline.sizes import round_up
from gpu.pipeline.types import DType

_QUERIES = _KEYS = 64
"""What a block on tensor cores takes at once."""
_LONG = 4096
_LANE_ELEMENTS = 16
_SPLIT_ROUNDS = 8


def launch(context: Context, stage: Stage) -> list[Step]:
    kernel, catalogue = stage.kernel, context.catalogue
    assert isinstance(kernel, Attending)
    first, dtype = kernel.first, kernel.first.dtype
    exact = any(term.dtype == FLOAT64 for term in reachable(kernel.sources))
    halves = is_half(dtype) and first.queries.dtype == dtype and not exact
    plain = ONE
    if halves and has_tensor_cores(dtype, catalogue):
        # With as many queries as keys, tiles are never both few and long.
        blocks = kernel.batches * cdiv(kernel.height, _QUERIES)
        idle = at_most(8 * blocks, catalogue.device.multiprocessors) * at_most(_LONG, kernel.length)
        few = (
            ZERO
            if kernel.height == kernel.length
            else maximum(at_most(kernel.height, NARROW), idle)
        )
        plain = few if _shared_bytes(kernel) <= catalogue.device.limits.shared_opt_in else ONE
    return first_that_applies(
        stage.statement.step,
        (plain, [] if plain == ZERO else [_plain(context, stage, FLOAT64 if exact else FLOAT32)]),
        (ONE, [] if plain == ONE else [_on_tensor_cores(context, stage)]),
    )


def _padded(kernel: Attending) -> tuple[int, int]:
    """The length of a query and of a value, in whole fragments."""
    return round_up(kernel.depth.constant or 0, 16), round_up(kernel.width.constant or 0, 16)


def _shared_bytes(kernel: Attending) -> int:
    depth, width = _padded(kernel)
    slabs = 3 * slab_bytes(_KEYS, depth, 2, True) + 2 * slab_bytes(width, _KEYS, 2, False)
    return max(slabs, _QUERIES * (width + 8) * 4)


def _closures(
    writer: Writer, kernel: Attending, real: DType, length: int, *, lazy: bool
) -> list[str]:
    query, key, score, value = kernel.sources
    first = kernel.first
    lines = []
    for name, parameters, term, dtype, along in (
        ("queries", "Index row, Index k", query, first.queries.dtype, "k"),
        ("keys", "Index key, Index k", key, first.keys.dtype, "k"),
        ("values", "Index col, Index key", value, first.values.dtype, "col"),
    ):
        body = operand_lines(writer, term, dtype, Run(along, length), lazy=lazy)
        lines += closure(name, f"{parameters}, int count", body)
    parameters = f"Index row, Index key, Run<{stored_as(real)}, 1> total"
    return lines + closure(
        "score", parameters, operand_lines(writer, score, real, SINGLE, lazy=False)
    )


def _on_tensor_cores(context: Context, stage: Stage) -> Step:
    writer, kernel = Writer(context, [stage]), stage.kernel
    assert isinstance(kernel, Attending)
    (depth, width), last = _padded(kernel), best_run("col", stage.stores, context.catalogue)
    blocks = kernel.batches * cdiv(kernel.height, _QUERIES)
    settings = kernel.first.dtype.name, depth, last.length, boolean(kernel.first.zeroes_nans)
    template = f"TensorCoreAttention<{', '.join(map(str, settings))}>"
    sizes = ", ".join(map(writer.size, (kernel.height, kernel.width, kernel.depth)))
    body = [
        writer.wait(starts_next(blocks, kernel.length * (depth + width), context.catalogue.device)),
        f"const Tile<Index, {_QUERIES}, {width}> tile({sizes});",
        f"const Index length = {writer.size(kernel.length)};",
        *_closures(writer, kernel, FLOAT32, 8, lazy=True),
        *finish_closure(writer, stage, "float", last),
        f"{template}::attend(tile, length, queries, keys, score, values, finish);",
    ]
    headers = "tiles", "tensor_cores", "attention", "tensor_core_attention"
    threads, shared = _QUERIES // 16 * WARP, _shared_bytes(kernel)
    return writer.launch(
        "attention_tensor_cores", body, (blocks,), threads, shared=shared, headers=headers
    )


def _plain(context: Context, stage: Stage, real: DType) -> Step:
    writer, kernel, device = Writer(context, [stage]), stage.kernel, context.catalogue.device
    assert isinstance(kernel, Attending)
    depth, width = kernel.depth.constant or 0, kernel.width.constant or 0
    lanes = power_of_two(cdiv(max(depth, width), _LANE_ELEMENTS)).constant or 1
    teams, length = BLOCK // lanes, 8 if is_half(kernel.first.dtype) else 4
    abreast = minimum(power_of_two(kernel.height), teams // 4)
    rounds = kernel.length // (integer(teams) // abreast)
    groups = kernel.batches * cdiv(kernel.height, abreast)
    grid = split_grid(groups, minimum(rounds // _SPLIT_ROUNDS, 64), 2 * device.multiprocessors)
    memory = "nullptr", "nullptr"
    if grid.splits != ONE:
        words = width + 3  # A query's totals, and its softmax.
        memory = writer.workspace(
            writer.scratch.workspace(grid, abreast * words, teams // 4 * words, stage.variables)
        )
    elements = cdiv(kernel.length, grid.splits) * abreast * (depth + width)
    settings = stored_as(real), depth, width, lanes, length, boolean(kernel.first.zeroes_nans)
    template = f"PlainAttention<Index, {', '.join(map(str, settings))}>"
    sizes = ", ".join(map(writer.size, (kernel.height, kernel.length, abreast)))
    body = [
        writer.wait(starts_next(groups * grid.splits, elements, device)),
        f"const {template} tile({sizes});",
        *_closures(writer, kernel, real, length, lazy=False),
        *finish_closure(writer, stage, stored_as(real), SINGLE),
        f"tile.attend({', '.join(memory)}, queries, keys, score, values, finish);",
    ]
    return writer.launch("attention", body, grid, BLOCK, headers=["attention"])
