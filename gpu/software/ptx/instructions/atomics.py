"""Atomics, fences and mbarriers."""

from __future__ import annotations

from collections.abc import Callable

from gpu.software.ir import BOOL, U32, U64, Type, Value, join
from gpu.software.ptx.addressing import Target, take_space
from gpu.software.ptx.emitter import Emitter
from gpu.software.ptx.formats import SINGLE
from gpu.software.ptx.image import Wait
from gpu.software.ptx.instructions.floats import Floats, finish
from gpu.software.ptx.step import BITS, FLOATS, INTEGERS, Step, handles, type_named

_UPDATES: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "and": Value.__and__,
    "or": Value.__or__,
    "xor": Value.__xor__,
    "min": Value.min,
    "max": Value.max,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: old.where(old.eq(expected), new),
    "inc": lambda old, limit: (old + 1).where(old >= limit, 0),
    "dec": lambda old, limit: (old - 1).where(old.eq(0) | (old > limit), limit),
}
_FLOAT_UPDATES: dict[str, Callable[[Value, Value], Value]] = {
    "add": Value.__add__,
    "min": lambda a, b: a.intrinsic("minimumnum", b),
    "max": lambda a, b: a.intrinsic("maximumnum", b),
}
_NATIVE = {"add": "add", "exch": "xchg"}


def take_order(step: Step) -> str | None:
    step.take("cta", "cluster", "gpu", "sys")
    return step.take("relaxed", "acquire", "release", "acq_rel", "sc")


def skip_cache_policy(step: Step, position: int) -> bool:
    hinted = bool(step.take("L2::cache_hint"))
    if hinted:
        step.operand(position)
    return hinted


def order_accesses(emitter: Emitter, ordering: str) -> None:
    emitter.do(f"fence {ordering}")
    if emitter.checking:
        emitter.wait(Wait("converge", "order_block"))


@handles("membar", "fence")
def fence(step: Step) -> None:
    modifiers = step.instruction.modifiers
    step.ignore(modifiers if "proxy" in modifiers else ("gl", "mbarrier_init"))
    take_order(step)
    order_accesses(step.emitter, "acq_rel" if "cta" in modifiers else "seq_cst")


@handles("nanosleep")
def sleep(step: Step) -> None:
    """A sleep may last no time at all."""
    step.read(0, step.type("u32"))


def _update(target: Target, pointer: Value, type: Type, change: Callable[[Value], Value]) -> Value:
    """Returns the old value. A block runs on one core, so its own memory needs no lock."""
    emitter = target.emitter
    if target.space == "shared":
        old = pointer.load(type)
        pointer.store(change(old))
        return old
    retry, done = emitter.fresh("retry"), emitter.fresh("done")
    emitter.jump(retry)
    emitter.label(retry)
    old = emitter.let(type, f"load atomic {type}, {pointer} seq_cst, align {type.size}")
    outcome = emitter.let(type, f"cmpxchg {pointer}, {old}, {change(old)} seq_cst seq_cst")
    emitter.branch(emitter.let(BOOL, f"extractvalue {{{type}, i1}} {outcome.name}, 1"), done, retry)
    emitter.label(done)
    return old


@handles("atom", "red")
def atomic(step: Step) -> None:
    if step.take("async"):
        raise step.unsupported("clusters")
    emitter, first = step.emitter, int(step.opcode == "atom")
    name = step.need(*BITS, *INTEGERS, "b128", *FLOATS)
    type, lanes = type_named(name), int((step.take("v2", "v4", "v8") or "v1")[1])
    operation = step.need(*(_FLOAT_UPDATES if name in FLOATS else _UPDATES))
    positions = range(first + 1, first + 2 + (operation == "cas"))
    skip_cache_policy(step, positions.stop)
    target = Target(step, first, take_space(step), writes=True)
    if take_order(step) in ("release", "acq_rel"):
        order_accesses(emitter, "release")
    pointer = target.pointer(type.size * lanes, strong=True)
    if name in FLOATS:
        change, type = _float_update(step, name, operation, target.space), type.unsigned
    else:
        change = _UPDATES[operation]

    olds = []
    for lane in range(lanes):
        place = pointer + lane * type.size
        given = [step.value(step.group(at, lanes)[lane], type_named(name)) for at in positions]
        if operation in _NATIVE and name not in (*FLOATS, "b128") and target.space != "shared":
            instruction = f"atomicrmw {_NATIVE[operation]} {place}, {given[0]} seq_cst"
            olds.append(emitter.let(type, instruction))
        else:
            olds.append(_update(target, place, type, lambda old: change(old, *given)))  # noqa: B023
    for result, old in zip(step.group(0, lanes) if first else (), olds, strict=False):
        step.assign(result, old)


