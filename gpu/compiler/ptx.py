"""Describes the kernels and variables of PTX, whether a user wrote it or NVRTC did."""

from __future__ import annotations

import re

from gpu.compiler.binary import Binary, Signature, Variable
from gpu.compiler.declarations import Declarations, malformed, read_declarations, without_comments
from gpu.compiler.effects import ModuleEffects
from gpu.errors import Code, Failure

NEWEST_VERSION = (9, 0)
"""That of CUDA 13.0, whose driver is the oldest that we run on."""

_HEADER = re.compile(r"\s*\.version\s+(\d{1,4})\.(\d{1,4})\s+\.target\s+(\w{1,40})")
_TARGET = re.compile(r"(?:sm|compute)_(\d{2,3})([af]?)")


def read_ptx(text: str, arch: int) -> Binary:
    """Checks the header and the declarations. The device checks the instructions as it loads."""
    # Comments go because the driver refuses any that are not ASCII.
    ptx = without_comments(text.removeprefix("\ufeff").rstrip("\0").replace("\r\n", "\n"))
    if stray := re.search(r"[^\t-\r -~]", ptx):
        line = ptx.count("\n", 0, stray.start()) + 1
        raise malformed(f"U+{ord(stray[0]):04X} may stand only in a comment", line)
    _check_header(ptx, arch)
    kernels, variables = describe(read_declarations(ptx))
    return Binary(b"", ptx, kernels, variables)


def describe(declared: Declarations) -> tuple[dict[str, Signature], dict[str, Variable]]:
    """Every kernel and every `__device__` or `__constant__` variable, by symbol."""
    module = ModuleEffects(declared)
    kernels = {}
    for symbol, function in declared.functions.items():
        if function.is_kernel:
            effects = module.of(symbol)
            kernels[symbol] = Signature(
                symbol,
                function.parameters,
                static_shared=_static_shared(declared, module.reachable(symbol)),
                max_threads=function.max_threads,
                reads=frozenset(effects.reads),
                writes=frozenset(effects.writes),
            )
    written = {symbol for kernel in kernels.values() for symbol in kernel.writes}
    return kernels, {
        symbol: Variable(symbol, storage.size, symbol in written)
        for symbol, storage in declared.variables.items()
        if storage.space != "shared"
    }


def _static_shared(declared: Declarations, symbols: set[str]) -> int:
    total = 0
    for symbol in sorted(symbols):
        function = declared.functions.get(symbol)
        for storage in function.shared if function else [declared.variables[symbol]]:
            if storage.space == "shared" and storage.size:
                total += -total % storage.alignment + storage.size
    return total


def _check_header(ptx: str, arch: int) -> None:
    header = _HEADER.match(ptx)
    if not header:
        raise malformed("it must start with .version and .target", 1)
    major, minor, target = int(header[1]), int(header[2]), header[3]
    if (major, minor) > NEWEST_VERSION:
        raise Failure(
            Code.InvalidPtxVersion,
            "PTX {}.{} is newer than {}.{}".format(major, minor, *NEWEST_VERSION),
            major=major,
            minor=minor,
        )
    if not _runs_on(target, arch):
        raise Failure(
            Code.InvalidTarget, f"PTX for {target} does not run on sm_{arch}", target=target
        )
    if not re.search(r"\.address_size\s+64\b", ptx):
        raise malformed("it must declare .address_size 64")


def _runs_on(target: str, arch: int) -> bool:
    found = _TARGET.fullmatch(target)
    if not found or int(found[1]) > arch:
        return False
    wanted, suffix = int(found[1]), found[2]
    return {"": True, "a": wanted == arch, "f": wanted // 10 == arch // 10}[suffix]
