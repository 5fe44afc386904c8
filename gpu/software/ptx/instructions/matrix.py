"""Tensor-core instructions: `mma`, `wmma`, and the loads and stores of their fragments."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar

from gpu.driver.status import Status
from gpu.software.ir import F64, S64, U16, U32, U64, Type, Value, join
from gpu.software.native.abi import MATRIX_ROWS, ROW, WARP
from gpu.software.ptx.addressing import Target, take_space
from gpu.software.ptx.emitter import INDEPENDENT, Emitter
from gpu.software.ptx.formats import FORMATS, Format, decode, encode
from gpu.software.ptx.instructions.integers import saturating
from gpu.software.ptx.instructions.sync import meet
from gpu.software.ptx.step import Step, handles, type_named

Lane = TypeVar("Lane", int, Value)

_ROW_SIZE = ROW * F64.size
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
    repeats: int
    """`wmma` has room for a half-precision factor several times over."""

    @property
    def count(self) -> int:
        """How many elements a lane holds."""
        return self.rows * self.columns // WARP

    @property
    def name(self) -> str:
        return f"{self.element}.{self.rows}x{self.columns}.{self.run}"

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
        tile, within = divmod(index, self.run)
        across, down = divmod(tile, self.rows // 8)
        return (lane >> 2) + 8 * down, (lane & 3) * self.run + (4 * self.run * across + within)

    def read(self, step: Step, position: int) -> list[Value]:
        """Its registers, without the repeats."""
        registers = step.group(position, self.registers * self.repeats)
        return [step.value(each, self.register) for each in registers[: self.registers]]

    def write(self, step: Step, name: str, word: Callable[..., Value], *arguments: Value) -> None:
        """`word` makes a register's value from its number and the arguments."""
        words = [
            _outlined(f"{name}.{self.name}.{number}", partial(word, number), *arguments)
            .to(self.register.unsigned)
            .view(self.register)
            for number in range(self.registers)
        ]
        targets = step.group(0, self.registers * self.repeats)
        for target, value in zip(targets, words * self.repeats, strict=True):
            step.assign(target, value)

    def indexes(self, register: int) -> range:
        packed = self.count // self.registers
        return range(register * packed, (register + 1) * packed)

    def elements(self, words: Sequence[Value]) -> list[Value]:
        return [element for word in words for element in word.split(self.type)]


def _outlined(name: str, body: Callable[..., Value | None], *arguments: Value) -> Value:
    """Calls `body`, written once for each name: a kernel may unroll thousands of these steps."""
    builder = arguments[0].builder
    if name not in builder.declarations:
        lines: list[str] = []
        formals = [Value(builder, each.type, builder.fresh("%formal")) for each in arguments]
        with builder.into(lines):
            result = body(*formals)
            word = result.bits.to(U64) if result else builder.constant(U64, 0)
        head = f"define internal i64 @{name}({', '.join(map(str, formals))}) noinline nounwind {{"
        builder.declarations[name] = "\n".join((head, *lines, f"ret {word}", "}"))
    return builder.call(U64, name, *arguments)


