"""The declarations of a PTX module. Instructions stay text: any that a GPU knows is fine here."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu.compiler.binary import Dim3, Parameter
from gpu.errors import Code, Failure

NAME = re.compile(r"(?<![\w$.%])[A-Za-z_$%][\w$]*", re.ASCII)

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"', re.DOTALL)
_NOT_A_STATEMENT = re.compile(
    r"\.(?:version[ \t]+[\d.]+|address_size[ \t]+\d+|target[ \t]+\w+(?:[ \t]*,[ \t]*\w+)*"
    r'|(?:file|loc)[ \t][^\n]*|pragma[\s",]*;)'
)
_PUNCTUATION = re.compile(r"[{};]")
_BRACE = re.compile(r"[{}]")
_FUNCTION = re.compile(
    r"\.(entry|func)\b\s*(?:\.attribute\s*\([^()]*(?:\([^()]*\))?\)\s*)?(?:\([^()]*\)\s*)?"
    rf"({NAME.pattern})\s*(?:\(([^()]*)\))?"
)
_SPACE = re.compile(r"(?<![\w$])\.(global|const|shared)\b")
_TYPE = re.compile(r"\.(?:[bsuf]|bf)(8|16|32|64|128)(x2)?\b")
_NUMBER = r"(0[xX][0-9a-fA-F]{1,16}|\d{1,20})"
_EXTENT = re.compile(rf"\[\s*(?:{_NUMBER}U?\s*)?\]")
_SIZES = re.compile(rf"\.(maxntid|reqntid|reqnctapercluster)\s+({_NUMBER}(?:\s*,\s*{_NUMBER})*)")
_SECTION = re.compile(r"\.section\s+(\.\w+)")
_ALIAS = re.compile(rf"\.alias\s+({NAME.pattern})\s*,\s*({NAME.pattern})")


@dataclass(frozen=True)
class Storage:
    space: str
    size: int
    initializer: str = ""


@dataclass(frozen=True)
class Function:
    is_kernel: bool
    parameters: tuple[Parameter, ...]
    max_threads: int | None
    block: Dim3 | None
    cluster: Dim3 | None
    body: str
    """With spaces in place of its strings and its directives for debuggers."""
    body_start: int


class Span(NamedTuple):
    """Where the text declares or defines some names, or holds a section."""

    names: tuple[str, ...]
    start: int
    end: int


@dataclass(frozen=True)
class Declarations:
    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Storage] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)


class _Malformed(Exception):
    pass


def without_comments(ptx: str) -> str:
    """Every line keeps its number."""
    return _COMMENT_OR_STRING.sub(
        lambda found: found[0] if found[0][0] == '"' else " " + "\n" * found[0].count("\n"), ptx
    )


def malformed(reason: str, line: int | None = None) -> Failure:
    log = f"line {line}: {reason}" if line else reason
    return Failure(Code.PtxLoad, f"the PTX is malformed: {log}", log=log)


def read_declarations(ptx: str) -> Declarations:
    """`ptx` has no comments."""
    text = re.sub(r'"[^"\n]*"', lambda found: '""'.ljust(len(found[0])), ptx)
    text = _NOT_A_STATEMENT.sub(lambda found: _blank(found[0]), text)
    declared = Declarations()
    start = 0
    try:
        while found := _PUNCTUATION.search(text, start):
            start = _read_declaration(declared, text, start, found.start())
        if text[start:].strip():
            raise _Malformed("the text ends inside this declaration")
    except _Malformed as error:
        line = text.count("\n", 0, len(text) - len(text[start:].lstrip())) + 1
        raise malformed(str(error), line) from None
    return declared


def _blank(text: str) -> str:
    return re.sub(".", " ", text) if "\n" in text else " " * len(text)


def _read_declaration(declared: Declarations, text: str, start: int, stop: int) -> int:
    """Reads the one whose first punctuation is at `stop`; returns where the next starts."""
    head = text[start:stop].lstrip()
    names: list[str] = []
    function = _FUNCTION.search(head)
    if text[stop] == "}":
        raise _Malformed("a '}' closes nothing")
    if text[stop] == "{" and "=" not in head:
        end = _closing_brace(text, stop)
        if function:
            declared.functions[function[2]] = _function(function, head, text, stop + 1, end)
        elif section := _SECTION.search(head):
            names = [section[1]]
        else:
            raise _Malformed("expected .entry or .func before '{'")
    elif (end := text.find(";", stop)) < 0:
        raise _Malformed("this declaration has no ';'")
    elif alias := _ALIAS.match(head):
        declared.aliases[alias[1]] = alias[2]
        names = [alias[1]]
    elif not function and (space := _SPACE.search(head)) and _TYPE.search(head):
        variables = dict(_variables(space[1], text[start:end]))
        declared.variables.update(variables)
        names = list(variables)
    if names := [function[2]] if function else names:
        declared.spans.append(Span(tuple(names), stop - len(head), end + 1))
    return end + 1


def _closing_brace(text: str, opening: int) -> int:
    depth = 0
    for brace in _BRACE.finditer(text, opening):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise _Malformed("this '{' is never closed")


def _function(found: re.Match[str], head: str, text: str, start: int, end: int) -> Function:
    is_kernel, body = found[1] == "entry", text[start:end]
    parameters = found[3].split(",") if is_kernel and found[3] and found[3].strip() else []
    sizes = {directive[1]: _dim3(directive[2]) for directive in _SIZES.finditer(head)}
    return Function(
        is_kernel,
        tuple(map(_parameter, parameters)),
        math.prod(sizes["maxntid"]) if "maxntid" in sizes else None,
        sizes.get("reqntid"),
        sizes.get("reqnctapercluster"),
        body,
        start,
    )


def _dim3(listed: str) -> Dim3:
    x, y, z, *_ = *(_integer(size.strip()) for size in listed.split(",")), 1, 1
    return x, y, z


def _parameter(declaration: str) -> Parameter:
    size = _element_size(declaration) * _elements(declaration)
    # Only a float shows its kind: any of the other types may stand for a pointer, or for a float.
    is_float = size in (4, 8) and re.search(rf"\.f{8 * size}\b", declaration)
    return Parameter(size, dtype=f"float{8 * size}" if is_float else None)


def _variables(space: str, declaration: str) -> Iterator[tuple[str, Storage]]:
    declarators, _, initializer = declaration.partition("=")
    element = _element_size(declarators)
    for declarator in declarators.split(","):
        if name := NAME.search(declarator):
            # An array with no extent has as many elements as its initializer.
            elements = _elements(declarator) or (initializer.count(",") + 1 if initializer else 0)
            yield name[0], Storage(space, element * elements, initializer)


def _element_size(declaration: str) -> int:
    scalar = _TYPE.search(declaration)
    if not scalar:
        raise _Malformed(f"{' '.join(declaration.split())[:80]!a} has no type")
    vector = re.search(r"\.v([248])\b", declaration)
    return int(scalar[1]) // 8 * (2 if scalar[2] else 1) * (int(vector[1]) if vector else 1)


def _elements(declarator: str) -> int:
    extents = _EXTENT.findall(declarator)
    if len(extents) != declarator.count("[") or len(extents) > 16:
        raise _Malformed("an array has at most 16 extents, each a plain number")
    return math.prod(_integer(extent or "0") for extent in extents)


def _integer(literal: str) -> int:
    if literal[:2].lower() == "0x":
        return int(literal, 16)
    return int(literal, 8 if re.fullmatch("0[0-7]+", literal) else 10)
