"""A worker process: one context, and the thread that replays on it."""

from __future__ import annotations

import os
import select
import socket
from time import perf_counter_ns

from gpu.devices import open_device
from gpu.driver.faults import FaultyDriver
from gpu.driver.interface import DriverError
from gpu.errors import Code, Failure
from gpu.process.pauses import shorten_pauses
from gpu.runtime.arena import Arena
from gpu.runtime.builder import Builder
from gpu.runtime.commands import CommandHandler
from gpu.runtime.context import Context
from gpu.runtime.copy_kernels import CopyKernels
from gpu.runtime.lane import GraphLane
from gpu.runtime.messages import (
    FINISHED,
    START,
    STATELESS,
    Failed,
    Released,
    StateMove,
    WorkerSettings,
)
from gpu.runtime.quiescer import Quiescer, remaining
from gpu.runtime.translate import failing_as, out_of_resources, poisons_context, translate

_SPIN_NS = 200_000
"""How long to poll before sleeping. Waking a process costs more than a small replay."""
_LONGEST_NAP = 0.002
_WORTH_TELLING_NS = 10_000_000
"""A longer hold must not count towards the replay's time limit."""


def serve(
    settings: WorkerSettings, arena: Arena, control: socket.socket, records: socket.socket
) -> None:
    """Runs until the server hangs up or kills us. Raises if it cannot start."""
    shorten_pauses()
    quiescer = Quiescer()
    with failing_as(Code.DeviceInit):
        driver = open_device(
            settings.device,
            cache_dir=settings.cache_dir,
            shuffle=settings.shake,
            checking=settings.checking,
        )
        copy_kernels = CopyKernels(driver, driver.info.small_copy)
        attach = driver.attach_thread  # An injected fault is for a worker's start alone.
        if settings.allow_faults:
            driver = FaultyDriver(driver, arena.take_fault)
        driver.attach_thread()
        context = Context(
            driver, arena, copy_kernels, settings.memory_limit, quiescer.wait, settings.checking
        )
    builder = Builder(CommandHandler(context), quiescer, control, attach)
    builder.start()
    _Replayer(builder, quiescer, records, settings.shake).run()


def _poller(*sources: socket.socket | int) -> select.poll:
    poller = select.poll()
    for source in sources:
        poller.register(source, select.POLLIN)
    return poller


def _nap_after(waited_ns: int) -> float:
    """A nap of a sixteenth of the wait so far adds at most that share to a replay."""
    return min(waited_ns / 16e9, _LONGEST_NAP)


class _Replayer:
    def __init__(
        self, builder: Builder, quiescer: Quiescer, records: socket.socket, shake: bool
    ) -> None:
        self._builder = builder
        self._lanes = builder.handler.lanes
        self._quiescer = quiescer
        self._records = records
        self._shake = shake
        self._running: dict[int, GraphLane] = {}
        self._held: list[tuple[int, int, int, StateMove]] = []
        """Replays that wait for a quiet moment to pass, each after the time that it came."""

    def run(self) -> None:
        records, quiescer, running = self._records, self._quiescer, self._running
        arrivals, wakers = _poller(records), _poller(records, quiescer.wakeup)
        unread = b""
        last_active = whole = 0
        while True:
            if arrivals.poll(0):
                received = records.recv(1 << 16)
                if not received:
                    return
                unread += received
                whole = len(unread) - len(unread) % START.size
                for lane, launches, slot, commit, stamp, after in START.iter_unpack(unread[:whole]):
                    move = StateMove(slot, commit, stamp, after) if stamp else STATELESS
                    if quiescer.wanted:
                        self._held.append((perf_counter_ns(), lane, launches, move))
                    else:
                        self._start(lane, launches, move)
                unread = unread[whole:]
                last_active = perf_counter_ns()
            if running and (finished := self._poll()):
                records.sendall(finished)
                last_active = perf_counter_ns()
            if (quiescer.wanted or self._held) and self._make_way():
                last_active = perf_counter_ns()
            quiet = perf_counter_ns() - last_active
            # Records in batches mean a busy server, which has more use for the core than we do.
            if quiet < _SPIN_NS and (running or whole <= START.size):
                os.sched_yield()
            elif running or self._held:
                select.select([records], [], [], _nap_after(quiet))
            elif quiescer.wakeup in dict(wakers.poll()):
                quiescer.offer()

    def _make_way(self) -> bool:
        """Offers a quiet moment, and starts what need not wait for one. Says if there was any."""
        if not self._running:
            self._quiescer.offer()
        if not self._held:
            return False
        now, held, self._held = perf_counter_ns(), self._held, []
        busy_for = max(
            (
                remaining(lane.launch_ns * lane.launches, now - lane.started)
                for lane in self._running.values()
            ),
            default=0,
        )
        for replay in held:
            came, number, launches, move = replay
            if self._quiescer.holds(self._lanes[number].launch_ns * launches, now - came, busy_for):
                self._held.append(replay)
            else:
                if now - came > _WORTH_TELLING_NS:
                    self._builder.send(Released(number))
                self._start(number, launches, move)
        return len(self._held) < len(held)

    def _start(self, number: int, launches: int, move: StateMove) -> None:
        lane = self._lanes[number]
        try:
            if self._shake:
                with failing_as(Code.GraphLaunch):
                    lane.shake()
            if isinstance(lane, GraphLane):
                lane.start(launches, move)
                self._running[number] = lane
            else:
                self._builder.send(lane.run(number, launches, move))
        except (Failure, OSError, MemoryError) as error:
            self._fail(number, error)

    def _poll(self) -> bytes:
        """The records of the replays that have finished."""
        finished = b""
        for number, lane in list(self._running.items()):
            try:
                if not lane.poll():
                    continue
                took = perf_counter_ns() - lane.started
                finished += FINISHED.pack(number, took)
                lane.launch_ns = took // lane.launches
            except (Failure, OSError, MemoryError) as error:
                self._records.sendall(finished)
                finished = b""
                self._fail(number, error)
            del self._running[number]
        return finished

    def _fail(self, number: int, cause: Exception) -> None:
        """The server takes the lane back, so nothing may be left running on it."""
        failure = cause if isinstance(cause, Failure) else out_of_resources(cause)
        # A kernel's fault shows at any later call, such as its commit's. A sync repeats it.
        if not (poisons_context(failure) and failure.stage == "launch"):
            lane = self._lanes[number]
            try:
                lane.loaded.driver.synchronize(lane.stream)
            except DriverError as error:
                if poisons_context(later := translate(error, Code.GraphLaunch)):
                    failure = later
        if poisons_context(failure):
            self._builder.give_up(failure)
        self._builder.send(Failed(number, failure))
