name: bitonic-sort
description: Sorts any number of floats, with NaN last. Nested repeats unroll the network for n.

source: |
  // Every exchange puts the smaller value first, so elements past n act as if they were the
  // largest of all, and need no padding.
  __global__ void exchange(float* values, unsigned n, unsigned mask) {
      unsigned i = blockIdx.x * blockDim.x + threadIdx.x, partner = i ^ mask;
      if (partner <= i || partner >= n) return;
      float first = values[i], second = values[partner];
      if (first > second || isnan(first)) {
          values[i] = second;
          values[partner] = first;
      }
  }

inputs:
  x: float32[n]
outputs:
  sorted: float32[n]

steps:
  - {copy: x, to: sorted}
  - repeat: clog2(n)
    as: stage
    steps:
      - {name: mirror, kernel: exchange, threads: n, args: [sorted, n, (2 << stage) - 1]}
      - repeat: stage
        as: k
        steps:
          - {name: merge, kernel: exchange, threads: n, args: [sorted, n, 1 << (stage - 1 - k)]}
