"""Writes Microsoft's ResNet-18 beside this file as ONNX, with the names of its labels.

pip install torch transformers onnxscript
python examples/classify/export.py
graphreel run examples/classify/pipeline.yaml -i photo=photo.npy
"""

from pathlib import Path

import torch
from transformers import AutoModelForImageClassification

if __name__ == "__main__":
    folder = Path(__file__).parent
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18").eval()
    names = {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), folder / "resnet18.onnx", **names)
    (folder / "labels.txt").write_text("\n".join(model.config.id2label.values()), "utf-8")
