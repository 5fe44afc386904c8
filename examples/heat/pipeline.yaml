name: heat
description: >-
  A plate that cools at its rim. Each request heats one cell and advances 20 time steps; each
  session has a plate of its own.

source: |
  __global__ void add_heat(float* row, int x, float heat) { row[x] += heat; }

  __global__ void diffuse(const float* before, float* after, float rate, int side) {
      int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
      if (x < 1 || y < 1 || x >= side - 1 || y >= side - 1) return;
      int i = y * side + x;
      float around = before[i - 1] + before[i + 1] + before[i - side] + before[i + side];
      after[i] = before[i] + rate * (around - 4 * before[i]);
  }

inputs:
  x: {type: int32, default: 32, min: 1, max: 62}
  y: {type: int32, default: 32, min: 1, max: 62}
  heat: {type: float32, default: 0}
  rate: {type: float32, default: 0.2, min: 0, max: 0.25}
state:
  plate: float32[64, 64]
buffers:
  halfway: float32[64, 64]
outputs:
  temperature: float32[64, 64]

steps:
  - {kernel: add_heat, grid: 1, block: 1, args: ["plate[y]", x, heat]}
  - repeat: 10
    steps:
      - {kernel: diffuse, threads: [64, 64], args: [plate, halfway, rate, 64]}
      - {kernel: diffuse, threads: [64, 64], args: [halfway, plate, rate, 64]}
  - {copy: plate, to: temperature}
