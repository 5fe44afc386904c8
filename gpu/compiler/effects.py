"""Which module variables each kernel may read or write. In doubt, it may do both."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from gpu.compiler.declarations import NAME, Declarations, Function

_INSTRUCTION = re.compile(
    r"(?:[\s{}]|[\w$%]++\s*+:(?!:))*+(?:@!?[\w$%]+\s+)?([a-z][\w.:]*)(.*)", re.DOTALL | re.ASCII
)
_LOADS = {"ld", "ldu", "prefetch", "prefetchu"}
_COMPARISONS = {"set", "setp", "isspacep"}
LITERALS = ("$str", "__unnamed_", "__cudart_", "__const_", "_ZTV")
"""What the compiler makes for strings, math tables, initializers and vtables: never written."""


@dataclass
class Effects:
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)


@dataclass
class _Uses:
    """What one function does with the addresses of variables."""

    written: set[str] = field(default_factory=set)
    published: set[str] = field(default_factory=set)
    """Stored where another kernel could find them."""


class ModuleEffects:
    def __init__(self, declared: Declarations) -> None:
        self._declared = declared
        symbols = {name for span in declared.spans for name in span.names}
        self._mentions = {
            **{name: set[str]() for name in symbols},
            **{alias: {function} for alias, function in declared.aliases.items()},
            **{name: _named(f.body) & symbols for name, f in declared.functions.items()},
            **{name: _named(v.initializer) & symbols for name, v in declared.variables.items()},
        }
        mutable = {
            name
            for name, variable in declared.variables.items()
            if variable.space == "global" and not name.startswith(LITERALS)
        }
        self._written: dict[str, set[str]] = {}
        self._published: set[str] = set()
        for name, function in declared.functions.items():
            uses = _trace(function, self._mentions[name] & mutable)
            self._written[name] = uses.written
            self._published |= uses.published
        for name in declared.variables:
            self._written[name] = self._mentions[name] & mutable
        self._indirect = _address_taken(declared)

    def reachable(self, *symbols: str) -> set[str]:
        """These, and the functions and variables that they name, directly or through others."""
        reached = closure(symbols, self._mentions)
        functions = self._declared.functions
        if any(_calls_by_pointer(functions[name]) for name in reached & functions.keys()):
            reached |= closure(self._indirect, self._mentions)
        return reached

    @property
    def may_recurse(self) -> bool:
        functions = self._declared.functions
        return bool(self._indirect) or any(
            name in closure(self._mentions[name], self._mentions)
            for name, function in functions.items()
            if not function.is_kernel
        )

    def of(self, kernel: str) -> Effects:
        effects = Effects(set(self._published), set(self._published))
        for name in self.reachable(kernel):
            effects.writes.update(self._written.get(name, ()))
            variable = self._declared.variables.get(name)
            if variable and variable.space != "shared" and not name.startswith(LITERALS):
                effects.reads.add(name)
        return effects


def _named(text: str) -> set[str]:
    return set(NAME.findall(text))


def closure(roots: Iterable[str], edges: Mapping[str, Iterable[str]]) -> set[str]:
    reached = set(roots)
    pending = list(reached)
    while pending:
        fresh = set(edges.get(pending.pop(), ())) - reached
        reached |= fresh
        pending += fresh
    return reached


def _calls_by_pointer(function: Function) -> bool:
    return ".callprototype" in function.body or ".calltargets" in function.body


def _address_taken(declared: Declarations) -> set[str]:
    if not any(map(_calls_by_pointer, declared.functions.values())):
        return set()
    return {name for name, function in declared.functions.items() if not function.is_kernel}


def _instructions(function: Function) -> Iterator[tuple[list[str], str]]:
    for statement in function.body.split(";"):
        if found := _INSTRUCTION.match(statement):
            yield found[1].split("."), found[2]


def _trace(function: Function, variables: set[str]) -> _Uses:
    """Follows addresses through registers, in no order, back from each use that is not a load."""
    if not variables:
        return _Uses()
    derives_from: defaultdict[str, set[str]] = defaultdict(set)
    written: set[str] = set()
    published: set[str] = set()
    for (opcode, *modifiers), operands in _instructions(function):
        if opcode in _LOADS or opcode in _COMPARISONS or "load" in modifiers:
            continue
        if opcode == "cp" and "shared" in "".join(modifiers).partition("global")[0]:
            continue
        if opcode == "call" or "[" in operands:
            written |= _named(operands)
            if not any(modifier.startswith(("param", "local", "shared")) for modifier in modifiers):
                published |= _named(operands.partition("]")[2])
            continue
        targets, _, sources = operands.partition("}" if operands.lstrip()[:1] == "{" else ",")
        for target in NAME.findall(targets):
            derives_from[target] |= _named(sources)
    return _Uses(
        closure(written, derives_from) & variables, closure(published, derives_from) & variables
    )
