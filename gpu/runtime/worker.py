"""A worker process: one context, one thread that replays and one that builds."""

from __future__ import annotations

import os
import pickle
import select
import socket
import threading
import time
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from time import perf_counter_ns
from typing import NoReturn

from gpu.devices import open_device
from gpu.driver.faults import FaultyDriver
from gpu.driver.interface import Driver, DriverError
from gpu.errors import Code, Failure
from gpu.process.pauses import shorten_pauses
from gpu.runtime.arena import Arena
from gpu.runtime.commands import CommandHandler
from gpu.runtime.copy_kernels import CopyKernels
from gpu.runtime.eager import EagerLane
from gpu.runtime.lane import GraphLane
from gpu.runtime.messages import (
    FINISHED,
    LENGTH,
    START,
    STATELESS,
    Answer,
    Command,
    Failed,
    Locate,
    Located,
    Poisoned,
    StateMove,
    WorkerSettings,
    frame,
)
from gpu.runtime.quiescer import Quiescer, QuiescingDriver
from gpu.runtime.translate import failing_as, poisons_context, translate

_SPIN_NS = 200_000
"""How long to poll before sleeping. Waking a process costs more than a small replay."""
_LONGEST_NAP = 0.002


def serve(
    settings: WorkerSettings, arena: Arena, control: socket.socket, records: socket.socket
) -> None:
    """Runs until the server hangs up or kills us."""
    shorten_pauses()
    quiescer = Quiescer()
    try:
        with failing_as(Code.DeviceInit):
            driver = open_device(
                settings.device,
                cache_dir=settings.cache_dir,
                shuffle=settings.shake,
                checking=settings.checking,
            )
            copy_kernels = CopyKernels(driver, driver.info.small_copy)
            if settings.allow_faults:
                driver = FaultyDriver(driver, arena.take_fault)
            driver = QuiescingDriver(driver, quiescer)
            driver.attach_thread()
            handler = CommandHandler(driver, arena, copy_kernels, settings.memory_limit)
    except Failure as failure:
        control.sendall(frame(Answer(failure)))
        return
    _Worker(driver, handler, quiescer, control, records, settings.shake).run()


def _vital(job: Callable[[], None]) -> NoReturn:
    """The process ends with this thread."""
    try:
        job()
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _poller(*sources: socket.socket | int) -> select.poll:
    poller = select.poll()
    for source in sources:
        poller.register(source, select.POLLIN)
    return poller


def _nap_after(waited_ns: int) -> float:
    """A nap of a sixteenth of the wait so far adds at most that share to a replay."""
    return min(waited_ns / 16e9, _LONGEST_NAP)


class _Worker:
    def __init__(
        self,
        driver: Driver,
        handler: CommandHandler,
        quiescer: Quiescer,
        control: socket.socket,
        records: socket.socket,
        shake: bool,
    ) -> None:
        self._driver = driver
        self._handler = handler
        self._quiescer = quiescer
        self._control = control
        self._records = records
        self._shake = shake
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._sending = threading.Lock()
        self._running: dict[int, GraphLane] = {}
        """Oldest first."""

    def run(self) -> None:
        for job in (self._listen, self._build):
            threading.Thread(target=_vital, args=[job], name=job.__name__, daemon=True).start()
        records, quiescer = self._records, self._quiescer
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
                for lane, launches, *move in START.iter_unpack(unread[:whole]):
                    self._start(lane, launches, StateMove(*move) if move[2] else STATELESS)
                unread = unread[whole:]
                last_active = perf_counter_ns()
            if self._running and (finished := self._poll()):
                records.sendall(finished)
                last_active = perf_counter_ns()
            if quiescer.wanted:
                oldest = next(iter(self._running.values()), None)
                quiescer.offer(oldest.started if oldest else None, self._drain)
            quiet = perf_counter_ns() - last_active
            # Records in batches mean a busy server, which has more use for the core than we do.
            if quiet < _SPIN_NS and (self._running or whole <= START.size):
                os.sched_yield()
            elif self._running:
                select.select([records], [], [], _nap_after(quiet))
            else:
                wakers.poll()

    def _drain(self, patience: int) -> bool:
        began = perf_counter_ns()
        while self._running and (waited := perf_counter_ns() - began) < patience:
            if finished := self._poll():
                self._records.sendall(finished)
            else:
                time.sleep(_nap_after(waited))
        return not self._running

    def _start(self, number: int, launches: int, move: StateMove) -> None:
        lane = self._handler.lanes[number]
        try:
            if self._shake:
                with failing_as(Code.GraphLaunch):
                    lane.shake()
            if isinstance(lane, EagerLane):
                self._send(lane.run(number, launches, move))
            else:
                lane.start(launches, move)
                self._running[number] = lane
        except Failure as failure:
            self._fail(number, failure)

    def _poll(self) -> bytes:
        """The records of the replays that have finished."""
        finished = b""
        for number, lane in list(self._running.items()):
            try:
                if not lane.poll():
                    continue
                finished += FINISHED.pack(number, perf_counter_ns() - lane.started)
            except Failure as failure:
                self._records.sendall(finished)
                finished = b""
                self._fail(number, failure)
            del self._running[number]
        return finished

    def _fail(self, number: int, failure: Failure) -> None:
        """The server takes the lane back, so nothing may be left running on it."""
        if not poisons_context(failure):
            try:
                self._driver.synchronize(self._handler.lanes[number].stream)
            except DriverError as error:
                if poisons_context(later := translate(error, Code.GraphLaunch)):
                    failure = later
        if poisons_context(failure):
            self._give_up(failure)
        self._send(Failed(number, failure))

    def _listen(self) -> None:
        with self._control.makefile("rb") as messages:
            while header := messages.read(LENGTH.size):
                message = pickle.loads(messages.read(*LENGTH.unpack(header)))
                if isinstance(message, Locate):
                    self._send(Located(self._handler.lanes[message.lane].site))
                else:
                    self._commands.put(message)

    def _build(self) -> None:
        self._driver.attach_thread()
        self._answer(None)
        while True:
            self._execute(self._commands.get())

    def _execute(self, command: Command) -> None:
        try:
            outcome = self._handler.execute(command)
        except Failure as failure:
            if poisons_context(failure):
                self._give_up(failure)
            outcome = failure
        except Exception as error:
            traceback.print_exc()
            outcome = Failure(Code.Internal, f"the worker raised {error!r}")
        self._quiescer.end()
        self._answer(outcome)

    def _answer(self, value: object) -> None:
        memory = self._handler.memory
        self._send(Answer(value, memory.used, memory.limit))

    def _give_up(self, failure: Failure) -> NoReturn:
        misused = self._handler.memory.allocations.get(failure.members.pop("allocation", None))
        if misused:
            failure.members["field"] = misused.field
            failure.detail = failure.detail.replace("of the tensor", f"of '{misused.field}'")
        self._send(Poisoned(failure))
        os._exit(1)

    def _send(self, message: object) -> None:
        with self._sending:
            self._control.sendall(frame(message))
