"""Reads a step's arguments, and the tensors and slices that steps name."""

from __future__ import annotations

import ast
import base64
from contextlib import suppress

from gpu.pipeline import schema
from gpu.pipeline.declarations import Declarations
from gpu.pipeline.expressions import (
    ONE,
    Expression,
    ExpressionError,
    from_ast,
    parse,
    symbol,
    syntax_tree,
)
from gpu.pipeline.formulas import Formula, parse_formula
from gpu.pipeline.model import Argument, Numbers, Numeric, Record, Reference, Scalar
from gpu.pipeline.problems import did_you_mean
from gpu.pipeline.reading import Item, split_subscript
from gpu.pipeline.types import DTYPES, NON_FINITE, brief, is_float

_MAX_DEPTH = 16
_MAX_MEMBERS = 32_764
"""A kernel's parameters have no more bytes than this."""


class ArgumentReader:
    def __init__(self, declared: Declarations) -> None:
        self.assigned: set[str] = set()
        """The targets of `compute` steps so far, which need no declaration."""
        self._declared = declared
        self._scope = declared.scope

    def argument(self, item: Item, depth: int = 0) -> Argument:
        match value := item.value:
            case None | bool() | float():
                return value
            case list():
                return Numbers(self._numbers(item), None)
            case {"bytes": _}:
                return _bytes(item)
            case {"struct": _}:
                return self._record(item, depth)
            case dict() if len(value) == 1 and value.keys() <= DTYPES.keys():
                ((name, member),) = item.members().items()
                return Numbers(self._numbers(member), DTYPES[name])
            case dict():
                item.refuse(
                    'a tensor, a slice, a number, a list, a typed number such as {"int32": "n"}, '
                    '{"struct": […]} or {"bytes": BASE64}'
                )
                return None
            case str():
                return self._text(item, value)
        return item.expression(self._scope)

    def _text(self, item: Item, text: str) -> Argument:
        name, brackets = split_subscript(text)
        if name is None:
            if text in NON_FINITE:
                return NON_FINITE[text]
            return self._formula(item, text) or item.expression(self._scope)
        if brackets or self._is_tensor(name):
            return self.reference(item)
        if name in self._scope:
            return symbol(name)
        if self._declared.is_scalar(name):
            return Scalar(name)
        if name in self._scope.others:
            item.accept(self._scope.objection(name))
        elif name not in NON_FINITE and name not in self._scope.excused:
            known = [*self._scope.integers, *self._declared.sections, *self.assigned]
            item.report(f"unknown name '{name}'{did_you_mean(name, known)}")
        return NON_FINITE.get(name, ONE)

    def _formula(self, item: Item, text: str) -> Formula | None:
        """None for an integer expression, and for text that is no expression at all."""
        with suppress(ExpressionError):
            if not any(map(self._is_float, parse(text).names)):
                return None
        with suppress(ExpressionError):
            formula = parse_formula(text, self._is_float)
            for name in sorted(formula.names):
                item.accept(None if self._is_float(name) else self._scope.objection(name))
            return formula
        return None

    def _is_float(self, name: str) -> bool:
        return self._declared.is_scalar(name) and is_float(self._declared.inputs[name].dtype)

    def _numbers(self, item: Item) -> tuple[Numeric, ...]:
        numbers: list[Numeric] = []
        for each in self._some(item) if isinstance(item.value, list) else [item]:
            value = None if isinstance(each.value, dict | list) else self.argument(each)
            if isinstance(value, Numeric):
                numbers.append(value)
            else:
                each.refuse("a number, a scalar or an expression")
        return tuple(numbers)

    def _record(self, item: Item, depth: int) -> Record:
        fields = item.fields(("struct", "align"))
        alignment = fields["align"].value if "align" in fields else 1
        if type(alignment) is not int or alignment not in schema.ALIGNMENTS:
            fields["align"].refuse(f"a power of two, up to {schema.ALIGNMENTS[-1]}")
        if depth == _MAX_DEPTH:
            item.report(f"structs may nest at most {_MAX_DEPTH} deep")
            return Record((), 1)
        members = [self._member(each, depth + 1) for each in self._some(fields["struct"])]
        return Record(tuple(members), alignment)

    def _member(self, item: Item, depth: int) -> Reference | Numbers | Record | bytes | None:
        member = self.argument(item, depth)
        if isinstance(member, Scalar | Expression) and self._declared.is_scalar(member.name or ""):
            return Numbers((member,), self._declared.inputs[member.name or ""].dtype)
        if isinstance(member, bool):
            return Numbers((member,), DTYPES["bool"])
        if isinstance(member, Numeric) or (isinstance(member, Numbers) and member.dtype is None):
            item.report('in a struct a number needs its type, as in {"int32": "n"}')
            return None
        return member

    def _some(self, item: Item) -> list[Item]:
        if isinstance(item.value, list) and not 0 < len(item.value) <= _MAX_MEMBERS:
            item.refuse(f"a list of 1 to {_MAX_MEMBERS} values")
            return []
        return item.elements()

    def _is_tensor(self, name: str) -> bool:
        scalar = name in self._scope or self._declared.is_scalar(name)
        return not scalar and (name in self._declared.sections or name in self.assigned)

    def reference(self, item: Item) -> Reference:
        name, brackets = split_subscript(item.value) if isinstance(item.value, str) else (None, "")
        if name is None:
            item.refuse("a tensor or a slice, such as x, x[i] or x[1:n]")
        elif name in self._scope or self._declared.is_scalar(name):
            item.report(f"'{name}' is a scalar, but a tensor is needed, such as an int32[1]")
        elif not self._is_tensor(name):
            known = filter(self._is_tensor, [*self._declared.sections, *self.assigned])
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


def _bytes(item: Item) -> bytes:
    fields = item.fields(("bytes",))
    if (text := fields["bytes"].string()) is not None:
        try:
            return base64.b64decode(text, validate=True)
        except ValueError:
            fields["bytes"].refuse("base64")
    return b""
