"""What may reach the compiler beside the source: options, macros and names, each kept to text."""

from __future__ import annotations

import re

from gpu.compiler.binary import Source
from gpu.errors import Code, Failure

_SWITCH = "=(true|false)"
_PASSED_ON = {
    "use_fast_math": "",
    "extra-device-vectorization": "",
    "restrict": "",
    "fmad": _SWITCH,
    "ftz": _SWITCH,
    "prec-div": _SWITCH,
    "prec-sqrt": _SWITCH,
    "std": r"=c\+\+(11|14|17|20)",
    "maxrregcount": "=[1-9][0-9]{1,2}",
}
_ALWAYS_ON = ("O2", "O3", "lineinfo", "expt-relaxed-constexpr", "extended-lambda")
"""Habits from nvcc, for what NVRTC does here without being asked."""

_OPTION = re.compile(
    "--?(" + "|".join([*(name + value for name, value in _PASSED_ON.items()), *_ALWAYS_ON]) + ")"
)
_MACRO = re.compile(r"[A-Za-z_]\w*(\([\w, .]*\))?", re.ASCII)
_FILE = re.compile(r"(\.\./)*\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)
_CPP_NAME = re.compile(r"(?!.*(//|/\*))(::)?[^\W\d][\w:]*( *<[\w:<>,&*/%+\-()\[\]'. ]*>[\w:]*)?")
_LONGEST_NAME = 1000


def check_option(option: str) -> str | None:
    """Why a compiler option is refused, or None if it is allowed."""
    if _OPTION.fullmatch(option):
        return None
    if option.startswith(("-D", "--define-macro")):
        return "macros go in `defines`"
    if option.startswith(("-I", "--include-path")):
        return "headers go in `headers`"
    if option.startswith(("-arch", "--gpu-architecture", "-gencode")):
        return "the architecture is that of the device"
    allowed = ", ".join(f"--{name}{'=…' if value else ''}" for name, value in _PASSED_ON.items())
    return f"the allowed options are {allowed}"


def check_define(name: str, value: str) -> str | None:
    if not _MACRO.fullmatch(name):
        return "a macro's name is an identifier, perhaps with parameters"
    if not value.isprintable() or value.endswith("\\"):
        return "a macro's value is one line of text"
    return None


def check_file_name(name: str) -> str | None:
    if len(name) > _LONGEST_NAME or not _FILE.fullmatch(name):
        return "a file's name is a relative path of ASCII letters, digits and _ . + -"
    return None


def check_cpp_name(name: str) -> str | None:
    if len(name) > _LONGEST_NAME or not _CPP_NAME.fullmatch(name):
        return "it must be a C++ name, such as ns::reduce<float, 256>"
    return None


def check_source(source: Source) -> None:
    files = {**source.headers, source.file: source.text}
    checks = [
        *(("options", option, check_option(option)) for option in source.options),
        *(("defines", name, check_define(name, text)) for name, text in source.defines.items()),
        *(("headers", name, check_file_name(name)) for name in files),
        *(("source", name, _check_text(text)) for name, text in files.items()),
        *(("kernel", name, check_cpp_name(name)) for name in source.kernels),
        *(("symbols", name, check_cpp_name(name)) for name in source.variables),
    ]
    for field, value, reason in checks:
        if reason:
            got = ascii(value[:100])
            raise Failure(
                Code.InvalidParameter,
                f"{field}: {got} is refused: {reason}",
                field=field,
                expected=reason,
                got=got[1:-1],
            )


def nvrtc_options(source: Source) -> list[str]:
    """The options of a checked source, as NVRTC spells them. The last setting wins."""
    settings = {option.lstrip("-").partition("=")[0]: option for option in source.options}
    return [f"--{option.lstrip('-')}" for name, option in settings.items() if name in _PASSED_ON]


def assembler_options(source: Source) -> list[str]:
    """Those of them that also bear on the assembler."""
    return [each for each in nvrtc_options(source) if each.startswith(("--maxrregcount", "--fmad"))]


def _check_text(text: str) -> str | None:
    # NVRTC would silently stop reading at a NUL.
    if found := re.search("[\0\ud800-\udfff]", text):
        line = text.count("\n", 0, found.start()) + 1
        return f"line {line} holds U+{ord(found[0]):04X}, which is not text"
    return None
