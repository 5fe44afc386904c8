"""What all the pipelines in one worker share."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial

from gpu.driver.interface import Driver, Gemm, Memcpy, Memset
from gpu.errors import Code
from gpu.runtime.arena import Arena
from gpu.runtime.backlog import Backlog
from gpu.runtime.constants import Constants
from gpu.runtime.copy_kernels import CopyKernels
from gpu.runtime.heap import GuardedHeap
from gpu.runtime.memory import DeviceMemory
from gpu.runtime.own_kernels import KernelSource, OwnKernels
from gpu.runtime.pins import Pins
from gpu.runtime.translate import failing_as
from gpu.runtime.undo import transaction

_MOST_FORMS = 1 << 16


class Context:
    def __init__(
        self,
        driver: Driver,
        arena: Arena,
        copy_kernels: CopyKernels,
        memory_limit: int | None,
        wait_until_quiet: Callable[[], None],
        checking: bool = False,
    ) -> None:
        """`wait_until_quiet` comes before each call that waits for running kernels."""
        self.driver = driver
        self.arena = arena
        self.checking = checking
        self.copy_kernels = copy_kernels
        self.wait_until_quiet = wait_until_quiet
        self.backlog = Backlog(wait_until_quiet)
        self.memory = DeviceMemory(driver, self.backlog, memory_limit)
        self.constants = Constants(self.memory, partial(GuardedHeap, driver), self.copy)
        self.pins = Pins(driver, arena, self.backlog)
        with failing_as(Code.DeviceInit):
            self.stream = driver.create_stream()
        self._own_kernels: dict[KernelSource, OwnKernels] = {}
        self._has_cublas = False
        self._forms: set[Hashable] = set()

    def copy(self, work: Memcpy | Memset) -> None:
        """Returns when it is done."""
        self.driver.enqueue(self.stream, work)
        self.driver.synchronize(self.stream)

    def own_kernels(self, source: KernelSource) -> OwnKernels:
        """They are loaded at the first call."""
        if source not in self._own_kernels:
            self.wait_until_quiet()
        if source not in self._own_kernels:  # Another command may have run during the wait.
            self._own_kernels[source] = OwnKernels(self.driver, source)
        return self._own_kernels[source]

    def load_cublas(self) -> None:
        if not self._has_cublas:
            self.wait_until_quiet()
            self.driver.load_cublas()
            self._has_cublas = True

    def capture_alone(self, product: Gemm) -> int:
        """A graph of just that product, which the caller owns. No other capture may be open."""
        driver = self.driver
        graph = driver.create_graph()
        with transaction() as undo:
            undo.callback(driver.destroy_graph, graph)
            driver.begin_capture(self.stream, graph)
        with transaction() as undo:
            undo.callback(self._abandon, graph)
            driver.enqueue(self.stream, product)
        driver.end_capture(self.stream)
        return graph

    def _abandon(self, graph: int) -> None:
        self.driver.end_capture(self.stream)  # If this fails, it frees the graph.
        self.driver.destroy_graph(graph)

    def prepare(self, product: Gemm) -> None:
        """Has cuBLAS load the product's kernels, which it does at their first use."""
        if product.form not in self._forms:
            self.wait_until_quiet()
            self.driver.destroy_graph(self.capture_alone(product))
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            self._forms.add(product.form)
