"""Compiles a pipeline's code, and finds its kernels and variables in the result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from importlib.resources import files
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from gpu.compiler.binary import Binary, Signature, Source, Unit, Variable
from gpu.compiler.options import check_cpp_name
from gpu.driver.interface import DeviceInfo
from gpu.errors import Code, Failure
from gpu.pipeline.model import OWN_CODE, KernelStep, Origin, Parsed, walk
from gpu.pipeline.plan import ModuleVariable
from gpu.pipeline.problems import child, did_you_mean, invalid
from gpu.pipeline.types import brief

Compile: TypeAlias = Callable[[Unit, int], Binary]
_Name: TypeAlias = tuple[str, str]
"""The module that a document names, which is `OWN_CODE` if none, and the name in it."""

TEST_IF = "graphreel::test_if"
TEST_WHILE = "graphreel::test_while"
FILL64 = "graphreel::fill64"
_SUPPORT = files(__package__).joinpath("support.cu").read_text()


class Kernel(NamedTuple):
    name: str
    module: int
    signature: Signature
    reads: frozenset[str]
    writes: frozenset[str]
    """The module variables that it touches, by their names in `Modules.variables`."""


class Overload(NamedTuple):
    module: int
    signature: Signature


class Modules:
    """A name with no module is looked for in the document's own code, and then in all others."""

    def __init__(self, parsed: Parsed, compile: Compile, device: DeviceInfo) -> None:
        self.binaries: list[Binary] = []
        self.variables: dict[str, ModuleVariable] = {}
        """Those that a kernel in use writes, or that `symbols` fills."""
        self.written: set[str] = set()
        self._declared = parsed.modules
        self._compile = compile
        self._device = device
        self._ours: dict[Origin, int] = {}
        self._kernels: dict[tuple[str, int, str], Kernel] = {}
        self._kernel_homes: defaultdict[_Name, dict[str, int]] = defaultdict(dict)
        self._variable_homes: defaultdict[_Name, dict[str, int]] = defaultdict(dict)
        """For each name, the modules that have it, and their places in `binaries`."""

        callers = _callers(parsed, Origin.USER)
        symbols = [(at, name) for at, module in parsed.modules.items() for name in module.symbols]
        for at, module in parsed.modules.items():
            for unit in module.units:
                self._add_users(at, unit, callers, symbols)
        for name, step in callers.items():
            if not self._kernel_homes[name]:
                raise self._not_found(name, step.label)
            if len(homes := self._kernel_homes[name]) > 1:
                detail = f"{brief(step.kernel)} is in {' and '.join(homes)}: name one as 'module'"
                raise invalid(child(step.pointer, "kernel"), detail)

    def _add_users(
        self, at: str, unit: Unit, callers: Mapping[_Name, KernelStep], symbols: Iterable[_Name]
    ) -> None:
        def sought(names: Iterable[_Name], homes: Mapping[_Name, Mapping[str, int]]) -> list[_Name]:
            return [
                name
                for name in names
                if name[0] in (at, OWN_CODE)
                and homes[name].keys().isdisjoint((at, OWN_CODE))
                and not (isinstance(unit, Source) and check_cpp_name(name[1]))
            ]

        kernels = sought(callers, self._kernel_homes)
        variables = sought(symbols, self._variable_homes)
        if at != OWN_CODE and not (kernels or variables):
            return
        unit = replace(
            unit,
            variables=tuple(sorted({name for _, name in variables})),
            optional=any(len(self._units(module)) > 1 for module, _ in (*kernels, *variables)),
        )
        binary = self._build(unit, {name[1]: callers[name] for name in kernels}, at)
        if not (binary.kernels or binary.variables):
            return
        if self._device.kind == "software" and not binary.ptx:
            raise _needs_a_gpu(at)
        for name in kernels:
            if binary.overloads(name[1]):
                self._kernel_homes[name][at] = len(self.binaries)
        for name in variables:
            if name[1] in binary.variables:
                self._variable_homes[name][at] = len(self.binaries)
        self.binaries.append(binary)

    def _units(self, module: str) -> list[Unit]:
        """All that may hold a name which is given with this module."""
        modules = self._declared.items()
        return [unit for at, each in modules if module in (at, OWN_CODE) for unit in each.units]

    def _build(self, unit: Unit, callers: Mapping[str, KernelStep], at: str = OWN_CODE) -> Binary:
        try:
            return self._compile(replace(unit, kernels=tuple(sorted(callers))), self._device.arch)
        except Failure as failure:
            if caller := callers.get(failure.members.get("kernel", "")):
                failure.step = caller.label
            if at != OWN_CODE:
                failure.members["module"] = at
                failure.detail += f", in module '{at}'"
            raise

    def _not_found(self, name: _Name, step: str) -> Failure:
        module, kernel = name
        known: set[str] = set()
        for unit in self._units(module):
            try:
                self._compile(replace(unit, kernels=(kernel,)), self._device.arch)
            except Failure as failure:
                known.update(failure.members.get("kernels", ()))
        advice = did_you_mean(kernel, known) if known else "; give code that defines it"
        detail = f"there is no kernel {brief(kernel)}{advice}"
        return Failure(Code.KernelNotFound, detail, step=step, kernel=kernel, kernels=sorted(known))

    def add_generated(self, parsed: Parsed) -> None:
        """Compiles the kernels that lowering wrote."""
        if parsed.generated and (callers := _callers(parsed, Origin.GENERATED)):
            # With no fused multiply-add, each operation rounds as in NumPy, however it was fused.
            source = Source(
                parsed.generated, options=("--fmad=false",), file="compute.cu", trust_waits=True
            )
            by_name = {name: step for (_, name), step in callers.items()}
            self._add_ours(Origin.GENERATED, self._build(source, by_name))

    def _add_ours(self, origin: Origin, binary: Binary) -> None:
        self._ours[origin] = len(self.binaries)
        self.binaries.append(binary)

    def overloads(self, step: KernelStep) -> list[Overload]:
        """The kernels that a step may mean. There is at least one."""
        if step.origin is Origin.USER:
            (module,) = self._kernel_homes[step.module, step.kernel].values()
        else:
            module = self._ours[step.origin]
        return [Overload(module, each) for each in self.binaries[module].overloads(step.kernel)]

    def support(self, name: str) -> Kernel:
        if Origin.SUPPORT not in self._ours:
            source = Source(_SUPPORT, (TEST_IF, TEST_WHILE, FILL64), file="support.cu")
            self._add_ours(Origin.SUPPORT, self._compile(source, self._device.arch))
        module = self._ours[Origin.SUPPORT]
        return self.use(name, Overload(module, self.binaries[module].kernels[name]))

    def use(self, name: str, overload: Overload) -> Kernel:
        """Notes that the kernel is launched, so that the variables which it writes are kept."""
        module, signature = overload
        if (key := (name, module, signature.symbol)) not in self._kernels:
            sizes = {each.symbol: each.size for each in self.binaries[module].variables.values()}
            written = (ModuleVariable(module, s, sizes[s]) for s in sorted(signature.writes))
            writes = frozenset(map(self._keep, written))
            self.written |= writes
            reads = frozenset(_name_of(module, symbol) for symbol in signature.reads)
            self._kernels[key] = Kernel(name, module, signature, reads, writes)
        return self._kernels[key]

    def variables_named(self, module: str, name: str) -> dict[str, Variable]:
        """The one that a key of `symbols` means in each module, by its name in `variables`."""
        homes = self._variable_homes[module, name].values()
        found = {index: self.binaries[index].variables[name] for index in homes}
        return {self._keep(ModuleVariable(i, v.symbol, v.size)): v for i, v in found.items()}

    def _keep(self, variable: ModuleVariable) -> str:
        name = _name_of(variable.module, variable.symbol)
        self.variables[name] = variable
        return name


def _callers(parsed: Parsed, origin: Origin) -> dict[_Name, KernelStep]:
    """The first step that launches each kernel."""
    callers: dict[_Name, KernelStep] = {}
    for step in walk(parsed.steps):
        if isinstance(step, KernelStep) and step.origin is origin:
            callers.setdefault((step.module, step.kernel), step)
    return callers


def _needs_a_gpu(module: str) -> Failure:
    whose = f"the cubin of module '{module}'" if module else "the cubin"
    return Failure(
        Code.NotSupported,
        f"{whose} has no PTX that the software device can run",
        hint="Send a fatbin with PTX for sm_90 or older, as `nvcc --fatbin -arch=sm_90` makes.",
        stage="load",
        feature="machine code",
    )


def _name_of(module: int, symbol: str) -> str:
    """Unlike any tensor's name, and unlike that of the same symbol in another module."""
    return f"{symbol} (module {module})"
