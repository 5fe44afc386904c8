"""Short ways to set work up on a driver, and to give everything back afterwards."""

import mmap
import struct
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

from gpu.compiler.binary import Source
from gpu.driver.interface import ALIGNMENT, DriverError, Kernel, Memcpy
from gpu.pipeline.sizes import round_up
from gpu.runtime.heap import GuardedHeap

SIGNATURES = {
    "affine": "Qiii",
    "store_sum": "Qqqqqq",
    "append": "Qi",
    "set_if_below": "QQi",
    "wait_for": "Q",
    "meet": "Q",
    "through_shared": "Qi",
    "count_blocks": "Q",
    "say": "i",
}
SOURCE = Source(Path(__file__).with_name("kernels.cu").read_text(), tuple(SIGNATURES))


def allocate(driver, size, undo):
    """A tensor in pages of its own, which `undo` frees."""
    heap, extent = GuardedHeap(driver), round_up(size, ALIGNMENT)
    start = heap.allocate(extent)
    undo.callback(heap.free, start, extent)
    tensor = driver.carve(start, size)
    undo.callback(driver.discard, tensor)
    return tensor


@contextmanager
def refused(status):
    with pytest.raises(DriverError) as caught:
        yield caught
    assert caught.value.status == status, caught.value


class Rig(ExitStack):
    def __init__(self, driver, module):
        super().__init__()
        self.driver = driver
        self.functions = {name: driver.function(module, name) for name in SIGNATURES}
        self.stream = self.new_stream()

    def own(self, handle, destroy):
        self.callback(destroy, handle)
        return handle

    def new_stream(self):
        return self.own(self.driver.create_stream(), self.driver.destroy_stream)

    def new_event(self):
        return self.own(self.driver.create_event(), self.driver.destroy_event)

    def new_graph(self):
        return self.own(self.driver.create_graph(), self.driver.destroy_graph)

    def instantiate(self, graph):
        return self.own(self.driver.instantiate(graph), self.driver.destroy_exec)

    def empty(self, size, undo=None):
        return allocate(self.driver, size, undo or self)

    def ints(self, *values):
        array = np.array(values, np.int32).ravel()
        address = self.empty(array.nbytes)
        self.run(Memcpy(address, array.ctypes.data, array.nbytes))
        return address

    def pinned(self):
        """A page of int32, and the address that kernels know it by."""
        array = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.int32)
        address = self.driver.pin(array.ctypes.data, array.nbytes)
        self.callback(lambda: self.driver.unpin(array.ctypes.data))
        return array, address

    @contextmanager
    def blocked(self, stream):
        """Keeps the stream busy with a kernel that spins until the block ends."""
        gate, address = self.pinned()
        self.driver.enqueue(stream, self.kernel("wait_for", address))
        try:
            yield
        finally:
            gate[0] = 1

    def kernel(self, name, *args, grid=1, block=1, shared=0):
        packed = tuple(map(struct.pack, SIGNATURES[name], args))
        return Kernel(self.functions[name], (grid, 1, 1), (block, 1, 1), shared, packed)

    def affine(self, x, a, b):
        return self.kernel("affine", x, a, b, 1)

    def chain(self, *works, graph=None, after=()):
        """The graph, and the nodes that run `works` in turn."""
        graph, nodes = graph or self.new_graph(), []
        for work in works:
            nodes.append(self.driver.add_node(graph, nodes[-1:] or after, work))
        return graph, nodes

    def run(self, *works):
        for work in works:
            self.driver.enqueue(self.stream, work)
        self.driver.synchronize(self.stream)

    def replay(self, executable, times=1):
        for _ in range(times):
            self.driver.launch(executable, self.stream)
        self.driver.synchronize(self.stream)

    def read(self, address, count=1):
        array = np.empty(count, np.int32)
        self.run(Memcpy(array.ctypes.data, address, array.nbytes))
        return array.tolist()
