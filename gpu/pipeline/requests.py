"""Checks what a request sends against the declared inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from gpu.errors import Failure
from gpu.pipeline.expressions import Expression, symbol
from gpu.pipeline.model import Input, Requirement, Tensor, spell
from gpu.pipeline.sizes import value_of
from gpu.pipeline.types import misfit, to_scalar


def check_scalar(name: str, declared: Input, value: object) -> int | float:
    number = to_scalar(value, declared.dtype, name)
    # Written so that NaN is outside every bound.
    if declared.minimum is not None and not number >= declared.minimum:
        raise misfit(name, f"at least {declared.minimum}", str(number))
    if declared.maximum is not None and not number <= declared.maximum:
        raise misfit(name, f"at most {declared.maximum}", str(number))
    return number


def nearest_zero(declared: Input) -> int | float:
    """A value within a scalar's bounds, for a graph that is captured before any request."""
    value = max(0, declared.minimum or 0)
    return value if declared.maximum is None else min(value, declared.maximum)


class ShapeReader:
    """Reads the dims from a request's shapes.

    A size that depends on a scalar is read like a dim, under a hidden name, and `requirements`
    holds it to its declaration once the scalars are known.
    """

    def __init__(self, tensors: Mapping[str, Tensor], dims: Iterable[str]) -> None:
        self._tensors = tensors
        self.hidden: dict[str, Expression] = {}
        self.requirements: list[Requirement] = []
        self._axes: dict[str, list[str | int | None]] = {name: [] for name in tensors}
        """For each axis: its dim, its fixed size, or None where it is one of `_derived`."""
        self._derived: list[tuple[str, int, Expression]] = []
        known = frozenset(dims)
        for name, tensor in tensors.items():
            for axis, size in enumerate(tensor.shape):
                if not size.names <= known:
                    self.hidden[dim := f"${name}.{axis}"] = size
                    what = f"axis {axis} of '{name}'"
                    self.requirements.append(Requirement(symbol(dim), size, size, name, what))
                    size = symbol(dim)
                elif size.name is None and size.constant is None:
                    self._derived.append((name, axis, size))
                self._axes[name].append(size.name or size.constant)

    def read(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        dims: dict[str, int] = {}
        unseen: list[str | int | None] = []
        for name, axes in self._axes.items():
            shape = shapes.get(name)
            if shape is None:
                raise misfit(name, spell(*self._tensors[name]), "missing")
            if len(shape) != len(axes):
                # An empty list has no way to show the axes after its 0.
                if len(shape) > len(axes) or shape[-1:] != (0,):
                    raise self._misfit(name, shape, dims)
                unseen += axes[len(shape) :]
            for axis, size in zip(axes, shape, strict=False):
                expected = dims.setdefault(axis, size) if type(axis) is str else axis
                if expected != size and expected is not None:
                    raise self._misfit(name, shape, dims)
        if unseen:
            dims = {dim: 0 for dim in unseen if isinstance(dim, str)} | dims
            dims = {dim: dims[dim] for axes in self._axes.values() for dim in axes if dim in dims}
        for name, index, derived in self._derived:
            shape = shapes[name]
            if index < len(shape) and shape[index] != value_of(derived, dims, name):
                raise self._misfit(name, shape, dims)
        return dims

    def _misfit(self, name: str, shape: tuple[int, ...], dims: Mapping[str, int]) -> Failure:
        dtype, sizes = self._tensors[name]
        failure = misfit(name, spell(dtype, sizes), spell(dtype, shape) if shape else "a number")
        used = [f"{dim} = {n}" for dim, n in dims.items() if any(dim in s.names for s in sizes)]
        if used:
            failure.detail += f", where {', '.join(used)}"
        return failure
