"""What all the lanes of one pipeline share on a device: modules, constants and state."""

from __future__ import annotations

from functools import partial

from gpu.driver.interface import DriverError, Memcpy
from gpu.errors import Code, Failure
from gpu.pipeline.plan import Home, Launch
from gpu.pipeline.program import Program
from gpu.runtime.context import Context
from gpu.runtime.heap import GuardedHeap
from gpu.runtime.messages import NOWHERE, StateMove
from gpu.runtime.translate import failing_as, translate
from gpu.runtime.undo import transaction

Addresses = dict[tuple[Home, str], int]


def at_home(home: Home, addresses: dict[str, int]) -> Addresses:
    return {(home, name): address for name, address in addresses.items()}


class LoadedProgram:
    def __init__(self, program: Program, context: Context) -> None:
        self.program = program
        self.context = context
        self.driver = context.driver
        self.heap = GuardedHeap(context.driver)
        """All that its kernels may write is here, but for module variables."""
        self.stamp = 0
        """That of the state which the device holds; 0 while it is undefined."""
        self._modules: list[int] = []
        self._functions: dict[tuple[int, str], int] = {}
        self._shared_allowed: dict[int, int] = {}

        with transaction() as self._undo:
            sizes = {name: region.size for name, region in program.state.items()}
            state = context.memory.allocate(self.heap, sizes, self._undo)
            constants = context.constants.load(program.constants, self.heap, self._undo)
            self.addresses = at_home(Home.STATE, state) | at_home(Home.CONSTANT, constants)
            # Last, what needs a quiet device: long replays are held back from here to the end.
            self._provide_stack()
            with failing_as(Code.ModuleLoad):
                self._load_modules()
                self._remember_variables()
                if program.multiplies:
                    context.load_cublas()

    def close(self) -> None:
        self._undo.close()

    def _provide_stack(self) -> None:
        needs = [
            (kernel.local + self.program.stack * kernel.recursive, name)
            for binary in self.program.modules
            for name, kernel in binary.kernels.items()
        ]
        if needs:
            size, name = max(needs)
            self.context.memory.provide_stack(name, size, self._undo)

    def _load_modules(self) -> None:
        driver, context = self.driver, self.context
        for index, binary in enumerate(self.program.modules):
            context.wait_until_quiet()
            module = driver.load_module(binary.cubin, binary.ptx)
            size = len(binary.cubin) + sum(each.size for each in binary.variables.values())
            self._undo.callback(context.backlog.add, partial(driver.unload_module, module), size)
            self._modules.append(module)
            for kernel in binary.kernels.values():
                context.wait_until_quiet()
                self._functions[index, kernel.symbol] = driver.function(module, kernel.symbol)

    def _remember_variables(self) -> None:
        variables = self.program.variables
        addresses = {
            name: self.driver.variable(self._modules[module], symbol)
            for name, (module, symbol, _) in variables.items()
        }
        sizes = {name: variable.size for name, variable in variables.items()}

        def fill(name: str, initial: int) -> None:
            self.context.copy(Memcpy(initial, addresses[name], sizes[name]))

        initial = self.context.memory.allocate(self.heap, sizes, self._undo, fill)
        self.addresses |= at_home(Home.VARIABLE, addresses) | at_home(Home.INITIAL, initial)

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
        self._copy_state(self.context.stream, slot, to_device=False)
        with failing_as(Code.DeviceToHost):
            self.driver.synchronize(self.context.stream)

    def _require(self, stamp: int) -> None:
        if self.stamp != stamp:
            raise Failure(Code.StateLost, "it has no checkpoint, and its worker has restarted")

    def _copy_state(self, stream: int, slot: int, *, to_device: bool) -> None:
        start = self.context.pins.pin("state", slot, self.program.state_size)
        for name, (_, _, offset, size) in self.program.state.items():
            ends = self.addresses[Home.STATE, name], start + offset
            target, source = ends if to_device else reversed(ends)
            try:
                if size:
                    self.driver.enqueue(stream, Memcpy(target, source, size))
            except DriverError as error:
                code = Code.HostToDevice if to_device else Code.DeviceToHost
                raise translate(error, code, field=name) from error
