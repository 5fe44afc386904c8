"""Finds kernels and variables in compiled code, by their symbols or by their C++ names."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Collection, Iterable, Mapping

from gpu.compiler.binary import Cubin, Ptx, Variable, overload_name
from gpu.errors import Code, Failure

OVERLOAD = "__overload"
"""With a number, what tells the overloads of a kernel apart in its source."""

_demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
# Never freed: a compile ends its process, and others ask seldom.
_demangle.restype = ctypes.c_char_p


def demangle(symbol: str) -> str | None:
    """None for a C name, and past the demangler's limit of about a thousand characters."""
    text = _demangle(symbol.encode(), None, None, None) if symbol.startswith("_Z") else None
    return text.decode(errors="replace") if text else None


def cpp_name(symbol: str) -> str:
    """A kernel's or a variable's name as a pipeline would spell it."""
    text = (demangle(symbol) or symbol).replace("(anonymous namespace)::", "")
    name = split_outside_brackets(text.removeprefix("void "), "(")[0]
    return re.sub(rf"_(GLOBAL__N|INTERNAL)_\w+::|\[abi:[^]]*]|{OVERLOAD}\d+", "", name)


def split_outside_brackets(text: str, separator: str) -> list[str]:
    parts, start, depth = [], 0, 0
    for position, character in enumerate(text):
        if character == separator and not depth:
            parts.append(text[start:position])
            start = position + 1
        depth += (character in "<({") - (character in ">)}")
    return [*parts, text[start:]]


def look_up(
    unit: Ptx | Cubin, entries: Collection[str], variables: Mapping[str, Variable]
) -> tuple[dict[str, str], dict[str, Variable]]:
    """The symbol of each kernel that `unit` asks for, and each of its variables, by name."""
    kernels: dict[str, str] = {}
    for name in unit.kernels:
        match _symbols_named(name, entries):
            case [] if not unit.optional:
                raise kernel_not_found(name, "no entry has that name", map(cpp_name, entries))
            case [symbol]:
                kernels[name] = symbol
            case overloads:
                kernels |= {overload_name(name, i): symbol for i, symbol in enumerate(overloads)}
    found = ((name, _symbols_named(name, variables)) for name in unit.variables)
    return kernels, {name: variables[symbols[0]] for name, symbols in found if symbols}


def kernel_not_found(name: str, reason: str, known: Iterable[str]) -> Failure:
    detail = f"there is no kernel '{name}': {reason}"
    return Failure(Code.KernelNotFound, detail, kernel=name, kernels=sorted(set(known)))


def _symbols_named(name: str, symbols: Collection[str]) -> list[str]:
    if name in symbols:
        return [name]
    wanted = _plain(name)
    return [symbol for symbol in symbols if _plain(cpp_name(symbol)) == wanted]


def _plain(name: str) -> str:
    """With no spaces, and no suffixes to its numbers."""
    return re.sub(r"\s|\b(\d+)[uUlL]+\b", r"\1", name.removeprefix("::"))
