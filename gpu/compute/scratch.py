"""Gives memory to the temporaries that cross from one kernel to another, and takes it back."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from gpu.compute.geometry import MAX_SPLIT_BLOCKS, WARP, RowLaunch
from gpu.compute.kernels import AlongRows, Kernel
from gpu.compute.sizes import elements
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Catalogue
from gpu.compute.values import UINT32, UINT64, is_hidden
from gpu.pipeline.expressions import integer, names_in
from gpu.pipeline.model import STATUS, Reference, Tensor

_SPARE = 4
"""Memory is reused only past this many idle buffers of a size, since reuse orders its two users."""
_TICKETS = "$tickets"


class Workspace(NamedTuple):
    """Where the blocks that share a row meet."""

    partials: str
    tickets: str


class Scratch:
    """Sees each run's kernels from last to first: a temporary is placed at its last reader."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.buffers: dict[str, Tensor] = {}
        self._catalogue = catalogue
        self._variables = frozenset[str]()
        self._placed: dict[str, str] = {}
        self._born: dict[Kernel, list[str]] = defaultdict(list)
        self._idle: dict[Tensor, deque[str]] = defaultdict(deque)

    def begin(self, kernels: Sequence[Kernel], variables: frozenset[str]) -> None:
        self._variables = variables
        writers = {tensor: kernel for kernel in reversed(kernels) for tensor in kernel.stores}
        for tensor, first in writers.items():
            self._born[first].append(tensor)

    def is_needed(self, tensor: str) -> bool:
        return not is_hidden(tensor) or tensor in self._placed

    def needs_no_zeros(self, buffer: str) -> bool:
        return buffer in self.buffers and not buffer.startswith(_TICKETS)

    def place(self, reference: Reference) -> Reference:
        """The buffer that stands for a tensor."""
        tensor = reference.tensor
        if not is_hidden(tensor) or tensor == STATUS or tensor.startswith(_TICKETS):
            return reference
        if tensor not in self._placed:
            wanted = self._capacity(self._catalogue.tensors[tensor])
            idle = self._idle[wanted]
            buffer = idle.popleft() if len(idle) > _SPARE else f"$temporary{len(self.buffers)}"
            self._placed[tensor] = buffer
            self.buffers[buffer] = wanted
        return Reference(self._placed[tensor])

    def release(self, kernel: Kernel) -> None:
        """Frees, for earlier kernels, what this one is the first to write."""
        for tensor in self._born.pop(kernel, ()):
            if buffer := self._placed.pop(tensor, None):
                self._idle[self.buffers[buffer]].append(buffer)

    def workspace(self, kernel: AlongRows, launch: RowLaunch, folds: int) -> Workspace:
        """It is empty for a shape that is not split. An accumulator takes up to two words."""
        slots, groups = launch.partials, launch.split_groups
        if slots.names & self._variables:
            slots, groups = integer(MAX_SPLIT_BLOCKS * WARP), integer(MAX_SPLIT_BLOCKS)
        partials = self._catalogue.temporary(UINT64, (slots * 2 * folds,)).tensor
        self._born[kernel].append(partials)
        tickets = f"{_TICKETS}{len(self.buffers)}"
        self.buffers[tickets] = Tensor(UINT32, (groups,))
        return Workspace(partials, tickets)

    def _capacity(self, tensor: Tensor) -> Tensor:
        """Flat, and large enough for every round of the enclosing `repeat` steps."""
        shape = tuple(self._catalogue.ceilings.get(size, size) for size in tensor.shape)
        if varying := names_in(shape) & self._variables:
            raise LoweringError(
                f"a temporary needs memory here, but its size has no bound as '{min(varying)}' "
                "grows; slice a value of the full size instead"
            )
        return Tensor(tensor.dtype, (elements(shape),))
