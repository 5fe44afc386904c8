"""GPT-2 in NumPy, with no cache: every token runs the whole sequence again."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any


def generate(
    weights: Mapping[str, Array], config: Mapping[str, Any], prompt: Sequence[int], count: int
) -> list[int]:
    named = {key.removeprefix("transformer."): value for key, value in weights.items()}
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(_logits(named, config, tokens).argmax()))
    return tokens[len(prompt) :]


def _logits(weights: Mapping[str, Array], config: Mapping[str, Any], tokens: list[int]) -> Array:
    def linear(x: Array, name: str) -> Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normalised(x: Array, name: str) -> Array:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    length = len(tokens)
    future = np.triu(np.ones((length, length), bool), 1)
    h = weights["wte.weight"][tokens] + weights["wpe.weight"][:length]
    for layer in range(config["n_layer"]):
        qkv = linear(normalised(h, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
        q, k, v = qkv.reshape(length, 3, config["n_head"], -1).transpose(1, 2, 0, 3)
        scores = np.where(future, -np.inf, q @ k.mT / math.sqrt(q.shape[-1]))
        odds = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (odds / odds.sum(-1, keepdims=True)) @ v
        h = h + linear(mixed.transpose(1, 0, 2).reshape(length, -1), f"h.{layer}.attn.c_proj")
        u = linear(normalised(h, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
        gelu = u / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (u + 0.044715 * u**3)))
        h = h + linear(gelu, f"h.{layer}.mlp.c_proj")
    return weights["wte.weight"] @ normalised(h[-1], "ln_f")
