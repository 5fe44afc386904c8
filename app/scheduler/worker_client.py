"""The server's end of one worker: listens to it, ends it, and says why it ended."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from app.scheduler.attempt import Crash
from app.scheduler.command_channel import CommandChannel, WorkerGone
from app.scheduler.fork_server import Started, read_message
from app.scheduler.jobs import target_of
from app.scheduler.lanes import Lane
from app.scheduler.replay_channel import ReplayChannel
from app.scheduler.resources import Resources
from app.scheduler.watchdog import Watchdog
from gpu.driver.interface import DeviceInfo
from gpu.errors import Code, Failure
from gpu.runtime import messages
from gpu.runtime.translate import is_device_fault

_LOCATE_SECONDS = 1
_LONG_REPLAY_NS = 1_000_000_000


class WorkerClient:
    def __init__(
        self,
        started: Started,
        device: DeviceInfo,
        resources: Resources,
        on_doomed: Callable[[], None],
    ) -> None:
        """`on_doomed` is called once the worker takes no more work."""
        settings = resources.settings
        self.process = started.process
        self.target = target_of(device)
        self.memory_used = started.answer.memory_used
        self.memory_limit = started.answer.memory_limit
        self.replays = ReplayChannel(device.kind, on_doomed)
        self.watchdog = Watchdog(
            self.replays, settings.replay_timeout, self._beside, self._replay_overdue
        )
        self._commands = CommandChannel(started, settings.compile_timeout, self._command_overdue)
        self._started = started
        self._settings = settings
        self._channels = resources.channels
        self._crash: Crash | None = None

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        await loop.create_unix_connection(lambda: self.replays, sock=self._started.records)

    @property
    def doomed(self) -> bool:
        return self.replays.closed

    @property
    def has_culprit(self) -> bool:
        """Whether it ended over a kernel or a deadline, for which somebody is being blamed."""
        failure = self._crash.failure if self._crash else None
        if failure is None or is_device_fault(failure):
            return False
        return failure.stage == "launch" or failure.code is Code.Timeout

    async def call(self, command: messages.Command) -> Any:
        """Returns the worker's answer. Raises its failure, or `WorkerGone`."""
        if self.doomed:
            await asyncio.shield(self.process.end)
            raise WorkerGone
        return await self._commands.call(command)

    async def serve(self) -> Crash:
        """Listens for as long as the worker lives, and returns once it has been reaped."""
        self._channels.add(self.replays)
        try:
            while (message := await read_message(self._started.reader)) is not None:
                self._hear(message)
        except Exception:  # The device must get a new worker all the same.
            logging.getLogger("graphreel").exception("could not make sense of a worker")
        finally:
            self._channels.remove(self.replays)
            self.replays.disconnect()
            self.watchdog.stop()
            self.process.kill()
            self._started.writer.close()
            self._commands.fail_all()
        died = Failure(Code.WorkerLost, f"the worker {await asyncio.shield(self.process.end)}")
        return self._crash or Crash(died, suspects=self.replays.in_flight())

    def forget_attempts(self) -> None:
        """After `serve`. The cycles through the callbacks would keep the requests' bodies."""
        self.replays.running.clear()
        self._crash = self._crash and Crash(self._crash.failure)

    def _hear(self, message: object) -> None:
        match message:
            case messages.Answer(value, used, _, command):
                self.memory_used = used
                self._commands.answer(command, value)
            case messages.Failed(number, failure) if not self._crash:
                self.replays.fail(number, failure)
            case messages.FinishedEagerly() if not self._crash:
                self.replays.finish_eagerly(message)
            case messages.Released(number):
                self.watchdog.restart(number)
            case messages.Located(site) if self._crash:
                _name_site(self._crash.failure, site)
                self.process.kill()
            case messages.Poisoned(failure) if not self._crash:
                self._end(self._attribute(failure))

    def _attribute(self, failure: Failure) -> Crash:
        """The driver does not say whose kernel faulted: that is certain only if one was running."""
        running = self.replays.running
        if is_device_fault(failure):
            return Crash(failure, bystanders=self.replays.in_flight())
        if not running:
            self._commands.fail_all(failure)
        if len(running) == 1 and failure.stage == "launch":
            [(lane, attempt, _)] = running.values()
            _name_site(failure, lane.only_kernel, searchable=attempt.can_find_step)
            return Crash(failure, guilty=attempt)
        return Crash(failure, suspects=self.replays.in_flight())

    def _beside(self, before: int) -> int:
        others = (each.running.values() for each in self._channels if each is not self.replays)
        return sum(launched < before for running in others for _, _, launched in running)

    def _replay_overdue(self, crash: Crash, lane: Lane) -> None:
        if crash.guilty:
            _name_site(crash.failure, lane.only_kernel, searchable=crash.guilty.can_find_step)
        if not lane.pool.variant.eager:
            self._end(crash)
            return
        self._crash = crash
        self._commands.send(messages.Locate(lane.number))
        self.replays.close()
        asyncio.get_running_loop().call_later(_LOCATE_SECONDS, self.process.kill)

    def _command_overdue(self, began: int) -> None:
        long_ago = max(began, perf_counter_ns() - _LONG_REPLAY_NS)
        if any(launched < long_ago for _, _, launched in self.replays.running.values()):
            # Loading code waits for long replays, which have a deadline of their own.
            self._commands.restart_timer()
            return
        limit = self._settings.compile_timeout
        detail = f"loading or capturing the pipeline took more than {limit:g} s"
        hint = "Make the pipeline smaller, or raise --compile-timeout."
        failure = Failure(Code.Timeout, detail, hint=hint, stage="load", limit=limit)
        self._end(Crash(failure, bystanders=self.replays.in_flight()))
        self._commands.fail_all(failure)

    def _end(self, crash: Crash) -> None:
        self._crash = self._crash or crash
        self.replays.close()
        self.process.kill()


def _name_site(failure: Failure, site: messages.Site | None, *, searchable: bool = False) -> None:
    # A kernel that runs in several rounds is left to the search for the step, which finds which.
    if site and not (searchable and site.round is None) and failure.step is None:
        failure.step, failure.members["kernel"] = site.step, site.kernel
        if site.round:
            failure.members["round"] = list(site.round)
