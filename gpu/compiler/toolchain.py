"""From any kind of code to a binary: source becomes PTX, and PTX is assembled."""

from __future__ import annotations

from gpu.compiler.assembler import AssemblyError, assemble
from gpu.compiler.binary import Binary, Cubin, Ptx, Source, Unit
from gpu.compiler.compilation import Compilation
from gpu.compiler.diagnostics import compile_failure, diagnostic_at
from gpu.compiler.draft import Draft
from gpu.compiler.fatbin import read_cubin
from gpu.compiler.lines import source_files, source_line
from gpu.compiler.nvrtc import Nvrtc
from gpu.compiler.ptx import read_ptx
from gpu.errors import Code, Failure


class Toolchain:
    def __init__(self) -> None:
        self.nvrtc = Nvrtc()

    def compile(self, unit: Unit, arch: int) -> Binary:
        if isinstance(unit, Source):
            return self._source(unit, arch)
        code = read_cubin(unit, arch) if isinstance(unit, Cubin) else unit
        return _ptx(code, arch) if isinstance(code, Ptx) else code

    def _source(self, source: Source, arch: int) -> Binary:
        draft = Draft(source, self.nvrtc.has_header)
        binary = Compilation(self.nvrtc, source, draft, arch).run()
        try:
            return assemble(binary, arch, source)
        except AssemblyError as error:
            lines = {name: text.split("\n") for name, text in draft.original.items()}
            diagnostics = []
            for line, message in error.rejections:
                file, number = source_line(binary.ptx, line or 0, lines) or (None, 0)
                diagnostics.append(diagnostic_at(file, number, message, lines))
            log = "\n".join(rejection.message for rejection in error.rejections)
            raise compile_failure(draft.with_causes(diagnostics), log, draft.skipped) from None


def _ptx(unit: Ptx, arch: int) -> Binary:
    binary = read_ptx(unit, arch)
    try:
        return assemble(binary, arch)
    except AssemblyError as error:
        if all("requires ABI" in message for _, message in error.rejections):
            return binary  # A function with several results cannot be linked; the driver takes it.
        log, files = [], source_files(binary.ptx)
        for line, message in error.rejections:
            place = source_line(binary.ptx, line or 0, files)
            origin = " (from {}:{})".format(*place) if place else ""
            log.append(f"line {line}{origin}: {message}" if line else message)
        raise Failure(Code.PtxLoad, f"the PTX is malformed: {log[0]}", log="\n".join(log)) from None
