"""A worker process: one context, one thread that replays and one that builds."""

from __future__ import annotations

import os
import pickle
import select
import socket
import threading
import traceback
from time import perf_counter_ns
from typing import NoReturn

from gpu.driver.devices import open_device
from gpu.driver.faults import FaultyDriver
from gpu.driver.interface import Driver, DriverError
from gpu.errors import Code, Failure
from gpu.pauses import shorten_pauses
from gpu.runtime.arena import Arena
from gpu.runtime.eager import EagerLane
from gpu.runtime.lane import GraphLane
from gpu.runtime.messages import (
    FINISHED,
    LENGTH,
    START,
    STATELESS,
    Answer,
    Failed,
    Poisoned,
    StateMove,
    WorkerSettings,
    frame,
)
from gpu.runtime.translate import failing_as, poisons_context, translate
from gpu.runtime.workshop import Workshop

_SPIN_NS = 200_000
"""How long to poll before sleeping. Waking a process costs more than a small replay."""
_LONGEST_NAP = 0.002


def serve(
    settings: WorkerSettings, arena: Arena, control: socket.socket, records: socket.socket
) -> None:
    """Runs until the server hangs up or kills us."""
    shorten_pauses()
    try:
        with failing_as(Code.DeviceInit):
            driver = open_device(
                settings.device,
                cache_dir=settings.cache_dir,
                shuffle=settings.shake,
                checking=settings.checking,
            )
            if settings.allow_faults:
                driver = FaultyDriver(driver, arena.take_fault)
            driver.attach_thread()
            workshop = Workshop(driver, arena, settings.memory_limit)
    except Failure as failure:
        control.sendall(frame(Answer(failure)))
        return
    _Worker(driver, workshop, control, records, settings.shake).run()


class _Worker:
    def __init__(
        self,
        driver: Driver,
        workshop: Workshop,
        control: socket.socket,
        records: socket.socket,
        shake: bool,
    ) -> None:
        self._driver = driver
        self._workshop = workshop
        self._control = control
        self._records = records
        self._shake = shake
        self._sending = threading.Lock()
        self._running: dict[int, GraphLane] = {}

    def run(self) -> None:
        threading.Thread(target=self._build, name="builder", daemon=True).start()
        records = self._records
        arrivals = select.poll()
        arrivals.register(records, select.POLLIN)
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
            quiet = perf_counter_ns() - last_active
            # Records in batches mean a busy server, which has more use for the core than we do.
            if quiet < _SPIN_NS and (self._running or whole <= START.size):
                os.sched_yield()
            elif self._running:
                # A nap of a sixteenth of the wait so far adds at most that share to a replay.
                select.select([records], [], [], min(quiet / 16e9, _LONGEST_NAP))
            else:
                arrivals.poll()

    def _start(self, number: int, launches: int, move: StateMove) -> None:
        lane = self._workshop.lanes[number]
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
                self._driver.synchronize(self._workshop.lanes[number].stream)
            except DriverError as error:
                if poisons_context(later := translate(error, Code.GraphLaunch)):
                    failure = later
        if poisons_context(failure):
            self._give_up(failure)
        self._send(Failed(number, failure))

    def _build(self) -> NoReturn:
        try:
            self._driver.attach_thread()
            self._answer(None)
            with self._control.makefile("rb") as commands:
                while header := commands.read(LENGTH.size):
                    self._obey(commands.read(*LENGTH.unpack(header)))
        except ConnectionError:
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _obey(self, pickled: bytes) -> None:
        try:
            outcome = self._workshop.obey(pickle.loads(pickled))
        except Failure as failure:
            if poisons_context(failure):
                self._give_up(failure)
            outcome = failure
        except Exception as error:
            traceback.print_exc()
            outcome = Failure(Code.Internal, f"the worker raised {error!r}")
        self._answer(outcome)

    def _answer(self, value: object) -> None:
        memory = self._workshop.memory
        self._send(Answer(value, memory.used, memory.limit))

    def _give_up(self, failure: Failure) -> NoReturn:
        misused = self._workshop.memory.allocations.get(failure.members.pop("allocation", None))
        if misused:
            failure.members["field"] = misused.field
            failure.detail = failure.detail.replace("of the tensor", f"of '{misused.field}'")
        self._send(Poisoned(failure))
        os._exit(1)

    def _send(self, message: object) -> None:
        with self._sending:
            self._control.sendall(frame(message))
