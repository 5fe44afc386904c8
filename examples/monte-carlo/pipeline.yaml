name: monte-carlo
description: >-
  Prices a European call from 262,144 simulated outcomes. Every input is a scalar, so one graph
  serves every request.

source: |
  #include <curand_kernel.h>

  __global__ void simulate(float* payoffs, int paths, unsigned long long seed, float spot,
                           float strike, float rate, float volatility, float years) {
      int path = blockIdx.x * blockDim.x + threadIdx.x;
      if (path >= paths) return;
      curandStatePhilox4_32_10_t generator;
      curand_init(seed, path, 0, &generator);
      float drift = (rate - volatility * volatility / 2) * years;
      float shock = volatility * sqrtf(years) * curand_normal(&generator);
      payoffs[path] = expf(-rate * years) * fmaxf(spot * expf(drift + shock) - strike, 0);
  }

inputs:
  seed: uint64
  spot: {type: float32, default: 100, min: 0}
  strike: {type: float32, default: 100, min: 0}
  rate: {type: float32, default: 0.05}
  volatility: {type: float32, default: 0.2, min: 0}
  years: {type: float32, default: 1, min: 0}
outputs:
  price: float64
  standard_error: float64
buffers:
  payoffs: float32[262144]

steps:
  - kernel: simulate
    threads: 262144
    args: [payoffs, 262144, seed, spot, strike, rate, volatility, years]
  - compute: |
      price = mean(float64(payoffs))
      deviation = payoffs - price
      standard_error = sqrt(mean(deviation * deviation) / 262144)
