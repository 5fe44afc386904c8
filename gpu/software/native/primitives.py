"""What the Python subset cannot say: bit counts, addresses, and a warp's words as one vector."""

from __future__ import annotations

import mmap
import time

from gpu.software.ir import POINTER, S32, S64, U32, Value
from gpu.software.memory import SPARSE
from gpu.software.native.abi import EXITED, JUNK, READY, WARP, Block
from gpu.software.native.translate import Place, primitive

_WORDS = f"<{WARP} x i32>"
_FLAGS = f"<{WARP} x i1>"


def _vector(near: Value, instruction: str) -> str:
    return near.builder.let(POINTER, instruction).name


def _load(words: Value, warp: Value) -> str:
    return _vector(words, f"load {_WORDS}, {words + warp * 4}, align 4")


def _store(words: Value, warp: Value, vector: str) -> Value:
    words.builder.do(f"store {_WORDS} {vector}, {words + warp * 4}, align 4")
    return warp


def _splat(value: Value) -> str:
    first = _vector(value, f"insertelement {_WORDS} poison, {value.to(U32)}, i32 0")
    return _vector(
        value, f"shufflevector {_WORDS} {first}, {_WORDS} poison, {_WORDS} splat (i32 0)"
    )


@primitive
def lanes_equal(words: Value, warp: Value, value: Value) -> Value:
    """The mask of the lanes whose word is `value`. A warp is named by its first thread."""
    equal = _vector(words, f"icmp eq {_WORDS} {_load(words, warp)}, {_splat(value)}")
    return words.builder.let(U32, f"bitcast {_FLAGS} {equal} to i32").to(S64)


@primitive
def set_lanes(words: Value, warp: Value, value: Value) -> Value:
    return _store(words, warp, _splat(value))


@primitive
def make_ready(states: Value, warp: Value, lanes: Value) -> Value:
    flags = _vector(states, f"bitcast {lanes.to(U32)} to {_FLAGS}")
    ready = _vector(
        states, f"select {_FLAGS} {flags}, {_WORDS} splat (i32 {READY}), {_WORDS} splat (i32 0)"
    )
    return _store(states, warp, _vector(states, f"or {_WORDS} {_load(states, warp)}, {ready}"))


@primitive
def lowest_state(states: Value, warp: Value, floor: Value) -> Value:
    """The lowest state in the warp that is a failure, or `floor` or more."""
    words = _load(states, warp)
    passed = _vector(states, f"icmp ult {_WORDS} {words}, {_splat(floor)}")
    rest = _vector(
        states, f"select {_FLAGS} {passed}, {_WORDS} splat (i32 {EXITED}), {_WORDS} {words}"
    )
    reduce = f"@llvm.vector.reduce.smin.v{WARP}i32"
    states.builder.declarations[reduce] = f"declare i32 {reduce}({_WORDS})"
    return states.builder.let(S32, f"call i32 {reduce}({_WORDS} {rest})").to(S64)


@primitive
def permute(targets: Value, sources: Value, lanes: Value, warp: Value) -> Value:
    """Each lane's target becomes the source of the lane that it names.

    LLVM finds the CPU's own instruction only for half a warp, picked one element at a time.
    """
    half = WARP // 2
    vector = f"<{half} x i32>"
    low, high = (
        _vector(warp, f"load {vector}, {sources + (warp + at) * 4}, align 4") for at in (0, half)
    )
    for at in (0, half):
        wanted = _vector(warp, f"load {vector}, {lanes + (warp + at) * 4}, align 4")
        within = _vector(warp, f"and {vector} {wanted}, splat (i32 {half - 1})")
        picks = []
        for source in (low, high):
            picked = "poison"
            for lane in range(half):
                index = _vector(warp, f"extractelement {vector} {within}, i32 {lane}")
                word = _vector(warp, f"extractelement {vector} {source}, i32 {index}")
                picked = _vector(warp, f"insertelement {vector} {picked}, i32 {word}, i32 {lane}")
            picks.append(f"{vector} {picked}")
        is_low = _vector(warp, f"icmp eq {vector} {wanted}, {within}")
        result = _vector(warp, f"select <{half} x i1> {is_low}, {', '.join(picks)}")
        warp.builder.do(f"store {vector} {result}, {targets + (warp + at) * 4}, align 4")
    return warp


@primitive
def first_lane(lanes: Value) -> Value:
    return lanes.trailing_zeros()


@primitive
def address_of(array: Value) -> Value:
    return array.builder.let(S64, f"ptrtoint {array} to i64")


def _pointer(address: Value) -> Value:
    """An array as it is, and a number as an address."""
    is_array = address.type == POINTER
    return address if is_array else address.builder.let(POINTER, f"inttoptr {address} to ptr")


@primitive
def fill_with_junk(target: Value, size: Value) -> Value:
    size.builder.fill(_pointer(target), JUNK, size)
    return size


@primitive
def fill_with_zeros(target: Value, size: Value) -> Value:
    size.builder.fill(_pointer(target), 0, size)
    return size


@primitive
def copy_bytes(target: Value, source: Value, size: Value) -> Value:
    size.builder.copy(_pointer(target), _pointer(source), size)
    return size


@primitive
def prefetch(address: Value) -> Value:
    """Brings a line of data into the nearest cache. No address is wrong."""
    address.builder.declarations["prefetch"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
    address.builder.do(f"call void @llvm.prefetch.p0({_pointer(address)}, i32 0, i32 3, i32 1)")
    return address


@primitive
def map_pages(size: Value) -> Value:
    """The address of zeroed memory that costs nothing until it is touched, or -1."""
    builder = size.builder
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, SPARSE
    options = (builder.constant(S32, each) for each in (access, flags, -1))
    return builder.call(S64, "mmap", size.like(0), size, *options, size.like(0))


@primitive
def unmap_pages(address: Value, size: Value) -> Value:
    return size.builder.call(S32, "munmap", address, size)


@primitive
def send_word(descriptor: Value, word: Value) -> Value:
    """Writes the 8 bytes at that address to a file."""
    return word.builder.call(S64, "write", descriptor.to(S32), word, descriptor.like(8))


@primitive
def nanoseconds(block: Value) -> Value:
    return read_clock(Place(block, Block))


def read_clock(block: Place) -> Value:
    now = block.field("now")
    builder = now.address.builder
    builder.call(S32, "clock_gettime", builder.constant(S32, time.CLOCK_MONOTONIC), now.address)
    return now.item(0).load() * 10**9 + now.item(1).load()


@primitive
def fma(a: Value, b: Value, c: Value) -> Value:
    return a.intrinsic("fma", b, c)
