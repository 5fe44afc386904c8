"""Barriers and warp operations: a thread gives its operands, waits, and takes its results."""

from __future__ import annotations

import zlib

from gpu.driver.status import Status
from gpu.software.ir import BOOL, S32, U32, U64, Value
from gpu.software.native import abi, barriers, warps
from gpu.software.ptx.emitter import INDEPENDENT, Emitter
from gpu.software.ptx.image import Wait
from gpu.software.ptx.step import Step, handles

_REDUCTIONS = {
    "add": (warps.ADD, warps.ADD),
    "min": (warps.MIN, warps.SIGNED_MIN),
    "max": (warps.MAX, warps.SIGNED_MAX),
    "and": (warps.AND, warps.AND),
    "or": (warps.OR, warps.OR),
    "xor": (warps.XOR, warps.XOR),
}


def _show_ticket(emitter: Emitter, ticket: Value) -> None:
    emitter.mine("ticket").address.store(ticket, INDEPENDENT)


def meet(
    step: Step, mask: Value | None, act: str | None, variant: int = 0, table: tuple[int, ...] = ()
) -> None:
    """Waits until the lanes of the mask are at an instruction of this kind.

    With no mask, the whole warp must come to this very instruction.
    """
    emitter = step.emitter
    kind = str(step.instruction) if mask else emitter.fresh("aligned")
    if mask:
        check = step.check(Status.ILLEGAL_INSTRUCTION, f"ran {kind} with a mask that leaves it out")
        emitter.require(((mask >> emitter.lane) & 1).ne(0), check)
    _show_ticket(emitter, mask or emitter.constant(U32, abi.ALL_LANES))
    operation = (1 << 32 | zlib.crc32(kind.encode())) << 8 | variant
    release = "meet_to_shuffle" if act == "shuffle" and not emitter.checking else "meet"
    emitter.wait(Wait(release, act or "do_nothing", operation, table=table))


@handles("bar", "barrier")
def barrier(step: Step) -> None:
    if step.take("cluster"):
        raise step.unsupported("clusters")
    if step.take("warp"):
        step.need("sync")
        meet(step, step.read(0, U32), None)
        return
    emitter = step.emitter
    step.ignore(("cta", "aligned"))
    action = step.need("sync", "arrive", "red")
    reduces = action == "red"
    counted = step.count - 2 * reduces > 1 or action == "arrive"
    number = step.read(reduces, U32)
    count = step.read(reduces + 1, U32) if counted else number.like(0)
    valid = (number < 16) & (count <= abi.MAX_THREADS) & (count % abi.WARP).eq(0)
    rule = "named a barrier above 15, or a thread count that is not a number of warps"
    emitter.require(valid, step.check(Status.ILLEGAL_INSTRUCTION, rule))
    _show_ticket(
        emitter, count << abi.COUNT_SHIFT | number | abi.ARRIVES_ONLY * (action == "arrive")
    )
    if reduces:
        emitter.give(0, step.read(2 + counted, BOOL))
    plain = not (counted or reduces) and isinstance(step.operand(0), int)
    emitter.wait(Wait("sync_threads" if plain else "barrier", None, barriers.BARRIER))
    if reduces:
        votes, voters = emitter.taken(0), emitter.taken(1)
        results = {"popc": votes, "and": votes.eq(voters), "or": votes.ne(0)}
        step.need("u32", "pred")
        step.write(results[step.need(*results)])


@handles("shfl")
def shuffle(step: Step) -> None:
    emitter = step.emitter
    step.need("sync")
    type, mode = step.type("b32"), step.need("up", "down", "bfly", "idx")

    def source() -> tuple[Value, Value]:
        lane, b, c = emitter.lane.view(S32), step.read(2, S32) & 31, step.read(3, S32)
        segment = (c >> 8) & 31
        first = lane & segment
        limit = first | c & 31 & ~segment
        other = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": first | b & ~segment}[
            mode
        ]
        inside = other >= limit if mode == "up" else other <= limit
        return lane.where(inside, other), inside

    emitter.give(0, step.read(1, type))
    emitter.give(1, source()[0])
    meet(step, step.read(4, U32), "shuffle")
    result = emitter.taken(0)
    step.write_pair(result, source()[1] if len(step.group(0, 1, 2)) > 1 else result)


@handles("vote")
def vote(step: Step) -> None:
    step.need("sync")
    step.need("pred", "b32")
    step.emitter.give(0, step.read(1, BOOL))
    meet(step, step.read(2, U32), "ballot")
    ayes, voters = step.emitter.taken(0), step.emitter.taken(1)
    everyone, anyone = ayes.eq(voters), ayes.ne(0)
    results = {"ballot": ayes, "all": everyone, "any": anyone, "uni": everyone | ~anyone}
    step.write(results[step.need(*results)])


@handles("match")
def match(step: Step) -> None:
    step.need("sync")
    for word, half in enumerate(step.read(1, step.type("b32", "b64")).to(U64).split(U32)):
        step.emitter.give(word, half)
    meet(step, step.read(2, U32), "match")
    alike, present = step.emitter.taken(0), step.emitter.taken(1)
    if step.need("any", "all") == "any":
        step.write(alike)
    else:
        step.write_pair(present.where(alike.ne(present), 0), alike.eq(present))


@handles("redux")
def reduce(step: Step) -> None:
    step.need("sync")
    type, variants = step.type("u32", "s32", "b32"), _REDUCTIONS[step.need(*_REDUCTIONS)]
    step.emitter.give(0, step.read(1, type))
    meet(step, step.read(2, U32), "reduce", variants[type.kind == "s"])
    step.write(step.emitter.taken(0))


@handles("elect")
def elect(step: Step) -> None:
    step.need("sync")
    meet(step, step.read(1, U32), "count_in")
    leader = step.emitter.taken(0).trailing_zeros()
    step.write_pair(leader, leader.eq(step.emitter.lane))


@handles("activemask")
def active_mask(step: Step) -> None:
    step.need("b32")
    step.emitter.wait(Wait("converge", "count_in"))
    step.write(step.emitter.taken(0))
