"""Check mode: finds the first step that writes a NaN without having read one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gpu.driver.interface import Finding
from gpu.pipeline.plan import Address, Copy, Fill, Home, Launch, Node, Op, Struct, Values

Tensor = tuple[Home, str]


def _operands(op: Op) -> Iterator[tuple[Tensor, bool]]:
    """Each with whether it may be written."""
    if isinstance(op, Launch):
        for index, argument in enumerate(op.args):
            if isinstance(argument, Address):
                yield argument[:2], index not in op.read_only
            elif isinstance(argument, Struct):
                for which, (_, address) in enumerate(argument.addresses):
                    yield address[:2], which not in argument.read_only
    elif isinstance(op, Copy | Fill):
        yield op.target[:2], True
    else:
        for matrix in op.target, op.left, op.right:
            yield matrix.address[:2], matrix is op.target


class NanSearch:
    """It sees whole tensors between steps, so a NaN that a kernel drops again does not count."""

    def __init__(
        self,
        dtypes: Mapping[Tensor, np.dtype[Any]],
        read: Callable[[Tensor], NDArray[np.uint8]],
        values: Values,
    ) -> None:
        self._dtypes = {
            tensor: dtype
            for tensor, dtype in dtypes.items()
            if dtype.kind == "f" or dtype == ml_dtypes.bfloat16
        }
        self._read = read
        self._nan_scalars = {name for name, value in values.items() if math.isnan(value)}
        self._has_nan: dict[Tensor, bool] = {}
        """For the tensors that have been looked at since they were last written."""
        self._found = False

    def watch(self, node: Node, op: Op, run: Callable[[], None]) -> Finding | None:
        operands = [each for each in _operands(op) if each[0] in self._dtypes]
        written = {tensor for tensor, writes in operands if writes}
        given_nan = not self._nan_scalars.isdisjoint(node.scalars)
        innocent = self._found or given_nan or isinstance(op, Copy | Fill)
        # What a step writes it may also read, and that cannot be seen afterwards.
        innocent = innocent or any(map(self._look, written))
        run()
        for tensor in written:
            self._has_nan.pop(tensor, None)
        spoiled = None if innocent else next(filter(self._look, sorted(written, key=str)), None)
        only_read = sorted({tensor for tensor, _ in operands} - written, key=str)
        if not spoiled or any(map(self._look, only_read)):
            return None
        self._found = True
        count = np.isnan(self._elements(spoiled)).sum()
        detail = f"the step is the first to make a NaN: it wrote {count} in {_named(spoiled)}"
        for tensor in only_read:
            if np.isinf(self._elements(tensor)).any():
                return Finding(
                    "NotANumber", None, None, f"{detail}, from infinities in {_named(tensor)}"
                )
        return Finding("NotANumber", None, None, detail)

    def _look(self, tensor: Tensor) -> bool:
        if tensor not in self._has_nan:
            self._has_nan[tensor] = bool(np.isnan(self._elements(tensor)).any())
        return self._has_nan[tensor]

    def _elements(self, tensor: Tensor) -> NDArray[Any]:
        return self._read(tensor).view(self._dtypes[tensor])


def _named(tensor: Tensor) -> str:
    return "a temporary" if tensor[1].startswith("$") else f"'{tensor[1]}'"
