"""One session's state, and the commit that makes running a replay again safe.

A session has two slots of host memory. A replay reads one and writes the other, and only its
success record flips them.
"""

from __future__ import annotations

import asyncio
import itertools

from app.engine.pipeline import Pipeline
from app.engine.replay import Arrays, Replay
from app.scheduler.device import Device
from app.scheduler.host_memory import HostMemory
from app.scheduler.worker_client import WorkerGone
from gpu.errors import Code, Failure
from gpu.pipeline.program import Program
from gpu.runtime.arena import whole_pages
from gpu.runtime.memory import chunks
from gpu.runtime.messages import NOWHERE, SaveState, StateMove

_stamps = itertools.count(1)


class Session:
    def __init__(self, name: str, size: int, host: HostMemory) -> None:
        """Raises `OutOfMemory`."""
        self.name = name
        self.version = 0
        self.lost = False
        self.holder: Pipeline | None = None
        """The generation whose device memory has a newer state than the slot does."""
        self._host = host
        self._size = size
        slot = whole_pages(size)
        self._memory = host.allocate("state", 2 * slot, lasting=True)
        self._current, self._spare = self._memory, self._memory + slot
        self._stamp = next(_stamps)
        self._blank = True
        self._devices: set[Device] = set()
        """Those whose workers may have pinned the slots."""

    @property
    def data(self) -> memoryview | None:
        """None for the declared first values. Stale while there is a holder."""
        return None if self._blank else self._slot()

    def restore(self, data: bytearray) -> None:
        self._slot()[:] = data
        self._blank = False

    def overwrite(self, program: Program, arrays: Arrays) -> None:
        for name, region in program.state.items():
            self._host.array_at(self._current, region)[...] = arrays[name]
        self._let_go()
        self._advance(next(_stamps))

    async def prepare(self, replay: Replay) -> None:
        """Tells the replay where its state comes from and goes to."""
        if self._blank:
            await asyncio.to_thread(write_first_values, replay.pipeline.program, self._slot())
            self._blank = False
        self._devices.update(replay.devices)
        source = NOWHERE if self.holder else self._current
        unsaved = stays_on_device(replay) or replay.options.mode == "check"
        target = NOWHERE if unsaved else self._spare
        replay.move = StateMove(source, target, self._stamp, next(_stamps))

    def commit(self, replay: Replay) -> None:
        if replay.move.target != NOWHERE:
            self._current, self._spare = self._spare, self._current
        elif not self.holder:
            self.holder = replay.pipeline
            self.holder.references += 1
            self.holder.holds_state = True
        self._advance(replay.move.next_stamp)

    def lose(self) -> None:
        self.lost = True
        self._let_go()

    async def sync_to_host(self) -> None:
        """Copies the state from its holder to the slot."""
        if not (holder := self.holder):
            return
        cache = holder.devices[0].main.cache
        try:
            if not (cache and holder in cache.held.programs):
                raise WorkerGone
            await cache.link.call(SaveState(holder.number, self._stamp, self._current))
        except WorkerGone:
            self.lost = True
        except Failure as failure:
            if failure.code is not Code.StateLost:
                raise
            self.lost = True
        self._let_go()

    def require(self) -> None:
        if self.lost:
            raise self.loss()

    def loss(self) -> Failure:
        why = "it has no checkpoint, and a launch failed or its worker restarted"
        return state_lost(self.name, why)

    def free(self) -> None:
        self._let_go()
        self._host.free_after(self._unpin(), self._memory)

    async def _unpin(self) -> None:
        caches = [cache for device in self._devices for cache in device.caches()]
        await asyncio.gather(*(cache.unpin((self._current, self._spare)) for cache in caches))

    def _slot(self) -> memoryview:
        return self._host.bytes_at(self._current, self._size)

    def _advance(self, stamp: int) -> None:
        self.version += 1
        self._stamp = stamp
        self._blank = self.lost = False

    def _let_go(self) -> None:
        if holder := self.holder:
            self.holder, holder.holds_state = None, False
            holder.release()


def stays_on_device(replay: Replay) -> bool:
    """Only the main worker keeps state: the others come and go."""
    pipeline = replay.pipeline
    return not (pipeline.program.checkpoint or replay.shape.eager or pipeline.isolated)


def write_first_values(program: Program, slot: memoryview) -> None:
    for name, contents in program.state_contents.items():
        at = program.state[name].offset
        for chunk in chunks(contents):
            slot[at : at + len(chunk)] = chunk
            at += len(chunk)


def state_lost(session: str, why: str) -> Failure:
    return Failure(
        Code.StateLost, f"the state of session '{session}' is lost: {why}", session=session
    )
