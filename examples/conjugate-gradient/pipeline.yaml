name: conjugate-gradient
description: >-
  Solves A x = b for a symmetric positive definite CSR matrix. The device decides when it has
  converged, so a whole solve is one graph launch.

source: |
  __global__ void multiply(const int* starts, const int* columns, const double* values,
                           const double* x, double* y, int rows) {
      int row = blockIdx.x * blockDim.x + threadIdx.x;
      if (row >= rows) return;
      double sum = 0;
      for (int k = starts[row]; k < starts[row + 1]; k++) sum += values[k] * x[columns[k]];
      y[row] = sum;
  }

inputs:
  starts: int32[n + 1]
  columns: int32[nonzeros]
  values: float64[nonzeros]
  b: float64[n]
  tolerance: {type: float64, default: 1e-10, min: 0}
  max_rounds: {type: int32, default: 10000, min: 0}
outputs:
  x: float64[n]
  residual: float64
  rounds: int32
buffers:
  p: float64[n]
  ap: float64[n]
  unsettled: bool

steps:
  - name: start
    compute: |
      r = b
      p = b
      rr = sum(b * b)
      goal = tolerance * tolerance * rr
      unsettled = rr > goal
  - name: iterate
    while: unsettled
    max: max_rounds
    steps:
      - {kernel: multiply, threads: n, args: [starts, columns, values, p, ap, n]}
      - name: update
        compute: |
          alpha = rr / sum(p * ap)
          x = x + alpha * p
          r = r - alpha * ap
          next_rr = sum(r * r)
          p = r + next_rr / rr * p
          rr = next_rr
          rounds = rounds + 1
          unsettled = rr > goal
  - compute: residual = sqrt(rr)
