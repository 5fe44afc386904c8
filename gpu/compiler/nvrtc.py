"""Compiles one source to PTX with NVRTC, in this process."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cuda.bindings import nvrtc

from gpu.compiler.binary import LARGEST_CODE, Source
from gpu.compiler.headers import (
    PRELUDE,
    adapted_to_nvrtc,
    cuda_include_folder,
    is_host_header,
    stand_in_headers,
)
from gpu.compiler.lines import LIBRARY
from gpu.compiler.options import nvrtc_options
from gpu.compiler.signatures import without_probes
from gpu.errors import Code, Failure, in_bytes

_DEFINES = "<defines>"
"""A header, since a macro given as an option, such as T, would break NVRTC's own declarations."""

_HOST_CODE_AS_DEVICE = ("--device-as-default-execution-space", "--define-macro=__graphreel_no_host")
"""Lets a source keep the functions that it shares with its host program."""

_FILE_DIRECTIVE = re.compile(r'^(\s?\.file\s+\d+ ")([^"\n]*)".*', re.MULTILINE)


@dataclass(frozen=True)
class Output:
    log: str
    ptx: str = ""
    """Empty if the compile failed."""
    lowered: Mapping[str, str] = field(default_factory=dict)


class Nvrtc:
    def __init__(self) -> None:
        self.include_folder = cuda_include_folder()
        self._stand_ins = stand_in_headers()

    def has_header(self, name: str) -> bool:
        """Whether it is one of CUDA's that compiles here, or has a stand-in."""
        folders = self.include_folder, self.include_folder / "cccl"
        on_disk = ".." not in name and any(os.path.isfile(f"{each}/{name}") for each in folders)
        return name in self._stand_ins or (on_disk and not is_host_header(name))

    def run(
        self,
        source: Source,
        files: Mapping[str, str],
        arch: int,
        names: Sequence[str],
        *,
        host_as_device: bool,
    ) -> Output:
        """`files` stand in for the source's own. `names` are expressions to lower to symbols."""
        options = [*self._own_options(arch), *nvrtc_options(source)]
        options += _HOST_CODE_AS_DEVICE if host_as_device else ()
        headers = self._stand_ins | adapted_to_nvrtc(files)
        headers[_DEFINES] = "".join(f"#define {n} {v}\n" for n, v in source.defines.items())
        text = headers.pop(source.file)
        _, program = nvrtc.nvrtcCreateProgram(
            text.encode(),
            source.file.encode(),
            len(headers),
            _encoded(list(headers.values())),
            _encoded(list(headers)),
        )
        for name in names:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        (result,) = nvrtc.nvrtcCompileProgram(program, len(options), _encoded(options))
        log = self._text(
            read_output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        )
        if result == nvrtc.nvrtcResult.NVRTC_SUCCESS:
            ptx = self._text(read_output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
            output = Output(
                log,
                _with_plain_file_names(without_probes(ptx), source),
                {n: nvrtc.nvrtcGetLoweredName(program, n.encode())[1].decode() for n in names},
            )
        else:
            output = Output(log or result.name)
        nvrtc.nvrtcDestroyProgram(program)
        return output

    def _own_options(self, arch: int) -> list[str]:
        known = [each for each in nvrtc.nvrtcGetSupportedArchs()[1] if each <= arch]
        if not known:
            raise Failure(
                Code.InvalidTarget,
                f"CUDA 13 cannot compile for sm_{arch}",
                hint="Use a GPU of compute capability 7.5 or later.",
                target=f"sm_{arch}",
            )
        # Code for this very device may use all that it has. A newer one takes portable code.
        suffix = "a" if max(known) == arch >= 90 else ""
        return [
            f"--gpu-architecture=compute_{max(known)}{suffix}",
            f"--include-path={self.include_folder}",
            f"--include-path={self.include_folder / 'cccl'}",
            f"--pre-include={PRELUDE}",
            f"--pre-include={_DEFINES}",
            "--device-int128",
            "--diag-suppress=47",  # libcu++ defines some of the prelude's macros again.
            "--generate-line-info",
            "--no-cache",  # NVRTC's own cache would start the driver.
        ]

    def _text(self, raw: bytes) -> str:
        text = raw.replace(b"\0", b"").decode(errors="replace")
        for folder in (self.include_folder / "cccl", self.include_folder):
            text = text.replace(str(folder), LIBRARY)
        return text


def _encoded(texts: Sequence[str]) -> list[bytes]:
    return [text.encode() for text in texts]


def read_output(program: Any, get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
    _, size = get_size(program)
    if size > LARGEST_CODE:
        raise Failure(
            Code.TooLarge,
            f"the compiled code is {in_bytes(size)}; the limit is {in_bytes(LARGEST_CODE)}",
            hint="Pass large tables as constants, not as initialized variables.",
            stage="compile",
            limit=LARGEST_CODE,
        )
    buffer = bytearray(size)
    get(program, buffer)
    return bytes(buffer)


def _with_plain_file_names(ptx: str, source: Source) -> str:
    """NVRTC puts the working directory before the name of each file that it got from memory."""

    def rename(directive: re.Match[str]) -> str:
        name = directive[2].lstrip("/")
        is_users = name == source.file or name in source.headers
        if not is_users and not name.startswith(LIBRARY):
            name = f"{LIBRARY}/{name}"
        return f'{directive[1]}{name}"'

    return _FILE_DIRECTIVE.sub(rename, ptx)
