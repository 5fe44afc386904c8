"""Which form of a product runs at which shape. The rule depends on the shape and the card alone.

The tiles, and the sizes at which cuBLAS takes over, are the best that hand-written kernels of the
same design reached on an H100.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from gpu.compute.geometry import BLOCK, WARP
from gpu.compute.kernels import Factor, Product
from gpu.compute.operations import is_half
from gpu.compute.sizes import at_most, elements
from gpu.compute.trace import Catalogue
from gpu.compute.values import FLOAT32
from gpu.pipeline.expressions import ONE, ZERO, Expression, cdiv, maximum
from gpu.pipeline.types import DType, is_float

NARROW = 4
"""With no more rows or columns declared than this, a product never takes square tiles."""
FEW_ROWS = 8
FEW_TENSOR_CORE_ROWS = 16
LARGE = 100_000_000
"""Past this many multiply-adds, cuBLAS beats a generated kernel on tensor cores."""
LARGE_WITH_FUSED_WORK = 300_000_000
"""The same, where cuBLAS would need a kernel beside it."""
LARGE_WITHOUT_TENSOR_CORES = 1 << 21
LONG_SUM = 16384
"""One block should not add up more than this alone; cuBLAS splits such sums."""

_WIDE = 256
_LARGE_WINDOWS = 1 << 24
_MAX_WINDOWS_COPY = 1 << 26
_MAX_HELD_RUNS = 24
_MAX_LIBRARY_SIZE = (1 << 31) - 1


class PlainTiles(NamedTuple):
    rows: int = 64
    columns: int = 64
    threads: int = BLOCK


class FewRows(NamedTuple):
    rows: int
    columns: int
    run: int
    held: int
    """How many runs of the wide side a thread keeps in registers."""
    flipped: bool
    """Whether it is the columns that are few. The kernel then makes the transpose."""
    threads: int = BLOCK


class TensorCores(NamedTuple):
    """The arguments of `TensorCoreProduct`, with `depth` in bytes."""

    rows: int
    columns: int
    depth: int
    stages: int
    down: int
    across: int
    split: int

    @property
    def threads(self) -> int:
        return WARP * self.down * self.across * self.split


Form: TypeAlias = PlainTiles | FewRows | TensorCores

_FRAGMENT_BYTES = 32
_SLIM = TensorCores(16, 16, 256, 12, 1, 1, 8)
_SHORT = TensorCores(16, 32, 256, 12, 1, 2, 4)
_SMALL = TensorCores(32, 32, 256, 4, 2, 2, 2)
_DEEP = TensorCores(32, 32, 256, 10, 2, 1, 4)
_BROAD = TensorCores(32, 64, 256, 4, 2, 2, 2)
_SQUARE = TensorCores(64, 64, 128, 4, 2, 2, 2)
_TALL = TensorCores(128, 64, 128, 4, 4, 2, 1)


def has_tensor_cores(dtype: DType, catalogue: Catalogue) -> bool:
    return catalogue.device.arch >= 80 and (is_half(dtype) or (dtype == FLOAT32 and catalogue.tf32))


def suits_few_rows(dtype: DType, depth: Expression, width: Expression) -> bool:
    """Whether whole columns can be given to blocks, and keep the GPU busy."""
    if not is_float(dtype) or depth.constant is None or depth.constant < WARP:
        return False
    if depth.constant > LONG_SUM:
        return (width.constant or 0) >= 4 * _WIDE
    return width.constant is None or width.constant >= WARP


def generated_forms(kernel: Product, catalogue: Catalogue) -> list[tuple[Expression, Form]]:
    """Each form after its condition. The first that holds is taken, unless cuBLAS is."""
    dtype, height, width = kernel.first.dtype, kernel.height, kernel.width
    for few, many in (kernel.left, kernel.right), (kernel.right, kernel.left):
        if few.size.constant is not None and few.size.constant <= NARROW:
            return [(ONE, _few_rows(kernel, few.size.constant, many, catalogue))]
    forms: list[tuple[Expression, Form]] = []
    if not has_tensor_cores(dtype, catalogue):
        if suits_few_rows(dtype, kernel.depth, width):
            rows = min(height.constant or FEW_ROWS, FEW_ROWS)
            forms += [(at_most(height, FEW_ROWS), _few_rows(kernel, rows, kernel.right, catalogue))]
        return _reachable([*forms, (ONE, PlainTiles())])

    # The best tile gives about one block to each multiprocessor.
    busy = catalogue.device.multiprocessors

    def blocks(tile: TensorCores, rows: Expression) -> Expression:
        return kernel.batches * cdiv(rows, tile.rows) * cdiv(width, tile.columns)

    short = _SLIM if (blocks(_SHORT, ONE).constant or busy) < busy // 2 else _SHORT
    small = _DEEP if (kernel.depth.constant or 0) > 1024 else _SMALL
    usual = ZERO + (height.constant or 128)
    small = _BROAD if (blocks(small, usual).constant or 0) > busy else small
    crowded = 3 * busy // 2
    forms += [(at_most(height, FEW_TENSOR_CORE_ROWS), short)]
    fitting = (at_most(blocks(small, height), crowded), small)
    if kernel.first.windows:  # These stay with us at any size.
        square = at_most(blocks(_SQUARE, height), 2 * crowded), _SQUARE
        # Few places and a long sum, as in last layers, would leave the GPU idle.
        is_long = (kernel.depth.constant or 0) > 4096
        idle = at_most(blocks(small, height), busy // 3) if is_long else ZERO
        return _reachable([(idle, _SLIM), fitting, square, (ONE, _TALL)])
    if crowded * small.rows * small.columns * (kernel.depth.constant or 0) >= LARGE_WITH_FUSED_WORK:
        return _reachable([*forms, (ONE, small)])  # cuBLAS takes over before these crowd the GPU.
    return _reachable([*forms, fitting, (ONE, _SQUARE)])


def _reachable(forms: list[tuple[Expression, Form]]) -> list[tuple[Expression, Form]]:
    forms = [form for form in forms if form[0] != ZERO]
    return forms[: 1 + [holds for holds, _ in forms].index(ONE)]


def _few_rows(kernel: Product, rows: int, many: Factor, catalogue: Catalogue) -> FewRows:
    depth, run = kernel.depth.constant or 0, 16 // kernel.first.dtype.itemsize
    busy = catalogue.device.multiprocessors

    def blocks(columns: int) -> int:
        return (kernel.batches * cdiv(many.size, columns)).constant or 4 * busy

    if many.along_k:  # A warp for each column, or part of one where the sum is short.
        columns = next((c for c in (8, 16) if depth >= 2 * run * BLOCK // c), 32)
        step = BLOCK // columns * run
    else:  # As wide as leaves enough blocks, and never less than a sector of memory.
        columns = next((c for c in (32, 16, 8) if blocks(c) >= busy // 2), 8)
        columns = max(columns, 2 * run)
        step = BLOCK // (columns // run)
    # Where blocks must take turns, it is better that several fit a multiprocessor.
    most = _MAX_HELD_RUNS if blocks(columns) <= busy else _MAX_HELD_RUNS // 2
    rounds = -(-depth // step)
    held = -(-rounds // -(-rounds // most))
    return FewRows(rows, columns, run, held, flipped=many is kernel.left)


def fitted(tile: TensorCores, kernel: Product, room: int) -> tuple[TensorCores, int]:
    """The tile, no deeper than the sum and within `room`, and the shared bytes that it takes."""
    size, depth = kernel.first.dtype.itemsize, kernel.depth.constant
    if depth is not None:
        needed = max(1 << (depth * size - 1).bit_length(), _FRAGMENT_BYTES)
        tile = tile._replace(depth=min(tile.depth, needed))
        tile = tile._replace(split=min(tile.split, tile.depth // _FRAGMENT_BYTES))
    stage = sum(
        slab_bytes(side, tile.depth // size, size, factor.along_k)
        for side, factor in ((tile.rows, kernel.left), (tile.columns, kernel.right))
    )
    # A sum of unknown length gets few stages, which leaves room for several blocks.
    slabs = 4 if depth is None else max(-(-depth * size // tile.depth), 1)
    stored = min(slabs, tile.stages, room // stage)
    # With all of the sum in flight at once, the spare stage is never used.
    stages = stored + 1 if depth is not None and stored == slabs else stored
    totals = tile.split * tile.rows * (tile.columns + 8) * 4
    return tile._replace(stages=stages), max(stored * stage, totals)


def slab_bytes(side: int, depth: int, size: int, along_k: bool) -> int:
    """The size of a `Slab` of elements of `size` bytes."""
    return side * (depth * size + 16) if along_k else depth * (side + 8) * size


def prefers_library(kernel: Product, catalogue: Catalogue, *, fused: bool) -> Expression:
    """1 where cuBLAS is the quicker. `fused` says that it would need other kernels beside it."""
    dtype, height, width, depth = kernel.first.dtype, kernel.height, kernel.width, kernel.depth
    if not is_float(dtype) or min(s.constant or NARROW + 1 for s in (height, width)) <= NARROW:
        return ZERO
    if kernel.first.windows:  # cuBLAS would need a copy of every window.
        copy = at_most(kernel.batches * height * depth, _MAX_WINDOWS_COPY)
        large = at_most(_LARGE_WINDOWS, elements(kernel.shape) * depth)
        return ZERO if has_tensor_cores(dtype, catalogue) else copy * large
    if has_tensor_cores(dtype, catalogue):
        line = LARGE_WITH_FUSED_WORK if fused else LARGE
        few = at_most(height, FEW_TENSOR_CORE_ROWS)
    else:
        line = LARGE_WITHOUT_TENSOR_CORES
        few = at_most(height, FEW_ROWS) if suits_few_rows(dtype, depth, width) else ZERO
    # A few rows take as long as reading the other side does, however large that is.
    streams = few * at_most(_WIDE, kernel.batches * width)
    large = at_most(line + 1, elements(kernel.shape) * depth) * (1 - streams)
    fits = at_most(maximum(height, width, depth, kernel.batches), _MAX_LIBRARY_SIZE)
    return fits if large == ONE else maximum(large, at_most(LONG_SUM + 1, depth)) * fits
