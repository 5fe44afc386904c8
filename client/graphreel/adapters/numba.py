"""Numba's kernels, which take each array as a row of plain parameters."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

from graphreel.adapters.kernel import Kernel, Step, list_of
from graphreel.adapters.tensors import Document, product


def from_numba(kernel: Any, signature: Any, *, arch: int = 75) -> Kernel:
    """From a `@cuda.jit` function and its signature. It runs on cards from `arch` on."""
    return _Numba(kernel, signature, arch)


class _Numba(Kernel):
    def __init__(self, kernel: Any, signature: Any, arch: int) -> None:
        cuda, function = sys.modules["numba.cuda"], getattr(kernel, "py_func", kernel)
        types, _ = sys.modules["numba.cuda.core.sigutils"].normalize_signature(signature)
        options = getattr(kernel, "targetoptions", {})
        kept = {name: options[name] for name in ("fastmath", "launch_bounds") if name in options}
        card = SimpleNamespace(compute_capability=divmod(arch, 10))
        # Numba asks the local GPU what to compile a callee for, and its driver which PTX it reads.
        with (
            patch("numba.cuda.dispatcher.get_current_device", lambda: card),
            patch("numba.cuda.cudadrv.nvrtc.Program", _NvrtcProgram),
        ):
            (main, *libraries), _ = cuda.compile_all(
                function,
                tuple(types),
                device=False,
                abi="numba",
                output="ptx",
                cc=card.compute_capability,
                lineinfo=True,
                **kept,
            )
        ptx = _linked(main, libraries)
        entry = re.findall(r"\.entry\s+([\w$]+)", ptx)[0]
        names = function.__code__.co_varnames[: len(types)]
        super().__init__(function.__name__, ptx, entry, dict(zip(names, types, strict=True)))

    def _launch(self, document: Document, args: Sequence[Any], members: Step) -> Step:
        pairs = [
            pair
            for (name, kind), given in zip(self._parameters.items(), args, strict=True)
            for pair in self._flatten(document, name, kind, given)
        ]
        return {**members, "args": [arg for _, arg in pairs], "signature": [c for c, _ in pairs]}

    def _flatten(
        self, document: Document, name: str, kind: Any, given: Any
    ) -> Iterator[tuple[str, Any]]:
        """The C type and the value of each parameter that one of Numba's becomes."""
        if hasattr(kind, "layout"):
            dtype, lanes = _numba_element(name, kind.dtype)
            if kind.layout == "F" and kind.ndim > 1:
                raise TypeError(f"'{name}' of {self.name} is column-major, and tensors are not")
            tensor = self._tensor(document, name, given, dtype, kind.ndim, [2] * (lanes - 1))
            shape = tensor.shape[: kind.ndim]
            yield from [("void*", None)] * 2  # Its owners, on the host.
            yield from [("int64", product(shape)), ("int64", tensor.itemsize * lanes)]
            pointer = f"{'const ' * (not kind.mutable)}{dtype}* alignas({tensor.itemsize * lanes})"
            yield f"{pointer} {name}", tensor.reference
            yield from (("int64", size) for size in (*shape, *tensor.strides(kind.ndim)))
        elif hasattr(kind, "types"):
            for member, value in zip(
                kind.types, list_of(name, given, len(kind.types)), strict=True
            ):
                yield from self._flatten(document, name, member, value)
        else:
            dtype, lanes = _numba_element(name, kind)
            values = [given] if lanes == 1 else list_of(name, given, lanes)
            yield from ((f"{dtype} {name}", value) for value in values)


class _NvrtcProgram(NamedTuple):
    """As much of cuda.core's Program as Numba uses, with no need of a driver."""

    text: str
    language: str
    options: Any

    def compile(self, *_: object, **__: object) -> str:
        nvrtc, options = sys.modules["cuda.bindings.nvrtc"], self.options.as_bytes("nvrtc")
        program = nvrtc.nvrtcCreateProgram(self.text.encode(), b"library.cu", 0, [], [])[1]
        failed = nvrtc.nvrtcCompileProgram(program, len(options), options)[0]
        kind = "ProgramLog" if failed else "PTX"
        output = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, output)
        nvrtc.nvrtcDestroyProgram(program)
        if failed:
            raise RuntimeError(output.decode())
        return output.decode().rstrip("\0")


def _linked(main: str, libraries: Iterable[str]) -> str:
    """One module, with the functions that Numba compiles apart, as it does for float16."""
    for library in libraries:
        body = re.split(r"\.address_size 64", library)[1].partition("\t.file")[0]
        body = re.sub(r"(?m)^\s*\.loc\b.*", "", body)
        for name in re.findall(r"\.visible \.func\s+(?:\([^()]*\))?\s*([\w$]+)", body):
            extern = rf"\.extern \.func\s+(\([^()]*\))?\s*{re.escape(name)}\s*\([^()]*\)\s*;"
            main = re.sub(extern, "", main) if name in main else main
        main = main.replace(".address_size 64", f".address_size 64{body}", 1)
    return main


def _numba_element(name: str, kind: Any) -> tuple[str, int]:
    """Its dtype, and how many of those it holds."""
    if found := re.fullmatch(r"complex(64|128)", str(kind)):
        return f"float{int(found[1]) // 2}", 2
    if re.fullmatch(r"bool|(u?int|b?float)\d+", str(kind)):
        return str(kind), 1
    raise TypeError(f"'{name}' has {kind}, but a step can pass only arrays, tuples and numbers")
