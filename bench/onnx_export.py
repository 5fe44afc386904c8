"""Writes the models that `bench.onnx_models` reads into a folder, by both of PyTorch's exporters.

Run it as `python -m bench.onnx_export FOLDER`, with 4 GB free there, after
`pip install torch transformers onnxscript`.
"""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import transformers as hub
from huggingface_hub import hf_hub_download

TEXT = {"input_ids": {0: "batch", 1: "sequence"}, "attention_mask": {0: "batch", 1: "sequence"}}
CACHED = {**TEXT, "attention_mask": {0: "batch", 1: "total"}, "past": {2: "batch", 4: "cached"}}


class Wrapped(torch.nn.Module):
    """A model that takes and gives plain tensors."""

    def __init__(self, model: torch.nn.Module, run: Callable[..., object]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, *inputs: torch.Tensor) -> object:
        return self.run(self.model, *inputs)


def first_output(model, *inputs):
    return model(*inputs)[0]


def with_cache(model, ids, mask, past):
    cache = hub.DynamicCache()
    for layer in range(model.config.n_layer):
        cache.update(past[layer, 0], past[layer, 1], layer)
    result = model(ids, attention_mask=mask, past_key_values=cache, use_cache=True)
    layers = result.past_key_values.layers
    return result.logits, torch.stack([torch.stack([each.keys, each.values]) for each in layers])


def main(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    published = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shutil.copy(published, folder / "minilm.onnx")
    ids, mask = torch.randint(1000, (2, 7)), torch.ones(2, 7, dtype=torch.long)
    mask[1, 5:] = 0
    image, past = torch.randn(2, 3, 224, 224), torch.randn(12, 2, 2, 12, 4, 64)
    plain, classifier = (
        hub.AutoModel.from_pretrained,
        hub.AutoModelForImageClassification.from_pretrained,
    )

    def export(name, model, inputs, axes, run=first_output):
        common = {"input_names": list(axes), "verbose": False}
        model = Wrapped(model, run).eval()
        old = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(model, inputs, folder / f"{name}.onnx", **old, **common)
        new = {"dynamic_shapes": (tuple(axes.values()),)}
        torch.onnx.export(model, inputs, folder / f"{name}-dynamo.onnx", **new, **common)

    export(
        "resnet18",
        classifier("microsoft/resnet-18"),
        (image,),
        {"image": {0: "batch", 2: "height", 3: "width"}},
    )
    export("distilbert", plain("distilbert/distilbert-base-uncased"), (ids, mask), TEXT)
    export("bert", plain("google-bert/bert-base-uncased"), (ids, mask), TEXT)
    export("vit", classifier("google/vit-base-patch16-224"), (image,), {"image": {0: "batch"}})
    export(
        "whisper",
        plain("openai/whisper-tiny").encoder,
        (torch.randn(2, 80, 3000),),
        {"features": {0: "batch"}},
    )
    gpt2 = hub.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    export("gpt2", gpt2, (ids[:, :3], mask, past), CACHED, with_cache)


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
