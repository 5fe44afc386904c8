"""Plain launches on one stream, with a sync after each: the reference, and the way to blame."""

from __future__ import annotations

from functools import partial
from time import perf_counter_ns
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu.driver.interface import DriverError, Memcpy
from gpu.errors import Code
from gpu.pipeline.plan import Block, Conditional, Copy, Home, Launch, Node, Op, Product, Values
from gpu.runtime.captions import place_of, site_of
from gpu.runtime.contents import size_of
from gpu.runtime.lane import Lane
from gpu.runtime.loaded_program import at_home
from gpu.runtime.messages import FinishedEagerly, StateMove
from gpu.runtime.nans import NanSearch, Tensor
from gpu.runtime.translate import failing_as, translate


class EagerLane(Lane):
    """It blocks, so only a worker that runs one replay at a time has one."""

    def run(self, lane: int, launches: int, move: StateMove) -> FinishedEagerly:
        started = perf_counter_ns()
        values = self._requested_values()
        block = self.loaded.program.plan(values, self.layout).nodes
        self._nans = self._search_for_nans(values) if self.loaded.context.checking else None
        if self.state:
            self.state.begin(move, self.stream)
        self._findings: dict[tuple[Any, ...], dict[str, Any]] = {}
        for _ in range(launches):
            self._driver.take_stdout()
            self._driver.take_findings()
            self._run_block(block)
            if self.layout.status is not None:
                self._raise_alarm(self.layout.status)
        if self.state:
            self.state.commit(move, self.stream)
            with failing_as(Code.DeviceToHost):
                self._driver.synchronize(self.stream)
            self.state.succeed(move)
        stdout, findings = self._driver.take_stdout(), list(self._findings.values())
        return FinishedEagerly(lane, perf_counter_ns() - started, stdout, findings)

    def _search_for_nans(self, values: Values) -> NanSearch:
        program, addresses = self.loaded.program, self._binding.addresses
        sizes = at_home(Home.LANE, dict(self.plan.tensors))
        sizes |= {(Home.CONSTANT, name): size_of(each) for name, each in program.constants.items()}
        sizes |= {(Home.STATE, name): region.size for name, region in program.state.items()}

        def read(tensor: Tensor) -> NDArray[np.uint8]:
            return self._read(addresses[tensor], sizes[tensor])

        self.shake()  # What an earlier request left would hide this one's first NaN.
        dtypes = {tensor: program.dtypes[tensor[1]] for tensor, size in sizes.items() if size}
        return NanSearch(dtypes, read, values)

    def _read(self, address: int, size: int) -> NDArray[np.uint8]:
        array = np.empty(size, np.uint8)
        with failing_as(Code.DeviceToHost):
            self._driver.enqueue(self.stream, Memcpy(array.ctypes.data, address, size))
            self._driver.synchronize(self.stream)
        return array

    def _run_block(self, block: Block) -> None:
        for node in block:
            op = node.op
            if not isinstance(op, Conditional):
                self._check_node(node, op)
            elif op.loop:
                while self._decide(op):
                    self._run_block(op.bodies[0])
            elif self._decide(op):
                self._run_block(op.bodies[0])
            elif len(op.bodies) > 1:
                self._run_block(op.bodies[1])

    def _decide(self, conditional: Conditional) -> bool:
        return bool(self._read(self._binding.address(conditional.decision), 4).any())

    def _check_node(self, node: Node, op: Op) -> None:
        run = partial(self._run_node, node, op)
        made_nan = self._nans.watch(node, op, run) if self._nans else run()
        generated = isinstance(op, Launch) and op.statement is not None
        for finding in filter(None, (*self._driver.take_findings(), made_nan)):
            if generated and finding.code == "BankConflict":
                continue  # The client can do nothing about it.
            found = finding._asdict() | place_of(node)
            self._findings.setdefault((finding.code, node.step, finding.file, finding.line), found)

    def _run_node(self, node: Node, op: Op) -> None:
        code, where = Code.KernelLaunch, place_of(node)
        if site := site_of(node):
            self.site, where["kernel"] = site, site.kernel
        elif isinstance(op, Copy) and op.source.home is Home.STAGING:
            code, where["field"] = Code.HostToDevice, op.target.name
        elif isinstance(op, Copy) and op.target.home is Home.STAGING:
            code, where["field"] = Code.DeviceToHost, op.source.name
        work = self._binding.gemm(op) if isinstance(op, Product) else self._binding.work(op)
        with failing_as(code, **where):
            self._driver.enqueue(self.stream, work)
        try:
            self._driver.synchronize(self.stream)
        except DriverError as error:
            failure = translate(error, Code.StreamSync, faulted=Code.KernelLaunch, **where)
            if failure.code is Code.KernelLaunch:
                failure.members["stdout"] = self._driver.take_stdout()
            raise failure from error