def _float_update(step: Step, name: str, operation: str, space: str) -> Callable[..., Value]:
    step.take("noftz")
    floats = Floats(step, name)
    floats.flushes = floats.format is SINGLE and space != "shared"

    def change(old: Value, operand: Value) -> Value:
        results = map(
            _FLOAT_UPDATES[operation], floats.unpack(old.view(operand.type)), floats.unpack(operand)
        )
        return join([finish(each, floats.format, "rn", None, floats.flushes) for each in results])

    return change


# An mbarrier is one word of shared memory: four fields of 20 bits or fewer, from the lowest.
_PENDING, _EXPECTED, _BYTES_DUE, _PHASE = 0, 20, 40, 63
_FIELD = (1 << 20) - 1
_BYTES_FIELD = (1 << 23) - 1

Amount = Callable[[], Value]


def change_mbarrier(
    step: Step,
    position: int,
    space: str,
    *,
    arrivals: Amount | None = None,
    bytes_due: Amount | None = None,
    drops: bool = False,
) -> Value:
    """Returns the word as it was. Amounts are read late, since check mode waits first."""
    order_accesses(step.emitter, "release")
    target = Target(step, position, space, writes=True)
    pointer = target.at(target.address(), 8)
    old = pointer.load(U64)
    arrived, more = (
        amount().to(U64) if amount else old.like(0) for amount in (arrivals, bytes_due)
    )
    expected = ((old >> _EXPECTED) - (arrived if drops else 0)) & _FIELD
    pending = ((old >> _PENDING) - arrived) & _FIELD
    due = ((old >> _BYTES_DUE) + more) & _BYTES_FIELD
    complete = (pending | due).eq(0)
    phase = (old >> _PHASE) ^ complete.to(U64)
    pending = pending.where(complete, expected)
    pointer.store(phase << _PHASE | due << _BYTES_DUE | expected << _EXPECTED | pending << _PENDING)
    return old


def arrive_after_copies(step: Step) -> None:
    step.need("arrive")
    step.need("b64")
    count = step.emitter.constant(U32, bool(step.take("noinc")))
    change_mbarrier(step, 0, take_space(step), arrivals=lambda: count)


@handles("mbarrier")
def mbarrier(step: Step) -> None:
    step.need("b64")
    take_order(step)
    space = take_space(step)
    action = step.need(
        *("init", "inval", "arrive", "arrive_drop", "expect_tx", "complete_tx"),
        *("test_wait", "try_wait", "pending_count"),
    )
    if action == "pending_count":
        step.write(((step.read(1, U64) >> _PENDING) & _FIELD).to(U32))
    elif action in ("init", "inval"):
        target = Target(step, 0, space, writes=True)
        count = (
            step.read(1, U32).to(U64) & _FIELD
            if action == "init"
            else step.emitter.constant(U64, 0)
        )
        target.at(target.address(), 8).store(count << _EXPECTED | count << _PENDING)
    elif action.endswith("_tx"):
        sign = 1 if action == "expect_tx" else -1
        change_mbarrier(step, 0, space, bytes_due=lambda: step.read(1, U32) * sign)
    elif action.endswith("_wait"):
        target = Target(step, 1, space, writes=False)
        phase = target.at(target.address(), 8).load(U64) >> _PHASE
        awaited = (
            step.read(2, U32).to(U64) & 1 if step.take("parity") else step.read(2, U64) >> _PHASE
        )
        step.operand(min(step.count - 1, 3))  # a time limit, which is only a hint
        step.write(phase.ne(awaited))
    else:
        _arrive(step, space, drops=action == "arrive_drop")


def _arrive(step: Step, space: str, *, drops: bool) -> None:
    step.take("noComplete")
    one = step.emitter.constant(U32, 1)
    announces = step.take("expect_tx")
    step.write(
        change_mbarrier(
            step,
            1,
            space,
            arrivals=lambda: step.read(2, U32) if step.count > 2 and not announces else one,
            bytes_due=(lambda: step.read(2, U32)) if announces else None,
            drops=drops,
        )
    )
