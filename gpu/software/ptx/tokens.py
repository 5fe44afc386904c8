"""PTX text as tokens, and the literals and constant expressions among them."""

from __future__ import annotations

import operator
import re
import struct
from collections.abc import Callable, Iterator

from gpu.driver.interface import DriverError
from gpu.software.ptx.syntax import Real, malformed

_TOKEN = re.compile(
    r"""
      [A-Za-z_$%][\w$]*(?:\.\w+(?:::\w+)*)*     # a name, with its modifiers
    | \.[A-Za-z_]\w*(?:::\w+)*                  # a directive
    | (?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?
    | \d\w*
    | \{[\d, ]{64,}+\}                          # a table of bytes, whole: they can be megabytes
    | //[^\n]* | /\*.*?(?:\*/|\Z)
    | "(?:[^"\\\n]|\\.)*+"
    | << | >> | \n | \S
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_INTEGER = re.compile(r"(0[xX][0-9a-fA-F]{1,32}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?")
_HEX_REAL = re.compile(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})")
_DECIMAL_REAL = re.compile(r"(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?", re.ASCII)
_NAME = re.compile(r"[A-Za-z_$%]", re.ASCII)

_OPERATORS: dict[str, tuple[int, Callable[[int, int], int]]] = {
    "|": (1, operator.or_),
    "^": (2, operator.xor),
    "&": (3, operator.and_),
    "<<": (4, lambda a, b: a << b % 64),
    ">>": (4, lambda a, b: a >> b % 64),
    "+": (5, operator.add),
    "-": (5, operator.sub),
    "*": (6, operator.mul),
    "/": (6, lambda a, b: abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)),
}


def is_name(token: str) -> bool:
    return bool(_NAME.match(token))


def _scan(text: str) -> Iterator[tuple[str, int]]:
    line = 1
    for match in _TOKEN.finditer(text.removeprefix("\ufeff")):
        token = match[0]
        if token.startswith(("\n", "//", "/*")):
            line += token.count("\n")
        else:
            yield token, line
    while True:
        yield "", line


class Tokens:
    """A cursor. `next` is the token under it, and empty at the end of the text."""

    def __init__(self, text: str) -> None:
        self._rest = _scan(text)
        self.next, self.line = next(self._rest)

    def unexpected(self, wanted: str) -> DriverError:
        found = repr(self.next[:40]) if self.next else "the end of the text"
        return malformed(self.line, f"expected {wanted}, found {found}")

    def take(self) -> str:
        token = self.next
        if not token:
            raise self.unexpected("more")
        self.next, self.line = next(self._rest)
        return token

    def accept(self, *tokens: str) -> str | None:
        return self.take() if self.next in tokens else None

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(repr(token))

    def skip_past(self, token: str) -> None:
        while self.take() != token:
            pass

    def commas(self, closer: str | None = None) -> Iterator[None]:
        """Yields before each item of a list. Only a list with a closer may be empty."""
        if closer and self.accept(closer):
            return
        yield
        while self.accept(","):
            yield
        if closer:
            self.expect(closer)

    def name(self) -> str:
        if not is_name(self.next):
            raise self.unexpected("a name")
        return self.take()

    def natural(self) -> int:
        match = _INTEGER.fullmatch(self.next)
        if not match:
            raise self.unexpected("an integer")
        self.take()
        digits = match[1]
        return int(digits, 8 if digits.isdigit() and digits[0] == "0" else 0) % 2**64

    def integer(self) -> int:
        value = self.constant()
        if isinstance(value, Real):
            raise malformed(self.line, "expected an integer, found a fraction")
        return value

    def constant(self, precedence: int = 0) -> int | Real:
        left = self._primary()
        while self.next in _OPERATORS and _OPERATORS[self.next][0] > precedence:
            symbol = self.take()
            level, apply = _OPERATORS[symbol]
            right = self.constant(level)
            if isinstance(left, Real) or isinstance(right, Real) or (symbol == "/" and not right):
                raise malformed(self.line, f"cannot evaluate {symbol!r} here")
            left = (apply(left, right) + 2**63) % 2**64 - 2**63
        return left

    def _primary(self) -> int | Real:
        if self.accept("("):
            value = self.constant()
            self.expect(")")
            return value
        if self.accept("+"):
            return self._primary()
        if sign := self.accept("-", "~"):
            value = self._primary()
            if isinstance(value, Real):
                return Real(value.bits ^ 1 << value.width - 1, value.width)
            return -value if sign == "-" else ~value
        if self.accept("WARP_SZ"):
            return 32
        if match := _HEX_REAL.fullmatch(self.next):
            self.take()
            return Real(int(match[1], 16), 32) if match[1] else Real(int(match[2], 16), 64)
        if _DECIMAL_REAL.fullmatch(self.next):
            return Real(int.from_bytes(struct.pack("<d", float(self.take())), "little"), 64)
        return self.natural()


def bits_of(literal: int | Real, type_name: str, width: int) -> int | None:
    """A literal as the bits of a value of that type, or None if it cannot be one."""
    floating = type_name in ("f32", "f64")
    if isinstance(literal, Real):
        if literal.width == width:
            return literal.bits
        raw = literal.bits.to_bytes(literal.width // 8, "little")
        (number,) = struct.unpack("<f" if literal.width == 32 else "<d", raw)
    else:
        number = literal
    if not floating:
        return number % 2**width if isinstance(number, int) else None
    return int.from_bytes(struct.pack("f" if width == 32 else "d", number), "little")
