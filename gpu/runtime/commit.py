"""The graph that follows a replay, and sends the pieces of state that it changed to the host.

It is a graph since plain launches slow all of a context's graphs. It is not a part of the lane's,
since that may be launched many times for one commit.
"""

from __future__ import annotations

import itertools
from contextlib import ExitStack

import numpy as np

from gpu.driver.interface import Kernel, Memcpy, Memset, Work
from gpu.errors import Code
from gpu.pipeline.plan import PIECE
from gpu.runtime.commit_kernels import COMMIT_KERNELS, MARKS_A_THREAD, THREADS_A_PIECE
from gpu.runtime.context import Context
from gpu.runtime.state_slot import COUNT_AT, DATA_AT, StateLayout
from gpu.runtime.translate import failing_as

_MOST_SENDERS = 8192
"""Threads, which have 128 KiB on the way at once: about what the bus holds."""


class Commit:
    """The list of pieces starts with those that are always sent. Its length heads the block."""

    def __init__(self, context: Context, layout: StateLayout, block: int, undo: ExitStack) -> None:
        self._driver = driver = context.driver
        self._kernels = context.own_kernels(COMMIT_KERNELS)
        self._layout = layout
        self._block = block
        self._slot = 0

        always = np.fromiter(itertools.chain(*layout.whole), np.uint32)
        reset = Memset(block, len(always), 4, 1)
        with failing_as(Code.HostToDevice):
            context.copy(reset)
            context.copy(Memset(block + layout.marks_at, 0, 1, layout.list_at - layout.marks_at))
            if len(always):
                context.copy(Memcpy(block + layout.list_at, always.ctypes.data, always.nbytes))

        search = self._search()
        chain = [context.copy_kernels.quickest(reset), *search] if search else []
        with failing_as(Code.GraphCreate):
            graph = driver.create_graph()
        undo.callback(driver.destroy_graph, graph)
        with failing_as(Code.GraphInstantiate):
            last: list[int] = []
            follows_kernel = False
            for work in (*chain, self._send()):
                if isinstance(work, Kernel) and not follows_kernel:
                    work = work._replace(programmatic=False)
                last = [driver.add_node(graph, last, work)]
                follows_kernel = isinstance(work, Kernel)
            (self._sender,) = last
            self._executable = driver.instantiate(graph)
        undo.callback(driver.destroy_exec, self._executable)

    def launch(self, slot: int, stream: int) -> None:
        """`slot` is the device's address for it."""
        if slot != self._slot:
            self._driver.patch(self._executable, self._sender, self._send(slot))
            self._slot = slot
        self._driver.launch(self._executable, stream)

    def _search(self) -> list[Work]:
        layout, block, launch = self._layout, self._block, self._kernels.launch
        marks, committed = block + layout.marks_at, block + layout.committed_at
        works: list[Work] = []
        for run in layout.compared:
            state, threads = block + DATA_AT + run.start * PIECE, len(run) * THREADS_A_PIECE
            works.append(launch("compare", threads, state, committed, marks + run.start, threads))
            committed += len(run) * PIECE
        if runs := layout.marked + layout.compared:
            first, end = min(run.start for run in runs), max(run.stop for run in runs)
            threads = -(-(end - first) // MARKS_A_THREAD)
            works.append(launch("collect", threads, marks, first, threads, *self._list()))
        return works

    def _send(self, slot: int = 0) -> Kernel:
        layout = self._layout
        name, threads = "send_all", layout.most_changes * THREADS_A_PIECE
        if layout.marked or layout.compared:
            name, threads = "send_any", min(threads, _MOST_SENDERS)
        state = self._block + DATA_AT, layout.size // PIECE - 1
        targets = slot + COUNT_AT, slot + layout.pieces_at, slot + layout.contents_at
        return self._kernels.launch(name, threads, *state, *self._list(), *targets)

    def _list(self) -> tuple[int, int, int]:
        """Where it is, where its length is, and its room."""
        return self._block + self._layout.list_at, self._block, self._layout.most_changes
