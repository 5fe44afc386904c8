"""Triton's kernels: one program is one block, and scratch memory is a hidden parameter."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from graphreel.adapters.kernel import Kernel, Step, as_list, free_name
from graphreel.adapters.tensors import Document, product

_TRITON_TYPES = {
    **{
        f"{kind}{bits}": f"{name}{bits}"
        for kind, name in (("i", "int"), ("u", "uint"), ("fp", "float"))
        for bits in (8, 16, 32, 64)
    },
    **dict.fromkeys(("i1", "u1"), "bool"),
    "bf16": "bfloat16",
}


def from_triton(compiled: Any) -> Kernel:
    """From what `triton.compile` returns, or a launch or `warmup` of a `@triton.jit` function."""
    return _Triton(compiled)


class _Triton(Kernel):
    def __init__(self, compiled: Any) -> None:
        self._metadata, source, ptx = compiled.metadata, compiled.src, compiled.asm["ptx"]
        parameters, self._types = {}, []
        for index, (name, kind) in enumerate(source.signature.items()):
            if kind != "constexpr":
                parameters[name] = kind
                hints = dict(source.attrs.get((index,), ()))
                self._types.append(_c_type(name, kind, hints.get("tt.divisibility", 1)))
        super().__init__(self._metadata.name, ptx, self._metadata.name, parameters)
        self._hidden = ptx.partition(".entry")[2].partition(")")[0].count(".param") - len(
            parameters
        )

    def _launch(self, document: Document, args: Sequence[Any], members: Step) -> Step:
        metadata = self._metadata
        if "grid" not in members or members.keys() & {"threads", "block", "shared"}:
            raise TypeError(f"give {self.name} a `grid` of programs; Triton has set all else")
        grid = as_list(members["grid"])
        step = {"block": metadata.num_warps * 32, "shared": metadata.shared, **members}
        if metadata.num_ctas > 1:
            grid[0] = product([grid[0], metadata.num_ctas])
            step["cluster"] = metadata.num_ctas
        if metadata.launch_cooperative_grid:
            step["cooperative"] = True
        # After its own parameters come the addresses of scratch memory, and of the profiler's.
        hidden: list[str | None] = [None] * self._hidden
        if size := metadata.global_scratch_size:
            buffers = document.setdefault("buffers", {})
            hidden[0] = free_name(f"{self.name}_scratch", lambda name: name in buffers)
            buffers[hidden[0]] = f"uint8[{product([size, *grid])}]"
        signature = [*self._types, *["void*"] * self._hidden]
        return step | {"grid": grid, "args": [*args, *hidden], "signature": signature}


def _c_type(name: str, kind: Any, multiple: int) -> str:
    """A Triton type as a `signature` spells it."""
    found = re.fullmatch(r"(\*?)(k?)(fp8|[a-z]+\d+)\w*", kind) if isinstance(kind, str) else None
    if not found or found[3] not in _TRITON_TYPES:
        raise TypeError(f"'{name}' is a {kind}, but a step can pass only tensors and numbers")
    element = "char" if found[3] == "fp8" else _TRITON_TYPES[found[3]]
    aligned = f" alignas({multiple})" * (multiple > 1)
    return f"{'const ' * bool(found[2])}{element}{found[1]}{aligned} {name}"
