"""Checks that requests can share a launch: no row's result may depend on the other rows.

`compute` checks its own steps, and a client's kernel is taken on trust. This is all the rest.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Set

from gpu.pipeline.arguments import written_by
from gpu.pipeline.expressions import Expression, names_in, product
from gpu.pipeline.model import (
    Argument,
    ComputeStep,
    CopyStep,
    FillStep,
    IfStep,
    KernelStep,
    ModelStep,
    Numbers,
    Parsed,
    Record,
    Reference,
    RepeatStep,
    Step,
    WhileStep,
    references,
    spell,
    walk,
)
from gpu.pipeline.modules import Modules
from gpu.pipeline.problems import Problems, child
from gpu.pipeline.schema import IDENTIFIER

_ASSIGNMENT = re.compile(
    rf"(?:^|[;\n])[ \t]*({IDENTIFIER})(?=[ \t]*(?:\[.*\])?[ \t]*[^\w\s=<>!]*=(?!=))"
)


def check_batching(parsed: Parsed, modules: Modules) -> None:
    """Raises Validation. `parsed` is not lowered yet."""
    if parsed.batch is None:
        return
    dim = parsed.batch.dim
    _refuse(
        dim, *_shapes(parsed, dim), *_memory(parsed, modules, dim), *_steps(parsed, modules, dim)
    )


def check_batched_shapes(parsed: Parsed) -> None:
    """The part of `check_batching` to do again when lowering has declared a model's outputs."""
    if parsed.batch:
        _refuse(parsed.batch.dim, *_shapes(parsed, parsed.batch.dim))


def _refuse(dim: str, *reasons: tuple[str, str]) -> None:
    problems = Problems()
    for pointer, reason in reasons:
        problems.add(pointer, f"requests cannot share a launch along '{dim}': {reason}")
    problems.raise_if_any()


def _shapes(parsed: Parsed, dim: str) -> Iterator[tuple[str, str]]:
    for section, names in ("inputs", parsed.inputs), ("outputs", parsed.outputs):
        for name in filter(parsed.tensors.__contains__, names):
            tensor = parsed.tensors[name]
            if _before(parsed, name, dim) is None and (
                section == "outputs" or _has(parsed, name, dim)
            ):
                reason = f"it must be exactly one whole axis of '{name}', which is {spell(*tensor)}"
                yield child("", section, name), reason


def _memory(parsed: Parsed, modules: Modules, dim: str) -> Iterator[tuple[str, str]]:
    if parsed.state:
        yield "/state", "the pipeline has state"
    for at, module in parsed.modules.items():
        for symbol, filler in module.symbols.items():
            if _has(parsed, filler, dim):
                pointer = child(child("/modules", at) if at else "", "symbols", symbol)
                yield pointer, f"'{filler}' has it, and fills a module variable"
    for step in walk(parsed.steps):
        if isinstance(step, KernelStep) and any(
            o.signature.writes for o in modules.overloads(step)
        ):
            yield step.pointer, f"'{step.kernel}' writes a module variable"


def _steps(parsed: Parsed, modules: Modules, dim: str) -> Iterator[tuple[str, str]]:
    batched = _batched(parsed, modules, dim)
    for step in walk(parsed.steps):
        if isinstance(step, RepeatStep) and dim in step.count.names:
            yield step.pointer, "the number of rounds depends on it"
        if isinstance(step, WhileStep | IfStep) and not batched.isdisjoint(_names(step)):
            yield step.pointer, f"the decision on '{step.flag}' depends on the rows of a request"
        if isinstance(step, CopyStep | FillStep):
            if dim in _names(step) or any(_cuts_rows(parsed, r, dim) for r in references(step)):
                yield step.pointer, "a slice or a value depends on it"
            elif isinstance(step, CopyStep) and _mixes_rows(parsed, step, dim):
                yield step.pointer, "the copy moves elements from one row to another"


def _batched(parsed: Parsed, modules: Modules, dim: str) -> set[str]:
    """The dim, and every tensor that may hold something which depends on it or on its rows."""
    flows = [flow for step in walk(parsed.steps) for flow in _flows(step, modules)]
    batched = {dim, *(name for name in parsed.tensors if _has(parsed, name, dim))}
    while True:
        known = len(batched)
        for sources, targets in flows:
            if not batched.isdisjoint(sources):
                batched |= targets
        if len(batched) == known:
            return batched


def _flows(step: Step, modules: Modules) -> Iterator[tuple[Set[str], Set[str]]]:
    """What it reads, and what it writes from that."""
    if isinstance(step, KernelStep):
        for overload in modules.overloads(step):
            yield _names(step), written_by(step, step.signature or overload.signature.parameters)
    elif isinstance(step, CopyStep | FillStep):
        yield _names(step), {step.target.tensor}
    elif isinstance(step, ModelStep):
        yield set(step.inputs.values()), set(step.outputs.values())
    elif isinstance(step, ComputeStep):
        _, *parts = _ASSIGNMENT.split(re.sub("#.*", "", step.text))
        for target, rest in zip(parts[::2], parts[1::2], strict=True):
            yield set(re.findall(IDENTIFIER, rest)), {target}


def _names(step: Step) -> set[str]:
    """The tensors that a step names, and the names in its own numbers."""
    numbers: list[object] = [
        bound for each in references(step) for bound in (each.start, each.stop)
    ]
    if isinstance(step, KernelStep):
        numbers += [*_unpacked(step.args), *step.grid, *step.block, step.shared]
    elif isinstance(step, FillStep | WhileStep):
        numbers.append(step.value if isinstance(step, FillStep) else step.limit)
    tensors = {each.tensor for each in references(step)}
    return tensors.union(*(getattr(number, "names", ()) for number in numbers))


def _unpacked(arguments: Iterable[Argument]) -> Iterator[Argument]:
    for argument in arguments:
        if isinstance(argument, Record):
            yield from _unpacked(argument.members)
        elif isinstance(argument, Numbers):
            yield from argument.values
        else:
            yield argument


def _has(parsed: Parsed, name: str, dim: str) -> bool:
    return name in parsed.tensors and dim in names_in(parsed.tensors[name].shape)


def _before(parsed: Parsed, name: str, dim: str) -> tuple[Expression, ...] | None:
    """A tensor's axes before the dim. None unless that is exactly one whole axis."""
    shape = parsed.tensors[name].shape
    axes = [axis for axis, size in enumerate(shape) if dim in size.names]
    return shape[: axes[0]] if len(axes) == 1 and shape[axes[0]].name == dim else None


def _cuts_rows(parsed: Parsed, reference: Reference, dim: str) -> bool:
    tensor = parsed.tensors.get(reference.tensor)
    return not reference.whole and tensor is not None and dim in tensor.shape[0].names


def _mixes_rows(parsed: Parsed, step: CopyStep, dim: str) -> bool:
    """A row's elements keep their row only if as many follow the dim on both sides."""
    after = set()
    for name in step.source.tensor, step.target.tensor:
        if _has(parsed, name, dim):
            if (before := _before(parsed, name, dim)) is None:
                return True
            after.add(product(parsed.tensors[name].shape[len(before) + 1 :]))
    return len(after) > 1
