"""A kernel's real parameter types, as the compiler sees them.

The prelude turns a kernel's type into the template arguments of an empty kernel, the probe.
Demangling the probe's name gives them back, with every typedef and template resolved.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from gpu.compiler.binary import Parameter
from gpu.compiler.names import demangle, split_outside_brackets

_PROBE_ENTRY = re.compile(
    r"(?:\t// \.\w+\t\w+\n)?(?:\.\w+ )?\.entry _ZN11__graphreel7__probe\w+\(\)\s*\{[^}]*\}\n"
)

_SCALARS = {
    "bool": "bool",
    "char": "char",
    "signed char": "int8",
    "unsigned char": "uint8",
    "short": "int16",
    "unsigned short": "uint16",
    "char16_t": "uint16",
    "int": "int32",
    "unsigned int": "uint32",
    "char32_t": "uint32",
    "long": "int64",
    "unsigned long": "uint64",
    "long long": "int64",
    "unsigned long long": "uint64",
    "__half": "float16",
    "__nv_bfloat16": "bfloat16",
    "float": "float32",
    "double": "float64",
}
_LANES = {
    "char": "int8",
    "uchar": "uint8",
    "short": "int16",
    "ushort": "uint16",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
    "ulong": "uint64",
    "longlong": "int64",
    "ulonglong": "uint64",
    "__half": "float16",
    "__nv_bfloat16": "bfloat16",
    "float": "float32",
    "double": "float64",
}
_VECTOR = re.compile(rf"({'|'.join(_LANES)})([1-4])(?:_16a|_32a)?")
_COMPLEX = re.compile(r"(?:\w+::)*complex<(float|double|__half|__nv_bfloat16)>")
_TYPEDEFS = {
    **{name: name for name in _SCALARS.values() if name != "char"},
    **{f"{sign}int{bits}_t": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "unsigned": "uint32",
    "size_t": "uint64",
    "ptrdiff_t": "int64",
    "half": "float16",
}
_QUALIFIER = re.compile(r"\b(const|volatile|__restrict__|__restrict|restrict)\b")
_ALIGNAS = re.compile(r"\balignas\((\d{1,4})\)")
_OPAQUE = re.compile(r"void|(struct|class)( [\w:]+)?")


def probe_of(kernel: str) -> str:
    """The name expression whose lowered name describes the kernel's parameters."""
    return f"::__graphreel::__probe<::__graphreel::__describe<decltype({kernel})>::__type>"


def probe_of_variable(variable: str) -> str:
    """The same for an imagined kernel whose one parameter points to the variable."""
    return f"::__graphreel::__probe<::__graphreel::__describe<void(decltype(&{variable}))>::__type>"


def without_probes(ptx: str) -> str:
    return _PROBE_ENTRY.sub("", ptx)


def parameters_of(probe: str, sizes: Sequence[int]) -> tuple[Parameter, ...]:
    text = demangle(probe)
    if text is None:
        return tuple(map(Parameter, sizes))
    (listed,) = _template_arguments(text)
    return tuple(map(_parameter, _template_arguments(listed), sizes))


def _parameter(description: str, size: int) -> Parameter:
    declared, element, pointer, const, alignment = _template_arguments(description)
    dtype, lanes = _element(element)
    if pointer == "true" and element.endswith("*"):
        dtype = "uint64"  # A table of addresses, which only a kernel can fill.
    elif pointer == "false" and element == "dim3":
        dtype, lanes = "uint32", 3
    spelling = re.sub(r"^([^*&(]+) const(?=[*&]| \(| volatile)", r"const \1", declared)
    return Parameter(
        size, spelling, pointer == "true", const == "true", dtype, lanes, int(alignment)
    )


def _element(name: str) -> tuple[str | None, int]:
    """The dtype and the lanes of a type that is no pointer."""
    if vector := _VECTOR.fullmatch(name):
        return _LANES[vector[1]], int(vector[2])
    if number := _COMPLEX.fullmatch(name):
        return _SCALARS[number[1]], 2
    return _SCALARS.get(name), 1


def parse_signature(text: str) -> tuple[Parameter, ...]:
    """Parameters as a user lists them, in C. A struct has size 0. Raises ValueError."""
    listed = text.strip().removeprefix("(").removesuffix(")")
    return tuple(map(_declared, split_outside_brackets(listed, ","))) if listed.strip() else ()


def _declared(text: str) -> Parameter:
    base, pointer, rest = _ALIGNAS.sub("", text).partition("*")
    multiple = max([1, *map(int, _ALIGNAS.findall(text))])
    words = _QUALIFIER.sub("", base).split()
    # With no star, the last word may be the parameter's name.
    for name in [" ".join(words)] if pointer else [" ".join(words), " ".join(words[:-1])]:
        dtype, lanes = (_TYPEDEFS[name], 1) if name in _TYPEDEFS else _element(name)
        if dtype or _OPAQUE.fullmatch(name):
            break
    else:
        raise ValueError(f"{text.strip()[:80]!a} is not a type such as int, const float* or struct")
    width = 0 if dtype is None else int(re.sub(r"\D", "", dtype) or 8) // 8
    if not pointer:
        return Parameter(width * lanes, text.strip(), dtype=dtype, lanes=lanes, alignment=multiple)
    if "*" in rest:
        return Parameter(8, text.strip(), True, False, "uint64", 1, max(multiple, 8))
    alignment = max(multiple, width if lanes == 3 else min(width * lanes, 16))
    return Parameter(8, text.strip(), True, "const" in base.split(), dtype, lanes, alignment)


def _template_arguments(text: str) -> list[str]:
    inside = text[text.index("<") + 1 : text.rindex(">")]
    return [part.strip() for part in split_outside_brackets(inside, ",") if part.strip()]
