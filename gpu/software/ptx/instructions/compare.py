"""Comparison and selection."""

from __future__ import annotations

from gpu.software.ir import BOOL, F32, Type, Value, join
from gpu.software.ptx.formats import encode, format_named
from gpu.software.ptx.instructions.bits import LOGIC
from gpu.software.ptx.instructions.floats import Floats
from gpu.software.ptx.instructions.integers import COMPARISONS
from gpu.software.ptx.step import BITS, FLOATS, INTEGERS, Step, handles, type_named

_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_REAL = {
    **{name: "o" + name for name in COMPARISONS},
    **{name + "u": "u" + name for name in COMPARISONS},
    "num": "ord",
    "nan": "uno",
}
_SELECTABLE = (*BITS, *INTEGERS, "f32", "f64")


def _compare(step: Step) -> list[Value]:
    """One answer for each lane of the operands."""
    name = step.need(*BITS, *INTEGERS, *FLOATS)
    if name in FLOATS:
        floats, predicate = Floats(step, name), _REAL[step.need(*_REAL)]
        pairs = zip(floats.read(1), floats.read(2), strict=True)
        return [step.emitter.let(BOOL, f"fcmp {predicate} {a}, {b.name}") for a, b in pairs]
    relation = step.need(*COMPARISONS, *_UNSIGNED)
    type = type_named(name).unsigned if relation in _UNSIGNED else type_named(name)
    return [COMPARISONS[_UNSIGNED.get(relation, relation)](*step.sources(type, type))]


def _combine(step: Step, answers: list[Value]) -> list[Value]:
    if logic := step.take(*LOGIC):
        return [LOGIC[logic](answer, step.read(3, BOOL)) for answer in answers]
    return answers


@handles("setp")
def set_predicate(step: Step) -> None:
    answers = _compare(step)
    step.write_pair(*_combine(step, answers if answers[1:] else [answers[0], ~answers[0]]))


@handles("set")
def set_number(step: Step) -> None:
    name = step.need(*INTEGERS, *FLOATS)
    answers = _combine(step, _compare(step))
    if name in FLOATS:
        lanes = [encode(answer.to(F32), format_named(name)[0]) for answer in answers]
    else:
        lanes = [-answer.to(Type("u", type_named(name).bits // len(answers))) for answer in answers]
    step.write(join(lanes))


@handles("selp")
def select(step: Step) -> None:
    type = step.type(*_SELECTABLE)
    a, b, condition = step.sources(type, type, BOOL)
    step.write(b.where(condition, a))


@handles("slct")
def select_by_sign(step: Step) -> None:
    type, name = step.type(*_SELECTABLE), step.need("s32", "f32")
    a, b = step.sources(type, type)
    c = Floats(step, name).read(3)[0] if name == "f32" else step.read(3, type_named(name))
    step.write(b.where(c >= 0, a))
