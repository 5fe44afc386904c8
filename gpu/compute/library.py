"""A product as a call of cuBLAS, with the work that a generated kernel would fuse beside it."""

from __future__ import annotations

from gpu.compute.fusion import fuse
from gpu.compute.kernels import Factor, Product, Rows
from gpu.compute.sizes import elements
from gpu.compute.stages import Stage, live_stages
from gpu.compute.terms import Element, Index, strides_of
from gpu.compute.trace import Catalogue, Task
from gpu.compute.values import FLOAT32, Apply, Value
from gpu.compute.views import mirrored
from gpu.pipeline.expressions import ONE, ZERO, Expression, maximum, names_in
from gpu.pipeline.model import Matrix, ProductStep


class LibraryCall:
    """`before` copies the operands that cuBLAS cannot read, and `after` works on its result."""

    def __init__(self, stage: Stage, following: Stage | None, catalogue: Catalogue) -> None:
        """If `following` goes along the rows of the result, `after` does its work too."""
        assert isinstance(stage.kernel, Product)
        self._kernel = kernel = stage.kernel
        self._catalogue = catalogue
        self._copies: list[Task] = []
        first, *rest = kernel.tasks
        left = self._operand(kernel.first.left, kernel.left)
        right = self._operand(kernel.first.right, kernel.right)
        self.before = live_stages(fuse(self._copies, catalogue), stage.variables, self.copies)

        self.after: list[Stage] = []
        self.takes_following = False
        target, overwrites = self._direct_target(stage), stage.overwrites
        if target is None:
            target = Matrix(first.tensor, ZERO, kernel.width, kernel.height * kernel.width)
            needed, overwrites = set(stage.stores), frozenset()
            if following and _goes_along_rows(following, stage):
                self.takes_following = True
                needed = needed - following.spent | following.stores.keys()
                rest += following.kernel.tasks
            rest = [task._replace(requires=()) for task in rest]
            self.after = live_stages(fuse(rest, catalogue), stage.variables, needed)
        self.step = ProductStep(
            pointer=stage.statement.step.pointer,
            label=stage.statement.step.label,
            target=target,
            left=left,
            right=right,
            m=kernel.height,
            n=kernel.width,
            k=kernel.depth,
            batch=kernel.batches,
            tf32=catalogue.tf32 and kernel.first.dtype == FLOAT32,
            overwrites=overwrites,
            statement=first.statements[-1].text,
        )
        stored = {target.tensor}.union(*(each.stores for each in (*self.before, *self.after)))
        shapes = (catalogue.ceiling(catalogue.tensors[name].shape) for name in stored)
        self.is_possible = not any(names_in(shape) & stage.variables for shape in shapes)
        """False if a temporary would grow without a known bound from round to round."""

    @property
    def copies(self) -> frozenset[str]:
        return frozenset(task.tensor for task in self._copies)

    def _operand(self, value: Value, factor: Factor) -> Matrix:
        kernel, is_left = self._kernel, factor is self._kernel.left
        if isinstance(factor.term, Element) and factor.term.dtype == value.dtype:
            axes = ("row", "k") if is_left else ("k", "col")
            matrix = self._matrix(factor.term.tensor, factor.term.address, axes, value)
            if matrix:
                return matrix
        is_shared = elements(value.shape[:-2]) == ONE
        if not is_shared:
            value = Apply(value.dtype, kernel.shape[:-2] + value.shape[-2:], "{0}", (value,))
        transposed = factor.along_k != is_left  # The copy runs the way that its source does.
        value = mirrored(value) if transposed else value
        copy = self._catalogue.temporary(value.dtype, value.shape)
        self._copies.append(Task(copy.tensor, copy, value, kernel.tasks[0].statements))
        stride = ZERO if is_shared else elements(value.shape[-2:])
        return Matrix(copy.tensor, ZERO, value.shape[-1], stride, transposed)

    def _direct_target(self, stage: Stage) -> Matrix | None:
        """Where cuBLAS can store the result, if storing it is all that is left to do."""
        kernel = self._kernel
        (tensor, store), *others = stage.stores.items()
        if others or store.term is not kernel.total or tensor in stage.loads:
            return None
        if self._catalogue.tensors[tensor].dtype != kernel.first.dtype:
            return None
        matrix = self._matrix(tensor, store.address, ("row", "col"), kernel.first)
        return None if matrix is None or matrix.transposed else matrix

    def _matrix(
        self, tensor: str, address: Index, axes: tuple[str, str], value: Value
    ) -> Matrix | None:
        """How cuBLAS is told of the elements at `address`, if they lie as it needs them to."""
        strides = strides_of(address)
        # A call is never patched, so a scalar in its address would capture a graph for each value.
        if strides is None or address.offset.names & self._catalogue.scalars.keys():
            return None
        if not strides.keys() >= set(axes) or not all(map(_is_forwards, strides.values())):
            return None
        down, across = (strides[axis] for axis in axes)
        if ONE not in (down, across):
            return None
        transposed = across != ONE
        # Where there is only one line, the distance to the next may be anything.
        leading = maximum(across if transposed else down, value.shape[-1 - transposed])
        return Matrix(tensor, address.offset, leading, strides.get("tile.batch", ZERO), transposed)


def _is_forwards(stride: Expression) -> bool:
    return all(coefficient > 0 for _, coefficient in stride.terms)


def _goes_along_rows(following: Stage, product: Stage) -> bool:
    rows, kernel = following.kernel, product.kernel
    assert isinstance(kernel, Product)
    return (
        isinstance(rows, Rows)
        and rows.rows * rows.columns == elements(kernel.shape)
        and not following.loads.isdisjoint(product.stores)
    )
