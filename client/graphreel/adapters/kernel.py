"""What the adapters have in common."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from graphreel.adapters.tensors import Document, Tensor, declared_tensor

Step: TypeAlias = dict[str, Any]


class Kernel:
    """A compiled kernel. It knows the hidden parameters and the layouts of its tool."""

    def __init__(self, name: str, ptx: str, entry: str, parameters: Mapping[str, Any]) -> None:
        self.name = re.sub(r"\W", "_", name, flags=re.ASCII)[-100:]
        self.module = {"ptx": re.sub(rf"(?<![\w$]){re.escape(entry)}", self.name, ptx)}
        """What goes into a document's `modules`."""
        self._parameters = parameters

    def step(self, document: Document, *args: Any, **members: Any) -> Step:
        """Returns a step that launches it, and adds its module to `document`.

        `args` are what the kernel's own parameters get, as a document spells them. The tensors
        among them must be declared already. `members`, such as `grid`, go into the step.
        """
        if len(args) != len(self._parameters):
            listed = ", ".join(self._parameters)
            count = len(self._parameters)
            raise TypeError(f"{self.name}({listed}) takes {count} arguments, but got {len(args)}")
        step = self._launch(document, args, members)
        modules = document.setdefault("modules", {})
        module = free_name(self.name, lambda name: modules.get(name, self.module) != self.module)
        modules[module] = self.module
        return {"kernel": self.name, "module": module, **step}

    def _launch(self, document: Document, args: Sequence[Any], members: Step) -> Step:
        raise NotImplementedError

    def _tensor(
        self,
        document: Document,
        parameter: str,
        given: Any,
        dtype: str | None,
        axes: int,
        element: Sequence[int] = (),
    ) -> Tensor:
        """`given`, which must have `axes` axes and then those of one `element`."""
        tensor = declared_tensor(document, given)
        inner = [str(size) for size in element]
        if (
            dtype not in (None, tensor.dtype)
            or len(tensor.shape) != axes + len(inner)
            or tensor.shape[axes:] != inner
        ):
            wanted = f"{dtype or tensor.dtype}[{', '.join([':'] * axes + inner)}]"
            got = f"{tensor.dtype}[{', '.join(tensor.shape)}]"
            raise TypeError(
                f"'{parameter}' of {self.name} takes {wanted}, but {tensor.reference} is {got}"
            )
        return tensor


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def list_of(name: str, given: Any, count: int) -> list[Any]:
    if not isinstance(given, list | tuple) or len(given) != count:
        raise TypeError(f"'{name}' takes a list of {count} values")
    return list(given)


def free_name(name: str, is_taken: Callable[[str], bool]) -> str:
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(each for each in candidates if not is_taken(each))
