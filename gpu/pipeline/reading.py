"""A JSON value that knows its place in the document, and reports what is wrong with it.

Every reader returns a stand-in after a report, so that reading goes on and finds the rest.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpu.errors import Failure
from gpu.pipeline.expressions import (
    MAX_LENGTH,
    ONE,
    Expression,
    ExpressionError,
    from_ast,
    integer,
    parse,
    syntax_tree,
)
from gpu.pipeline.model import Shape
from gpu.pipeline.problems import Problems, child, did_you_mean
from gpu.pipeline.schema import IDENTIFIER
from gpu.pipeline.types import DTYPES, MAX_RANK, DType, brief

_IDENTIFIER = re.compile(IDENTIFIER)
_SUBSCRIPTED = re.compile(rf"({IDENTIFIER})\s*(\[.*\])?", re.DOTALL)
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")
_OTHER_TYPE_NAMES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bf16": "bfloat16",
    "char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "unsigned": "uint32",
    "size_t": "uint64",
}


def split_subscript(text: str) -> tuple[str | None, str | None]:
    """`x[1:n]` as `x` and `[1:n]`; None for a part that is not there."""
    match = _SUBSCRIPTED.fullmatch(text.strip())
    return (match[1], match[2]) if match else (None, None)


@dataclass
class Scope:
    """The names that an integer expression may use, and what to say of the others."""

    integers: dict[str, None] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)
    """For a name that means something else: what it is, and what to write instead."""
    excused: set[str] = field(default_factory=set)
    """Those in a declaration that could not be read. Each use would only repeat that problem."""

    def __contains__(self, name: str) -> bool:
        return name in self.integers

    def objection(self, name: str) -> str | None:
        if name in self.integers or name in self.excused:
            return None
        if name in self.others:
            return f"'{name}' is {self.others[name]}"
        advice = did_you_mean(name, self.integers) or "; a dim is a bare name in an input's shape"
        return f"'{name}' is not a dim, an integer scalar or a loop variable{advice}"


@dataclass(slots=True)
class Item:
    value: Any
    pointer: str
    problems: Problems

    def report(self, detail: str) -> None:
        self.problems.add(self.pointer, detail)

    def accept(self, refusal: str | None) -> bool:
        """Reports the answer of a check that returns why not, or None."""
        if refusal:
            self.report(refusal)
        return not refusal

    def refuse(self, expected: str) -> None:
        self.report(f"must be {expected}, but is {brief(self.value)}")

    @contextmanager
    def converting(self) -> Iterator[None]:
        """Reports, and ends the block at, a value that does not fit its type."""
        try:
            yield
        except Failure as failure:
            self.report(failure.detail)

    def members(self) -> dict[str, Item]:
        if not isinstance(self.value, dict):
            self.refuse("an object")
            return {}
        return {
            key: Item(value, child(self.pointer, key), self.problems)
            for key, value in self.value.items()
        }

    def fields(self, allowed: Collection[str], *required: str) -> dict[str, Item]:
        members = self.members()
        for key, member in members.items():
            if key not in allowed:
                advice = did_you_mean(key, allowed) or f"; allowed are {', '.join(allowed)}"
                member.report(f"unknown member {brief(key)}{advice}")
        for key in required:
            if isinstance(self.value, dict) and key not in members:
                self.report(f"'{key}' is missing")
        if "description" in members:
            members["description"].string()
        return members

    def elements(self) -> list[Item]:
        if not isinstance(self.value, list):
            self.refuse("a list")
            return []
        return [Item(v, f"{self.pointer}/{i}", self.problems) for i, v in enumerate(self.value)]

    def boolean(self) -> bool:
        if not isinstance(self.value, bool):
            self.refuse("true or false")
        return self.value is not False

    def choice(self, allowed: Sequence[str]) -> str:
        if self.value in allowed:
            return str(self.value)
        self.refuse(" or ".join(map(repr, allowed)))
        return allowed[0]

    def string(self) -> str | None:
        if isinstance(self.value, str):
            if not _UNWRITABLE.search(self.value):
                return self.value
            self.report("holds a NUL or half of a surrogate pair")
        elif not self.refuse_file():
            self.refuse("a string")
        return None

    def refuse_file(self) -> bool:
        if is_file := isinstance(self.value, dict) and "file" in self.value:
            self.report("only a pipeline file may name a path; over HTTP, send the contents")
        return is_file

    def text(self) -> str:
        """A string or a list of lines."""
        lines = self.elements() if isinstance(self.value, list) else [self]
        return "\n".join(line.string() or "" for line in lines).removeprefix("\ufeff")

    def is_identifier(self, name: object) -> bool:
        if isinstance(name, str) and _IDENTIFIER.fullmatch(name):
            return True
        self.report(f"{brief(name)} is not a name: use letters, digits and _, with no digit first")
        return False

    def expression(self, scope: Scope) -> Expression:
        value = self.value
        try:
            if isinstance(value, str):
                return self.within(parse(value), scope)
            if type(value) is int or (type(value) is float and value.is_integer()):
                return integer(int(value))
            self.refuse("an integer or an integer expression")
        except ExpressionError as error:
            self.report(f"{brief(value)} is not an integer expression: {error}")
        return ONE

    def within(self, expression: Expression, scope: Scope) -> Expression:
        for name in sorted(expression.names):
            self.accept(scope.objection(name))
        return expression

    def words(self) -> list[str]:
        """The names in a string that could not be read."""
        return _IDENTIFIER.findall(self.value[:MAX_LENGTH]) if isinstance(self.value, str) else []

    def type(self) -> tuple[DType, Shape | None] | None:
        """The shape is None where there are no brackets. Its names are not checked."""
        name, brackets = split_subscript(self.value) if isinstance(self.value, str) else (None, "")
        if name is None:
            self.refuse("a type such as float32[n, 3]")
            return None
        if name not in DTYPES:
            advice = did_you_mean(_OTHER_TYPE_NAMES.get(name, name), DTYPES)
            self.report(f"unknown type '{name}'{advice or '; known are ' + ', '.join(DTYPES)}")
        try:
            return DTYPES.get(name, DTYPES["int32"]), _shape(brackets) if brackets else None
        except ExpressionError as error:
            self.report(f"{brief(brackets)} is not a shape: {error}")
            return None


def _shape(brackets: str) -> Shape:
    sizes = syntax_tree(brackets)
    if not isinstance(sizes, ast.List) or not 0 < len(sizes.elts) <= MAX_RANK:
        raise ExpressionError(f"give 1 to {MAX_RANK} sizes, with commas between them")
    shape = tuple(map(from_ast, sizes.elts))
    if any((size.constant or 0) < 0 for size in shape):
        raise ExpressionError("a size cannot be negative; name a dim for one that varies")
    return shape
