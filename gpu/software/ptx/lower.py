"""A module's text to LLVM IR.

parser      text to functions, variables and instructions
layout      for each kernel: what it calls, and where its memory lies
early       what may run before the kernel has waited for those before it
origins     which registers are cheap to compute again, and what each pointer points into
emitter     one thread's code, cut wherever it must wait for others (see `instructions`)
flow        those basic blocks, grouped into regions
regions     each region as a native loop over a block's threads
"""

from __future__ import annotations

import itertools
import zlib
from collections import defaultdict

from gpu.software.ir import ATTRIBUTES
from gpu.software.ptx import instructions
from gpu.software.ptx.early import Early
from gpu.software.ptx.emitter import Emitter
from gpu.software.ptx.image import Image, KernelImage, SourceLine, Wait
from gpu.software.ptx.instructions import control
from gpu.software.ptx.layout import CallGraph, Layout
from gpu.software.ptx.parser import parse
from gpu.software.ptx.regions import DECLARATIONS, PRELUDE, Regions
from gpu.software.ptx.step import Step
from gpu.software.ptx.syntax import (
    Function,
    Instruction,
    Module,
    Register,
    leaves,
    malformed,
    size_of,
    unsupported,
)

_LIBRARIES = ("<cuda>", "/")
"""How the names of headers start: as our compiler spells CUDA's, or as nvcc spells any."""
_MOST_LINES, _MOST_CHECKS = 60_000, 1000
"""LLVM does one job at a time. A kernel past these would keep it from loads for many seconds."""
_UNSHARED = frozenset(("global", "local"))
_FRESH_READS = frozenset(("volatile", "relaxed", "acquire", "mmio", "cv", "cg"))


def lower(
    text: str, cubin: bytes = b"", *, checking: bool = False, paged: bool = False
) -> tuple[str, Image]:
    """The same module's `cubin` tells how much stack its functions take on a GPU."""
    module = parse(text)
    calls = CallGraph(module, cubin)
    _check_variables(module)
    declarations: dict[str, str] = {}
    lines: list[str] = []
    kernels: list[KernelImage] = []
    for name, kernel in module.functions.items():
        if not (kernel.kernel and kernel.defined):
            continue
        if any(isinstance(parameter, Register) for parameter in kernel.parameters):
            raise malformed(kernel.line, "a kernel's parameters are in .param")
        layout = Layout(kernel, calls)
        emitter = Emitter(layout, Early(layout.functions, control.targets), checking, paged)
        for function in layout.functions:
            _translate(emitter, function)
        control.link_returns(emitter)
        control.check_end(emitter)
        regions = Regions(emitter, f"kernel{len(kernels)}")
        declarations |= emitter.declarations
        lines += regions.text
        kernels.append(_describe(name, emitter, regions))
    return _module_text(declarations, lines), Image(
        tuple(kernels), tuple(module.variables), calls.addresses
    )


def _module_text(declarations: dict[str, str], functions: list[str]) -> str:
    return "\n".join((ATTRIBUTES, PRELUDE, *(DECLARATIONS | declarations).values(), *functions))


def _check_variables(module: Module) -> None:
    known = {*module.functions, *(variable.name for variable in module.variables)}
    for variable in module.variables:
        if variable.extern:
            raise unsupported(variable.line, f"linking to the external variable {variable.name}")
        for relocation in variable.relocations:
            if relocation.symbol not in known:
                raise malformed(variable.line, f"{relocation.symbol} is not declared")


def _translate(emitter: Emitter, function: Function) -> None:
    emitter.function = function
    emitter.enter(emitter.entries[function])
    control.open_frame(emitter)
    fixed = emitter.origins[function].fixed
    for instruction in function.body:  # first, since any instruction may need any of these
        if instruction in fixed:
            instructions.translate(Step(emitter, instruction))
    starts = defaultdict(list)
    looping = [0] * (len(function.body) + 1)
    for position, instruction in enumerate(function.body):
        for label in control.targets(instruction):
            if label not in emitter.labels:
                emitter.labels[label] = control.block_at(emitter, label)
                starts[label.position].append(emitter.labels[label])
            if label.position <= position:
                looping[label.position] += 1
                looping[position + 1] -= 1
    emitter.bounded &= not any(looping)

    for position, loops in enumerate(itertools.accumulate(looping)):
        for block in starts[position]:
            if block is not emitter.exits[function]:
                emitter.go_on_in(block)
        if position == len(function.body):
            break
        instruction = function.body[position]
        emitter.source = _source(emitter.layout.calls.module, instruction, emitter.source)
        if instruction in fixed:
            continue
        if (loops or not function.kernel) and _polls(emitter, instruction):
            emitter.wait(Wait(polls=True))
        elif "volatile" in instruction.modifiers and _UNSHARED.isdisjoint(instruction.modifiers):
            emitter.wait(Wait())  # older code counts on a warp's lanes being in step here
        instructions.translate(Step(emitter, instruction))
    emitter.go_to(emitter.exits[function])


def _polls(emitter: Emitter, instruction: Instruction) -> bool:
    """Whether a loop around this could be waiting for another thread."""
    modifiers = instruction.modifiers
    if instruction.opcode == "atom":
        readers = emitter.origins[emitter.function].readers
        return any(result in readers for result in leaves(*instruction.operands[:1]))
    if instruction.opcode == "ld":
        return not _FRESH_READS.isdisjoint(modifiers)
    if instruction.opcode == "mbarrier":
        return "test_wait" in modifiers or "try_wait" in modifiers
    return instruction.opcode in ("membar", "fence", "nanosleep")


def _source(module: Module, instruction: Instruction, previous: SourceLine) -> SourceLine:
    """The innermost line that is the user's own."""
    location = instruction.location
    if not location:
        return SourceLine(None, instruction.line)
    while location.inlined_at and module.files.get(location.file, "").startswith(_LIBRARIES):
        location = location.inlined_at
    return SourceLine(module.files.get(location.file), location.line) if location.line else previous


def _describe(name: str, emitter: Emitter, regions: Regions) -> KernelImage:
    layout, kernel = emitter.layout, emitter.layout.kernel
    huge = len(regions.text) > _MOST_LINES or len(emitter.checks) > _MOST_CHECKS
    return KernelImage(
        name=name,
        parameters=tuple((layout.offsets[each], size_of(each)) for each in kernel.parameters),
        static_shared=layout.static_shared,
        dynamic_start=layout.dynamic_start,
        saved_size=regions.saved_size,
        local_size=layout.local_size,
        local_stride=regions.local_stride,
        max_threads=kernel.max_threads,
        required_block=kernel.required_block,
        required_cluster=kernel.required_cluster,
        waits=emitter.early.waits,
        copies_async=layout.copies_async,
        bounded=emitter.bounded and len(layout.functions) == 1,
        cost=layout.cost + layout.local_size // 64,
        sites=regions.sites,
        culprit_symbol=regions.culprit_symbol,
        checks=tuple(emitter.checks),
        ir=b""
        if huge
        else zlib.compress(_module_text(emitter.declarations, regions.text).encode(), 1),
    )
