"""Compiles a pipeline's code, and finds its kernels and variables in the result."""

from __future__ import annotations

from collections.abc import Callable
from importlib.resources import files
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from gpu.compiler.binary import Binary, Ptx, Signature, Source, Unit, Variable
from gpu.errors import Code, Failure
from gpu.pipeline.model import KernelStep, Origin, Parsed, walk
from gpu.pipeline.plan import ModuleVariable
from gpu.pipeline.problems import did_you_mean
from gpu.pipeline.types import brief

Compile: TypeAlias = Callable[[Unit, int], Binary]

TEST_IF = "graphreel::test_if"
TEST_WHILE = "graphreel::test_while"
FILL64 = "graphreel::fill64"


class Kernel(NamedTuple):
    name: str
    module: int
    signature: Signature
    reads: frozenset[str]
    writes: frozenset[str]
    """The module variables that it touches, by their names in `Modules.variables`."""


class Modules:
    def __init__(self, parsed: Parsed, compile: Compile, arch: int) -> None:
        self.binaries: list[Binary] = []
        self.variables: dict[str, ModuleVariable] = {}
        """Those that a kernel in use writes, or that `symbols` fills."""
        self.written: set[str] = set()
        self._compile = compile
        self._arch = arch
        self._indexes: dict[Origin, list[int]] = {origin: [] for origin in Origin}
        self._kernels: dict[tuple[Origin, str], Kernel] = {}

        kernels, variables = _callers(parsed, Origin.USER), tuple(parsed.symbols)
        if parsed.ptx is not None:
            unit = Ptx(parsed.ptx, variables=variables, optional=parsed.source is not None)
            ptx = self._build(Origin.USER, unit, kernels)
            kernels = {name: step for name, step in kernels.items() if name not in ptx.kernels}
            variables = tuple(name for name in variables if name not in ptx.variables)
        if parsed.source is not None:
            self._build(Origin.USER, replace(parsed.source, variables=variables), kernels)

    def add_generated(self, parsed: Parsed) -> None:
        """Compiles the kernels that lowering wrote."""
        if parsed.generated and (callers := _callers(parsed, Origin.GENERATED)):
            # With no fused multiply-add, each operation rounds as in NumPy, however it was fused.
            generated = Source(
                parsed.generated, options=("--fmad=false",), file="compute.cu", trust_waits=True
            )
            self._build(Origin.GENERATED, generated, callers)

    def _add(self, origin: Origin, binary: Binary) -> Binary:
        self._indexes[origin].append(len(self.binaries))
        self.binaries.append(binary)
        return binary

    def _build(self, origin: Origin, unit: Unit, callers: dict[str, str]) -> Binary:
        try:
            binary = self._compile(replace(unit, kernels=tuple(sorted(callers))), self._arch)
        except Failure as failure:
            failure.step = failure.step or callers.get(failure.members.get("kernel", ""))
            raise
        return self._add(origin, binary)

    def kernel(self, origin: Origin, name: str, step: str | None) -> Kernel:
        if origin is Origin.SUPPORT and not self._indexes[origin]:
            text = files(__package__).joinpath("support.cu").read_text()
            source = Source(text, (TEST_IF, TEST_WHILE, FILL64), file="support.cu")
            self._add(origin, self._compile(source, self._arch))
        if (origin, name) not in self._kernels:
            self._kernels[origin, name] = self._find_kernel(origin, name, step)
        return self._kernels[origin, name]

    def _find_kernel(self, origin: Origin, name: str, step: str | None) -> Kernel:
        for module in self._indexes[origin]:
            binary = self.binaries[module]
            if signature := binary.kernels.get(name):
                sizes = {each.symbol: each.size for each in binary.variables.values()}
                written = (ModuleVariable(module, s, sizes[s]) for s in sorted(signature.writes))
                writes = frozenset(map(self._keep, written))
                self.written |= writes
                reads = frozenset(_name_of(module, symbol) for symbol in signature.reads)
                return Kernel(name, module, signature, reads, writes)
        known = [kernel for i in self._indexes[origin] for kernel in self.binaries[i].kernels]
        advice = did_you_mean(name, known) if known else "; give 'source' or 'ptx' that defines it"
        detail = f"there is no kernel {brief(name)}{advice}"
        raise Failure(Code.KernelNotFound, detail, step=step, kernel=name, kernels=known)

    def variable(self, name: str) -> tuple[str, Variable] | None:
        """The one that the user calls `name`, if there is one, and its name in `variables`."""
        for module in self._indexes[Origin.USER]:
            if found := self.binaries[module].variables.get(name):
                return self._keep(ModuleVariable(module, found.symbol, found.size)), found
        return None

    def _keep(self, variable: ModuleVariable) -> str:
        name = _name_of(variable.module, variable.symbol)
        self.variables[name] = variable
        return name


def _callers(parsed: Parsed, origin: Origin) -> dict[str, str]:
    """The first step that launches each kernel."""
    callers: dict[str, str] = {}
    for step in walk(parsed.steps):
        if isinstance(step, KernelStep) and step.origin is origin:
            callers.setdefault(step.kernel, step.label)
    return callers


def _name_of(module: int, symbol: str) -> str:
    """Unlike any tensor's name, and unlike that of the same symbol in another module."""
    return f"{symbol} (module {module})"
