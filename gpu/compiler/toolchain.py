"""From any kind of code to a binary: source becomes PTX, and PTX is assembled."""

from __future__ import annotations

from gpu.compiler.assembler import AssemblyError, assemble
from gpu.compiler.binary import Binary, Ptx, Source, Unit
from gpu.compiler.diagnostics import compile_failure, diagnostic_at
from gpu.compiler.lines import source_line
from gpu.compiler.nvrtc import Nvrtc, user_files
from gpu.compiler.options import assembler_options
from gpu.compiler.ptx import read_ptx
from gpu.errors import Code, Failure


class Toolchain:
    def __init__(self) -> None:
        self.nvrtc = Nvrtc()

    def compile(self, unit: Unit, arch: int) -> Binary:
        return self._source(unit, arch) if isinstance(unit, Source) else _ptx(unit, arch)

    def _source(self, source: Source, arch: int) -> Binary:
        binary = self.nvrtc.compile(source, arch)
        try:
            return assemble(binary, arch, assembler_options(source), trust_waits=source.trust_waits)
        except AssemblyError as error:
            lines = {name: text.split("\n") for name, text in user_files(source).items()}
            diagnostics = []
            for line, message in error.rejections:
                file, number = source_line(binary.ptx, line or 0, lines) or (None, 0)
                diagnostics.append(diagnostic_at(file, number, message, lines))
            log = "\n".join(rejection.message for rejection in error.rejections)
            raise compile_failure(diagnostics, log) from None


def _ptx(unit: Ptx, arch: int) -> Binary:
    try:
        return assemble(read_ptx(unit, arch), arch)
    except AssemblyError as error:
        log = [f"line {line}: {message}" if line else message for line, message in error.rejections]
        raise Failure(Code.PtxLoad, f"the PTX is malformed: {log[0]}", log="\n".join(log)) from None
