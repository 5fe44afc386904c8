"""Branches, calls, and the few functions outside the module that a kernel may call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpu.driver.status import Status
from gpu.software import memory
from gpu.software.ir import BOOL, POINTER, U32, U64, Type, Value
from gpu.software.native.abi import JUNK
from gpu.software.ptx import addressing
from gpu.software.ptx.emitter import Emitter
from gpu.software.ptx.flow import BasicBlock
from gpu.software.ptx.image import Access, CheckInfo
from gpu.software.ptx.layout import Call
from gpu.software.ptx.step import Step, handles
from gpu.software.ptx.syntax import (
    Function,
    Instruction,
    Label,
    Name,
    Operand,
    Register,
    Variable,
    malformed,
    size_of,
    unsupported,
)


def targets(instruction: Instruction) -> list[Label]:
    """Where a branch may go."""
    if instruction.opcode not in ("bra", "brx") or not instruction.operands:
        return []

    def label(operand: Operand) -> Label:
        if isinstance(operand, Name) and (found := operand.label()):
            return found
        name = operand.text if isinstance(operand, Name) else "the target"
        raise malformed(instruction.line, f"{name} is not a label")

    named = label(instruction.operands[-1])
    return [named] if instruction.opcode == "bra" else [label(each) for each in named.targets]


def block_at(emitter: Emitter, label: Label) -> BasicBlock:
    following = emitter.function.body[label.position : label.position + 1]
    returns = all(each.opcode == "ret" and each.guard is None for each in following)
    return emitter.exits[emitter.function] if returns else emitter.new_block()


@handles("bra")
def branch(step: Step) -> None:
    step.take("uni")
    step.operand(0)
    step.emitter.go_to(step.emitter.labels[targets(step.instruction)[0]])


@handles("brx")
def branch_by_index(step: Step) -> None:
    step.need("idx")
    step.take("uni")
    step.operand(1)
    blocks = dict(enumerate(step.emitter.labels[each] for each in targets(step.instruction)))
    check = step.check(Status.INVALID_PC, "branched by an index that is out of range")
    step.emitter.switch(step.read(0, U32), blocks, check)


@handles("ret", "exit")
def finish(step: Step) -> None:
    emitter = step.emitter
    step.take("uni")
    emitter.go_to(
        emitter.exits[emitter.function if step.opcode == "ret" else emitter.layout.kernel]
    )


@handles("trap", "brkpt")
def trap(step: Step) -> None:
    step.emitter.fail(step.check(Status.LAUNCH_FAILED, "ran into a trap"))


def open_frame(emitter: Emitter) -> None:
    layout, function = emitter.layout, emitter.function
    if function.kernel:
        emitter.set(emitter.stack_top, emitter.constant(U64, layout.stack_start))
        for count in ("started", "finished", "groups") if layout.copies_async else ():
            emitter.mine("copies").field(count).address.store(emitter.constant(U64, 0))
        if any(frame.recursive for frame in layout.frames.values()):
            emitter.set(emitter.stack_used, emitter.constant(U64, layout.calls.stack_of(function)))
    for variable in function.frame:
        if variable.space == "local":
            start = emitter.local(emitter.frame_base() + layout.offsets[variable])
            emitter.fill(start, JUNK, variable.size)


def link_returns(emitter: Emitter) -> None:
    """Once every call is known, sends each function back to its callers."""
    for function in emitter.layout.functions[1:]:
        emitter.function = function
        emitter.enter(emitter.exits[function])
        check = CheckInfo(Status.INVALID_PC, emitter.block.source, "overwrote its own call stack")
        caller = emitter.get(emitter.layout.frames[function].caller)
        emitter.switch(caller, dict(enumerate(emitter.returns[function])), check)


def check_end(emitter: Emitter) -> None:
    if emitter.early.may_end:
        emitter.function = emitter.layout.kernel
        emitter.enter(emitter.exits[emitter.function])
        what = "ended behind a programmatic edge with no griddepcontrol.wait"
        check = CheckInfo(Status.LAUNCH_FAILED, emitter.block.source, what)
        emitter.require(emitter.get(emitter.waited) | emitter.starts_late, check)


@handles("griddepcontrol")
def control_dependency(step: Step) -> None:
    """Kernels here start only once those before them have finished, so nothing really waits."""
    if step.need("wait", "launch_dependents") == "wait":
        step.emitter.set(step.emitter.waited, step.emitter.constant(BOOL, True))


@handles("call")
def call(step: Step) -> None:
    emitter, site = step.emitter, Call.of(step.instruction)
    step.take("uni")
    step.operand(step.count - 1)
    callees = emitter.layout.calls.targets(site)
    if isinstance(site.target, Name) and not callees:
        _call_external(step, site, site.target.text)
        return
    after = emitter.new_block()
    if isinstance(site.target, Name):
        _call(step, site, callees[0], after)
    else:
        arms = {callee: emitter.new_block() for callee in callees}
        addresses = emitter.layout.calls.addresses
        check = step.check(Status.INVALID_PC, "called a pointer that is no function of that type")
        cases = {addresses[callee.name]: arm for callee, arm in arms.items()}
        emitter.switch(step.value(site.target, U64), cases, check)
        for callee, arm in arms.items():
            emitter.enter(arm)
            _call(step, site, callee, after)
    emitter.enter(after)


def _call(step: Step, site: Call, callee: Function, after: BasicBlock) -> None:
    emitter = step.emitter
    caller, frame = emitter.function, emitter.layout.frames[callee]
    if not site.fits(callee):
        raise step.malformed(f"the arguments do not fit {callee.name}")

    def cross(sources: Sequence[Operand], holders: Sequence[Operand], *, inward: bool) -> None:
        """Carries values from one function's frame to the other's."""
        sizes = [size_of(formal) for formal in (callee.parameters if inward else callee.results)]
        contents = [_fetch(step, *each) for each in zip(sources, sizes, strict=True)]
        if frame.recursive:
            _move_stack(step, callee, 1 if inward else -1)
        emitter.function = callee if inward else caller
        for holder, content, size in zip(holders, contents, sizes, strict=True):
            _deposit(step, holder, content, size)

    back = emitter.new_block()
    cross(site.arguments, callee.parameters, inward=True)
    emitter.set(frame.caller, emitter.constant(U32, len(emitter.returns[callee])))
    emitter.returns[callee].append(back)
    emitter.go_to(emitter.entries[callee])
    emitter.enter(back)
    cross(callee.results, site.results, inward=False)
    emitter.go_to(after)


def _move_stack(step: Step, callee: Function, direction: int) -> None:
    """Frames here hold every register, so the limit applies to what they would take on a GPU."""
    emitter, layout = step.emitter, step.emitter.layout
    top = emitter.get(emitter.stack_top) + direction * layout.frames[callee].size
    used = emitter.get(emitter.stack_used) + direction * layout.calls.stack_of(callee)
    fits = (top <= layout.local_size) & (used <= emitter.program("stack").bits)
    what = "overflowed its stack: raise the pipeline's `stack`, or recurse less deeply"
    emitter.require(fits, step.check(Status.ILLEGAL_ADDRESS, what))
    emitter.set(emitter.stack_top, top)
    emitter.set(emitter.stack_used, used)


def _place_of(step: Step, variable: Variable, size: int) -> Value:
    if step.space_of(variable) != "local" or variable.size != size:
        raise step.malformed(f"{variable.name} cannot be passed here")
    return step.emitter.local(step.address_of(variable))


def _fetch(step: Step, source: Operand, size: int) -> Value:
    """A register's value, or the address of a variable."""
    if isinstance(source, Variable):
        return _place_of(step, source, size)
    if not 0 < size <= 16:
        raise step.malformed("a parameter of that size must be passed in a variable")
    is_flag = isinstance(source, Register) and source.type == "pred"
    return step.value(source, Type("u", 1 if is_flag else 8 * size)).to(Type("u", 8 * size))


