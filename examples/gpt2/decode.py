"""Greedy decoding with GPT-2: one request, and one graph launch, for each token.

With a server running, and `pip install huggingface_hub "tokenizers>=1"`:

    python -m examples.gpt2.decode "The best way to learn CUDA is"
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from examples.gpt2 import reference
from graphreel import Client, Pipeline

CONTEXT = 128

PER_LAYER = {
    "norm1": "ln_1",
    "qkv": "attn.c_attn",
    "mix": "attn.c_proj",
    "norm2": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}

EMBED = "h = words[token] + places[position[0]]"

# The whole cache is read under a mask, so no shape depends on the position.
ATTEND = """
    x = (h - mean(h)) / sqrt(var(h) + 1e-5) * norm1_weight[layer] + norm1_bias[layer]
    qkv = reshape(x @ qkv_weight[layer] + qkv_bias[layer], 3, keys.shape[1], 1, -1)
    keys[layer, :, position[0]] = qkv[1, :, 0]
    values[layer, :, position[0]] = qkv[2, :, 0]
    scores = qkv[0] @ keys[layer].mT / keys.shape[-1] ** 0.5
    attention = softmax(where(arange(keys.shape[2]) <= position, scores, -inf))
    h += ravel(attention @ values[layer]) @ mix_weight[layer] + mix_bias[layer]
"""

FEED_FORWARD = """
    x = (h - mean(h)) / sqrt(var(h) + 1e-5) * norm2_weight[layer] + norm2_bias[layer]
    u = x @ up_weight[layer] + up_bias[layer]
    gelu = 0.5 * u * (1 + tanh((2 / pi) ** 0.5 * (u + 0.044715 * u ** 3)))
    h += gelu @ down_weight[layer] + down_bias[layer]
"""

CHOOSE = """
    x = (h - mean(h)) / sqrt(var(h) + 1e-5) * norm_weight + norm_bias
    next = argmax(words @ x)
    position += 1
"""


def document(blob: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The decode step, for the weights in `blob` and the sizes in the model's config.json."""
    layers, heads = config["n_layer"], config["n_head"]
    cache = f"float32[{layers}, {heads}, {CONTEXT}, {config['n_embd'] // heads}]"

    def weights(key: str, **more: int) -> dict[str, object]:
        return {"blob": blob, "key": f"transformer.{key}", **more}

    constants = {"words": weights("wte.weight"), "places": weights("wpe.weight")}
    for kind in ("weight", "bias"):
        constants[f"norm_{kind}"] = weights(f"ln_f.{kind}")
        for name, key in PER_LAYER.items():
            constants[f"{name}_{kind}"] = weights(f"h.{{}}.{key}.{kind}", stack=layers)
    layer = [
        {"name": "attend", "compute": ATTEND},
        {"name": "feed-forward", "compute": FEED_FORWARD},
    ]
    return {
        "inputs": {"token": "int32"},
        "outputs": {"next": "int32"},
        "constants": constants,
        "state": {"keys": cache, "values": cache, "position": "int32"},
        "steps": [
            {"name": "embed", "compute": EMBED},
            {"repeat": layers, "as": "layer", "steps": layer},
            {"name": "choose", "compute": CHOOSE},
        ],
    }


def generate(step: Pipeline, prompt: Sequence[int], count: int) -> list[int]:
    """The `count` tokens after `prompt`. Pass `step.session(name)` to decode several at once."""
    step.reset()
    for token in prompt[:-1]:
        step(token=token)
    tokens = [prompt[-1]]
    for _ in range(count):
        tokens.append(int(step(token=tokens[-1])["next"][0]))
    return tokens[1:]


def main() -> None:
    from huggingface_hub import hf_hub_download  # type: ignore[import-not-found, unused-ignore]
    from tokenizers import Tokenizer  # type: ignore[import-not-found, unused-ignore]

    parser = argparse.ArgumentParser(description="Greedy decoding with distilgpt2.")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--url")
    args = parser.parse_args()

    config_file, tokenizer_file, weights_file = (
        Path(hf_hub_download("distilbert/distilgpt2", name))
        for name in ("config.json", "tokenizer.json", "model.safetensors")
    )
    config = json.loads(config_file.read_text())
    tokenizer = Tokenizer.from_file(str(tokenizer_file)).compile()
    prompt = tokenizer.encode(args.prompt).ids or [config["bos_token_id"]]
    with Client(args.url) as client:
        step = client.submit(document(client.upload(weights_file), config))
        tokens = generate(step, prompt, args.tokens)
        captures = step.describe()["stats"]["captures"]
    print(args.prompt + tokenizer.decode(tokens))
    if tokens != reference.generate(load_file(weights_file), config, prompt, args.tokens):
        raise SystemExit("NumPy chose other tokens")
    print(f"\nNumPy chose the same {len(tokens)} tokens. Graphs captured: {captures}.")


if __name__ == "__main__":
    main()
