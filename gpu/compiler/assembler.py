"""Assembles PTX into a cubin, in this process. nvJitLink judges the PTX, and words the errors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from cuda.bindings import nvjitlink

from gpu.compiler.binary import Binary, Signature, Source
from gpu.compiler.cubin import CubinFile
from gpu.compiler.declarations import read_declarations
from gpu.compiler.effects import ModuleEffects
from gpu.compiler.names import demangle
from gpu.compiler.options import assembler_options
from gpu.compiler.ptx import HEADER
from gpu.compiler.waits import FIRST_ARCH, with_waits
from gpu.compiler.whole_program import assemble_whole
from gpu.errors import Code, Failure

_INPUT = "input.ptx"
_ERROR = re.compile(
    r"^(?:ptxas )?(?:[^\n;]*line (?P<line>\d+); )?(?:error|fatal) *: (?P<message>.*)", re.MULTILINE
)
_UNDEFINED = re.compile(r"Undefined reference to '([^']+)'")
_TOO_NEW = re.compile(r"Unsupported \.version (\d+)\.(\d+); current version is '([\d.]+)'")
_SPILLS = re.compile(r"properties for (\S+)\n.* (\d+) bytes spill stores, (\d+) bytes spill loads")
_EXPORTED_FUNCTION = re.compile(r"\.(?:visible|weak)(?=\s+\.func\b)")
_MAX_ERRORS = 50


class Rejection(NamedTuple):
    line: int | None
    """Of the PTX."""
    message: str


class AssemblyError(Exception):
    def __init__(self, rejections: Sequence[Rejection]) -> None:
        super().__init__(rejections)
        self.rejections = rejections


def assemble(binary: Binary, arch: int, source: Source | None = None) -> Binary:
    """Adds the waits, the cubin, and each kernel's needs. `source` is what NVRTC made it from."""
    if arch < FIRST_ARCH:
        return _assemble(binary, arch, source)
    if source is not None:
        return _assemble(with_waits(binary, trust_own=source.trust_waits), arch, source)
    # The wait needs a target that has lost some old instructions, such as a plain `shfl`.
    with suppress(AssemblyError):
        return _assemble(with_waits(binary, trust_own=False), arch, None)
    return _assemble(binary, arch, None)


def _assemble(binary: Binary, arch: int, source: Source | None) -> Binary:
    # A function that only its module sees is given no more registers than its callers may have.
    ptx = _EXPORTED_FUNCTION.sub("", binary.ptx)
    target = f"sm_{arch}{'a' if arch >= 90 else ''}"
    if not (known := _knows(target)):
        # The driver will assemble it. This run only checks it, and estimates its needs.
        header = HEADER.match(ptx)
        target = header["target"] if header and _knows(header["target"]) else "sm_75"
    options = [] if source is None else assembler_options(source)
    linked = _link(ptx, target, options) if source is None else None
    calls = ModuleEffects(read_declarations(ptx))
    # Only linked code tells the frame of each function, which a recursion's stack is made of.
    whole = None if calls.may_recurse else assemble_whole(ptx, target, options)
    cubin, log = whole or linked or _link(ptx, target, options)
    built = CubinFile(cubin)
    spills = {name: int(stores) + int(loads) for name, stores, loads in _SPILLS.findall(log)}

    def measured(kernel: Signature) -> Signature:
        needs = built.signature(kernel.symbol)
        return replace(
            kernel,
            static_shared=needs.static_shared,
            registers=needs.registers,
            local=needs.local,
            recursive=needs.recursive,
            spills=sum(spills.get(f, 0) for f in calls.reachable(kernel.symbol)),
        )

    kernels = {name: measured(kernel) for name, kernel in binary.kernels.items()}
    return replace(binary, cubin=cubin if known else b"", kernels=kernels)


def _knows(target: str) -> bool:
    try:
        nvjitlink.destroy(nvjitlink.create(1, [f"-arch={target}"]))
    except nvjitlink.nvJitLinkError:
        return False
    return True


def _link(ptx: str, target: str, options: Sequence[str]) -> tuple[bytes, str]:
    """The cubin and the log."""
    flags = [
        f"-arch={target}",
        "-no-cache",
        "-lineinfo",
        *(f"-Xptxas={o}" for o in ("-v", *options)),
    ]
    linker = nvjitlink.create(len(flags), flags)

    def read(get_size: Callable[[int], int], get: Callable[[int, bytearray], None]) -> bytes:
        get(linker, buffer := bytearray(get_size(linker)))
        return bytes(buffer)

    try:
        data = ptx.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), _INPUT)
        nvjitlink.complete(linker)
        cubin = read(nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin)
        log = read(nvjitlink.get_info_log_size, nvjitlink.get_info_log)
        return cubin, log.decode(errors="replace")
    except nvjitlink.nvJitLinkError as error:
        log = read(nvjitlink.get_error_log_size, nvjitlink.get_error_log)
        raise _explain(log.decode(errors="replace").strip("\0\n ") or str(error), ptx) from None
    finally:
        nvjitlink.destroy(linker)


def _explain(log: str, ptx: str) -> AssemblyError | Failure:
    if found := _TOO_NEW.search(log):
        major, minor, newest = int(found[1]), int(found[2]), found[3]
        return Failure(
            Code.InvalidPtxVersion,
            f"PTX {major}.{minor} is newer than {newest}",
            hint="Generate older PTX, or upgrade the server's nvidia-nvjitlink package.",
            major=major,
            minor=minor,
        )
    rejections = list(_rejections(log, ptx))
    if not rejections or re.search("out of memory|memory allocation", log, re.IGNORECASE):
        return Failure(Code.PtxGeneration, f"the assembler gave no code: {log[-500:]}")
    return AssemblyError(rejections)


def _rejections(log: str, ptx: str) -> Iterator[Rejection]:
    for error in list(_ERROR.finditer(log))[:_MAX_ERRORS]:
        line, message = int(error["line"] or 0) or None, error["message"]
        if undefined := _UNDEFINED.match(message):
            symbol = undefined[1]
            uses = list(re.finditer(rf"(?<![\w$]){re.escape(symbol)}(?![\w$])", ptx))
            line = ptx.count("\n", 0, uses[-1].start()) + 1 if uses else None
            message = f"Unresolved extern function or variable '{demangle(symbol) or symbol}'"
        if "aborted due to errors" not in message:
            yield Rejection(line, message)
