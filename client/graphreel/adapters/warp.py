"""Warp's kernels, which take their launch's size and each array as structs."""

from __future__ import annotations

import ctypes
import json
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from graphreel.adapters.kernel import Kernel, Step, as_list, list_of
from graphreel.adapters.tensors import Document, declared_tensor, product

_WARP_AXES = 4


def from_warp(kernel: Any, *, block_dim: int = 256, arch: int = 75) -> Kernel:
    """From a `@wp.kernel` function. Its steps take Warp's `dim` in place of `grid` and `block`."""
    return _Warp(kernel, block_dim, arch)


class _Warp(Kernel):
    def __init__(self, kernel: Any, block_dim: int, arch: int) -> None:
        module = kernel.module
        options = dict(module.options)
        module.options.update(block_dim=block_dim, lineinfo=True, enable_backward=False)
        module.mark_modified()
        try:
            with tempfile.TemporaryDirectory() as folder:
                compile_module = sys.modules["warp"].compile_aot_module
                [path] = compile_module(module, arch=arch, module_dir=folder, use_ptx=True)
                ptx = Path(path).read_text()
                sizes = json.loads(next(Path(folder).glob("*.meta")).read_text())
            entry = f"{kernel.get_mangled_name()}_cuda_kernel_forward"
        finally:
            module.options.update(options)
            module.mark_modified()
        self._axes = kernel.adj.kernel_dim
        self._sizes = {"block": block_dim, "shared": sizes[f"{entry}_smem_bytes"]}
        parameters = {argument.label: argument.type for argument in kernel.adj.args}
        super().__init__(kernel.func.__name__, ptx, entry, parameters)

    def _launch(self, document: Document, args: Sequence[Any], members: Step) -> Step:
        if "dim" not in members or members.keys() & {"grid", "threads", "block", "shared"}:
            raise TypeError(f"give {self.name} a `dim`, as for wp.launch; Warp has set all else")
        dim = [*as_list(members.pop("dim")), *[1] * self._axes]
        # Threads along axes that `wp.tid()` does not return share their coordinates.
        threads, sharing = product(dim), product(dim[self._axes :])
        bounds = [{"uint32": dim[: self._axes]}, {"uint64": [threads, sharing]}]
        values = [
            self._value(document, name, kind, given)
            for (name, kind), given in zip(self._parameters.items(), args, strict=True)
        ]
        return {"threads": threads, **self._sizes, **members, "args": [{"struct": bounds}, *values]}

    def _value(self, document: Document, name: str, kind: Any, given: Any) -> Any:
        if hasattr(kind, "ndim"):
            return self._array(document, name, kind, given)
        if hasattr(kind, "vars"):
            if not isinstance(given, Mapping) or given.keys() != kind.vars.keys():
                raise TypeError(f"'{name}' of {self.name} takes a dict of {', '.join(kind.vars)}")
            members = kind.vars.items()
            return {"struct": [self._value(document, n, v.type, given[n]) for n, v in members]}
        if hasattr(kind, "_shape_"):
            return {kind._wp_scalar_type_.__name__: list_of(name, given, kind._length_)}
        return {kind.__name__: given}

    def _array(self, document: Document, name: str, kind: Any, given: Any) -> Any:
        if re.search("indexed|fabric", str(kind), re.IGNORECASE):
            raise TypeError(f"'{name}' is an {kind}, but a step can pass only plain arrays")
        element, axes = kind.dtype, kind.ndim
        if hasattr(element, "vars"):  # A row of any type holds each struct.
            row = ctypes.sizeof(element.ctype) / declared_tensor(document, given).itemsize
            tensor = self._tensor(
                document, name, given, None, axes, [int(row) if row % 1 == 0 else -1]
            )
        else:
            dtype = getattr(element, "_wp_scalar_type_", element).__name__
            tensor = self._tensor(
                document, name, given, dtype, axes, getattr(element, "_shape_", ())
            )
        padding = [0] * (_WARP_AXES - axes)
        layout = [*tensor.shape[:axes], *padding, *tensor.strides(axes), *padding]
        # The null is for its gradient.
        return {"struct": [tensor.reference, None, {"int32": layout}, {"uint16": [axes, 0]}]}
