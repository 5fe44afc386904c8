"""Each model twice: as a pipeline, and as the PyTorch that one would write for it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from examples.gpt2 import decode

Tensors = Mapping[str, Any]


class Random(NamedTuple):
    """A tensor of normal numbers with that deviation, or of integers below it."""

    dtype: str
    shape: tuple[int, ...]
    scale: float = 1

    @property
    def type(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def draw(self, rng: np.random.Generator) -> Any:
        if "int" in self.dtype:
            return rng.integers(int(self.scale), size=self.shape).astype(self.dtype)
        return (rng.standard_normal(self.shape, np.float32) * self.scale).astype(self.dtype)


def matrix(dtype: str, *shape: int) -> Random:
    """One that keeps the size of what it multiplies."""
    return Random(dtype, shape, shape[-2] ** -0.5)


@dataclass(frozen=True)
class Model:
    name: str
    document: dict[str, Any]
    """Without its constants. Its one output is `y`."""
    constants: Mapping[str, Random]
    peer: Callable[[Any, Tensors], Any]
    """Takes `torch`, and the constants, the state and the inputs; gives `y`."""
    state: Mapping[str, Random] = field(default_factory=dict)
    tolerance: float = 1e-2
    """The error allowed, as a share of the answer's norm."""
    onnx: Callable[[Tensors], bytes] | None = None
    """Writes the constants into an ONNX model, which then stands for the document's steps."""
    compiles: bool = True
    """Whether PyTorch may fuse the work."""


class Row(NamedTuple):
    model: Model
    case: str
    inputs: Mapping[str, Random]
    goal: float | None = None
    """How many times as fast as PyTorch it should be. Sizes with no goal were not tuned for."""

    @property
    def name(self) -> str:
        return f"{self.model.name}: {self.case}" if self.case else self.model.name


def pipeline(inputs: dict[str, str], y: str, *steps: Any, **sections: Any) -> dict[str, Any]:
    listed = [{"compute": step} if isinstance(step, str) else step for step in steps]
    return {"inputs": inputs, "outputs": {"y": y}, "steps": listed, **sections}


def mlp(*widths: int) -> Model:
    constants: dict[str, Random] = {}
    for n, (before, after) in enumerate(itertools.pairwise(widths)):
        constants |= {
            f"w{n}": matrix("float16", before, after),
            f"b{n}": Random("float16", (after,)),
        }
    last = len(widths) - 2
    steps = [f"h = maximum({'h' if n else 'x'} @ w{n} + b{n}, 0)" for n in range(last)]
    steps.append(f"y = h @ w{last} + b{last}")

    def peer(torch: Any, t: Tensors) -> Any:
        h = t["x"]
        for n in range(last):
            h = torch.addmm(t[f"b{n}"], h, t[f"w{n}"]).relu()
        return torch.addmm(t[f"b{last}"], h, t[f"w{last}"])

    document = pipeline({"x": f"float16[n, {widths[0]}]"}, f"float16[n, {widths[-1]}]", *steps)
    return Model(f"Half MLP {'-'.join(map(str, widths))}", document, constants, peer)


ENCODER_LAYER = """
    p = (h @ qkv[{layer}]).reshape(b, s, 3, {heads}, -1).transpose(2, 0, 3, 1, 4)
    a = softmax(p[0] @ p[1].mT * p.shape[-1] ** -0.5) @ p[2]
    r = float32(h + a.transpose(0, 2, 1, 3).reshape(b, s, {width}) @ mix[{layer}])
    h = float16((r - mean(r, -1, keepdims=True)) * rsqrt(var(r, -1, keepdims=True) + 1e-5))
    u = float32(h @ up[{layer}])
    r = float32(h + float16(u * (1 + erf(u * 0.5 ** 0.5)) / 2) @ down[{layer}])
    h = float16((r - mean(r, -1, keepdims=True)) * rsqrt(var(r, -1, keepdims=True) + 1e-5))
"""


