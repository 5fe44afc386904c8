"""What all the lanes of one pipeline share on a device: modules, constants and a heap."""

from __future__ import annotations

from functools import partial

from gpu.driver.interface import Memcpy
from gpu.errors import Code
from gpu.pipeline.plan import Home, Launch
from gpu.pipeline.program import Program
from gpu.runtime.commit_kernels import COMMIT_KERNELS
from gpu.runtime.context import Context
from gpu.runtime.heap import GuardedHeap
from gpu.runtime.state_slot import StateLayout
from gpu.runtime.timer_kernel import TIMER_KERNEL
from gpu.runtime.translate import failing_as
from gpu.runtime.undo import transaction

Addresses = dict[tuple[Home, str], int]
TIMER = -1
"""In place of a launch's module: the kernel that a profile puts between nodes."""


def at_home(home: Home, addresses: dict[str, int]) -> Addresses:
    return {(home, name): address for name, address in addresses.items()}


class LoadedProgram:
    def __init__(self, program: Program, context: Context) -> None:
        self.program = program
        self.context = context
        self.driver = context.driver
        self.heap = GuardedHeap(context.driver)
        """All that its kernels may write is here, but for module variables."""
        self.state_layout = StateLayout(program)
        self._modules: list[int] = []
        self._functions: dict[tuple[int, str], int] = {}
        self._shared_allowed: dict[int, int] = {}

        with transaction() as self._undo:
            constants = context.constants.load(program.constants, self.heap, self._undo)
            self.addresses = at_home(Home.CONSTANT, constants)
            # Last, what needs a quiet device: long replays are held back from here to the end.
            self._provide_stack()
            with failing_as(Code.ModuleLoad):
                self._load_modules()
                self._remember_variables()
                if self.state_layout.most_changes:
                    context.own_kernels(COMMIT_KERNELS)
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
        if launch.module == TIMER:
            return self.context.own_kernels(TIMER_KERNEL).function(launch.symbol)
        return self._functions[launch.module, launch.symbol]

    def allow_shared(self, launch: Launch) -> None:
        """The allowance only ever grows, since other lanes rely on it."""
        function = self.function(launch)
        if launch.shared > self._shared_allowed.get(function, 0):
            with failing_as(Code.CudaDriver, stage="load", kernel=launch.kernel):
                self.driver.allow_shared(function, launch.shared)
            self._shared_allowed[function] = launch.shared
