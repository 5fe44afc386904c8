"""Tensor-core instructions: `mma`, `wmma`, and the loads and stores of their fragments."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gpu.driver.status import Status
from gpu.software.ir import F64, S64, U16, U32, U64, Type, Value, join
from gpu.software.native.abi import MATRIX_ROWS, WARP
from gpu.software.ptx.addressing import Target, take_space
from gpu.software.ptx.emitter import INDEPENDENT, Emitter
from gpu.software.ptx.formats import FORMATS, decode, encode
from gpu.software.ptx.instructions.integers import saturating
from gpu.software.ptx.instructions.sync import meet
from gpu.software.ptx.step import Step, handles, type_named

Lane = TypeVar("Lane", int, Value)

_ELEMENTS = ("f16", "bf16", "tf32", "f32", "f64", "s8", "u8", "s32")
_MMA_SHAPES = ("m8n8k4", "m8n8k16", "m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32")
_WMMA_SHAPES = ("m16n16k16", "m8n32k16", "m32n8k16", "m16n16k8", "m8n8k4")


@dataclass(frozen=True)
class Fragment:
    """A matrix spread over a warp, in tiles of 8 rows, where 4 lanes share each row.

    B is held transposed, so that for both factors a lane's neighbouring elements lie along K.
    """

    rows: int
    columns: int
    element: str
    run: int
    """How many neighbouring elements of a row one lane holds."""
    count: int
    """How many elements a lane holds. `wmma` repeats those of a half-precision factor."""

    @property
    def type(self) -> Type:
        return type_named(self.element)

    @property
    def register(self) -> Type:
        return self.type if self.type.bits >= 32 else U32

    @property
    def registers(self) -> int:
        return self.count * self.type.bits // self.register.bits

    def position(self, lane: Lane, index: int) -> tuple[Lane, Lane]:
        tile, within = divmod(index % (self.rows * self.columns // WARP), self.run)
        across, down = divmod(tile, self.rows // 8)
        return (lane >> 2) + 8 * down, (lane & 3) * self.run + (4 * self.run * across + within)

    def read(self, step: Step, position: int) -> list[Value]:
        words = [step.value(each, self.register) for each in step.group(position, self.registers)]
        return [element for word in words for element in word.split(self.type)]

    def write(self, step: Step, elements: list[Value]) -> None:
        packed = len(elements) // self.registers
        for index, target in enumerate(step.group(0, self.registers)):
            step.assign(target, join(elements[index * packed : (index + 1) * packed]))


def _fragment(step: Step, role: str, shape: str, element: str) -> Fragment:
    m, n, k = map(int, re.findall(r"\d+", shape))
    rows, columns = {"a": (m, k), "b": (n, k)}.get(role, (m, n))
    run = max(32 // type_named(element).bits, 1) if role in "ab" else 2
    if columns % (4 * run):
        raise step.unsupported()
    repeats = step.opcode == "wmma" and role in "ab" and element == "f16"
    return Fragment(rows, columns, element, run, 16 if repeats else rows * columns // WARP)


def _take_shape(step: Step, shapes: Sequence[str]) -> str:
    step.need("sync")
    step.take("aligned")
    return step.need(*shapes)


@handles("mma")
def mma(step: Step) -> None:
    shape = _take_shape(step, _MMA_SHAPES)
    step.need("row")
    step.need("col")
    _multiply(step, shape, *(step.need(*_ELEMENTS) for _ in "dabc"))


@handles("wmma")
def wmma(step: Step) -> None:
    action, shape = step.need("load", "store", "mma"), _take_shape(step, _WMMA_SHAPES)
    if action != "mma":
        _move_fragment(step, shape, stores=action == "store")
        return
    step.ignore(("row", "col"))  # loading has already undone the layout
    d, a = step.need(*_ELEMENTS), step.need(*_ELEMENTS)
    if b := step.take(*_ELEMENTS):
        _multiply(step, shape, d, a, b, step.need(*_ELEMENTS))
    else:
        _multiply(step, shape, d, "f16", "f16", a)


def _multiply(step: Step, shape: str, *elements: str) -> None:
    emitter = step.emitter
    d, a, b, c = (
        _fragment(step, role, shape, each) for role, each in zip("dabc", elements, strict=True)
    )
    step.take("rn")
    numbers: list[Value] = []
    places: list[int] = []
    start = 0
    for position, fragment in enumerate((a, b, c), 1):
        for index, element in enumerate(fragment.read(step, position)):
            is_float = fragment.element in FORMATS
            numbers.append(
                (decode(element, FORMATS[fragment.element]) if is_float else element).to(F64)
            )
            for lane in range(WARP):
                row, column = fragment.position(lane, index)
                place = column * b.rows + row if position == 2 else row * fragment.columns + column
                places.append(start + place)
        start += fragment.rows * fragment.columns
    if len(numbers) > MATRIX_ROWS:
        raise step.unsupported()
    for row, number in enumerate(numbers):
        emitter.mine("matrix", row).address.store(number, INDEPENDENT)
    meet(
        step, None, "multiply", table=(c.rows, c.columns, a.columns, len(numbers), c.count, *places)
    )
    sums = [
        emitter.mine("matrix", row).load(INDEPENDENT) for row in range(len(numbers))[-c.count :]
    ]
    if d.element in FORMATS:
        d.write(step, [encode(each, FORMATS[d.element]) for each in sums])
    else:
        narrow = saturating if step.take("satfinite") else Value.to
        d.write(step, [narrow(each.to(S64), d.type) for each in sums])


def _move_fragment(step: Step, shape: str, *, stores: bool) -> None:
    emitter, role = step.emitter, step.need("a", "b", "c", "d")
    fragment = _fragment(step, role, shape, step.need(*_ELEMENTS))
    by_rows = (step.need("row", "col") == "row") != (role == "b")
    target = Target(step, 0 if stores else 1, take_space(step), writes=stores)
    meet(step, None, None)
    dense = emitter.constant(U64, fragment.columns if by_rows else fragment.rows)
    stride = step.read(2, U32).to(U64) if step.count > 2 else dense
    start, size = target.address(), fragment.type.size
    if size > 1:
        rule = f"gave {step.instruction} an address or a stride that is no multiple of 16 bytes"
        emitter.require(
            ((start | stride * size) & 15).eq(0), step.check(Status.MISALIGNED_ADDRESS, rule)
        )
    pointers: list[Value] = []
    for index in range(fragment.rows * fragment.columns // WARP):
        row, column = fragment.position(emitter.lane.to(U64), index)
        offset = row * stride + column if by_rows else column * stride + row
        pointers.append(target.at(start + offset * size, size))
    if stores:
        for pointer, element in zip(pointers, fragment.read(step, 1), strict=False):
            pointer.store(element, INDEPENDENT)
    else:
        elements = [pointer.load(fragment.type, INDEPENDENT) for pointer in pointers]
        fragment.write(step, (elements * fragment.count)[: fragment.count])
    meet(step, None, None)


def _published(emitter: Emitter, word: Value, lane: Value) -> Value:
    """What another lane of this warp gave."""
    thread = emitter.thread & -WARP | lane.to(U64)
    return emitter.context.field("taken").item(word.to(U64)).item(thread).load(INDEPENDENT)


def _pair(
    fetch: Callable[[Value, Value], Value], row: Value, pair: Value, transposed: bool
) -> Value:
    """Two neighbouring elements of an 8 by 8 matrix, of which `fetch` gives such pairs."""
    if not transposed:
        return fetch(row, pair)
    return join([(fetch(pair * 2 + i, row >> 1) >> (row & 1) * 16).to(U16) for i in range(2)])


@handles("ldmatrix")
def load_matrices(step: Step) -> None:
    emitter = step.emitter
    count, transposed = _take_matrices(step)
    target = Target(step, 1, take_space(step), writes=False)
    meet(step, None, None)
    with emitter.only_if(emitter.lane < 8 * count):
        pointer = target.pointer(16)
        for word in range(4):
            emitter.give(word, (pointer + 4 * word).load(U32, INDEPENDENT))
    meet(step, None, "publish")
    for matrix, register in enumerate(step.group(0, count)):

        def fetch(row: Value, pair: Value, first: int = 8 * matrix) -> Value:
            return _published(emitter, pair, row + first)

        step.assign(register, _pair(fetch, emitter.lane >> 2, emitter.lane & 3, transposed))


@handles("stmatrix")
def store_matrices(step: Step) -> None:
    emitter = step.emitter
    count, transposed = _take_matrices(step)
    target = Target(step, 0, take_space(step), writes=True)
    for word, register in enumerate(step.group(1, count)):
        emitter.give(word, step.value(register, U32))
    meet(step, None, "publish")
    with emitter.only_if(emitter.lane < 8 * count):
        pointer, lane = target.pointer(16), emitter.lane
        for word in range(4):
            pair = _pair(
                lambda row, pair: _published(emitter, lane >> 3, row * 4 + pair),
                lane & 7,
                lane.like(word),
                transposed,
            )
            (pointer + 4 * word).store(pair, INDEPENDENT)
    meet(step, None, None)


@handles("movmatrix")
def transpose(step: Step) -> None:
    emitter = step.emitter
    _take_shape(step, ("m8n8",))
    step.need("trans")
    step.need("b16")
    emitter.give(0, step.read(1, U32))
    meet(step, None, "publish")
    lane = emitter.lane
    step.write(
        _pair(
            lambda row, pair: _published(emitter, lane.like(0), row * 4 + pair),
            lane >> 2,
            lane & 3,
            True,
        )
    )


def _take_matrices(step: Step) -> tuple[int, bool]:
    _take_shape(step, ("m8n8",))
    step.need("b16")
    return int(step.need("x1", "x2", "x4")[1]), bool(step.take("trans"))
