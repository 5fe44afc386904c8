"""The encoder and ResNet-18 as float32 ONNX models, with the handwritten ones' weights."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from bench.models.workloads import Model, Row, Tensors, rows
from tests.onnx.architectures import Builder, encoder_layer

_HEAD = 32


def _encoder(t: Tensors) -> Any:
    b, (layers, width, _) = Builder(), t["mix"].shape
    h = b.Gather(t["table"], b.input("ids", TensorProto.INT32, "b", "s"))
    for n in range(layers):
        matrices = [*np.split(t["qkv"][n], 3, axis=1), t["mix"][n], t["up"][n], t["down"][n]]
        norms = [[np.ones(width, np.float32)]] * 2
        h = encoder_layer(b, h, width // _HEAD, [[each] for each in matrices], norms)
    return b.model(b.ReduceMean(h, axes=[1], keepdims=0, name="y"))


def _resnet(t: Tensors) -> Any:
    b, numbers = Builder(), itertools.count()

    def conv(x: str, stride: int) -> str:
        filters, bias = (t[f"{kind}{n}"] for n in [next(numbers)] for kind in "wb")
        pads = [filters.shape[1] // 2] * 4
        return b.Conv(x, filters.transpose(0, 3, 1, 2), bias, strides=[stride] * 2, pads=pads)

    x = b.Relu(conv(b.input("x", TensorProto.FLOAT, "n", 3, 224, 224), 2))
    x = b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stride in 1, 1, 2, 1, 2, 1, 2, 1:
        inner = b.Relu(conv(x, stride))
        x = b.Relu(b.Add(x if stride == 1 else conv(x, stride), conv(inner, 1)))
    return b.model(b.MatMul(b.Flatten(b.GlobalAveragePool(x)), t["head"], name="y"))


def _imported(model: Model, export: Any) -> Model:
    def onnx(constants: Tensors) -> bytes:
        wide = {name: each.astype(np.float32) for name, each in constants.items()}
        return bytes(export(wide).SerializeToString())

    document = model.document | {"precision": "float16"}
    return replace(model, name=f"{model.name}, from ONNX", document=document, onnx=onnx)


def imported_rows() -> list[Row]:
    exports = {"Half encoder, 6 layers of 384": _encoder, "Half ResNet-18": _resnet}
    return [
        row._replace(model=_imported(row.model, exports[row.model.name]))
        for row in rows()
        if row.model.name in exports and row.goal
    ]
