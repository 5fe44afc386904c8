"""Loads, stores and atomics, in each state space."""

import operator
from functools import partial

from tests.software.instructions import Case, table
from tests.software.operands import TYPES, exactly, lanewise

# The space of an instruction, and what puts an address of that space in `at`.
PLACES = {
    "global": (".global", ".reg .b64 at; mov.b64 at, cell;"),
    "shared": (".shared", ".reg .b32 at; mov.b32 at, tile;"),
    "local": (".local", ".local .align 8 .b8 own[8]; .reg .b64 at; mov.u64 at, own;"),
    "generic global": ("", ".reg .b64 at; cvta.global.u64 at, cell;"),
    "generic shared": ("", ".reg .b64 at; cvt.u64.u32 at, tile; cvta.shared.u64 at, at;"),
    "generic local": ("", ".local .align 8 .b8 own[8]; .reg .b64 at; cvta.local.u64 at, own;"),
}


def at(place, code, types, expect, name, **rest):
    space, setup = PLACES[place]
    return Case(
        f"{setup} {code.replace('.S', space)}", types, expect, name=f"{name} {place}", **rest
    )


def accesses(place):
    def load(t, offset, into):
        code = f"st.S.b64 [at], a; ld.S.{t} d, [at+{offset}];"
        return at(
            place, code, f"{into} <- b64", lambda a: TYPES[t].decode(a >> 8 * offset), f"ld.{t}"
        )

    yield load("s8", 3, "s32")
    yield load("u8", 7, "u16")
    yield load("s16", 2, "s64")
    yield load("u32", 4, "u64")
    yield at(
        place,
        "st.S.b64 [at], a; st.S.u8 [at+1], b; ld.S.b64 d, [at];",
        "b64 <- b64 u32",
        lambda a, b: a & ~0xFF00 | b % 256 << 8,
        "st.u8",
    )
    yield at(
        place,
        "st.S.v4.u16 [at], {a, b, c, e}; ld.S.v2.u32 {d, q}, [at];",
        "u32 u32 <- u16 u16 u16 u16",
        lambda a, b, c, e: [b << 16 | a, e << 16 | c],
        "vectors",
    )
    if place.startswith("generic"):
        for space in ("global", "shared", "local"):
            is_there = place.endswith(space)
            code = f"isspacep.{space} d, at;"
            yield at(place, code, "pred <- pred", lambda _, r=is_there: r, f"isspacep.{space}")


def qualified():
    """Qualifiers that order or cache an access do not change its value."""
    for store, between, load in [
        ("volatile.global", "membar.cta", "volatile.global"),
        ("relaxed.gpu.global", "membar.gl", "relaxed.sys.global"),
        ("release.cta.global", "fence.acq_rel.gpu", "acquire.gpu.global"),
        ("global.wt", "fence.sc.sys", "global.cv"),
        ("global.cs", "prefetch.global.L2 [cell]", "global.L1::evict_last.L2::128B"),
        ("weak.global.cg", "nanosleep.u32 1", "global.lu"),
    ]:
        code = f"st.{store}.u64 [cell], a; {between}; ld.{load}.u64 d, [cell];"
        yield Case(code, "u64 <- u64", int)


def float_sum(t, place, a, b):
    kind = TYPES[t]
    if t == "f32" and place.endswith("global"):  # Only there does an atomic flush subnormals.
        return kind.flush(kind.round(exactly(operator.add, (kind.flush(a), kind.flush(b)), "rn")))
    return kind.round(exactly(operator.add, (a, b), "rn"))


def atomics(place):
    updates = {
        **{f"add.{t}": operator.add for t in ("u32", "s32", "u64")},
        **{f"min.{t}": min for t in ("u32", "s32", "u64", "s64")},
        **{f"max.{t}": max for t in ("u32", "s32", "u64", "s64")},
        **{f"{name}.{t}": function for name, function in BITWISE.items() for t in ("b32", "b64")},
        "inc.u32": lambda a, b: 0 if a >= b else a + 1,
        "dec.u32": lambda a, b: b if a == 0 or a > b else a - 1,
        **{f"add.{t}": partial(float_sum, t, place) for t in ("f32", "f64")},
        **{f"add.noftz.{t}": partial(float_sum, t, place) for t in ("f16", "bf16")},
        **{f"add.noftz.{t}x2": lanewise(partial(float_sum, t, place)) for t in ("f16", "bf16")},
    }
    if place.startswith("generic"):
        updates = {opcode: updates[opcode] for opcode in ("add.u32", "max.s64", "add.f64")}
    for opcode, update in updates.items():
        yield atomic(place, f"atom.S.{opcode} d, [at], b;", lambda a, b, f=update: [a, f(a, b)])
        if opcode in ("add.u32", "min.s32", "add.f32", "or.b64"):
            code = f"red.relaxed.gpu.S.{opcode} [at], b; mov.b{opcode[-2:]} d, a;"
            yield atomic(place, code, lambda a, b, f=update: [None, f(a, b)])
    for t in ("b16", "b32", "b64"):
        code = f"atom.acq_rel.gpu.S.cas.{t} d, [at], b, c;"
        yield atomic(place, code, lambda a, b, c: [a, c if a == b else a])


BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "exch": lambda _, b: b}


def atomic(place, code, expect):
    """Memory holds `a` beforehand; the results are what was returned and what memory holds."""
    opcode = code.split()[0]
    t = opcode.rpartition(".")[2]
    bits = TYPES[t].bits
    code = f"st.S.b{bits} [at], a; {code} ld.S.b{bits} q, [at];"
    types = f"{t} {t} <- {t} {t} {t * ('cas' in opcode)}"
    return at(place, code, types, expect, opcode.replace(".S", ""))


def asynchronous_copies():
    for size, filled in ((8, 8), (8, 3), (4, 4), (4, 0)):
        yield Case(
            "st.global.b64 [cell], a; st.shared.b64 [tile], b;"
            f"cp.async.ca.shared.global [tile], [cell], {size}, {filled};"
            "cp.async.commit_group; cp.async.wait_group 0; ld.shared.b64 d, [tile];",
            "b64 <- b64 b64",
            lambda a, b, size=size, filled=filled: b >> 8 * size << 8 * size | a % 256**filled,
            name=f"cp.async {filled} of {size}",
        )


def mbarriers():
    """The barrier expects two arrivals, and gets the second only if `a`."""
    start = ".reg .b64 state; mbarrier.init.shared.b64 [tile], 2;"
    start += "mbarrier.arrive.shared.b64 state, [tile]; @a mbarrier.arrive.shared.b64 _, [tile];"
    for name, code, expect in [
        ("test_wait", "mbarrier.test_wait.shared.b64 d, [tile], state;", bool),
        ("parity", "mbarrier.test_wait.parity.shared.b64 d, [tile], 1;", operator.not_),
    ]:
        yield Case(start + code, "pred <- pred", expect, name=f"mbarrier {name}")


module, test_instruction = table(
    [
        *(case for place in PLACES for case in accesses(place)),
        *qualified(),
        *(case for place in PLACES if "local" not in place for case in atomics(place)),
        *asynchronous_copies(),
        *mbarriers(),
    ]
)
