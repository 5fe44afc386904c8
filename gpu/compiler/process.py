"""The compiler process. It warms up once, then forks a confined copy of itself for each source.

So compiles run side by side, none sees another's text, and their memory ends with them.
"""

from __future__ import annotations

import ctypes
import os
import re
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from gpu.compiler.binary import Ptx, Source
from gpu.compiler.confine import confine, yield_processor
from gpu.compiler.graph import ModelFile
from gpu.compiler.messages import DEADLINE, Refusal, Reply, Request, read_to_end
from gpu.compiler.toolchain import Toolchain
from gpu.errors import Code, Failure
from gpu.process.child import die_with

_WARM_UP = Source("__global__ void warm(float* x) { *x = expf(*x); }", ("warm",))


def serve(control: socket.socket) -> None:
    """Each message on `control` carries a socket, over which one compile takes place."""
    try:
        toolchain = Toolchain()
        toolchain.compile(Ptx(toolchain.compile(_WARM_UP, 90).ptx), 90)
    except Exception as error:  # One compile is told why, and the next starts a new process.
        for descriptor in socket.recv_fds(control, 1, 1)[1]:
            control.close()
            _refuse(socket.socket(fileno=descriptor), error)
        return
    requests = msgspec.msgpack.Decoder(Request)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    yield_processor()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the forks.
    parent = os.getpid()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as channel:
            try:
                child = os.fork() == 0
            except OSError as error:
                _refuse(channel, error)
                continue
            if child:
                try:
                    die_with(parent)
                    control.close()
                    _compile(toolchain, requests.decode(read_to_end(channel)), channel)
                finally:
                    os._exit(0)


def _refuse(channel: socket.socket, error: Exception) -> None:
    with channel, suppress(OSError):
        read_to_end(channel)
        channel.sendall(DEADLINE.pack(0) + msgspec.msgpack.encode(_refusal(error)))


def _compile(toolchain: Toolchain, request: Request, channel: socket.socket) -> None:
    channel.sendall(DEADLINE.pack(time.monotonic() + request.seconds))
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # Keeps a crash out of the server's log.
    unit, headers = request.unit, toolchain.nvrtc.include_folder
    give_up_rights = partial(confine, headers, seconds=request.seconds, memory=request.memory)
    try:
        if isinstance(unit, ModelFile):
            from gpu.compiler.onnx_reader import read_model  # Only a model pays for this import.

            with Path(unit.path).open("rb") as file:
                give_up_rights()
                reply = Reply(graph=read_model(file, unit))
        else:
            give_up_rights()
            reply = Reply(toolchain.compile(unit, request.arch))
    except Exception as error:
        reply = _refusal(error)
    channel.sendall(msgspec.msgpack.encode(reply))
    channel.close()


def _refusal(error: Exception) -> Reply:
    without_folders = re.sub(r"/[\w./+-]*/", "", repr(error)[:1000])
    unexpected = Failure(Code.PtxGeneration, f"the compiler met {without_folders}")
    return Reply(refusal=Refusal.of(error if isinstance(error, Failure) else unexpected))


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