def encoder(layers: int = 6, width: int = 384, heads: int = 12, words: int = 30522) -> Model:
    """The defaults are MiniLM's sizes."""
    constants = {
        "table": Random("float16", (words, width)),
        "qkv": matrix("float16", layers, width, 3 * width),
        "mix": matrix("float16", layers, width, width),
        "up": matrix("float16", layers, width, 4 * width),
        "down": matrix("float16", layers, 4 * width, width),
    }
    steps = [ENCODER_LAYER.format(layer=n, heads=heads, width=width) for n in range(layers)]

    def peer(torch: Any, t: Tensors) -> Any:
        f, h = torch.nn.functional, t["table"][t["ids"]]
        for n in range(layers):
            p = (h @ t["qkv"][n]).view(*h.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)
            a = f.scaled_dot_product_attention(*p).transpose(1, 2).reshape(h.shape)
            h = f.layer_norm(h + a @ t["mix"][n], (width,))
            h = f.layer_norm(h + f.gelu(h @ t["up"][n]) @ t["down"][n], (width,))
        return h.mean(1)

    document = pipeline(
        {"ids": "int32[b, s]"}, f"float16[b, {width}]", "h = table[ids]", *steps, "y = mean(h, 1)"
    )
    return Model(f"Half encoder, {layers} layers of {width}", document, constants, peer)


