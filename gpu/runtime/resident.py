"""What all the lanes of one pipeline share on a device: modules, constants and state."""

from __future__ import annotations

from collections.abc import Callable

from gpu.driver.interface import Driver, Memcpy
from gpu.errors import Code, Failure
from gpu.pipeline.plan import Home, Launch
from gpu.pipeline.program import Program
from gpu.runtime.arena import Arena
from gpu.runtime.memory import DeviceMemory
from gpu.runtime.messages import NOWHERE, StateMove
from gpu.runtime.translate import failing_as
from gpu.runtime.undo import transaction

Addresses = dict[tuple[Home, str], int]


class Resident:
    def __init__(
        self, program: Program, driver: Driver, memory: DeviceMemory, arena: Arena
    ) -> None:
        self.program = program
        self.driver = driver
        self.memory = memory
        self.arena = arena
        self.addresses: Addresses = {}
        self.stamp = 0
        """That of the state which the device holds; 0 while it is undefined."""
        self._modules: list[int] = []
        self._functions: dict[tuple[int, str], int] = {}
        self._shared_allowed: dict[int, int] = {}

        with transaction() as self._undo:
            for name, region in program.state.items():
                self.addresses[Home.STATE, name] = memory.allocate(name, region.size, self._undo)
            for name, contents in program.constants.items():
                self.addresses[Home.CONSTANT, name] = memory.constant(name, contents, self._undo)
            with failing_as(Code.ModuleLoad):
                self._load_modules()
                self._remember_variables()

    def close(self) -> None:
        self._undo.close()

    def _load_modules(self) -> None:
        for index, binary in enumerate(self.program.modules):
            module = self.driver.load_module(binary.cubin, binary.ptx)
            self._undo.callback(self.driver.unload_module, module)
            self._modules.append(module)
            for kernel in binary.kernels.values():
                self._functions[index, kernel.symbol] = self.driver.function(module, kernel.symbol)

    def _remember_variables(self) -> None:
        for name, (module, symbol, size) in self.program.variables.items():
            variable = self.driver.variable(self._modules[module], symbol)
            initial = self.memory.allocate(name, size, self._undo)
            self.memory.copy(Memcpy(initial, variable, size))
            self.addresses[Home.VARIABLE, name] = variable
            self.addresses[Home.INITIAL, name] = initial

    def function(self, launch: Launch) -> int:
        return self._functions[launch.module, launch.symbol]

    def allow_shared(self, launch: Launch) -> None:
        """The allowance only ever grows, since other lanes rely on it."""
        function = self.function(launch)
        if launch.shared > self._shared_allowed.get(function, 0):
            with failing_as(Code.CudaDriver, stage="load", kernel=launch.kernel):
                self.driver.allow_shared(function, launch.shared)
            self._shared_allowed[function] = launch.shared

    def load_state(self, move: StateMove, stream: int) -> None:
        """Has the device hold the state that a replay starts from, and is about to change."""
        if move.source == NOWHERE:
            self._require(move.stamp)
        stale, self.stamp = self.stamp != move.stamp, 0
        if stale:
            self._copy_state(Code.HostToDevice, stream, move.source, Memcpy)

    def commit_state(self, move: StateMove, stream: int) -> None:
        self.stamp = move.next_stamp
        if move.target != NOWHERE:
            self.save_state(move.next_stamp, move.target, stream)

    def save_state(self, stamp: int, target: int, stream: int) -> None:
        self._require(stamp)
        self._copy_state(
            Code.DeviceToHost, stream, target, lambda device, host, size: Memcpy(host, device, size)
        )

    def _require(self, stamp: int) -> None:
        if self.stamp != stamp:
            raise Failure(Code.StateLost, "it has no checkpoint, and its worker has restarted")

    def _copy_state(
        self, code: Code, stream: int, slot: int, copy: Callable[[int, int, int], Memcpy]
    ) -> None:
        for name, region in self.program.state.items():
            if region.size:
                host = self.arena.address + slot + region.offset
                with failing_as(code, field=name):
                    work = copy(self.addresses[Home.STATE, name], host, region.size)
                    self.driver.enqueue(stream, work)
                    self.driver.synchronize(stream)
