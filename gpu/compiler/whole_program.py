"""Assembles PTX as a whole program, with the assembler inside NVRTC.

nvJitLink makes only relocatable code, in which the slow path of a division is a call by the full
convention: a norm took 50 registers where a whole program takes 32. NVRTC takes no PTX, but it
passes inline assembly through untouched, so the module goes in as that.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from cuda.bindings import nvrtc

from gpu.compiler.nvrtc import read_output

_LONGEST_LINE = 1 << 20
"""NVRTC is slow over a longer one, which only a huge table has."""
_HEADER_END = re.compile(r"\.address_size\s+64")


def assemble_whole(ptx: str, target: str, options: Sequence[str]) -> tuple[bytes, str] | None:
    """The cubin and the log. None if it fails, as it does for PTX newer than NVRTC's."""
    body = _HEADER_END.split(ptx, maxsplit=1)[-1]
    if max(map(len, body.split("\n"))) > _LONGEST_LINE:
        return None
    # It closes the function that holds it, and opens another for that one's last brace.
    assembly = json.dumps(f"}}{body}\n.func __graphreel_after() {{")
    text = f'extern "C" __global__ void __graphreel_before() {{ asm({assembly}); }}'
    flags = [f"--gpu-architecture={target}", "--ptxas-options=-v", "--no-cache", *options]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"module.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]:
            return None
        if body.encode() not in read_output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX):
            return None
        log = read_output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        cubin = read_output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return cubin, log.decode(errors="replace")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
