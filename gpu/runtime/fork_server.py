"""The process that workers are forked from. Its imports are done, so one starts in milliseconds.

It never calls cuInit, which a fork would spoil. Each request brings three sockets: two for the
child, and a lifeline. We write the child's pid to the lifeline, and its exit code once it is
reaped. When the server shuts the lifeline, we kill the child; as its parent, we cannot hit a
stranger that has been given the same pid.
"""

from __future__ import annotations

import errno
import gc
import os
import pickle
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from gpu.devices import preload, select_devices
from gpu.errors import Failure
from gpu.process.child import die_with
from gpu.runtime import worker
from gpu.runtime.arena import Arena
from gpu.runtime.messages import LIFE, Answer, Discover, WorkerSettings, frame
from gpu.runtime.translate import out_of_resources


class ForkServer:
    def __init__(self, requests: socket.socket, arena: int) -> None:
        """`arena` is its descriptor."""
        self._requests = requests
        self._arena = arena
        self._lifelines: dict[int, socket.socket] = {}
        self._watched: dict[socket.socket, int] = {}
        self._deaths, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        while True:
            ready, _, _ = select.select([self._requests, self._deaths, *self._watched], [], [])
            for source in ready:
                if source in self._watched:
                    os.kill(self._watched.pop(source), signal.SIGKILL)
            if self._deaths in ready:
                self._deaths.recv(4096)
                self._reap()
            if self._requests in ready:
                request, descriptors, _, _ = socket.recv_fds(self._requests, 1 << 16, 3)
                if not request:
                    return
                self._start(pickle.loads(request), [socket.socket(fileno=d) for d in descriptors])

    def _start(self, request: Discover | WorkerSettings, sockets: list[socket.socket]) -> None:
        try:
            if len(sockets) < 3:  # The kernel drops those that we have no room for.
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            self._fork(request, *sockets)
        except (OSError, MemoryError) as error:
            with suppress(OSError, IndexError):
                sockets[1].sendall(frame(Answer(out_of_resources(error))))
            for unused in sockets:
                unused.close()

    def _fork(self, request: Discover | WorkerSettings, *sockets: socket.socket) -> None:
        lifeline, control, records = sockets
        if isinstance(request, WorkerSettings):
            preload([request.device.kind])
        gc.freeze()  # Else a child's collector would touch, and so copy, every shared page.
        parent = os.getpid()
        pid = os.fork()
        if not pid:
            die_with(parent)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            ours = (self._requests, self._deaths, self._wakeup, lifeline, *self._lifelines.values())
            for inherited in ours:
                inherited.close()
            self._live(request, control, records)
        control.close()
        records.close()
        self._lifelines[pid] = lifeline
        self._watched[lifeline] = pid
        with suppress(OSError):
            lifeline.sendall(LIFE.pack(pid))

    def _live(
        self, request: Discover | WorkerSettings, control: socket.socket, records: socket.socket
    ) -> NoReturn:
        try:
            if isinstance(request, WorkerSettings):
                worker.serve(request, Arena(self._arena), control, records)
            else:
                control.sendall(frame(Answer(select_devices(request.specs))))
        except Failure as failure:
            control.sendall(frame(Answer(failure)))
        except ConnectionError:
            pass
        except (OSError, MemoryError) as error:
            control.sendall(frame(Answer(out_of_resources(error))))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        for pid in list(self._lifelines):
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                with self._lifelines.pop(pid) as lifeline, suppress(OSError):
                    self._watched.pop(lifeline, None)
                    lifeline.sendall(LIFE.pack(os.waitstatus_to_exitcode(status)))


if __name__ == "__main__":
    ForkServer(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])).run()