def _fragment(step: Step, role: str, shape: str, element: str) -> Fragment:
    m, n, k = map(int, re.findall(r"\d+", shape))
    rows, columns = {"a": (m, k), "b": (n, k)}.get(role, (m, n))
    run = max(32 // type_named(element).bits, 1) if role in "ab" else 2
    if columns % (4 * run):
        raise step.unsupported()
    padded = step.opcode == "wmma" and role in "ab" and element == "f16"
    return Fragment(rows, columns, element, run, 16 * WARP // (rows * columns) if padded else 1)


def _take_shape(step: Step, shapes: Sequence[str]) -> str:
    step.need("sync")
    step.take("aligned")
    return step.need(*shapes)


@handles("mma")
def mma(step: Step) -> None:
    shape = _take_shape(step, _MMA_SHAPES)
    along_k = step.need("row", "col") == "row", step.need("row", "col") == "col"
    d, a, b, c = (step.need(*_ELEMENTS) for _ in "dabc")
    if (shape, a, b, c) == ("m8n8k4", "f16", "f16", d) and d in ("f16", "f32"):
        _multiply_in_quad_pairs(step, along_k, FORMATS[d])
    elif all(along_k):
        _multiply(step, shape, d, a, b, c)
    else:
        raise step.unsupported()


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
    saturates = d.element not in FORMATS and step.take("satfinite")
    given = a.count + b.count + c.count
    if given > MATRIX_ROWS or (d.element in FORMATS) != (c.element in FORMATS):
        raise step.unsupported()

    def give(fragment: Fragment, first_row: Value, *words: Value) -> None:
        for row, element in enumerate(fragment.elements(words)):
            format = FORMATS.get(fragment.element)
            number = decode(element, format) if format else element
            (first_row + row * _ROW_SIZE).store(number.to(F64))

    def take(register: int, first_row: Value) -> Value:
        sums = [(first_row + row * _ROW_SIZE).load(F64) for row in d.indexes(register)]
        if d.element in FORMATS:
            return join([encode(each, FORMATS[d.element]) for each in sums])
        return join([(saturating if saturates else Value.to)(x.to(S64), d.type) for x in sums])

    for position, fragment, row in ((1, a, 0), (2, b, a.count), (3, c, a.count + b.count)):
        first_row, words = emitter.mine("matrix", row).address, fragment.read(step, position)
        _outlined(f"give.{fragment.name}", partial(give, fragment), first_row, *words)
    meet(step, None, "multiply", table=_layout(a, b, c))
    first_row = emitter.mine("matrix", a.count + b.count).address
    d.write(step, f"take.{saturates}", take, first_row)


@cache
def _layout(a: Fragment, b: Fragment, c: Fragment) -> tuple[int, ...]:
    """The table that `native.warps.multiply` describes."""
    places: list[int] = []
    start = 0
    for fragment, transposed in ((a, False), (b, True), (c, False)):
        for index, lane in itertools.product(range(fragment.count), range(WARP)):
            row, column = fragment.position(lane, index)
            place = column * fragment.rows + row if transposed else row * fragment.columns + column
            places.append(start + place)
        start += fragment.rows * fragment.columns
    return c.rows, c.columns, a.columns, a.count + b.count + c.count, c.count, *places


def _move_fragment(step: Step, shape: str, *, stores: bool) -> None:
    emitter, role = step.emitter, step.need("a", "b", "c", "d")
    fragment = _fragment(step, role, shape, step.need(*_ELEMENTS))
    by_rows = (step.need("row", "col") == "row") != (role == "b")
    target = Target(step, 0 if stores else 1, take_space(step), writes=stores)
    meet(step, None, None)
    width = fragment.columns if by_rows else fragment.rows
    stride = step.read(2, U32).to(U64) if step.count > 2 else emitter.constant(U64, width)
    start, size = target.address(), fragment.type.size
    if size > 1:
        rule = f"gave {step.instruction} an address or a stride that is no multiple of 16 bytes"
        emitter.require(
            ((start | stride * size) & 15).eq(0), step.check(Status.MISALIGNED_ADDRESS, rule)
        )
    lines = fragment.rows * fragment.columns // width
    length = (stride * (lines - 1) + width) * size
    target.at(start + length - size, size)  # so that an overrun names an element that is outside
    matrix = target.at(start, size, length)

    def pointer(index: int, matrix: Value, stride: Value, lane: Value) -> Value:
        row, column = fragment.position(lane.to(U64), index)
        return matrix + (row * stride + column if by_rows else column * stride + row) * size

    def load(register: int, *place: Value) -> Value:
        return join([pointer(i, *place).load(fragment.type) for i in fragment.indexes(register)])

    def store(matrix: Value, stride: Value, lane: Value, *words: Value) -> None:
        for index, element in enumerate(fragment.elements(words)):
            pointer(index, matrix, stride, lane).store(element)

    place = matrix, stride, emitter.lane
    if stores:
        _outlined(f"store.{by_rows}.{fragment.name}", store, *place, *fragment.read(step, 1))
    else:
        fragment.write(step, f"load.{by_rows}", load, *place)
    meet(step, None, None)


def _published(emitter: Emitter, word: Value, lane: Value) -> Value:
    """What another lane of this warp gave."""
    thread = emitter.thread & -WARP | lane.to(U64)
    return emitter.context.field("taken").item(word.to(U64)).item(thread).load(INDEPENDENT)


def _multiply_in_quad_pairs(step: Step, along_k: tuple[bool, bool], format: Format) -> None:
    """Volta's shape: each 4 lanes and the 4 that are 16 above have a product of their own."""
    emitter = step.emitter
    for word, register in enumerate((*step.group(1, 2), *step.group(2, 2))):
        emitter.give(word, step.value(register, U32))
    meet(step, None, "publish")
    lane = emitter.lane

    def factor(which: int, line: Value, k: Value) -> Value:
        holder, index = (line, k) if along_k[which] else (line & 4 | k, line & 3)
        word = _published(
            emitter, (index >> 1) + 2 * which, lane & 12 | holder & 3 | (holder & 4) << 2
        )
        return decode((word >> (index & 1) * 16).to(U16), FORMATS["f16"])

    words = format.storage.bits // 4
    sums = [x for each in step.group(3, words) for x in step.value(each, U32).split(format.storage)]
    for i, stored in enumerate(sums):
        if format.name == "f16":
            row, column = lane & 3, lane.like(i)
        else:
            row, column = lane & 1 | i & 2, lane & 2 | i & 5
        total = decode(stored, format)
        for k in map(lane.like, range(4)):
            total += factor(0, row | (lane >> 2) & 4, k) * factor(1, column, k)
        sums[i] = encode(total, format)
    packed = len(sums) // words
    for index, target in enumerate(step.group(0, words)):
        step.assign(target, join(sums[index * packed : (index + 1) * packed]))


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
