"""Reads the tree of steps."""

from __future__ import annotations

import ast
import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager

from gpu.compiler.options import check_cpp_name
from gpu.errors import Code, Failure
from gpu.pipeline import schema
from gpu.pipeline.declarations import Declarations
from gpu.pipeline.expressions import (
    ONE,
    ZERO,
    Expression,
    ExpressionError,
    from_ast,
    integer,
    symbol,
    syntax_tree,
)
from gpu.pipeline.model import (
    Argument,
    ComputeStep,
    CopyStep,
    FillStep,
    IfStep,
    KernelStep,
    Reference,
    RepeatStep,
    Scalar,
    Shape,
    Step,
    WhileStep,
)
from gpu.pipeline.problems import did_you_mean
from gpu.pipeline.reading import Item, split_subscript
from gpu.pipeline.sizes import too_many_nodes
from gpu.pipeline.stored import Fields
from gpu.pipeline.types import NON_FINITE, brief

_DEFAULT_BLOCKS = {
    len(sizes): tuple(map(integer, sizes)) for sizes in ((256,), (16, 16), (8, 8, 4))
}
_DEFAULT_ROUNDS = integer(1_000_000)
_MAX_LABEL = 200
_ASSIGNED = re.compile(rf"(?:^|[;\n])[ \t]*({schema.IDENTIFIER})[ \t]*=(?!=)")


class StepReader:
    def __init__(
        self, declared: Declarations, *, max_steps: int, max_depth: int, has_ptx: bool
    ) -> None:
        self._declared = declared
        self._max_steps = max_steps
        self._max_depth = max_depth
        self._has_ptx = has_ptx
        self._depth = self._count = 0
        self._scope = declared.scope
        self._assigned: set[str] = set()
        """The targets of `compute` steps so far, which need no declaration."""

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
            case "copy":
                source, target = self._reference(head), self._reference(fields["to"])
                return CopyStep(pointer=pointer, label=label, source=source, target=target)
            case "fill":
                target, value = self._reference(head), self._fill_value(fields["value"])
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
        if kernel is not None and not self._has_ptx:
            fields["kernel"].accept(check_cpp_name(kernel))
        if ("grid" in fields) == ("threads" in fields):
            item.report("give exactly one of 'grid' and 'threads'")
        grid = self._sizes(fields.get("grid") or fields.get("threads")) or (ONE,)
        args = tuple(map(self._argument, fields["args"].elements() if "args" in fields else ()))
        return KernelStep(
            pointer=item.pointer,
            label=label,
            kernel=kernel or "",
            args=args,
            grid=grid,
            block=self._sizes(fields.get("block")) or _DEFAULT_BLOCKS[len(grid)],
            covers="threads" in fields,
            shared=fields["shared"].expression(self._scope) if "shared" in fields else ZERO,
            reads=_listed(fields.get("reads"), args),
            writes=_listed(fields.get("writes"), args),
        )

    def _sizes(self, item: Item | None) -> Shape | None:
        if item is None:
            return None
        sizes = item.elements() if isinstance(item.value, list) else [item]
        if not 1 <= len(sizes) <= 3:
            item.refuse("one to three sizes, in x, y, z order")
            return None
        return tuple(size.expression(self._scope) for size in sizes)

    def _argument(self, item: Item) -> Argument:
        value = item.value
        if value is None or isinstance(value, bool | float):
            return value
        if isinstance(value, dict) and "bytes" in value:
            return _struct(item)
        if isinstance(value, dict | list):
            item.refuse('a tensor, a slice, a scalar, a number, or {"bytes": BASE64} for a struct')
            return None
        name, brackets = split_subscript(value) if isinstance(value, str) else (None, None)
        if name is None:
            return NON_FINITE[value] if value in NON_FINITE else item.expression(self._scope)
        if brackets or self._is_tensor(name):
            return self._reference(item)
        if name in self._scope:
            return symbol(name)
        if self._declared.is_scalar(name):
            return Scalar(name)
        if name in self._scope.others:
            item.accept(self._scope.objection(name))
        elif name not in NON_FINITE and name not in self._scope.excused:
            known = [*self._scope.integers, *self._declared.sections, *self._assigned]
            item.report(f"unknown name '{name}'{did_you_mean(name, known)}")
        return NON_FINITE.get(name, ONE)

    def _fill_value(self, item: Item) -> Scalar | Expression | float | bool:
        value = self._argument(item)
        if isinstance(value, Scalar | Expression | float | bool):
            return value
        item.refuse("a number, a scalar or an integer expression")
        return ZERO

    def _is_tensor(self, name: str) -> bool:
        scalar = name in self._scope or self._declared.is_scalar(name)
        return not scalar and (name in self._declared.sections or name in self._assigned)

    def _flag(self, item: Item) -> Reference:
        name = split_subscript(item.value)[0] if isinstance(item.value, str) else None
        if name is not None and name not in self._scope and not self._declared.is_scalar(name):
            return self._reference(item)
        item.report(
            f"a flag is a tensor of one element, not {brief(item.value)}: "
            "assign the condition to one with a compute step, such as `go = k < 5`"
        )
        return Reference("")

    def _reference(self, item: Item) -> Reference:
        name, brackets = split_subscript(item.value) if isinstance(item.value, str) else (None, "")
        if name is None:
            item.refuse("a tensor or a slice, such as x, x[i] or x[1:n]")
        elif name in self._scope or self._declared.is_scalar(name):
            item.report(f"'{name}' is a scalar, but a tensor is needed, such as an int32[1]")
        elif not self._is_tensor(name):
            known = filter(self._is_tensor, [*self._declared.sections, *self._assigned])
            item.report(f"unknown tensor '{name}'{did_you_mean(name, known)}")
        elif brackets:
            try:
                return self._slice(item, name, syntax_tree(f"_{brackets}"))
            except ExpressionError as error:
                item.report(f"{brief(item.value)} is not a slice: {error}")
        return Reference(name or "")

    def _slice(self, item: Item, name: str, tree: ast.expr) -> Reference:
        def bound(node: ast.expr | None) -> Expression | None:
            return None if node is None else item.within(from_ast(node), self._scope)

        match tree:
            case ast.Subscript(value=ast.Name(), slice=ast.Slice(step=None) as span):
                return Reference(name, bound(span.lower), bound(span.upper))
            case ast.Subscript(value=ast.Name(), slice=index):
                if not isinstance(index, ast.Slice | ast.Tuple):
                    return Reference(name, bound(index), indexed=True)
        raise ExpressionError("only the first axis can be sliced here, and with no stride")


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


def _listed(item: Item | None, args: tuple[Argument, ...]) -> frozenset[str]:
    if item is None:
        return frozenset()
    tensors = dict.fromkeys(arg.tensor for arg in args if isinstance(arg, Reference))
    listed = set()
    for entry in item.elements():
        if (text := entry.string()) is None:
            continue
        if (name := split_subscript(text)[0]) in tensors:
            listed.add(name)
        else:
            entry.report(f"{brief(text)} is not a tensor of args{did_you_mean(text, tensors)}")
    return frozenset(name for name in listed if name)


def _struct(item: Item) -> bytes:
    fields = item.fields(("bytes",))
    if (text := fields["bytes"].string()) is not None:
        try:
            return base64.b64decode(text, validate=True)
        except ValueError:
            fields["bytes"].refuse("base64")
    return b""
