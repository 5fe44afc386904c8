"""What all the lanes of one pipeline share on a device: modules, constants and state."""

from __future__ import annotations

from gpu.driver.interface import Driver, DriverError, Memcpy
from gpu.errors import Code, Failure
from gpu.pipeline.plan import Home, Launch
from gpu.pipeline.program import Program
from gpu.runtime.arena import Arena
from gpu.runtime.copy_kernels import CopyKernels
from gpu.runtime.memory import DeviceMemory
from gpu.runtime.messages import NOWHERE, StateMove
from gpu.runtime.translate import failing_as, translate
from gpu.runtime.undo import transaction

Addresses = dict[tuple[Home, str], int]


class LoadedProgram:
    def __init__(
        self,
        program: Program,
        driver: Driver,
        memory: DeviceMemory,
        arena: Arena,
        copy_kernels: CopyKernels,
    ) -> None:
        self.program = program
        self.driver = driver
        self.memory = memory
        self.arena = arena
        self.copy_kernels = copy_kernels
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
            self._copy_state(stream, move.source, to_device=True)

    def store_state(self, move: StateMove, stream: int) -> None:
        """Queues the checkpoint. It is safe before success is known: the slot is a spare."""
        if move.target != NOWHERE:
            self._copy_state(stream, move.target, to_device=False)

    def save_state(self, stamp: int, slot: int) -> None:
        self._require(stamp)
        self._copy_state(self.memory.stream, slot, to_device=False)
        with failing_as(Code.DeviceToHost):
            self.driver.synchronize(self.memory.stream)

    def _require(self, stamp: int) -> None:
        if self.stamp != stamp:
            raise Failure(Code.StateLost, "it has no checkpoint, and its worker has restarted")

    def _copy_state(self, stream: int, slot: int, *, to_device: bool) -> None:
        start = self.arena.address + slot
        self.memory.pin("state", start, self.program.state_size)
        for name, (_, _, offset, size) in self.program.state.items():
            ends = self.addresses[Home.STATE, name], start + offset
            target, source = ends if to_device else reversed(ends)
            try:
                if size:
                    self.driver.enqueue(stream, Memcpy(target, source, size))
            except DriverError as error:
                code = Code.HostToDevice if to_device else Code.DeviceToHost
                raise translate(error, code, field=name) from error
