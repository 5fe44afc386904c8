"""A client that sends exactly the bytes it is given, and pipelines for the HTTP tests."""

import json
import os
import re
import signal
import socket
from contextlib import contextmanager
from typing import NamedTuple

import httpx
import numpy as np
import safetensors.numpy

from gpu.pipeline.types import DTYPES
from tests.harness import AXPY

SAFETENSORS = {"Content-Type": "application/x-safetensors"}

PIPELINES = {
    "http-axpy": AXPY,
    "http-echo": {
        "inputs": {f"{name}_in": {"type": f"{name}[{name}_n]", "default": []} for name in DTYPES},
        "outputs": {f"{name}_out": f"{name}[{name}_n]" for name in DTYPES},
        "steps": [{"copy": f"{name}_in", "to": f"{name}_out"} for name in DTYPES],
    },
    "http-matrix": {
        "inputs": {"x": "int16[n, 3]"},
        "outputs": {"y": "int16[n, 3]"},
        "steps": [{"copy": "x", "to": "y"}],
    },
    "http-fill": {
        "inputs": {"n": "int32", "value": {"type": "int32", "default": 7}},
        "outputs": {"y": "int32[n]"},
        "steps": [{"fill": "y", "value": "value"}],
    },
    "http-counter": {
        "source": "__global__ void step(int* count, int* y, int n) { y[n - 1] = ++*count; }",
        "inputs": {"n": {"type": "int32", "default": 1}},
        "state": {"count": "int32[1]"},
        "outputs": {"y": "int32[n]"},
        "steps": [{"kernel": "step", "grid": 1, "block": 1, "args": ["count", "y", "n"]}],
    },
}


def stocked(server, *names):
    for name in names or PIPELINES:
        server.submit({"name": name, **PIPELINES[name]})
    return server


class Way(NamedTuple):
    """A route with a JSON body that succeeds, on one of the ways into the server."""

    method: str
    path: str
    document: dict
    answer: bytes

    def body(self, size=0):
        return json.dumps(self.document).encode().ljust(size)

    def head(self, headers):
        return head(self.method, self.path, headers)

    def request(self, headers=None, body=None):
        body = self.body() if body is None else body
        return self.head({"Content-Length": len(body), **(headers or {})}) + body

    def check(self, reply):
        assert reply.status_code == 200, reply.text
        assert self.answer in reply.content

    def refused(self, reply, status, code):
        assert (reply.status_code, reply.json()["code"]) == (status, code), reply.text
        if self.path.startswith("/v2"):
            assert reply.json()["error"].startswith(code)
        else:
            assert reply.headers["content-type"] == "application/problem+json"
        return reply.json()


_X = {"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}
WAYS = {
    "replay": Way(
        "POST", "/v1/pipelines/http-axpy/replay", {"inputs": {"x": [1, 2]}}, b"[3.0,5.0]"
    ),
    "infer": Way("POST", "/v2/models/http-axpy/infer", {"inputs": [_X]}, b"[3.0,5.0]"),
    "control": Way(
        "PUT", "/v1/pipelines/http-counter/state", {"state": {"count": [5]}}, b"state_version"
    ),
}


def head(method, path, headers=None):
    fields = {"Host": "127.0.0.1", **(headers or {})}
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def chunks(*pieces):
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in (*pieces, b""))


def binary_replay(name, **inputs):
    body = safetensors.numpy.save({key: np.asarray(value) for key, value in inputs.items()})
    headers = {"Content-Length": len(body), **SAFETENSORS}
    return head("POST", f"/v1/pipelines/{name}/replay", headers) + body


class Socket:
    def __init__(self, server, first=b"", receive_buffer=None):
        self.socket = socket.socket()
        self.socket.settimeout(60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.connect(("127.0.0.1", server.port))
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall
        self.send(first)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def reply(self):
        status = int(self.file.readline().split()[1])
        lines = iter(self.file.readline, b"\r\n")
        headers = dict(line.decode().rstrip().split(": ", 1) for line in lines)
        body = self.file.read(int(headers.get("content-length", 0)))
        return httpx.Response(status, headers=headers, content=body)

    def is_closed(self):
        """Waits for the next byte, or for the end."""
        try:
            return not self.file.read(1)
        except ConnectionResetError:
            return True


def exchange(server, request):
    with Socket(server, request) as client:
        return client.reply()


def metric(server, name):
    text = server.http.get("/metrics").text
    return float(re.search(rf"^{re.escape(name)} (\S+)", text, re.MULTILINE)[1])


@contextmanager
def worker_paused(server):
    """Replays stay in flight for exactly as long as the test needs."""
    pid = server.device()["worker"]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
