name: classify
description: Prepares a photo, runs ResNet-18 and picks five labels. export.py writes the model.
source: {file: prepare.cu}
precision: float16

inputs:
  photo: uint8[height, width, 3]
outputs:
  labels: int64[5]
  scores: float32[5]
buffers:
  image: float32[1, 3, 224, 224]

steps:
  - {kernel: prepare, threads: [224, 224], args: [photo, image, width, height]}
  - {onnx: {file: resnet18.onnx}, inputs: {image: image}, outputs: {logits: logits}}
  - compute: scores, labels = topk(softmax(logits[0]), 5)
