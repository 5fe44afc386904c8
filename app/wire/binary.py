"""Tensors as raw bytes: little-endian, row-major, and not copied."""

from __future__ import annotations

import math

import numpy as np
from numpy import ndarray

from app.wire.documents import Bytes, unreadable
from gpu.pipeline.types import MAX_RANK, Array, DType, brief

_CHEAPER_TO_COPY = 16 << 10


def view_tensor(
    body: Bytes, offset: int, size: int, dtype: DType, shape: tuple[int, ...], field: str
) -> Array:
    if len(shape) > MAX_RANK or size != math.prod(shape) * dtype.itemsize:
        layout = f"{dtype.name}{brief(list(shape))}"
        raise unreadable(f"{brief(field)} has {size} bytes, which do not make {layout}")
    if offset + size > len(body):
        raise unreadable(f"the body ends before {brief(field)} does")
    try:
        array = ndarray(shape, dtype, body, offset)
    except ValueError:
        raise unreadable(f"the shape of {brief(field)} is too large") from None
    return array.view(np.uint8) != 0 if dtype.kind == "b" else array


def bytes_of(array: Array) -> Bytes:
    if array.nbytes < _CHEAPER_TO_COPY:
        return array.tobytes()
    return array.reshape(-1).view(np.uint8).data
