"""The server's way to compile: from the disk cache, or else in the compiler process."""

from __future__ import annotations

import errno
import functools
import hashlib
import resource
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from gpu.compiler.binary import Binary, Source, Unit
from gpu.compiler.cache import DiskCache
from gpu.compiler.graph import Graph, ModelFile
from gpu.compiler.messages import DEADLINE, Reply, Request, read_to_end
from gpu.compiler.options import check_source
from gpu.errors import Code, Failure, in_bytes
from gpu.process.child import spawn

_START_SECONDS = 60
"""How long the compiler process may take to start, on top of the limit for a compile."""
_SHARES = 4
_SMALLEST_SHARE = 512 << 20
_SHORTAGES = {
    errno.EMFILE: "Raise `ulimit -n`, or have fewer connections open.",
    errno.ENFILE: "Raise the system's fs.file-max.",
    errno.ENOMEM: "Free memory on the host, or raise `ulimit -v`.",
    errno.EAGAIN: "Raise `ulimit -u`, or the container's limit on processes.",
}


class Compiler:
    """Blocking, and safe to call from many threads. All its compiles together have `memory`."""

    def __init__(self, cache_dir: Path, *, timeout: float, memory: int, cache_limit: int) -> None:
        self.compiles = 0
        """How many sources were not in the cache."""
        self._timeout = float(timeout)
        self._memory = int(memory)
        self._cache = DiskCache(cache_dir / "nvrtc", cache_limit)
        self._share = max(self._memory // _SHARES, min(self._memory, _SMALLEST_SHARE))
        self._budget = _Budget(self._memory)
        self._lock = threading.Lock()
        self._turns: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()
        self._process: _Process | None = None
        self._closed = False

    def start(self) -> None:
        """Warms the compiler process up in the background. Optional."""
        with self._lock, suppress(OSError):  # The first compile will say what is wrong.
            self._running()

    def compile(self, unit: Unit, arch: int) -> Binary:
        if isinstance(unit, Source):
            check_source(unit)
        with _starting():
            return self._cached(unit, arch)

    def read_model(self, file: ModelFile) -> Graph:
        """Parses an ONNX model, under the limits of a compile."""
        with _starting():
            graph = self._within_budget(file, 0).graph
        assert graph
        return graph

    def _cached(self, unit: Unit, arch: int) -> Binary:
        digest = hashlib.sha256(_toolchain() + msgspec.msgpack.encode((unit, arch))).hexdigest()
        with self._lock:
            turn = self._turns.setdefault(digest, threading.Semaphore())
        with turn:  # Those who want the same code wait here, then find it in the cache.
            if cached := self._cache.get(digest):
                return msgspec.msgpack.decode(cached, type=Binary)
            with self._lock:
                self.compiles += 1
            binary = self._within_budget(unit, arch).binary
            assert binary
            self._cache.put(digest, msgspec.msgpack.encode(binary))
            return binary

    def close(self) -> None:
        """Compiles in progress fail."""
        with self._lock:
            self._closed = True
            if self._process:
                self._process.stop()

    def _running(self) -> _Process:
        if self._closed:
            raise Failure(Code.PtxGeneration, "the compiler has shut down")
        if self._process is None or self._process.stopped:
            self._process = _Process()
        return self._process

    def _within_budget(self, unit: Unit | ModelFile, arch: int) -> Reply:
        """Tries with a share of the memory. The rare compile that needs more runs again alone."""
        if self._share < self._memory:
            try:
                with self._budget.taking(self._share):
                    return self._compile(Request(unit, arch, self._timeout, self._share))
            except Failure as failure:
                if failure.code is not Code.PtxGeneration:
                    raise
        with self._budget.taking(self._memory):
            return self._compile(Request(unit, arch, self._timeout, self._memory))

    def _compile(self, request: Request) -> Reply:
        # A process that died while idle is no fault of this source.
        answer = self._exchange(request) or self._exchange(request)
        if not answer:
            raise Failure(
                Code.PtxGeneration,
                "the compiler process did not start",
                hint=_about_address_space() or "The server's log says why.",
            )
        try:
            reply = msgspec.msgpack.decode(answer[DEADLINE.size :], type=Reply)
        except msgspec.DecodeError:
            reply = Reply()
        if reply.binary or reply.graph:
            return reply
        if reply.refusal:
            failure = reply.refusal.failure()
            if failure.code is Code.PtxGeneration:
                failure.hint = _about_address_space() or failure.hint
            raise failure
        raise self._explain_death(*DEADLINE.unpack_from(answer))

    def _exchange(self, request: Request) -> bytes:
        """All that the compile sent back, which is nothing if it never started."""
        process = None
        try:
            with self._lock:
                process = self._running()
                channel = process.fork()
            with channel:
                channel.settimeout(self._timeout + _START_SECONDS)
                channel.sendall(msgspec.msgpack.encode(request))
                channel.shutdown(socket.SHUT_WR)
                return read_to_end(channel)
        except OSError as error:
            # Others may be compiling, and a shortage here is no reason to stop their process.
            if error.errno in _SHORTAGES:
                raise
            if process:
                with self._lock:
                    process.stop()
            return b""

    def _explain_death(self, deadline: float) -> Failure:
        if time.monotonic() < deadline:
            return Failure(
                Code.PtxGeneration,
                f"the compiler crashed, or needed more than its {in_bytes(self._memory)} of memory",
                hint=_about_address_space(),
            )
        return Failure(
            Code.Timeout,
            f"the compile took more than {self._timeout:g} s",
            hint="Simplify the source, or raise --compile-timeout.",
            stage="compile",
            limit=self._timeout,
        )


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        detail = f"the compiler could not be started: {error.strerror}"
        if hint := _SHORTAGES.get(error.errno or 0):
            raise Failure(Code.Overloaded, detail, hint=hint, stage="compile") from error
        raise Failure(Code.Io, detail, stage="compile") from error


class _Budget:
    def __init__(self, size: int) -> None:
        self._free = size
        self._returned = threading.Condition()

    @contextmanager
    def taking(self, size: int) -> Iterator[None]:
        with self._returned:
            self._returned.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._returned:
                self._free += size
                self._returned.notify_all()


class _Process:
    def __init__(self) -> None:
        self.stopped = False
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        with theirs:
            try:
                self._child: subprocess.Popen[bytes] = spawn(
                    "gpu.compiler.process", str(theirs.fileno()), fds=[theirs.fileno()]
                )
            except OSError:
                self._control.close()
                raise

    def fork(self) -> socket.socket:
        """A channel to a new copy of the process, which waits for one request."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [b"!"], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours

    def stop(self) -> None:
        self.stopped = True
        self._control.close()
        self._child.kill()
        self._child.wait()


def _about_address_space() -> str | None:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    return f"Raise `ulimit -v`, which leaves a process {in_bytes(limit)} of address space."


@functools.cache
def _toolchain() -> bytes:
    """Changes whenever the same source might compile to something else."""
    wheels = ("cuda-nvrtc", "cuda-cccl", "cuda-crt", "cuda-runtime", "curand", "nvjitlink")
    # First, since `metadata` takes a folder that it cannot open for one with no packages.
    files = sorted(path for path in Path(__file__).parent.iterdir() if path.is_file())
    versions = " ".join(metadata.version(f"nvidia-{wheel}") for wheel in wheels)
    return hashlib.sha256(b"".join([versions.encode(), *map(Path.read_bytes, files)])).digest()
