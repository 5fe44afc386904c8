"""The declarations of a C++ file, found by its brackets alone.

It knows no types and expands no macros. That is enough to say which lines belong to what, and
which names each part uses.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

_TOKEN = re.compile(
    r"""
      (?P<directive> ^[ \t]*\# (?: \\\r?\n | /\*.*?\*/ | //[^\n]* | "[^"\n]*" | [^\n] )*+ )
    | (?P<comment> //(?: \\\r?\n | [^\n] )*+ | /\*.*?(?:\*/|\Z) )
    | (?:u8|[uUL])?R"(?P<fence>[^()\s\\]{0,16})\(.*?(?:\)(?P=fence)"|\Z)
    | "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)*+'
    | \d[\w.']* | \w+ | :: | -> | [=!<>]= | \S
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_DIRECTIVE = re.compile(r"\s*#\s*(\w*)\s*(.*)", re.DOTALL)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_CLASS_KEYS = ("struct", "class", "union", "enum")
_NOT_A_NAME = re.compile(
    r"__(attribute|asm|align|builtin_align|launch_bounds|cluster_dims|block_size|maxnreg)__"
    r"|__declspec|alignas|decltype|noexcept|throw|requires|explicit|final|const|void"
)
"""What may stand before a parenthesis or a brace without being the name that is declared."""
_MAX_DEPTH = 64


class Token(NamedTuple):
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Directive(NamedTuple):
    keyword: str
    rest: str
    start: int
    end: int


@dataclass(eq=False)
class Declaration:
    kind: Literal["function", "type", "macro", "other"]
    """A `macro` is the use of one, which may stand for anything."""
    head: Sequence[Token]
    """Up to its body or its initializer."""
    end: int
    names: list[Token]
    body: tuple[int, int] | None = None
    """The text that a declaration with no definition would lack."""
    words: set[str] = field(default_factory=set)
    """Those that it uses, outside its member functions."""
    members: list[Declaration] = field(default_factory=list)

    @property
    def start(self) -> int:
        return self.head[0].start


class Outline:
    def __init__(self, text: str) -> None:
        self.directives: list[Directive] = []
        self._text = text
        self._tokens = self._scan()
        self._closers = _closers(self._tokens)
        self.declarations = list(self._scope(0, len(self._tokens), 0))

    def _scan(self) -> list[Token]:
        """The tokens of all branches, less those whose brackets would count twice."""
        tokens: list[Token] = []
        branches: list[tuple[int, bool]] = []
        """For each open `#if`: where its branch starts, and whether to leave that out."""
        for found in _TOKEN.finditer(self._text):
            if not (found["directive"] or found["comment"]):
                tokens.append(Token(found[0], found.start()))
            elif parts := _DIRECTIVE.match(found["directive"] or ""):
                keyword, rest = parts[1], parts[2].strip()
                self.directives.append(Directive(keyword, rest, *found.span()))
                if keyword.startswith("if"):
                    branches.append((len(tokens), keyword == "if" and bool(re.match(r"0\b", rest))))
                elif keyword.startswith(("el", "endif")) and branches:
                    start, dead = branches.pop()
                    if dead or (keyword != "endif" and _unbalanced(tokens[start:])):
                        del tokens[start:]
                    if keyword != "endif":
                        branches.append((len(tokens), False))
        return tokens

    def _scope(self, at: int, stop: int, depth: int) -> Iterator[Declaration]:
        """Those of a file or a class. A namespace's braces are simply passed over."""
        tokens = self._tokens
        while at < stop:
            ahead = " ".join(token.text for token in tokens[at : min(at + 16, stop)])
            opening = r'(inline )?namespace( [\w:]+)* \{|extern "C(\+\+)?" \{|[;}]'
            if found := re.match(rf"{opening}|(public|private|protected) :(?!:)", ahead):
                at += len(found[0].split())
                continue
            declaration, after = self._macro(at, stop) or self._declaration(at, stop, depth)
            functions = [each for each in declaration.members if each.kind == "function"]
            declaration.words = set(_words(tokens[at:after], functions))
            yield declaration
            at = after

    def _macro(self, at: int, stop: int) -> tuple[Declaration, int] | None:
        """The use of a macro in capitals that has no semicolon to end it."""
        tokens = self._tokens
        if not (tokens[at].text.isupper() and at + 1 < stop and tokens[at + 1].text == "("):
            return None
        after = min(self._closers[at + 1] + 1, stop)
        if after < stop and tokens[after].text != ";":
            gap = self._text[tokens[after - 1].end : tokens[after].start]
            if "\n" not in gap or not tokens[after].text.isidentifier():
                return None
        return Declaration("macro", tokens[at:after], tokens[after - 1].end, []), after

    def _declaration(self, first: int, stop: int, depth: int) -> tuple[Declaration, int]:
        """The one that starts at `first`, and where the next starts."""
        tokens, outer = self._tokens, []
        for at in self._outside_brackets(first, stop):
            outer.append(at)
            defines = tokens[at].text == "{" and self._opens_function(outer)
            if defines or tokens[at].text in (";", "}"):
                break
        after = min(self._closers.get(at, at) + 1, stop)
        cut = self._first_of((":", "=", "{"), outer[1:]) or after
        head, end = tokens[first:cut], tokens[after - 1].end

        if (name := self._function_name(outer)) or defines:
            body = (tokens[cut].start, end) if defines and cut < after else None
            return Declaration("function", head, end, [name] if name else [], body), after
        declaration = Declaration("other", head, end, list(self._declarators(outer)))
        opening = self._first_of(("{", "="), outer[1:])
        if (
            opening
            and tokens[opening].text == "{"
            and self._first_of(_CLASS_KEYS, outer) is not None
        ):
            closer = min(self._closers[opening], after - 1)
            declaration.kind, declaration.body = "type", (tokens[cut].start, tokens[closer].end)
            declaration.names += self._declarators([at for at in outer if at > closer])
            if self._first_of(("enum",), outer) is not None:
                declaration.names += filter(_is_name, tokens[opening:closer])
            elif depth < _MAX_DEPTH:
                declaration.members = list(self._scope(opening + 1, closer, depth + 1))
        return declaration, after

    def _outside_brackets(self, at: int, stop: int) -> Iterator[int]:
        """The positions of tokens. An opening bracket stands for all that it holds."""
        while at < stop:
            yield at
            text = self._tokens[at].text
            if text == "operator":  # Its symbol is no bracket.
                at = self._first_of(("(", ";"), range(at + 2, stop)) or stop
            elif text == "<" and self._tokens[at - 1].text.isidentifier():
                at = self._closing_angle(at, stop) + 1
            else:
                at = self._closers.get(at, at) + 1

    def _opens_function(self, outer: Sequence[int]) -> bool:
        """Whether the last of these, a brace, does: it could also open a type or a value."""
        before = self._tokens[outer[-1] - 1].text
        if self._first_of(("=",), outer) is not None:
            return False
        if self._function_name(outer):
            return self._first_of((":",), outer) is None or before in (")", "}", ".")
        return before == ")" and self._first_of(_CLASS_KEYS, outer) is None

    def _function_name(self, outer: Iterable[int]) -> Token | None:
        name = None
        for at in outer:
            token = self._tokens[at]
            if token.text in (":", "=", "{"):
                break
            if token.text == "(" and name and not self._is_attribute(at):
                return name
            name = token if _is_name(token) else name
        return None

    def _declarators(self, outer: Iterable[int]) -> Iterator[Token]:
        """For each item of a list, the last name before its size, its bases or its value."""
        name, named = None, False
        for token in map(self._tokens.__getitem__, outer):
            if token.text in (",", ";", ":", "=", "[", "{"):
                yield from [name] if name and not named else []
                name, named = None, token.text != ","
            elif _is_name(token):
                name = token

    def _first_of(self, texts: Container[str], positions: Iterable[int]) -> int | None:
        return next((at for at in positions if self._tokens[at].text in texts), None)

    def _is_attribute(self, parenthesis: int) -> bool:
        """Whether it follows a keyword, holds a pointer's name, or belongs to a leading macro."""
        before, inside = self._tokens[parenthesis - 1].text, self._text_at(parenthesis + 1)
        if _NOT_A_NAME.fullmatch(before) or inside in ("*", "&"):
            return True
        follows = self._text_at(self._closers[parenthesis] + 1)
        return before.isupper() and follows.isidentifier() and follows not in ("const", "noexcept")

    def _text_at(self, position: int) -> str:
        return self._tokens[position].text if position < len(self._tokens) else ""

    def _closing_angle(self, at: int, stop: int) -> int:
        """`at` itself, if it turns out to be no bracket."""
        depth, position = 0, at
        while position < stop and (text := self._tokens[position].text) not in (";", "{", "}"):
            depth += (text == "<") - (text == ">")
            if not depth:
                return position
            position = (self._closers[position] if text in _CLOSERS else position) + 1
        return at


def _is_name(token: Token) -> bool:
    return token.text.isidentifier() and not _NOT_A_NAME.fullmatch(token.text)


def _closers(tokens: Sequence[Token]) -> dict[int, int]:
    """Where each bracket closes, by its position. One that is left open runs to the end."""
    closers: dict[int, int] = {}
    pending: list[int] = []
    for position, (text, _) in enumerate(tokens):
        if text in _CLOSERS:
            closers[position] = len(tokens) - 1
            pending.append(position)
        elif pending and text == _CLOSERS[tokens[pending[-1]].text]:
            closers[pending.pop()] = position
    return closers


def _unbalanced(tokens: Sequence[Token]) -> bool:
    return sum((text in _CLOSERS) - (text in _CLOSERS.values()) for text, _ in tokens) != 0


def _words(tokens: Sequence[Token], apart: Sequence[Declaration]) -> Iterator[str]:
    pending = list(reversed(apart))
    for text, start in tokens:
        while pending and pending[-1].end <= start:
            pending.pop()
        if text.isidentifier() and not (pending and pending[-1].start <= start):
            yield text
