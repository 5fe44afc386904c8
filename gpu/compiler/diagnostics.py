"""Turns NVRTC's log into diagnostics that point into the user's own files."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TypedDict

from gpu.errors import Code, Failure

NAME_EXPRESSIONS = "__nv_name_map"
"""The file that NVRTC blames for the names that it was asked to lower."""

_MOST_DIAGNOSTICS = 50
_LONGEST_TEXT = 1000
_LONGEST_LOG = 32_000

_ERROR = re.compile(
    r"^(?:(?P<file>[^\s(]+)\((?P<line>\d+)\): (?:catastrophic |internal )?[Ee]rror(?: #[\w-]+)?"
    r"|nvrtc\b[^\n:]*?:? ?(?:error|fatal) *|(?:[\w-]+ )?[Ee]rror(?: #[\w-]+)?)"
    r": (?P<message>.*)(?P<context>(?:\n(?:  |\t).*)*)",
    re.MULTILINE,
)
_ABOUT_NAMES = re.compile(rf"^{NAME_EXPRESSIONS}\(.*\n(?:[ \t].*\n)*\n?", re.MULTILINE)
_INSTANTIATED_AT = re.compile(r"at line (\d+) of (\S+)")
_HINTS = {
    r'identifier "cuda[A-Z]': "A kernel cannot call the CUDA runtime: the steps do that work.",
    r'identifier "(__)?half2?" is undefined': "Add #include <cuda_fp16.h>.",
    r"cannot open source file": "Send the file in `headers`: empty, if only host code needs it.",
    r"Unresolved extern": "Nothing is linked, so define the function in the source.",
}


class Diagnostic(TypedDict):
    file: str | None
    line: int | None
    message: str
    text: str | None
    """The source line, if the file is the user's."""


def diagnostics_in(log: str, files: Mapping[str, str]) -> list[Diagnostic]:
    """The errors of a log. `files` has the text of the user's files, by name."""
    lines = {name: text.split("\n") for name, text in files.items()}
    diagnostics = []
    for error in _ERROR.finditer(log):
        file, line, message = error["file"], int(error["line"] or 0), error["message"].strip()
        if file and file not in files:
            # An error inside a library's template is best shown where the user called for it.
            for number, caller in _INSTANTIATED_AT.findall(error["context"]):
                if caller in files:
                    file, line, message = caller, int(number), f"{message} (in {file}:{line})"
                    break
        diagnostics.append(diagnostic_at(file, line, message, lines))
    return diagnostics


def diagnostic_at(
    file: str | None, line: int, message: str, lines: Mapping[str, Sequence[str]]
) -> Diagnostic:
    """`lines` has those of the user's files, by name."""
    known = lines.get(file or "", ())
    text = known[line - 1].rstrip()[:_LONGEST_TEXT] if 0 < line <= len(known) else None
    return Diagnostic(file=file, line=line or None, message=message[:_LONGEST_TEXT], text=text)


def compile_failure(
    diagnostics: list[Diagnostic], log: str, skipped: Sequence[str] = ()
) -> Failure:
    """`skipped` names the headers that were not there to include."""
    diagnostics = [d for d in diagnostics if d["file"] != NAME_EXPRESSIONS] or diagnostics
    # An unknown type in a kernel's first parameter makes it parse as a variable, with more errors.
    if 'attribute "__global__" does not apply' in diagnostics[0]["message"]:
        diagnostics.sort(key=lambda diagnostic: "is undefined" not in diagnostic["message"])
    first, *others = diagnostics
    place = f"{first['file']}:{first['line']}: " if first["file"] else ""
    more = f" (and {len(others)} more)" if others else ""
    hint = next((hint for sign, hint in _HINTS.items() if re.match(sign, first["message"])), None)
    if skipped and not hint and re.search("undefined|has no|must be a class", first["message"]):
        missing = ", ".join(list(dict.fromkeys(skipped))[:10])
        hint = f"If it comes from a header that is not here ({missing}), send that in `headers`."
    return Failure(
        Code.NvrtcCompilation,
        f"{place}{first['message']}{more}",
        hint=hint,
        diagnostics=diagnostics[:_MOST_DIAGNOSTICS],
        log=_ABOUT_NAMES.sub("", log)[:_LONGEST_LOG],
    )
