"""Runs CUDA source on NumPy arrays through the driver interface, on whichever device is tested."""

import math
import re
from contextlib import ExitStack

import numpy as np
import pytest

from gpu.compiler.binary import Source
from gpu.driver.interface import Kernel, Memcpy
from tests.driver.rig import allocate


class Module:
    def __init__(self, driver, binary, handle, stream):
        self.driver, self.binary, self.handle, self.stream = driver, binary, handle, stream

    def run(self, kernel, *args, grid=1, block=32, shared=0):
        """An array is copied to the device and back; a NumPy scalar is passed by value."""
        driver, stream = self.driver, self.stream
        function = driver.function(self.handle, self.binary.kernels[kernel].symbol)
        if shared:
            driver.allow_shared(function, shared)
        with ExitStack() as cleanup:
            packed, downloads = [], []
            for arg in args:
                if isinstance(arg, np.ndarray):
                    assert arg.flags.c_contiguous
                    address = allocate(driver, arg.nbytes, cleanup)
                    driver.enqueue(stream, Memcpy(address, arg.ctypes.data, arg.nbytes))
                    downloads.append(Memcpy(arg.ctypes.data, address, arg.nbytes))
                    arg = np.uint64(address)
                packed.append(arg.tobytes())
            driver.enqueue(
                stream, Kernel(function, _dim3(grid), _dim3(block), shared, tuple(packed))
            )
            for download in downloads:
                driver.enqueue(stream, download)
            driver.synchronize(stream)


def module_of(text, arch=75):
    """A fixture with the source's kernels loaded. `arch` is the oldest that it compiles for.

    The software device optimizes only kernels that run for long, so these are also loaded with
    that code from the start.
    """
    optimized = pytest.param("optimized", marks=pytest.mark.software)

    @pytest.fixture(scope="module", params=["plain", optimized])
    def module(request, compiler, driver):
        if driver.info.arch < arch:
            pytest.skip(f"needs sm_{arch}")
        kernels = tuple(re.findall(r"__global__ void (\w+)", text))
        binary = compiler.compile(Source(text, kernels), driver.info.arch)
        with pytest.MonkeyPatch.context() as patch:
            ptx = binary.ptx
            if request.param == "optimized":
                patch.setattr("gpu.software.module._OPTIMIZED_AT_ONCE", math.inf)
                ptx += "// Cached apart from the plain code.\n"
            handle = driver.load_module(binary.cubin, ptx)
        stream = driver.create_stream()
        yield Module(driver, binary, handle, stream)
        driver.destroy_stream(stream)
        driver.unload_module(handle)

    return module


def _dim3(size):
    return (*np.atleast_1d(size).tolist(), 1, 1)[:3]
