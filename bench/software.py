"""The software device beside NumPy and plain C, and how long it takes to load a module."""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.measure import compare, in_seconds, print_table, timed
from gpu.compiler.binary import Source
from gpu.compiler.service import Compiler
from gpu.devices import open_device, select_devices
from gpu.driver.interface import Dim3, Driver, Kernel, Memcpy, Memset
from gpu.software.command_buffer import CORES
from tests.driver.rig import allocate

N = 1 << 20
SIDE = 256

KERNELS = """
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)
extern "C" {
__global__ void axpy(const float* x, const float* y, float* z, int n) {
    int i = INDEX;
    if (i < n) z[i] = 2 * x[i] + y[i];
}
__global__ void product(const float* a, const float* b, float* c, int n) {
    __shared__ float left[16][16], right[16][16];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
    float sum = 0;
    for (int tile = 0; tile < n; tile += 16) {
        left[y][x] = a[row * n + tile + x];
        right[y][x] = b[(tile + y) * n + column];
        __syncthreads();
        for (int k = 0; k < 16; k++) sum += left[y][k] * right[k][x];
        __syncthreads();
    }
    c[row * n + column] = sum;
}
__device__ float warp_sum(float sum) {
    for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
    return sum;
}
__device__ void add_block_sum(float sum, float* total) {
    __shared__ float warps[32];
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    sum = warp_sum(threadIdx.x < blockDim.x / 32 ? warps[threadIdx.x] : 0);
    if (threadIdx.x == 0) atomicAdd(total, sum);
}
__global__ void sum_each(const float* x, float* total, int n) {
    int i = INDEX;
    add_block_sum(i < n ? x[i] : 0, total);
}
__global__ void sum_strided(const float* x, float* total, int n) {
    float sum = 0;
    for (int i = INDEX; i < n; i += gridDim.x * blockDim.x) sum += x[i];
    add_block_sum(sum, total);
}
}
"""
PLAIN_C = """
void product(const float* a, const float* b, float* c, int n) {
    for (int row = 0; row < n; row++)
        for (int column = 0; column < n; column++) {
            float sum = 0;
            for (int k = 0; k < n; k++) sum += a[row * n + k] * b[k * n + column];
            c[row * n + column] = sum;
        }
}
void sum(const float* x, float* total, int n) {
    float sum = 0;
    for (int i = 0; i < n; i++) sum += x[i];
    *total = sum;
}
"""
MATH = """
extern "C" __global__ void math(double* x, float* y) {
    x[threadIdx.x] = pow(sin(x[threadIdx.x]), x[32]) + erf(x[33]);
    y[threadIdx.x] = tanf(y[threadIdx.x]) + lgammaf(y[32]);
}
"""

Array = NDArray[np.float32]
Work = Callable[[], object]


class Device:
    def __init__(self, driver: Driver, ptx: str) -> None:
        self.driver = driver
        self.module = driver.load_module(b"", ptx)
        self.stream = driver.create_stream()
        self.memory = ExitStack()

    def launcher(
        self, name: str, grid: Dim3, block: Dim3, inputs: list[Array], n: int, expected: Array
    ) -> Work:
        """A launch that has given the right answer, and has run long enough to be optimized."""
        driver, stream, result = self.driver, self.stream, np.empty_like(expected)
        addresses = [allocate(driver, array.nbytes, self.memory) for array in (*inputs, result)]
        for address, array in zip(addresses, inputs, strict=False):
            driver.enqueue(stream, Memcpy(address, array.ctypes.data, array.nbytes))
        args = (*(np.uint64(each).tobytes() for each in addresses), np.int32(n).tobytes())
        kernel = Kernel(driver.function(self.module, name), grid, block, 0, args)

        def launch() -> None:
            driver.enqueue(stream, kernel)
            driver.synchronize(stream)

        launch()
        time.sleep(1)
        driver.enqueue(stream, Memset(addresses[-1], 0, 4, result.size))
        launch()
        driver.enqueue(stream, Memcpy(result.ctypes.data, addresses[-1], result.nbytes))
        driver.synchronize(stream)
        np.testing.assert_allclose(result, expected, rtol=1e-4)
        return launch


