"""Reads the text of a `compute` step as Python assignments. It is never run."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gpu.errors import Code, Failure
from gpu.pipeline.expressions import ExpressionError, keyword_in, parsing_python
from gpu.pipeline.model import ComputeStep

MAX_DEPTH = 64
_MAX_QUOTE = 88


class LoweringError(Exception):
    """What is wrong with the statement at hand. `blaming` says which step that is."""


class Statement(NamedTuple):
    """`target = value`, or `target[subscripts[0]][subscripts[1]]... = value`."""

    step: ComputeStep
    target: str
    subscripts: tuple[ast.expr, ...]
    value: ast.expr | Callable[[Any], Any]
    """Or a function that makes the `Value`, given the `Trace`."""
    reads: frozenset[str]
    """The names whose earlier values it needs."""
    text: str
    part: tuple[int, int] | None = None
    """In `a, b = value`: the target's place, and how many there are."""


@contextmanager
def blaming(step: ComputeStep, text: str) -> Iterator[None]:
    try:
        yield
    except (LoweringError, ExpressionError) as error:
        raise Failure(Code.CodeGen, f"in `{text}`: {error}", step=step.label) from None


def statements_of(step: ComputeStep) -> list[Statement]:
    lines = step.text.removeprefix("\ufeff").splitlines()
    text = textwrap.dedent("\n".join(lines))
    with blaming(step, _quote(text)):
        body = _parse(text)
    encoded = [line.encode() for line in text.split("\n")]  # Columns count bytes.
    statements = []
    for node in body:
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        quote = _quote(encoded[node.lineno - 1][node.col_offset : end].decode())
        with blaming(step, quote):
            statements += _statements(step, node, quote)
    return statements


def _quote(text: str) -> str:
    line = " ".join(text[: 4 * _MAX_QUOTE].split())
    return line if len(line) <= _MAX_QUOTE else line[: _MAX_QUOTE - 3] + "..."


def _parse(text: str) -> list[ast.stmt]:
    try:
        with parsing_python():
            body = ast.parse(text).body
    except SyntaxError as error:
        reason = f"{error.msg} at line {error.lineno}, column {error.offset}"
        raise LoweringError(keyword_in((error.text or "").partition("#")[0]) or reason) from None
    except (RecursionError, MemoryError):
        raise LoweringError("the expression is too long; split it with a temporary") from None
    if not body:
        raise LoweringError("expected an assignment, such as `y = 2 * x`")
    return body


def _statements(step: ComputeStep, node: ast.stmt, text: str) -> list[Statement]:
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Call() as call):
            each = (_statement(step, target, call, text) for target in targets)
            return [one._replace(part=(at, len(targets))) for at, one in enumerate(each)]
        case ast.Assign(targets=[target], value=value):
            return [_statement(step, target, value, text)]
        case ast.AugAssign(target=target, op=op, value=operand):
            return [_statement(step, target, ast.BinOp(target, op, operand), text)]
    raise LoweringError("expected an assignment to one target, such as `y = 2 * x`")


def _statement(step: ComputeStep, target: ast.expr, value: ast.expr, text: str) -> Statement:
    reads = _names(value) | (frozenset() if isinstance(target, ast.Name) else _names(target))
    subscripts: list[ast.expr] = []
    while isinstance(target, ast.Subscript):
        subscripts.insert(0, target.slice)
        target = target.value
    if not isinstance(target, ast.Name):
        raise LoweringError("the target must be a tensor or a slice of one")
    return Statement(step, target.id, tuple(subscripts), value, reads, text)


def _names(root: ast.expr) -> frozenset[str]:
    """The names in an expression, other than those of functions. Refuses one too deep."""
    names = set()
    pending: list[tuple[ast.AST, int]] = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise LoweringError(f"an expression may nest at most {MAX_DEPTH} deep")
        match node:
            case ast.Name(id=name):
                names.add(name)
            case ast.BinOp(left=left, right=right):  # A long sum is evaluated by a loop.
                pending += [(left, depth), (right, depth + 1)]
            case ast.Call(func=ast.Name(), args=args, keywords=keywords):
                pending += [(child, depth + 1) for child in (*args, *keywords)]
            case _:
                pending += [(child, depth + 1) for child in ast.iter_child_nodes(node)]
    return frozenset(names)
