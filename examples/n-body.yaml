name: n-body
description: Advances bodies under gravity. A new dt is patched in; a new count of steps captures.

source: |
  // A body is x, y, z and its mass.
  __global__ void kick(const float4* bodies, float3* velocities, float dt, float softening, int n) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i >= n) return;
      float4 me = bodies[i];
      float3 v = velocities[i];
      for (int j = 0; j < n; j++) {
          float4 other = bodies[j];
          float x = other.x - me.x, y = other.y - me.y, z = other.z - me.z;
          float near = rsqrtf(x * x + y * y + z * z + softening * softening);
          float pull = dt * other.w * near * near * near;
          v = {v.x + pull * x, v.y + pull * y, v.z + pull * z};
      }
      velocities[i] = v;
  }

  __global__ void drift(float4* bodies, const float3* velocities, float dt, int n) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i >= n) return;
      float4 me = bodies[i];
      float3 v = velocities[i];
      bodies[i] = {me.x + dt * v.x, me.y + dt * v.y, me.z + dt * v.z, me.w};
  }

inputs:
  bodies: float32[n, 4]
  velocities: float32[n, 3]
  dt: {type: float32, default: 0.01}
  softening: {type: float32, default: 0.1, min: 1e-6}
  steps: {type: int32, default: 10, min: 0, max: 1000}
outputs:
  moved: float32[n, 4]
  speeds: float32[n, 3]

steps:
  - {copy: bodies, to: moved}
  - {copy: velocities, to: speeds}
  - repeat: steps
    steps:
      - {kernel: kick, threads: n, args: [moved, speeds, dt, softening, n]}
      - {kernel: drift, threads: n, args: [moved, speeds, dt, n]}
