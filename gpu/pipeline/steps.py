"""Reads the tree of steps."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from gpu.compiler.binary import Dim3, Parameter
from gpu.compiler.options import check_cpp_name
from gpu.compiler.signatures import parse_signature
from gpu.errors import Code, Failure
from gpu.pipeline import schema
from gpu.pipeline.argument_reader import ArgumentReader
from gpu.pipeline.code import takes_any_name
from gpu.pipeline.declarations import Declarations
from gpu.pipeline.expressions import ONE, ZERO, Expression, integer
from gpu.pipeline.imports import ModelReader, ReadModel
from gpu.pipeline.model import (
    OWN_CODE,
    Argument,
    ComputeStep,
    CopyStep,
    FillStep,
    IfStep,
    KernelStep,
    Module,
    Reference,
    RepeatStep,
    Scalar,
    Shape,
    Step,
    WhileStep,
    references_in,
)
from gpu.pipeline.problems import did_you_mean
from gpu.pipeline.reading import Item, split_subscript
from gpu.pipeline.sizes import too_many_nodes
from gpu.pipeline.stored import Fields
from gpu.pipeline.types import brief

_DEFAULT_ROUNDS = integer(1_000_000)
_MAX_LABEL = 200
_ASSIGNED = re.compile(rf"(?:^|[;\n])[ \t]*({schema.IDENTIFIER})[ \t]*=(?!=)")


class StepReader:
    def __init__(
        self,
        declared: Declarations,
        modules: Mapping[str, Module],
        *,
        read_model: ReadModel,
        max_steps: int,
        max_depth: int,
    ) -> None:
        self.has_model = False
        self._declared = declared
        self._max_steps = max_steps
        self._max_depth = max_depth
        self._modules = modules
        self._any_name = any(takes_any_name(module.units) for module in modules.values())
        self._depth = self._count = 0
        self._scope = declared.scope
        self._arguments = ArgumentReader(declared)
        self._assigned = self._arguments.assigned
        self._models = ModelReader(declared, self._assigned, read_model)

    def steps(self, item: Item | None) -> tuple[Step, ...]:
        if item is None:
            return ()
        self._count += len(item.value) if isinstance(item.value, list) else 0
        if self._count > self._max_steps:
            raise too_many_nodes(self._max_steps)
        return tuple(step for each in item.elements() if (step := self._step(each)))

    def _step(self, item: Item) -> Step | None:
        if (kind := _kind_of(item)) is None:
            return None
        needs = schema.STEP_NEEDS.get(kind, ())
        fields = item.fields(schema.STEPS[kind], *needs)
        if any(key not in fields for key in needs):
            return None
        pointer, label, head = item.pointer, _label(item, fields), fields[kind]
        match kind:
            case "kernel":
                return self._kernel(item, fields, label)
            case "compute":
                text = head.text()
                self._assigned.update(_ASSIGNED.findall(text))
                return ComputeStep(pointer=pointer, label=label, text=text)
            case "onnx":
                self.has_model = True
                return self._models.step(item, fields, label)
            case "copy":
                source, target = (
                    self._arguments.reference(head),
                    self._arguments.reference(fields["to"]),
                )
                return CopyStep(pointer=pointer, label=label, source=source, target=target)
            case "fill":
                target, value = self._arguments.reference(head), self._fill_value(fields["value"])
                return FillStep(pointer=pointer, label=label, target=target, value=value)
            case "repeat":
                count = head.expression(self._scope)
                with self._nested(item), self._variable(fields.get("as")) as variable:
                    steps = self.steps(fields["steps"])
                return RepeatStep(
                    pointer=pointer, label=label, count=count, variable=variable, steps=steps
                )
        # The flag may be a buffer that only a `compute` step of the body declares.
        with self._nested(item):
            steps, otherwise = self.steps(fields["steps"]), self.steps(fields.get("else"))
        flag = self._flag(head)
        if kind == "if":
            return IfStep(pointer=pointer, label=label, flag=flag, steps=steps, otherwise=otherwise)
        limit = fields["max"].expression(self._scope) if "max" in fields else _DEFAULT_ROUNDS
        return WhileStep(pointer=pointer, label=label, flag=flag, limit=limit, steps=steps)

    @contextmanager
    def _nested(self, item: Item) -> Iterator[None]:
        if self._depth == self._max_depth:
            detail = f"steps may nest at most {self._max_depth} deep"
            hint = "Join nested loops into one, or raise --max-depth."
            raise Failure(
                Code.TooLarge, detail, hint=hint, step=item.pointer, limit=self._max_depth
            )
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def _variable(self, item: Item | None) -> Iterator[str | None]:
        if item is None or not item.is_identifier(name := item.value):
            yield None
        elif name in self._scope or name in self._declared.sections or name in self._assigned:
            item.report(f"'{name}' is already in use")
            yield None
        else:
            self._scope.integers[name] = None
            yield name
            del self._scope.integers[name]

    def _kernel(self, item: Item, fields: Fields, label: str) -> KernelStep:
        kernel = fields["kernel"].string()
        if kernel is not None and not self._any_name:
            fields["kernel"].accept(check_cpp_name(kernel))
        if ("grid" in fields) == ("threads" in fields):
            item.report("give exactly one of 'grid' and 'threads'")
        grid = self._sizes(fields.get("grid") or fields.get("threads")) or (ONE,)
        given = fields["args"].elements() if "args" in fields else ()
        args = tuple(map(self._arguments.argument, given))
        return KernelStep(
            pointer=item.pointer,
            label=label,
            kernel=kernel or "",
            args=args,
            grid=grid,
            block=self._sizes(fields.get("block")) or (),
            covers="threads" in fields,
            shared=fields["shared"].expression(self._scope) if "shared" in fields else ZERO,
            cluster=self._cluster(fields.get("cluster")),
            cooperative=fields["cooperative"].boolean() if "cooperative" in fields else None,
            module=self._module(fields.get("module")),
            signature=_signature(fields.get("signature")),
            reads=_listed(fields.get("reads"), args),
            writes=_listed(fields.get("writes"), args),
        )

    def _module(self, item: Item | None) -> str:
        if item is None or (name := item.string()) is None:
            return OWN_CODE
        if name == OWN_CODE or name not in self._modules:
            item.report(f"'modules' has no {brief(name)}{did_you_mean(name, self._modules)}")
        return name

    def _cluster(self, item: Item | None) -> Dim3 | None:
        if item is None or (sizes := self._sizes(item)) is None:
            return None
        x, y, z, *_ = *(size.constant or 0 for size in sizes), 1, 1
        if min(x, y, z) < 1:
            item.refuse("one to three fixed sizes, each at least 1")
        return x, y, z

    def _sizes(self, item: Item | None) -> Shape | None:
        if item is None:
            return None
        sizes = item.elements() if isinstance(item.value, list) else [item]
        if not 1 <= len(sizes) <= 3:
            item.refuse("one to three sizes, in x, y, z order")
            return None
        return tuple(size.expression(self._scope) for size in sizes)

    def _fill_value(self, item: Item) -> Scalar | Expression | float | bool:
        value = self._arguments.argument(item)
        if isinstance(value, Scalar | Expression | float | bool):
            return value
        item.refuse("a number, a scalar or an integer expression")
        return ZERO

    def _flag(self, item: Item) -> Reference:
        name = split_subscript(item.value)[0] if isinstance(item.value, str) else None
        if name is not None and name not in self._scope and not self._declared.is_scalar(name):
            return self._arguments.reference(item)
        item.report(
            f"a flag is a tensor of one element, not {brief(item.value)}: "
            "assign the condition to one with a compute step, such as `go = k < 5`"
        )
        return Reference("")


def _kind_of(item: Item) -> str | None:
    if not isinstance(item.value, dict):
        item.refuse("a step, which is an object")
        return None
    kinds = [kind for kind in schema.STEPS if kind in item.value]
    if len(kinds) == 1:
        return kinds[0]
    guesses = (did_you_mean(key, schema.STEPS) for key in list(item.value)[:16] if not kinds)
    advice = next(filter(None, guesses), "")
    item.report(f"a step has exactly one of {', '.join(schema.STEPS)}{advice}")
    return None


def _label(item: Item, fields: Fields) -> str:
    name = fields["name"].string() if "name" in fields else None
    if name and len(name) > _MAX_LABEL:
        fields["name"].refuse(f"at most {_MAX_LABEL} characters")
    return name or item.pointer


def _signature(item: Item | None) -> tuple[Parameter, ...] | None:
    if item is None:
        return None
    lines = item.elements() if isinstance(item.value, list) else [item]
    try:
        return parse_signature(", ".join(line.string() or "" for line in lines))
    except ValueError as error:
        item.report(str(error))
        return None


def _listed(item: Item | None, args: tuple[Argument, ...]) -> frozenset[str]:
    if item is None:
        return frozenset()
    tensors = dict.fromkeys(reference.tensor for reference in references_in(args))
    listed = set()
    for entry in item.elements():
        if (text := entry.string()) is None:
            continue
        if (name := split_subscript(text)[0]) in tensors:
            listed.add(name)
        else:
            entry.report(f"{brief(text)} is not a tensor of args{did_you_mean(text, tensors)}")
    return frozenset(name for name in listed if name)