def decoder(layers: int = 12, width: int = 768, heads: int = 12, words: int = 50257) -> Model:
    """The GPT-2 example's own steps, at the last place of its context."""
    document = decode.document("", {"n_layer": layers, "n_head": heads, "n_embd": width})
    cache = Random("float32", (layers, heads, decode.CONTEXT, width // heads))
    sides = {"qkv": (1, 3), "mix": (1, 1), "up": (1, 4), "down": (4, 1)}
    constants = {
        "words": Random("float32", (words, width)),
        "places": Random("float32", (decode.CONTEXT, width)),
    }
    for name, (rows, columns) in sides.items():
        constants[f"{name}_weight"] = matrix("float32", layers, rows * width, columns * width)
        constants[f"{name}_bias"] = Random("float32", (layers, columns * width), 0.1)
    for name, kind in itertools.product(("norm1", "norm2", "norm"), ("weight", "bias")):
        constants[f"{name}_{kind}"] = Random(
            "float32", (width,) if name == "norm" else (layers, width)
        )

    def peer(torch: Any, t: Tensors) -> Any:
        f = torch.nn.functional

        def norm(h: Any, name: str, n: Any) -> Any:
            return f.layer_norm(h, (width,), t[f"{name}_weight"][n], t[f"{name}_bias"][n])

        def linear(x: Any, name: str, n: int) -> Any:
            return torch.addmm(t[f"{name}_bias"][n], x, t[f"{name}_weight"][n])

        h = t["words"][t["token"]] + t["places"][t["position"]]
        seen = torch.arange(decode.CONTEXT, device=h.device) <= t["position"]
        for n in range(layers):
            q, k, v = linear(norm(h, "norm1", n), "qkv", n).view(3, heads, 1, -1)
            t["keys"][n].index_copy_(1, t["position"], k)
            t["values"][n].index_copy_(1, t["position"], v)
            scores = (q @ t["keys"][n].mT / math.sqrt(width // heads)).where(seen, -math.inf)
            h = h + linear((scores.softmax(-1) @ t["values"][n]).view(1, width), "mix", n)
            u = f.gelu(linear(norm(h, "norm2", n), "up", n), approximate="tanh")
            h = h + linear(u, "down", n)
        return (t["words"] @ norm(h, "norm", ...)[0]).argmax()[None]

    *steps, choose = document["steps"]
    last = choose["compute"].replace("next =", "y =").replace("position += 1", "")
    document = pipeline(
        {"token": "int32[1]", "position": "int64[1]"},
        "int32",
        decode.EMBED.replace("[token]", "[token[0]]"),
        *steps[1:],
        last,
        state={"keys": cache.type, "values": cache.type},
        checkpoint=False,
    )
    name = f"One GPT-2 token, float32, {layers} layers of {width}"
    return Model(name, document, constants, peer, {"keys": cache, "values": cache}, tolerance=0)


def resnet(widths: tuple[int, ...] = (64, 128, 256, 512), classes: int = 1000) -> Model:
    """ResNet-18, with its batch norms folded in. Both sides keep their weights channels-last."""
    constants: dict[str, Random] = {}

    def conv(x: str, taken: int, made: int, side: int, stride: int) -> str:
        n = len(constants) // 2
        constants[f"w{n}"] = Random("float16", (made, side, side, taken), (side**2 * taken) ** -0.5)
        constants[f"b{n}"] = Random("float16", (made,), 0.1)
        return f"conv2d({x}, w{n}.transpose(0, 3, 1, 2), b{n}, {stride}, {side // 2})"

    steps = [f"h = max_pool2d(maximum({conv('x', 3, widths[0], 7, 2)}, 0), 3, 2, 1)"]
    blocks = list(itertools.pairwise([widths[0], *sorted(2 * widths)]))
    for taken, made in blocks:
        stride = 1 if taken == made else 2
        steps.append(f"t = maximum({conv('h', taken, made, 3, stride)}, 0)")
        shortcut = "h" if taken == made else conv("h", taken, made, 1, stride)
        steps.append(f"h = maximum({shortcut} + {conv('t', made, made, 3, 1)}, 0)")
    constants |= {"head": matrix("float16", widths[-1], classes)}
    steps.append("y = mean(h, (2, 3)) @ head")

    def peer(torch: Any, t: Tensors) -> Any:
        f, n = torch.nn.functional, 0

        def layer(x: Any, n: int, stride: int) -> Any:
            w = t[f"w{n}"].permute(0, 3, 1, 2)
            return f.conv2d(x, w, t[f"b{n}"], stride, w.shape[-1] // 2)

        x = t["x"].contiguous(memory_format=torch.channels_last)
        h = f.max_pool2d(layer(x, 0, 2).relu(), 3, 2, 1)
        for taken, made in blocks:
            inner = layer(h, n + 1, 1 if taken == made else 2).relu()
            shortcut = h if taken == made else layer(h, n + 2, 2)
            n += 2 if taken == made else 3
            h = (shortcut + layer(inner, n, 1)).relu()
        return h.mean((2, 3)) @ t["head"]

    document = pipeline({"x": "float16[n, 3, 224, 224]"}, f"float16[n, {classes}]", *steps)
    return Model("Half ResNet-18", document, constants, peer)


def search(vectors: int, width: int) -> Model:
    """It gives the best score: which of two nearly equal halves wins is a matter of rounding."""
    document = pipeline(
        {"q": f"float16[n, {width}]"}, "float16[n]", "y = max(q @ table.T, axis=-1)"
    )
    return Model(
        f"Best of {vectors:,} half vectors of {width}",
        document,
        {"table": Random("float16", (vectors, width), width**-0.5)},
        lambda torch, t: (t["q"] @ t["table"].T).amax(-1),
    )


def product(m: int, k: int, n: int, dtype: str = "float16") -> Model:
    """The whole result is stored, and one row of it comes back."""
    document = pipeline(
        {"row": "int32[1]"},
        f"{dtype}[1, {n}]",
        *("c = a @ b", "y = c[row]"),
        buffers={"c": f"{dtype}[{m}, {n}]"},
    )
    constants = {"a": Random(dtype, (m, k)), "b": matrix(dtype, k, n)}
    name = f"A {dtype} product, {m} by {k} by {n}"
    return Model(name, document, constants, lambda torch, t: (t["a"] @ t["b"])[t["row"]])


def jacobi(side: int, sweeps: int = 50) -> Model:
    sweep = "u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * 0.25"
    document = pipeline(
        {"edge": f"float32[{side}]"},
        f"float32[{side}]",
        "u = start; u[0] = edge",
        {"repeat": sweeps, "steps": [{"compute": sweep}]},
        "y = u[3]",
        buffers={"u": f"float32[{side}, {side}]"},
    )

    def peer(torch: Any, t: Tensors) -> Any:
        u = t["start"].clone()
        u[0] = t["edge"]
        for _ in range(sweeps):
            u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * 0.25
        return u[3]

    constants = {"start": Random("float32", (side, side))}
    return Model(
        f"{sweeps} Jacobi sweeps in place, {side}²", document, constants, peer, tolerance=1e-5
    )


def softmax_sums(rows: int, columns: int) -> Model:
    vector = f"float16[{columns}]"
    return Model(
        f"Softmax of {rows} by {columns} halves, then column sums",
        pipeline({"bias": vector}, vector, "y = sum(softmax(x + bias), axis=0)"),
        {"x": Random("float16", (rows, columns))},
        lambda torch, t: (t["x"] + t["bias"]).softmax(-1).sum(0),
    )


def chain(length: int, size: int) -> Model:
    """A client's own kernel. PyTorch's one-kernel `add_` stands in for it."""
    source = """__global__ void step(const float* x, float* y, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) y[i] = x[i] + 1;
    }"""
    steps = [
        {"kernel": "step", "threads": size, "args": ["y" if n else "x", "y", size]}
        for n in range(length)
    ]

    def peer(torch: Any, t: Tensors) -> Any:
        y = t["x"] + 1
        for _ in range(length - 1):
            y.add_(1)
        return y

    vector = f"float32[{size}]"
    document = pipeline({"x": vector}, vector, *steps, source=source)
    return Model(
        f"A chain of {length} small kernels", document, {}, peer, tolerance=1e-6, compiles=False
    )


def halves(name: str, *shape: int) -> dict[str, Random]:
    return {name: Random("float16", shape)}


def tokens(batch: int, length: int) -> tuple[str, dict[str, Random]]:
    return f"{batch} of {length} tokens", {"ids": Random("int32", (batch, length), 1000)}


def rows() -> list[Row]:
    small, other = mlp(512, 1024, 512, 256, 1), mlp(300, 700, 250, 10)
    images = resnet()
    minilm, wider = encoder(), encoder(4, 512, 8)
    best, few = search(500_000, 384), search(100_003, 200)
    token = {
        "token": Random("int32", (1,), 1000),
        "position": Random("int64", (1,), decode.CONTEXT),
    }
    row = {"row": Random("int32", (1,), 100)}
    return [
        *(
            Row(small, f"{n:,} rows", halves("x", n, 512), g)
            for n, g in [(1, 2), (64, 2), (1024, 1.2)]
        ),
        Row(minilm, *tokens(1, 128), 2),
        Row(minilm, *tokens(16, 128), 1.3),
        Row(decoder(), "", token, 2.5),
        *(Row(best, f"{n} queries", halves("q", n, 384), 1.1) for n in (1, 32)),
        Row(product(4096, 4096, 4096), "", row, 1),
        *(
            Row(jacobi(n), "", {"edge": Random("float32", (n,))}, g)
            for n, g in [(64, 2), (1024, 1.2)]
        ),
        Row(softmax_sums(4096, 4096), "", halves("bias", 4096), 1.5),
        *(Row(images, f"{n} images", halves("x", n, 3, 224, 224), 1) for n in (1, 16)),
        Row(chain(100, 1024), "", {"x": Random("float32", (1024,))}, 1.3),
        *(Row(other, f"{n:,} rows", halves("x", n, 300)) for n in (7, 333, 5000)),
        *(Row(minilm, *tokens(*shape)) for shape in [(1, 11), (3, 77), (2, 500)]),
        Row(images, "5 images", halves("x", 5, 3, 224, 224)),
        Row(wider, *tokens(1, 200)),
        Row(decoder(4, 1024, 16, 32000), "", token),
        Row(few, "5 queries", halves("q", 5, 200)),
        Row(product(1000, 1500, 700, "float32"), "", row),
        Row(jacobi(301), "", {"edge": Random("float32", (301,))}),
        Row(softmax_sums(3001, 1001), "", halves("bias", 1001)),
    ]