def _deposit(step: Step, holder: Operand, content: Value, size: int) -> None:
    if isinstance(holder, Register):
        value = content.load(Type("u", 8 * size)) if content.type == POINTER else content
        step.assign(holder, value.ne(0) if holder.type == "pred" else value)
    elif not isinstance(holder, Variable):
        raise step.malformed("a result needs a register or a variable")
    elif content.type == POINTER:
        step.emitter.copy(_place_of(step, holder, size), content, size)
    else:
        _place_of(step, holder, size).store(content)


def _print(step: Step, format: Value, arguments: Value) -> Value:
    emitter = step.emitter
    emitter.bounded = False
    block = emitter.context.address
    return emitter.call_program("print", block, emitter.thread, format, arguments).to(U32)


def _fail_assertion(step: Step, message: Value, *_: Value) -> None:
    step.emitter.fail(step.check(Status.ASSERT, "failed an assertion"), message)


def _set_condition(step: Step, handle: Value, value: Value) -> None:
    emitter, address = step.emitter, handle ^ memory.CONDITION
    bounds = addressing.look_up(emitter, address, True)
    addressing.checked(emitter, bounds, address, Access("condition", 4, True, [])).store(value)


_EXTERNALS: dict[str, tuple[Callable[..., Value | None], tuple[Type, ...]]] = {
    "vprintf": (_print, (U64, U64)),
    "__assertfail": (_fail_assertion, (U64, U64, U32, U64, U64)),
    "cudaGraphSetConditional": (_set_condition, (U64, U32)),
}


def _call_external(step: Step, site: Call, name: str) -> None:
    declared = step.emitter.layout.calls.module.functions.get(name)
    if not declared or declared.kernel:
        raise step.malformed(f"{name} is not a declared device function")
    if name not in _EXTERNALS:
        feature = "dynamic parallelism" if name.lstrip("_").startswith("cuda") else "the function"
        raise unsupported(step.instruction.line, f"{feature} ({name})")
    implementation, types = _EXTERNALS[name]
    if len(site.arguments) != len(types):
        raise step.malformed(f"{name} takes {len(types)} arguments")
    arguments = []
    for argument, type in zip(site.arguments, types, strict=True):
        content = _fetch(step, argument, type.size)
        arguments.append(content.load(type) if content.type == POINTER else content)
    result = implementation(step, *arguments)
    for holder in site.results:
        if not result:
            raise step.malformed(f"{name} returns nothing")
        _deposit(step, holder, result, result.type.size)
