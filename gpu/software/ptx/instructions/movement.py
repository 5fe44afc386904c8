"""Moves, loads, stores and copies."""

from __future__ import annotations

from gpu.software import memory
from gpu.software.ir import BOOL, U32, U64, Type, Value, join
from gpu.software.ptx.addressing import WINDOWS, Target, take_space, window_base
from gpu.software.ptx.emitter import INDEPENDENT
from gpu.software.ptx.instructions import atomics
from gpu.software.ptx.step import BITS, BYTES, INTEGERS, Step, handles
from gpu.software.ptx.syntax import Register

_STORABLE = (*BYTES, *BITS, *INTEGERS, "b128", "f32", "f64", "f16", "f16x2")
_CACHE_HINTS = frozenset(
    (
        *("weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"),
        *(
            f"L{level}::evict_{when}"
            for level in "12"
            for when in ("normal", "unchanged", "first", "last")
        ),
        *("L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"),
    )
)


@handles("mov")
def move(step: Step) -> None:
    type = step.type("pred", *_STORABLE)
    if lanes := step.take("v2", "v4"):
        values = [step.value(each, type) for each in step.group(1, int(lanes[1]))]
        for target, value in zip(step.group(0, len(values)), values, strict=True):
            step.assign(target, value)
        return
    counts = [count for count in (1, 2, 4) if count == 1 or type.bits >= 8 * count]
    sources, targets = step.group(1, *counts), step.group(0, *counts)
    if len(sources) == 1:
        value = step.value(sources[0], type)
    else:
        value = join([step.value(each, Type("u", type.bits // len(sources))) for each in sources])
    parts = value.split(Type("u", type.bits // len(targets))) if targets[1:] else [value]
    for target, part in zip(targets, parts, strict=True):
        step.assign(target, part)


@handles("ld", "ldu", "st")
def load_or_store(step: Step) -> None:
    emitter, stores = step.emitter, step.opcode == "st"
    type, lanes = step.type(*_STORABLE), int((step.take("v2", "v4", "v8") or "v1")[1])
    order = step.take("volatile", "mmio") and "relaxed"
    order = atomics.take_order(step) or order
    step.ignore(_CACHE_HINTS)
    atomics.skip_cache_policy(step, 2)
    target = Target(step, 0 if stores else 1, take_space(step), writes=stores)
    if stores and order == "release":
        atomics.order_accesses(emitter, "release")

    def stored() -> list[Value]:
        return [step.value(each, type, loose=True) for each in step.group(1, lanes)]

    pointer = target.pointer(
        type.size * lanes, strong=bool(order), stored=stored if stores else None
    )
    for lane, operand in enumerate(step.group(1 if stores else 0, lanes)):
        place = pointer + lane * type.size if lane else pointer
        if not stores:
            value = emitter.let(type, f"load volatile {type}, {place}") if order else None
            step.assign(operand, value or place.load(type, INDEPENDENT), loose=True)
        elif order:
            emitter.do(f"store volatile {step.value(operand, type, loose=True)}, {place}")
        else:
            place.store(step.value(operand, type, loose=True), INDEPENDENT)
    if order == "acquire":
        emitter.do("fence acquire")


@handles("cvta")
def convert_address(step: Step) -> None:
    to_space, space = step.take("to"), take_space(step)
    if space == "param" and not step.emitter.function.kernel:
        space = "local"
    address, base = step.read(1, step.type("u64")), window_base(space)
    step.write(address if not base else address - base if to_space else address + base)


@handles("isspacep")
def is_in_space(step: Step) -> None:
    space, address = take_space(step), step.read(1, U64)
    slot = (address >> memory.SLOT_SHIFT) & memory.SLOTS - 1
    if space == "const":
        inside = step.emitter.constant(BOOL, False)
        for variable in step.emitter.layout.calls.variables:
            if variable.space == "const":
                inside |= address - step.address_of(variable) < variable.size
        step.write(inside)
    elif space in WINDOWS:
        step.write(slot.eq(WINDOWS[space]))
    else:
        step.write(slot.ne(memory.SHARED_SLOT) & slot.ne(memory.LOCAL_SLOT))


@handles("prefetch", "prefetchu", "applypriority", "discard", "pmevent")
def hint(step: Step) -> None:
    """These change no result."""
    step.ignore(step.instruction.modifiers)
    for position in range(step.count):
        step.operand(position)


@handles("createpolicy")
def cache_policy(step: Step) -> None:
    hint(step)
    step.write(step.emitter.constant(U64, 0))


@handles("cp")
def copy_async(step: Step) -> None:
    """A bulk copy is done at once, so there is never anything to wait for."""
    if not step.take("async") or step.take("reduce", "tensor"):
        raise step.unsupported("TMA")
    if step.take("bulk"):
        (hint if step.take("commit_group", "wait_group", "prefetch") else _copy_bulk)(step)
    elif step.take("commit_group"):
        groups = step.emitter.mine("copies").field("groups")
        groups.address.store(groups.load() + 1)
    elif step.take("wait_group"):
        _await_copies(step, step.read(0, U32).to(U64))
    elif step.take("wait_all"):
        _await_copies(step, step.emitter.constant(U64, -1))
    elif step.take("mbarrier"):
        _await_copies(step, step.emitter.constant(U64, -1))
        atomics.arrive_after_copies(step)
    else:
        _copy_element(step)


def _await_copies(step: Step, newest: Value) -> None:
    step.emitter.call_program("await_copies", step.emitter.mine("copies").address, newest)


def _copy_element(step: Step) -> None:
    emitter, size = step.emitter, step.operand(2)
    target = Target(step, 0, take_space(step), writes=True)
    source = Target(step, 1, take_space(step), writes=False)
    step.ignore(_CACHE_HINTS)
    if not isinstance(size, int) or size not in (4, 8, 16):
        raise step.malformed("the size must be 4, 8 or 16")
    count = step.count - atomics.skip_cache_policy(step, step.count - 1)

    def length() -> Value:
        whole = emitter.constant(U64, size)
        if count < 4:
            return whole
        given = step.operand(3)
        if isinstance(given, Register) and given.type == "pred":
            return whole.where(step.read(3, BOOL), 0)
        return step.read(3, U32).to(U64).min(size)

    def start(origin: Value) -> None:
        ends = target.at(target.address(), size), origin
        sizes = emitter.constant(U64, size), length()
        emitter.call_program("start_copy", emitter.mine("copies").address, *ends, *sizes)

    if emitter.checking:
        target.pointer(size)
    if count < 4:
        start(source.at(source.address(), size))
        return
    with emitter.only_if(length().ne(0)):
        start(source.at(source.address(), size, length()))
    with emitter.only_if(length().eq(0)):  # Its source may then be any address.
        start(emitter.context.address)


def _copy_bulk(step: Step) -> None:
    """`cuda::memcpy_async` uses this for aligned copies."""
    emitter = step.emitter
    target = Target(step, 0, take_space(step), writes=True)
    source = Target(step, 1, take_space(step), writes=False)
    signals = step.need("mbarrier::complete_tx::bytes", "bulk_group") != "bulk_group"
    atomics.skip_cache_policy(step, 3 + signals)
    with emitter.only_if(step.read(2, U32).ne(0)):
        length = step.read(2, U32).to(U64)
        ends = [end.at(end.address(), 16, length) for end in (target, source)]
        emitter.copy(ends[0], ends[1], length)
    if signals:
        atomics.change_mbarrier(step, 3, "shared", bytes_due=lambda: -step.read(2, U32))
