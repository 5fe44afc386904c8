"""Compiles one source to PTX with NVRTC, in this process."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cuda.bindings import nvrtc

from gpu.compiler.binary import Binary, Signature, Source, Variable
from gpu.compiler.declarations import without_comments
from gpu.compiler.diagnostics import NAME_EXPRESSIONS, compile_failure, diagnostics_in
from gpu.compiler.headers import (
    PRELUDE,
    adapted_to_nvrtc,
    cuda_include_folder,
    stand_in_headers,
)
from gpu.compiler.names import cpp_name, kernel_not_found
from gpu.compiler.options import nvrtc_options
from gpu.compiler.ptx import PtxModule
from gpu.compiler.signatures import (
    parameters_of,
    probe_of,
    probe_of_variable,
    without_probes,
)
from gpu.errors import Code, Failure, in_bytes

LIBRARY = "<cuda>"
"""Stands for the folder of CUDA's headers, in messages and in the PTX's `.file` names."""

_DEFINES = "<defines>"
"""A header, since a macro given as an option, such as T, would break NVRTC's own declarations."""

_NOT_GLOBAL = "it is not __global__"
_LARGEST_CODE = 256 << 20
_HOST_CODE_AS_DEVICE = ("--device-as-default-execution-space", "--define-macro=__graphreel_no_host")
"""Lets a source keep the functions that it shares with its host program."""

_FILE_DIRECTIVE = re.compile(r'^(\s?\.file\s+\d+ ")([^"\n]*)".*', re.MULTILINE)
_SCOPE_OR_TEMPLATE_KERNEL = re.compile(
    r"\bnamespace\s+(?P<namespace>[\w:]+)\s*\{|[{}]"
    r"|\btemplate\s*<[^;{}]{0,500}?\b__global__\b[^;{}]{0,200}?\b(?!__)(?P<kernel>\w+)\s*\("
)


@dataclass(frozen=True)
class _Output:
    log: str
    ptx: str = ""
    """Empty if the compile failed."""
    lowered: Mapping[str, str] = field(default_factory=dict)


class Nvrtc:
    def __init__(self) -> None:
        self.include_folder = cuda_include_folder()
        self._stand_ins = stand_in_headers()

    def compile(self, source: Source, arch: int) -> Binary:
        """The result has no cubin yet."""
        names = [
            *source.kernels,
            *map(probe_of, source.kernels),
            *(f"&{name}" for name in source.variables),
        ]
        probes = list(map(probe_of_variable, source.variables))
        output = self._run(source, arch, names + probes)
        # A variable whose type has no name cannot be probed, and is then taken for a struct.
        if not output.ptx and (kept := [p for p in probes if p not in output.log]) != probes:
            output = self._run(source, arch, names + kept)
        if not output.ptx:
            raise self._explain(source, arch, output.log)
        module = PtxModule(output.ptx)
        for name in source.kernels:
            if output.lowered[name] not in module.entries:
                raise self._kernel_not_found(source, arch, name, _NOT_GLOBAL)
        kernels = {name: _signature(name, output, module) for name in source.kernels}
        return module.select(kernels, _variables(source, output, module))

    def _run(self, source: Source, arch: int, names: Sequence[str]) -> _Output:
        options = [*self._own_options(arch), *nvrtc_options(source)]
        output = self._attempt(source, names, options)
        if not output.ptx and "not allowed in JIT mode" in output.log:
            # Not from the start, as it also makes a variable of every static member constant.
            output = self._attempt(source, names, [*options, *_HOST_CODE_AS_DEVICE])
        return output

    def _attempt(self, source: Source, names: Sequence[str], options: Sequence[str]) -> _Output:
        headers = self._stand_ins | adapted_to_nvrtc(user_files(source))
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
        log = self._text(_read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        if result == nvrtc.nvrtcResult.NVRTC_SUCCESS:
            ptx = self._text(_read(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
            output = _Output(
                log,
                _with_plain_file_names(without_probes(ptx), source),
                {n: nvrtc.nvrtcGetLoweredName(program, n.encode())[1].decode() for n in names},
            )
        else:
            output = _Output(log or result.name)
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

    def _explain(self, source: Source, arch: int, log: str) -> Failure:
        diagnostics = diagnostics_in(log, user_files(source))
        if not diagnostics or re.search("(error|fatal) *: out of memory", log, re.IGNORECASE):
            return Failure(Code.PtxGeneration, f"NVRTC gave no code: {log.strip()[-500:]}")
        if all(diagnostic["file"] == NAME_EXPRESSIONS for diagnostic in diagnostics):
            reason = diagnostics[0]["message"]
            if "non-__global__ function" in reason:
                reason = _NOT_GLOBAL
            blamed = re.search(r"#pragma nv_mangled_name (.*)", log)
            expression = blamed[1].strip() if blamed else ""
            for name in source.kernels:
                if expression in (name, probe_of(name)):
                    return self._kernel_not_found(source, arch, name, reason)
            if expression.startswith("&"):
                return _variable_not_found(expression[1:], reason)
        return compile_failure(diagnostics, log)

    def _kernel_not_found(self, source: Source, arch: int, name: str, reason: str) -> Failure:
        ptx = self._run(source, arch, ()).ptx
        kernels = set(map(cpp_name, re.findall(r"\.entry ([\w$]+)", ptx)))
        # A template that nothing instantiates leaves no trace in the PTX.
        for text in user_files(source).values():
            kernels.update(_template_kernels(without_comments(text)))
        return kernel_not_found(name, reason, kernels)


def _template_kernels(text: str) -> Iterator[str]:
    scopes: list[str | None] = []
    for found in _SCOPE_OR_TEMPLATE_KERNEL.finditer(text):
        if found["kernel"]:
            yield "::".join([*filter(None, scopes), f"{found['kernel']}<...>"])
        elif found[0] == "}":
            del scopes[-1:]
        else:
            scopes.append(found["namespace"])


def user_files(source: Source) -> dict[str, str]:
    files = {**source.headers, source.file: source.text}
    return {name: text.removeprefix("\ufeff") for name, text in files.items()}


def _encoded(texts: Sequence[str]) -> list[bytes]:
    return [text.encode() for text in texts]


def _read(program: Any, get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
    _, size = get_size(program)
    if size > _LARGEST_CODE:
        raise Failure(
            Code.TooLarge,
            f"the compiled code is {in_bytes(size)}; the limit is {in_bytes(_LARGEST_CODE)}",
            hint="Pass large tables as constants, not as initialized variables.",
            stage="compile",
            limit=_LARGEST_CODE,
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


def _signature(name: str, output: _Output, module: PtxModule) -> Signature:
    kernel = module.signature(output.lowered[name])
    sizes = [parameter.size for parameter in kernel.parameters]
    return replace(kernel, parameters=parameters_of(output.lowered[probe_of(name)], sizes))


def _variables(source: Source, output: _Output, module: PtxModule) -> dict[str, Variable]:
    found = {}
    for name in source.variables:
        if (variable := module.variables.get(output.lowered[f"&{name}"])) is None:
            raise _variable_not_found(name, "it is neither __device__ nor __constant__")
        probe = output.lowered.get(probe_of_variable(name))
        found[name] = replace(variable, dtype=parameters_of(probe, [8])[0].dtype if probe else None)
    return found


def _variable_not_found(name: str, reason: str) -> Failure:
    return Failure(
        Code.InvalidParameter,
        f"the source has no variable '{name}': {reason}",
        hint="Each key of `symbols` is a variable's C++ name, with its namespace.",
        field="symbols",
        expected="the name of a __device__ or __constant__ variable",
        got=name,
    )
