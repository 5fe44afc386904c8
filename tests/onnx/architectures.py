"""Models with random weights, spelt as PyTorch's exporter spells them."""

import itertools
import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Builder:
    """`b.Add(x, y)` adds a node and gives its output. An argument that is no name is a weight."""

    def __init__(self):
        self._nodes, self._weights, self._inputs = [], [], []
        self._rng = np.random.default_rng(0)

    def __getattr__(self, operator):
        def add(*inputs, name=None, **attributes):
            name = name or f"/{operator}_{len(self._nodes)}"
            names = [each if isinstance(each, str) else self._weight(each) for each in inputs]
            self._nodes.append(helper.make_node(operator, names, [name], name, **attributes))
            return name

        return add

    def _weight(self, given):
        array = np.float32(given) if isinstance(given, float) else np.asarray(given)
        self._weights.append(numpy_helper.from_array(array, f"weight.{len(self._weights)}"))
        return self._weights[-1].name

    def input(self, name, kind, *shape):
        self._inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def random(self, *shape, scale=0.1):
        return self._rng.standard_normal(shape, np.float32) * np.float32(scale)

    def linear(self, x, before, after):
        product = self.MatMul(x, self.random(before, after, scale=before**-0.5))
        return self.Add(self.random(after), product)

    def model(self, *outputs):
        ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self._nodes, "model", self._inputs, ports, self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def encoder(layers, width, heads, words):
    """BERT's kind, from `input_ids` and `attention_mask` to their mean, `y`."""
    b = Builder()
    ids, mask = (b.input(n, TensorProto.INT64, "b", "s") for n in ("input_ids", "attention_mask"))

    rows, columns = (b.Range(0, b.Gather(b.Shape(ids), axis), 1) for axis in (0, 1))
    flat = b.Add(b.Mul(b.Unsqueeze(rows, [1, 2, 3]), b.Gather(b.Shape(mask), 1)), columns)
    seen = b.Gather(b.Reshape(b.Cast(mask, to=TensorProto.BOOL), [-1]), flat)
    bias = b.Where(seen, 0.0, -math.inf)
    norms = ((1 + b.random(width), b.random(width)) for _ in itertools.count())
    h = b.LayerNormalization(b.Gather(b.random(words, width), ids), *next(norms))
    for _ in range(layers):
        sides = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
        layer = [(b.random(k, n, scale=k**-0.5), b.random(n)) for k, n in sides]
        h = encoder_layer(b, h, heads, layer, [next(norms), next(norms)], bias)
    return b.model(b.ReduceMean(h, axes=[1], keepdims=0, name="y"))


def encoder_layer(b, h, heads, linears, norms, mask=None):
    """`linears` has a weight, and any bias, for Q, K, V, the mix, the way up and the way down."""
    size = len(linears[0][0]) // heads

    def linear(x, which):
        weight, *bias = linears[which]
        return b.Add(*bias, b.MatMul(x, weight)) if bias else b.MatMul(x, weight)

    def reshaped(x, *rest):
        sizes = (b.Unsqueeze(b.Gather(b.Shape(h), axis), [0]) for axis in (0, 1))
        return b.Reshape(x, b.Concat(*sizes, list(rest), axis=0))

    orders = (0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)
    q, k, v = (b.Transpose(reshaped(linear(h, n), -1, size), perm=orders[n]) for n in range(3))
    scores = b.MatMul(b.Mul(q, size**-0.25), b.Mul(k, size**-0.25))
    p = b.Softmax(b.Add(scores, mask) if mask else scores)
    mixed = b.MatMul(b.Where(b.IsNaN(p), np.float32([0]), p), v)
    joined = reshaped(b.Transpose(mixed, perm=(0, 2, 1, 3)), -1)
    h = b.LayerNormalization(b.Add(linear(joined, 3), h), *norms[0])
    u = linear(h, 4)
    u = b.Mul(b.Mul(u, b.Add(b.Erf(b.Div(u, 2**0.5)), 1.0)), 0.5)
    return b.LayerNormalization(b.Add(linear(u, 5), h), *norms[1])


def resnet(widths, classes):
    """From `image` to `logits`, with a block for each width."""
    b = Builder()

    def conv(x, before, after, side, stride):
        filters = b.random(after, before, side, side, scale=(before * side * side) ** -0.5)
        return b.Conv(x, filters, b.random(after), strides=[stride] * 2, pads=[side // 2] * 4)

    x = b.Relu(conv(b.input("image", TensorProto.FLOAT, "b", 3, 224, 224), 3, widths[0], 7, 2))
    x = b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for before, after in itertools.pairwise([widths[0], *widths]):
        stride = 1 if before == after else 2
        y = conv(b.Relu(conv(x, before, after, 3, stride)), after, after, 3, 1)
        x = b.Relu(b.Add(y, x if stride == 1 else conv(x, before, after, 1, stride)))
    pooled = b.Flatten(b.GlobalAveragePool(x))
    weight = b.random(classes, widths[-1])
    return b.model(b.Gemm(pooled, weight, b.random(classes), transB=1, name="logits"))
