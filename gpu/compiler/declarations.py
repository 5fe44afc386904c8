"""The declarations of a PTX module. Instructions stay text: any that a GPU knows is fine here."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpu.compiler.binary import Parameter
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
_SHARED_DECLARATION = re.compile(r"(?<![\w$])\.shared\b[^;]*")
_TYPE = re.compile(r"\.(?:[bsuf]|bf)(8|16|32|64|128)(x2)?\b")
_NUMBER = r"(0[xX][0-9a-fA-F]{1,16}|\d{1,20})"
_EXTENT = re.compile(rf"\[\s*(?:{_NUMBER}U?\s*)?\]")
_ALIGNMENT = re.compile(rf"\.align\s+{_NUMBER}")
_THREAD_LIMIT = re.compile(r"\.(?:max|req)ntid\s+(\d{1,9}(?:\s*,\s*\d{1,9}){0,2})")


@dataclass(frozen=True)
class Storage:
    space: str
    size: int
    alignment: int
    initializer: str = ""


@dataclass(frozen=True)
class Function:
    is_kernel: bool
    parameters: tuple[Parameter, ...]
    max_threads: int | None
    shared: tuple[Storage, ...]
    """The shared variables that its body declares."""
    body: str


@dataclass(frozen=True)
class Declarations:
    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Storage] = field(default_factory=dict)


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
    text = _NOT_A_STATEMENT.sub(
        lambda found: "\n" * found[0].count("\n"), re.sub(r'"[^"\n]*"', '""', ptx)
    )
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


def _read_declaration(declared: Declarations, text: str, start: int, stop: int) -> int:
    """Reads the one whose first punctuation is at `stop`; returns where the next starts."""
    head = text[start:stop]
    if text[stop] == "}":
        raise _Malformed("a '}' closes nothing")
    if text[stop] == "{" and "=" not in head:
        end = _closing_brace(text, stop)
        if found := _FUNCTION.search(head):
            declared.functions[found[2]] = _function(found, head, text[stop + 1 : end])
        elif ".section" not in head:
            raise _Malformed("expected .entry or .func before '{'")
        return end + 1
    end = text.find(";", stop)
    if end < 0:
        raise _Malformed("this declaration has no ';'")
    if not _FUNCTION.search(head) and (space := _SPACE.search(head)) and _TYPE.search(head):
        declared.variables.update(_variables(space[1], text[start:end]))
    return end + 1


def _closing_brace(text: str, opening: int) -> int:
    depth = 0
    for brace in _BRACE.finditer(text, opening):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise _Malformed("this '{' is never closed")


def _function(found: re.Match[str], head: str, body: str) -> Function:
    is_kernel = found[1] == "entry"
    parameters = found[3].split(",") if is_kernel and found[3] and found[3].strip() else []
    limit = _THREAD_LIMIT.search(head)
    return Function(
        is_kernel,
        tuple(map(_parameter, parameters)),
        math.prod(map(int, limit[1].split(","))) if limit else None,
        tuple(
            storage
            for declaration in _SHARED_DECLARATION.findall(body)
            for _, storage in _variables("shared", declaration)
        ),
        body,
    )


def _parameter(declaration: str) -> Parameter:
    size = _element_size(declaration) * _elements(declaration)
    # Only a float shows its kind: any of the other types may stand for a pointer, or for a float.
    is_float = size in (4, 8) and re.search(rf"\.f{8 * size}\b", declaration)
    return Parameter(size, dtype=f"float{8 * size}" if is_float else None)


def _variables(space: str, declaration: str) -> Iterator[tuple[str, Storage]]:
    declarators, _, initializer = declaration.partition("=")
    element = _element_size(declarators)
    aligned = _ALIGNMENT.search(declarators)
    alignment = max(_integer(aligned[1]), 1) if aligned else element
    for declarator in declarators.split(","):
        if name := NAME.search(declarator):
            # An array with no extent has as many elements as its initializer.
            elements = _elements(declarator) or (initializer.count(",") + 1 if initializer else 0)
            yield name[0], Storage(space, element * elements, alignment, initializer)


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