def plain_c(folder: Path) -> Any:
    command = ["gcc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", str(folder / "plain.so")]
    subprocess.run(command, input=PLAIN_C, text=True, check=True)
    return ctypes.CDLL(str(folder / "plain.so"))


def in_c(function: Any, inputs: list[Array], n: int, expected: Array) -> Work:
    result = np.empty_like(expected)

    def call() -> None:
        function(*(array.ctypes for array in (*inputs, result)), n)

    call()
    np.testing.assert_allclose(result, expected, rtol=1e-3)
    return call


def row(name: str, ours: Work, rival: str, theirs: Work, goal: int) -> list[str]:
    samples = compare({"ours": timed(ours, 30), rival: timed(theirs, 30)}, rounds=9)
    wall, cpu = time.perf_counter(), time.process_time()
    timed(ours, 30)()
    busy = (time.process_time() - cpu) / (time.perf_counter() - wall)
    return [
        name,
        samples["ours"].show(in_seconds),
        f"{rival}: {samples[rival].show(in_seconds)}",
        f"{samples['ours'].median / samples[rival].median:.2f}x (goal: {goal}x)",
        f"{busy:.1f} of {CORES}",
    ]


def kernels(device: Device, c: Any) -> None:
    rng = np.random.default_rng(0)
    x, y = rng.random((2, N), np.float32)
    a, b = rng.random((2, SIDE, SIDE), np.float32)
    total, line, cover = x.sum(keepdims=True), (256, 1, 1), (N // 256, 1, 1)
    tiles = (SIDE // 16, SIDE // 16, 1)
    c_sum = in_c(c.sum, [x], N, total)
    rows = [
        row(
            "z = 2x + y, a million floats",
            device.launcher("axpy", cover, line, [x, y], N, 2 * x + y),
            "NumPy",
            lambda: 2 * x + y,
            2,
        ),
        row(
            "Tiled matrix product, 256 by 256",
            device.launcher("product", tiles, (16, 16, 1), [a, b], SIDE, a @ b),
            "gcc -O2",
            in_c(c.product, [a, b], SIDE, a @ b),
            5,
        ),
        *(
            row(title, device.launcher(name, grid, line, [x], N, total), "gcc -O2", c_sum, 5)
            for title, name, grid in (
                ("Shuffle reduction, a thread a float", "sum_each", cover),
                ("Shuffle reduction, grid stride", "sum_strided", (128, 1, 1)),
            )
        ),
    ]
    header = ["Kernel", "Software device", "Beside", "Ratio", "Cores busy"]
    print_table("Kernels on the software device", header, rows)


def loading(driver: Driver, modules: dict[str, str]) -> None:
    serial = count()
    rows = []
    for name, ptx in modules.items():

        def load(comment: object = "", ptx: str = ptx) -> None:
            driver.unload_module(driver.load_module(b"", f"{ptx}// {comment}"))

        load()
        samples = compare({"new": timed(lambda: load(next(serial))), "cached": timed(load)})
        rows.append([name, ptx.count("\n"), *(each.show(in_seconds) for each in samples.values())])
    header = ["Module", "Lines of PTX", "New (goal: 1 s for 1,000 lines)", "From the cache"]
    print_table("Loading a module", header, rows)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with closing(Compiler(folder, timeout=60, memory=4 << 30, cache_limit=1 << 30)) as compiler:
            ours, math = (compiler.compile(Source(text, ()), 90).ptx for text in (KERNELS, MATH))
        driver = open_device(select_devices(["software"])[0], cache_dir=folder)
        kernels(Device(driver, ours), plain_c(folder))
        loading(driver, {"The kernels above": ours, "pow, sin, erf, tanf and lgammaf": math})


if __name__ == "__main__":
    main()
