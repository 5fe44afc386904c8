"""The generated source. Names from the pipeline appear only in its comments."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

from gpu.pipeline.expressions import ONE, ZERO
from gpu.pipeline.model import Argument, KernelStep, Origin, Requirement, Scalar, Step

_WIDTH = 100
_CALLS_FUNCTION = re.compile(r"\b(search|count_inside|reflected|cubic_weight|random_\w+)\b")
_HEADERS = (
    *("scalars", "halves", "threads", "functions", "loops", "rows", "sorting", "tiles"),
    *("tensor_cores", "attention", "tensor_core_attention"),
)
"""Each comes after those that it uses."""


@dataclass(frozen=True)
class Function:
    """One kernel without its name, so that equal ones can be found."""

    kind: str
    threads: int
    parameters: tuple[str, ...] = ()
    body: tuple[str, ...] = ()
    headers: frozenset[str] = frozenset()
    quotes: Sequence[str] = field(default=(), compare=False)
    legend: Sequence[tuple[str, Argument]] = field(default=(), compare=False)


_NOTHING = Function("check", 1, quotes=["Never launched: its steps only check the request."])


class Module:
    """Each distinct kernel once, after the templates that they need."""

    def __init__(self) -> None:
        self._names: dict[Function, str] = {}

    def add(self, function: Function) -> str:
        """Returns the kernel's name."""
        return self._names.setdefault(function, f"{function.kind}_{len(self._names)}")

    def check(self, like: Step, requires: Iterable[Requirement]) -> KernelStep:
        """A step that has requirements and no node."""
        return KernelStep(
            pointer=like.pointer,
            label=like.label,
            kernel=self.add(_NOTHING),
            args=(),
            grid=(ZERO,),
            block=(ONE,),
            origin=Origin.GENERATED,
            requires=tuple(requires),
        )

    def source(self) -> str | None:
        if not self._names:
            return None
        used = {"scalars", "threads"}.union(*(function.headers for function in self._names))
        if any("float16" in line for f in self._names for line in (*f.parameters, *f.body)):
            used.add("halves")
        if any(_CALLS_FUNCTION.search(line) for f in self._names for line in f.body):
            used.add("functions")
        headers = (_header(name) for name in _HEADERS if name in used)
        return "\n".join([*headers, *(_define(name, f) for f, name in self._names.items())])


def indent(lines: Iterable[str]) -> list[str]:
    return [line if line.startswith("#") else "    " + line for line in lines]


@cache
def _header(name: str) -> str:
    return (files("gpu.compute") / "device" / f"{name}.cuh").read_text()


def _define(name: str, function: Function) -> str:
    legend = (f"{n} = {a.name if isinstance(a, Scalar) else a!s}" for n, a in function.legend)
    lines = [
        *map(_comment, [*function.quotes, *indent(_wrap(legend))]),
        f'extern "C" __global__ void __launch_bounds__({function.threads}) {name}(',
        "\n".join(indent(_wrap(function.parameters))) + ") {",
        *indent(function.body),
    ]
    return "\n".join([*lines, "}", ""])


def _wrap(items: Iterable[str]) -> list[str]:
    """A list with commas, over lines that break only between items."""
    lines = textwrap.wrap(
        ", ".join(item.replace(" ", "`") for item in items),
        _WIDTH - 7,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("`", " ") for line in lines]


def _comment(text: str) -> str:
    """Nothing in it can end the line, or join the next one to it."""
    return "// " + re.sub(r"[^ -~]|[\\?]", "_", text)
