"""Plain launches on one stream, with a sync after each: the reference, and the way to blame."""

from __future__ import annotations

import ctypes
from time import perf_counter_ns
from typing import Any

from gpu.driver.interface import GEMM_CALL, DriverError, Memcpy
from gpu.errors import Code
from gpu.pipeline.plan import Block, Conditional, Copy, Home, Launch, Node, Product
from gpu.runtime.lane import Lane
from gpu.runtime.messages import FinishedEagerly, Site, StateMove
from gpu.runtime.translate import failing_as, translate


class EagerLane(Lane):
    """It blocks, so only a worker that runs one replay at a time has one."""

    def run(self, lane: int, launches: int, move: StateMove) -> FinishedEagerly:
        started = perf_counter_ns()
        block = self.loaded.program.plan(self._requested_values(), self.layout).nodes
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

    def _run_block(self, block: Block) -> None:
        for node in block:
            op = node.op
            if not isinstance(op, Conditional):
                self._run_node(node)
            elif op.loop:
                while self._decide(op):
                    self._run_block(op.bodies[0])
            elif self._decide(op):
                self._run_block(op.bodies[0])
            elif len(op.bodies) > 1:
                self._run_block(op.bodies[1])

    def _decide(self, conditional: Conditional) -> bool:
        decision = ctypes.c_uint32()
        source = self._binding.address(conditional.decision)
        with failing_as(Code.DeviceToHost):
            self._driver.enqueue(self.stream, Memcpy(ctypes.addressof(decision), source, 4))
            self._driver.synchronize(self.stream)
        return bool(decision.value)

    def _run_node(self, node: Node) -> None:
        op, where = node.op, {"step": node.step}
        assert not isinstance(op, Conditional)
        code = Code.KernelLaunch
        if isinstance(op, Launch | Product):
            self.site = Site(node.step, op.kernel if isinstance(op, Launch) else GEMM_CALL)
            where["kernel"] = self.site.kernel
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
        for finding in self._driver.take_findings():
            found = {**finding._asdict(), "step": node.step}
            self._findings.setdefault((finding.code, node.step, finding.file, finding.line), found)
