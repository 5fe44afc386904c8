"""Runs kernels on this thread with no driver in between, so that a fault poisons nothing."""

import ctypes
import functools
import math
import re

import numpy as np

from gpu.compiler.binary import Source
from gpu.software.memory import Memory
from gpu.software.module import Loader, Scratch

HEADER = ".version 9.0\n.target sm_90\n.address_size 64\n"
REGISTERS = ".reg .pred %p<9>; .reg .b32 %r<9>; .reg .b64 %rd<9>; .reg .f32 %f<9>;"
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)


def kernel_ptx(body, before=""):
    """A kernel `k` with its one 64-bit parameter in %rd1. `body` starts on line 6."""
    start = f".visible .entry k(.param .u64 p) {{ {REGISTERS} ld.param.u64 %rd1, [p];"
    return f"{HEADER}{before}\n{start}\n{body}\nret;\n}}\n"


@functools.cache
def shared_loader(checking=False):
    return Loader(Memory(1 << 30), None, checking)


@functools.cache
def _scratch():
    return Scratch()


class Kernels:
    def __init__(self, ptx, loader=None):
        self.loader = loader or shared_loader()
        self.module = self.loader.load(ptx)
        self.addresses = []
        """Those of the last launch's arrays."""

    @classmethod
    def compile(cls, compiler, text, *, checking=False, **source):
        """The kernels must be `extern "C"`."""
        names = tuple(re.findall(r"__global__ void (\w+)", text))
        return cls(compiler.compile(Source(text, names, **source), 90).ptx, shared_loader(checking))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.module.close()

    def optimize(self, name):
        self.loader.optimize(ctypes.addressof(self.module.kernels[name].program))

    def run(self, name, *args, grid=(1,), block=(32,), shared=0, read_only=(), programmatic=False):
        """Arrays are used in place. Raises the fault, if there is one."""
        function, memory = self.module.kernels[name], self.loader.memory
        arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
        self.addresses = [memory.map(array.ctypes.data, array.nbytes) for array in arrays]
        for array, address in zip(arrays, self.addresses, strict=True):
            if not array.flags.writeable:
                memory.protect(address)
        pointers = map(np.uint64, self.addresses)
        packed = [
            (next(pointers) if isinstance(arg, np.ndarray) else arg).tobytes() for arg in args
        ]
        try:
            shape, locked = ((*grid, 1, 1)[:3], (*block, 1, 1)[:3]), [(at, 0) for at in read_only]
            record = function.pack(*shape, shared, packed, locked, programmatic=programmatic)
            launch = ctypes.create_string_buffer(record)
            status = _ENTRY(function.entry)(launch, _scratch().address, 0, math.prod(grid))
            if status:
                fault = self.loader.fault(_scratch(), "cuLaunchKernel")
                assert fault.status == status
                raise fault
        finally:
            for address in self.addresses:
                memory.unmap(address)


def line_of(text, marker):
    (line,) = (n for n, line in enumerate(text.splitlines(), 1) if line.endswith(f"// {marker}"))
    return line
