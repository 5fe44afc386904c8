"""Constants, in read-only pages. The bytes of a blob are on the device once, whoever uses them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from gpu.driver.interface import PAGE, Memcpy
from gpu.errors import Code
from gpu.pipeline.plan import Contents, Repeated
from gpu.runtime.contents import chunks, size_of
from gpu.runtime.heap import GuardedHeap
from gpu.runtime.memory import DeviceMemory
from gpu.runtime.translate import failing_as
from gpu.runtime.undo import transaction

_LARGE = 8 * PAGE
"""From this size on, pages of its own add little to a tensor, and let it be freed by itself."""


@dataclass(eq=False)
class _Group:
    """Tensors of blobs that came to the device together, and leave it together."""

    addresses: dict[Contents, int]
    undo: ExitStack
    users: int = 0


class Constants:
    def __init__(
        self,
        memory: DeviceMemory,
        new_heap: Callable[[], GuardedHeap],
        copy: Callable[[Memcpy], None],
    ) -> None:
        self._memory = memory
        self._new_heap = new_heap
        self._copy = copy
        self._groups: dict[Contents, _Group] = {}

    def load(
        self, constants: Mapping[str, Contents], heap: GuardedHeap, undo: ExitStack
    ) -> dict[str, int]:
        """Their addresses. `heap` gets those that no other pipeline can share."""
        own = {name: each for name, each in constants.items() if isinstance(each, bytes | Repeated)}
        addresses = self._upload(own, heap, undo)
        shared = {name: each for name, each in constants.items() if name not in own}
        for group in {self._groups[each] for each in shared.values() if each in self._groups}:
            self._use(group, undo)

        names = {each: name for name, each in shared.items() if each not in self._groups}
        small = {name: each for each, name in names.items() if size_of(each) < _LARGE}
        large = [{name: each} for each, name in names.items() if name not in small]
        blob_heap = self._new_heap()
        for tensors in filter(None, [small, *large]):
            with transaction() as freeing:
                placed = self._upload(tensors, blob_heap, freeing)
            group = _Group({tensors[name]: address for name, address in placed.items()}, freeing)
            self._groups |= dict.fromkeys(group.addresses, group)
            self._use(group, undo)
        return addresses | {name: self._groups[c].addresses[c] for name, c in shared.items()}

    def _upload(
        self, tensors: Mapping[str, Contents], heap: GuardedHeap, undo: ExitStack
    ) -> dict[str, int]:
        def fill(name: str, address: int) -> None:
            with failing_as(Code.HostToDevice, field=name):
                for chunk in filter(None, chunks(tensors[name])):
                    source = np.frombuffer(chunk, np.uint8).ctypes.data
                    self._copy(Memcpy(address, source, len(chunk)))
                    address += len(chunk)

        sizes = {name: size_of(contents) for name, contents in tensors.items()}
        return self._memory.allocate(heap, sizes, undo, fill)

    def _use(self, group: _Group, undo: ExitStack) -> None:
        group.users += 1
        undo.callback(self._release, group)

    def _release(self, group: _Group) -> None:
        group.users -= 1
        if not group.users:
            for contents in group.addresses:
                del self._groups[contents]
            group.undo.close()
