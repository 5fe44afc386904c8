"""Compiles a source to PTX, in as many runs of NVRTC as its host code and its names need.

A source that is all device code, with plain names, takes one run.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpu.compiler.binary import Binary, Parameter, Signature, Source, Variable, overload_name
from gpu.compiler.declarations import without_comments
from gpu.compiler.diagnostics import NAME_EXPRESSIONS, Diagnostic, compile_failure, diagnostics_in
from gpu.compiler.draft import Draft, bare_name
from gpu.compiler.names import OVERLOAD, cpp_name, kernel_not_found
from gpu.compiler.nvrtc import Nvrtc, Output
from gpu.compiler.ptx import PtxModule
from gpu.compiler.signatures import parameters_of, probe_of, probe_of_variable
from gpu.errors import Code, Failure

_MAX_RUNS = 40
_NOT_GLOBAL = "it is not __global__"
_NAME_ERROR = re.compile(
    rf"^{NAME_EXPRESSIONS}\(\d+\): error[^:]*: (.*)(?:\n[ \t].*)*?"
    r"\n\s*#pragma nv_mangled_name (.*)",
    re.MULTILINE,
)
_DEFINITION = re.compile(r"#\s*define(?:.*\\\r?\n)*.*")
_SCOPE_OR_KERNEL = re.compile(
    r"\bnamespace\s+(?P<namespace>[\w:]+)\s*\{|[{}]|(?P<template>\btemplate\s*<[^;{}]{0,4000}?)?"
    r"\b__global__\b[^;{}#]{0,200}?\b(?!__)(?P<kernel>\w+)\s*\("
)


class Compilation:
    def __init__(self, nvrtc: Nvrtc, source: Source, draft: Draft, arch: int) -> None:
        self._nvrtc = nvrtc
        self._source = source
        self._draft = draft
        self._arch = arch
        self._kernels = {name: [name] for name in source.kernels}
        """The expressions that each may still turn out to be: several, if it has overloads."""
        self._variables = list(source.variables)
        self._unprobed: set[str] = set()
        self._renamed: set[str] = set()
        self._host_as_device = False
        self._trimmed = not (source.kernels or source.variables)

    def run(self) -> Binary:
        """The result has no cubin yet."""
        output = self._until_it_compiles()
        if folded := self._constants(output):
            output = self._with_variables(folded)
        module = PtxModule(output.ptx)
        kernels: dict[str, Signature] = {}
        for name, expressions in self._kernels.items():
            found = [each for each in expressions if output.lowered[each] in module.entries]
            if not found and not self._source.optional:
                raise self._kernel_not_found(name, _NOT_GLOBAL)
            for index, expression in enumerate(found):
                kernel = module.signature(output.lowered[expression])
                sizes = [parameter.size for parameter in kernel.parameters]
                parameters = parameters_of(output.lowered[probe_of(expression)], sizes)
                key = overload_name(name, index) if len(found) > 1 else name
                kernels[key] = replace(kernel, parameters=parameters)
        variables: dict[str, Variable] = {}
        for name in self._variables:
            if variable := module.variables.get(output.lowered[f"&{name}"]):
                variables[name] = replace(variable, dtype=_pointer_to(name, output).dtype)
            elif not self._source.optional:
                raise _variable_not_found(name, "it is neither __device__ nor __constant__")
        return module.select(self._source, kernels, variables)

    def _attempt(self, names: Sequence[str]) -> Output:
        files, host_as_device = self._draft.files, self._host_as_device
        return self._nvrtc.run(
            self._source, files, self._arch, names, host_as_device=host_as_device
        )

    def _until_it_compiles(self) -> Output:
        for _ in range(_MAX_RUNS):
            kernels = [each for expressions in self._kernels.values() for each in expressions]
            probed = [name for name in self._variables if name not in self._unprobed]
            addresses = [f"&{name}" for name in self._variables]
            probes = [*map(probe_of, kernels), *map(probe_of_variable, probed)]
            output = self._attempt([*kernels, *addresses, *probes])
            if output.ptx:
                return output
            diagnostics = diagnostics_in(log := output.log, self._draft.original)
            if not diagnostics or re.search("(error|fatal) *: out of memory", log, re.IGNORECASE):
                raise Failure(Code.PtxGeneration, f"NVRTC gave no code: {log.strip()[-500:]}")
            errors = [each for each in diagnostics if each["file"] != NAME_EXPRESSIONS]
            if not (self._mend_text(errors, log) if errors else self._mend_names(log)):
                break
        raise compile_failure(self._draft.with_causes(diagnostics), log, self._draft.skipped)

    def _mend_text(self, errors: list[Diagnostic], log: str) -> bool:
        """Whether another run may get further."""
        if "not allowed in JIT mode" in log and not self._host_as_device:
            # Not from the start, as it also makes a variable of every static member constant.
            self._host_as_device = True
            return True
        if not self._trimmed:
            self._trimmed = True
            if self._draft.drop_host_code():
                return True
        return bool(self._source.kernels or self._source.variables) and self._draft.drop_erring(
            errors
        )

    def _mend_names(self, log: str) -> bool:
        errors = reversed(_NAME_ERROR.findall(log))  # The first for each name is the telling one.
        reasons = {expression.strip(): reason for reason, expression in errors}
        mended = False
        for name, expressions in self._kernels.items():
            for expression in list(expressions):
                if reason := reasons.get(expression) or reasons.get(probe_of(expression)):
                    mended = True
                    if "overloaded" in reason and self._rename_overloads(bare_name(name)):
                        return True
                    expressions.remove(expression)
                    if not expressions and not self._source.optional:
                        raise self._kernel_not_found(name, reason)
        for name in list(self._variables):
            if reason := reasons.get(f"&{name}"):
                if not self._source.optional:
                    raise _variable_not_found(name, reason)
                self._variables.remove(name)
            elif reason := reasons.get(probe_of_variable(name)):
                self._unprobed.add(name)  # Its type has no name, so it is taken for a struct.
            mended |= bool(reason)
        return mended

    def _rename_overloads(self, bare: str) -> bool:
        if bare in self._renamed:
            return False
        self._renamed.add(bare)
        count = self._draft.rename_overloads(bare)
        for name in self._kernels:
            if count and bare_name(name) == bare:
                head, angle, rest = name.partition("<")
                numbered = (f"{head.rstrip()}{OVERLOAD}{i}{angle}{rest}" for i in range(count))
                self._kernels[name] = list(numbered)
        return count > 0

    def _constants(self, output: Output) -> list[str]:
        return [name for name in self._variables if _pointer_to(name, output).const]

    def _with_variables(self, names: list[str]) -> Output:
        """Compiles again, since the first values of these have been folded into the code."""
        for name in names:
            self._draft.make_variable(bare_name(name))
        files = self._draft.files
        try:
            output = self._until_it_compiles()
            if not (names := self._constants(output) or names * (files != self._draft.files)):
                return output
        except Failure as failure:
            if failure.code is not Code.NvrtcCompilation:
                raise
        raise Failure(
            Code.InvalidParameter,
            f"'{names[0]}' is a compile-time constant, so `symbols` cannot fill it",
            hint="Give its value in `defines`, or declare it as a plain __constant__ variable.",
            field="symbols",
            expected="a variable that is not const",
            got=names[0],
        )

    def _kernel_not_found(self, name: str, reason: str) -> Failure:
        kernels = set(map(cpp_name, re.findall(r"\.entry ([\w$]+)", self._attempt(()).ptx)))
        # A template leaves no trace in the PTX, and nor does a kernel that was taken out.
        for text in self._draft.original.values():
            kernels.update(_kernels_in(_DEFINITION.sub("", without_comments(text))))
        if (errors := self._draft.dropped_errors) and (not kernels or name in kernels):
            # A stray bracket or a broken macro has taken the kernel with it.
            return compile_failure(errors, "\n".join(each["message"] for each in errors))
        reason = (
            _NOT_GLOBAL if "non-__global__" in reason else re.sub(rf"{OVERLOAD}\d+", "", reason)
        )
        return kernel_not_found(name, reason, kernels)


def _pointer_to(variable: str, output: Output) -> Parameter:
    probe = output.lowered.get(probe_of_variable(variable))
    return parameters_of(probe, [8])[0] if probe else Parameter(8)


def _kernels_in(text: str) -> Iterator[str]:
    scopes: list[str | None] = []
    for found in _SCOPE_OR_KERNEL.finditer(text):
        if found["kernel"]:
            yield "::".join(
                [*filter(None, scopes), found["kernel"] + "<...>" * bool(found["template"])]
            )
        elif found[0] == "}":
            del scopes[-1:]
        else:
            scopes.append(found["namespace"])


def _variable_not_found(name: str, reason: str) -> Failure:
    return Failure(
        Code.InvalidParameter,
        f"the source has no variable '{name}': {reason}",
        hint="Each key of `symbols` is a variable's C++ name, with its namespace.",
        field="symbols",
        expected="the name of a __device__ or __constant__ variable",
        got=name,
    )
