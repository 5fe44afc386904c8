"""The threads of a worker that carry out commands, while another replays."""

from __future__ import annotations

import itertools
import os
import pickle
import socket
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from gpu.errors import Code, Failure
from gpu.runtime.commands import CommandHandler
from gpu.runtime.messages import LENGTH, Answer, Command, Locate, Located, Poisoned, frame
from gpu.runtime.quiescer import Quiescer
from gpu.runtime.translate import failing_as, out_of_resources, poisons_context

_TIDY_DELAY = 0.05
"""Releases come in bursts, and one quiet moment can serve them all."""


def _start(job: Callable[[], None]) -> None:
    """The process ends with this thread."""

    def vital() -> NoReturn:
        try:
            job()
        except ConnectionError:
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    try:
        threading.Thread(target=vital, name=job.__name__, daemon=True).start()
    except RuntimeError as error:
        raise out_of_resources(error) from error


class Builder:
    """Commands start in order. While one waits for a quiet device, another thread goes on."""

    def __init__(
        self,
        handler: CommandHandler,
        quiescer: Quiescer,
        control: socket.socket,
        attach_thread: Callable[[], None],
    ) -> None:
        self.handler = handler
        self._context = handler.context
        self._quiescer = quiescer
        self._control = control
        self._attach_thread = attach_thread
        self._commands: SimpleQueue[tuple[int, Command]] = SimpleQueue()
        self._taking = threading.Lock()
        self._sending = threading.Lock()
        self._threads = self._busy = 0

    def start(self) -> None:
        self._add_thread()
        _start(self._tidy)
        self._answer(0, None)
        _start(self._listen)

    def send(self, message: object) -> None:
        with self._sending:
            self._control.sendall(frame(message))

    def give_up(self, failure: Failure) -> NoReturn:
        if misused := self._context.memory.names.get(failure.members.pop("allocation", None)):
            failure.members["field"] = misused
            failure.detail = failure.detail.replace("of the tensor", f"of '{misused}'")
        self.send(Poisoned(failure))
        os._exit(1)

    def _listen(self) -> None:
        numbers = itertools.count(1)
        with self._control.makefile("rb") as messages:
            while header := messages.read(LENGTH.size):
                message = pickle.loads(messages.read(*LENGTH.unpack(header)))
                if isinstance(message, Locate):
                    self.send(Located(self.handler.lanes[message.lane].site))
                else:
                    self._commands.put((next(numbers), message))

    def _add_thread(self) -> None:
        _start(self._build)
        self._threads += 1

    def _build(self) -> None:
        self._attach_thread()
        while True:
            with self._taking:
                number, command = self._commands.get()
                self._quiescer.take_turn()
            with self._quiescer.command():
                self._busy += 1
                outcome = self._attempt(partial(self._execute, command))
                self._busy -= 1
                self._answer(number, outcome)

    def _execute(self, command: Command) -> object:
        if self._busy == self._threads:
            self._add_thread()
        return self.handler.execute(command)

    def _tidy(self) -> None:
        self._attach_thread()
        while self._context.backlog.pending.wait():
            time.sleep(_TIDY_DELAY)
            self._quiescer.take_turn()
            with self._quiescer.command():
                self._attempt(self._clear_backlog)

    def _clear_backlog(self) -> None:
        with failing_as(Code.CudaDriver):
            self._context.backlog.clear(partial(self._quiescer.wait, patient=True))

    def _attempt(self, job: Callable[[], object]) -> object:
        try:
            return job()
        except Failure as failure:
            if poisons_context(failure):
                self.give_up(failure)
            return failure
        except (OSError, MemoryError) as error:
            return out_of_resources(error)
        except Exception as error:
            traceback.print_exc()
            return Failure(Code.Internal, f"the worker raised {error!r}")

    def _answer(self, number: int, value: object) -> None:
        memory = self._context.memory
        self.send(Answer(value, memory.used, memory.limit, number))
