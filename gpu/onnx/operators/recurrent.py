"""`RNN`, `GRU` and `LSTM`. The inputs of all steps go through one product before the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from gpu.compute.shaping import swapaxes
from gpu.compute.values import Value
from gpu.compute.views import mirrored
from gpu.onnx.call import Call, Operators
from gpu.onnx.operators.control import repeated
from gpu.onnx.operators.elementwise import ACTIVATIONS
from gpu.onnx.operators.indexing import reversed_up_to
from gpu.onnx.operators.shapes import part
from gpu.pipeline.expressions import Expression

_Activation: TypeAlias = Callable[[Value], Value]

_ACTIVATIONS = {
    **{name.lower(): each for name, each in ACTIVATIONS.items()},
    "sigmoid": ("sigmoid(x)", {}),
    "tanh": ("tanh(x)", {}),
    "affine": ("alpha * x + beta", {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": ("alpha * tanh(beta * x)", {"alpha": 1.0, "beta": 1.0}),
}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. Each step takes its share of the input product, and the state."""

    call: Call
    weights: Value
    bias: Value | None
    peepholes: Value | None
    activations: Sequence[_Activation]
    clip: float | None
    variant: bool
    """GRU's `linear_before_reset`, or LSTM's `input_forget`."""

    def rnn(self, x: Value, h: Value) -> list[Value]:
        return [self._activated(0, "x + y", x=x, y=self._recurred(h, 0, 1))]

    def gru(self, x: Value, h: Value) -> list[Value]:
        xs, ys = self._gates(x), self._gates(self._recurred(h, 0, 3 if self.variant else 2))
        z, r = (self._activated(0, "x + y", x=xs[at], y=ys[at]) for at in (0, 1))
        if self.variant:
            y = self.call("r * y", r=r, y=ys[2])
        else:
            y = self._recurred(self.call("r * h", r=r, h=h), 2, 1)
        new = self._activated(1, "x + y", x=xs[2], y=y)
        return [self.call("(1 - z) * new + z * h", z=z, new=new, h=h)]

    def lstm(self, x: Value, h: Value, c: Value) -> list[Value]:
        call = self.call
        sums = self._gates(call.trace.finish_product(call("x + y", x=x, y=self._recurred(h, 0, 4))))

        def gate(at: int, c: Value) -> Value:
            if self.peepholes is None:
                return self._activated(0, "x", x=sums[at])
            return self._activated(
                0, "x + p * c", x=sums[at], p=self._gates(self.peepholes)[at], c=c
            )

        i = gate(0, c)
        f = call("1 - i", i=i) if self.variant else gate(2, c)
        c = call.trace.spill(
            call("f * c + i * g", f=f, c=c, i=i, g=self._activated(1, "x", x=sums[3]))
        )
        return [call("o * squashed", o=gate(1, c), squashed=self.activations[2](c)), c]

    def _gates(self, x: Value) -> list[Value]:
        size = self.weights.shape[1]
        return [part(x, x.rank - 1, size * at, size) for at in range(4)]

    def _recurred(self, h: Value, first: int, gates: int) -> Value:
        start, size = self.weights.shape[1] * first, self.weights.shape[1] * gates
        y = self.call.product(h, mirrored(part(self.weights, 0, start, size)))
        return self.call("y + b", y=y, b=part(self.bias, 0, start, size)) if self.bias else y

    def _activated(self, which: int, formula: str, **names: Value) -> Value:
        x = self.call(formula, **names)
        x = x if self.clip is None else self.call("clip(x, -most, most)", x=x, most=self.clip)
        return self.activations[which](x)


_KINDS: dict[str, tuple[Callable[..., list[Value]], int, tuple[str, ...]]] = {
    "RNN": (_Cell.rnn, 1, ("Tanh",)),
    "GRU": (_Cell.gru, 3, ("Sigmoid", "Tanh")),
    "LSTM": (_Cell.lstm, 4, ("Sigmoid", "Tanh", "Tanh")),
}
"""Each one's step, its number of gates, and its default activations."""


def _activations(
    call: Call, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[_Activation]:
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    for name in names:
        formula, defaults = _ACTIVATIONS[name.lower()]
        numbers = {key: next(given[key], default) for key, default in defaults.items()}
        yield partial(_activate, call, formula, numbers)


def _activate(call: Call, formula: str, numbers: dict[str, float], x: Value) -> Value:
    return call(formula, x=x, **numbers)


def _layer(
    kind: str,
    call: Call,
    x: Value,
    weights: Value,
    recurrence: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    first_h: Value | None = None,
    first_c: Value | None = None,
    peepholes: Value | None = None,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> list[Value]:
    step, gates, defaults = _KINDS[kind]
    sides = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    functions = list(
        _activations(call, activations or defaults * 2, activation_alpha, activation_beta)
    )
    x = swapaxes(call.trace, x, 0, layout)
    size = recurrence.shape[2]
    for each, rows in (weights, gates), (recurrence, gates), (biases, 2 * gates), (peepholes, 3):
        if each:
            call.trace.require(each.shape[1], size * rows, size * rows, f"axis 1 of {each}")
    zeros = call("zeros(shape, kind)", shape=(len(sides), x.shape[1], size), kind=x.dtype)
    firsts = [swapaxes(call.trace, e, 0, layout) if e else zeros for e in (first_h, first_c)]
    results = []
    for side, backwards in enumerate(sides):
        w, r, b, p = (
            each and call("x[side]", x=each, side=side)
            for each in (weights, recurrence, biases, peepholes)
        )
        assert w and r
        own = functions[side * len(defaults) :]
        variant = bool(linear_before_reset or input_forget)
        cell = _Cell(call, r, b and part(b, 0, size * gates, size * gates), p, own, clip, variant)
        shares = call.product(x, mirrored(w))
        shares = call("y + b", y=shares, b=part(b, 0, size * 0, size * gates)) if b else shares
        states = [
            call("x[side]", x=each, side=side) for each in firsts[: 2 if kind == "LSTM" else 1]
        ]
        results.append(
            _run(
                call,
                partial(step, cell),
                call.trace.finish_product(shares),
                states,
                lengths,
                backwards,
            )
        )
    *lasts, every = zip(*results, strict=True)
    y = call("stack(parts, 1)", parts=every)
    y = call("y.transpose(2, 0, 1, 3)", y=y) if layout else y
    return [y, *(call("stack(parts, axis)", parts=parts, axis=layout) for parts in lasts)]


def _run(
    call: Call,
    step: Callable[..., list[Value]],
    shares: Value,
    states: Sequence[Value],
    lengths: Value | None,
    backwards: bool,
) -> list[Value]:
    """The last states, then every step's output."""

    def turned(x: Value) -> Value:
        if not backwards:
            return x
        return reversed_up_to(call, x, lengths) if lengths else call("x[::-1]", x=x)

    def turn(time: Expression, old: Sequence[Value]) -> list[Value]:
        new = [call.trace.spill(each) for each in step(call("x[t]", x=shares, t=time), *old)]
        if lengths is None:
            return [*new, new[0]]
        live = call("t < lengths[:, None]", t=time, lengths=lengths)
        pairs = zip([*new, new[0]], [*old, 0], strict=True)
        return [call("where(live, a, b)", live=live, a=a, b=b) for a, b in pairs]

    shares = turned(shares)
    *lasts, every = repeated(call, shares.shape[0], states, turn)
    return [*lasts, turned(every)]


OPERATORS: Operators = {kind: partial(_layer, kind) for kind in _KINDS}
