"""Describes the kernels and variables of PTX, whether a user wrote it or NVRTC did."""

from __future__ import annotations

import re
from collections.abc import Mapping, Set
from functools import cached_property
from pathlib import Path

from gpu.compiler.binary import Binary, Ptx, Signature, Unit, Variable
from gpu.compiler.declarations import malformed, read_declarations, without_comments
from gpu.compiler.effects import ModuleEffects
from gpu.compiler.names import look_up
from gpu.errors import Code, Failure

HEADER = re.compile(
    r"\s*\.version\s+(?P<major>\d{1,4})\.(?P<minor>\d{1,4})\s+\.target\s+(?P<target>\w{1,40})"
)
TARGET = re.compile(r"(?:sm|compute)_(\d{2,3})([af]?)")

_TARGETS = re.compile(r"\.target\s+\w+(\s*,\s*\w+)*")
_DEBUG_TARGET = re.compile(r"(\.target\b[^\n]*?),\s*debug\b")
_GRID_WORKSPACE = re.compile(r"%envreg[12]\b")
"""Where the driver puts the address of a cooperative launch's barrier."""
_GRID_SYNC = without_comments(Path(__file__).with_name("grid_sync.ptx").read_text())
_GRID_SYNC_EXTERN = re.compile(
    r"\.extern\s+\.func\s*\([^()]*\)\s*(cudaCGGetIntrinsicHandle|cudaCGSynchronize)\s*\([^()]*\)\s*;"
)


class PtxModule:
    def __init__(self, ptx: str) -> None:
        self._text = without_comments(ptx)
        self._declared = read_declarations(self._text)
        self._effects = ModuleEffects(self._declared)
        self.entries = {name: f for name, f in self._declared.functions.items() if f.is_kernel}

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """Every `__device__` or `__constant__` variable, by symbol."""
        written = {symbol for entry in self.entries for symbol in self._effects.of(entry).writes}
        return {
            symbol: Variable(symbol, storage.size, symbol in written)
            for symbol, storage in self._declared.variables.items()
            if storage.space != "shared"
        }

    def signature(self, symbol: str) -> Signature:
        """All that the text tells; the rest is for the assembler to add."""
        entry, effects = self.entries[symbol], self._effects.of(symbol)
        functions = self._declared.functions
        called = self._effects.reachable(symbol) & functions.keys()
        return Signature(
            symbol,
            entry.parameters,
            max_threads=entry.max_threads,
            block=entry.block,
            cluster=entry.cluster,
            cooperative=any(_GRID_WORKSPACE.search(functions[name].body) for name in called),
            reads=frozenset(effects.reads),
            writes=frozenset(effects.writes),
        )

    def select(
        self, unit: Unit, kernels: Mapping[str, Signature], variables: Mapping[str, Variable]
    ) -> Binary:
        """A binary of these and what they use, with no cubin yet."""
        asked = {variable.symbol for variable in variables.values()}
        written = {symbol for kernel in kernels.values() for symbol in kernel.writes}
        others = {symbol: self.variables[symbol] for symbol in sorted(written - asked)}
        roots = asked | written | {kernel.symbol for kernel in kernels.values()}
        whole = not (unit.kernels or unit.variables)
        text = self._text if whole else self._only(self._effects.reachable(*roots))
        return Binary(b"", text, kernels, {**others, **variables})

    def _only(self, kept: Set[str]) -> str:
        """The text without what is not `kept`. Every line keeps its number."""
        spans = self._declared.spans
        if all(kept >= set(span.names) or span.names[0].startswith(".") for span in spans):
            return self._text
        # A debugger's tables name everything, so they go too. Line numbers need only the strings.
        kept = kept | {".debug_str"}
        parts, done = [], 0
        for names, start, end in spans:
            if kept.isdisjoint(names):
                parts += [self._text[done:start], "\n" * self._text.count("\n", start, end)]
                done = end
        return _DEBUG_TARGET.sub(r"\1", "".join([*parts, self._text[done:]]), count=1)


def read_ptx(unit: Ptx, arch: int) -> Binary:
    """Checks the header and the declarations. The assembler checks the instructions."""
    # Comments go because the assembler refuses any that are not ASCII.
    ptx = without_comments(unit.text.removeprefix("\ufeff").rstrip("\0").replace("\r\n", "\n"))
    if stray := re.search(r"[^\t-\r -~]", ptx):
        line = ptx.count("\n", 0, stray.start()) + 1
        raise malformed(f"U+{ord(stray[0]):04X} may stand only in a comment", line)
    _check_header(ptx, arch)
    if ".address_size" not in ptx:  # The assembler knows only this one.
        ptx = _TARGETS.sub(r"\g<0> .address_size 64", ptx, count=1)
    module = PtxModule(_GRID_SYNC_EXTERN.sub(_definition, ptx))
    kernels, variables = look_up(unit, module.entries, module.variables)
    signatures = {name: module.signature(symbol) for name, symbol in kernels.items()}
    return module.select(unit, signatures, variables)


def _definition(extern: re.Match[str]) -> str:
    """Ours, on the first line of the declaration that it replaces."""
    [span] = [span for span in read_declarations(_GRID_SYNC).spans if extern[1] in span.names]
    return " ".join(_GRID_SYNC[span.start : span.end].split()) + "\n" * extern[0].count("\n")


def _check_header(ptx: str, arch: int) -> None:
    header = HEADER.match(ptx)
    if not header:
        raise malformed("it must start with .version and .target", 1)
    if not runs_on(target := header["target"], arch):
        raise Failure(
            Code.InvalidTarget, f"PTX for {target} does not run on sm_{arch}", target=target
        )
    if re.search(r"\.address_size\s+(?!\s|64\b)", ptx):
        raise malformed("it must declare .address_size 64")


def runs_on(target: str, arch: int) -> bool:
    found = TARGET.fullmatch(target)
    if not found or int(found[1]) > arch:
        return False
    wanted, suffix = int(found[1]), found[2]
    return {"": True, "a": wanted == arch, "f": wanted // 10 == arch // 10}[suffix]
