"""The driver interface over the software device: checks each call, then hands it to its model."""

from __future__ import annotations

import functools
import random
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from gpu.driver.calls import enqueue_call
from gpu.driver.interface import DeviceInfo, DriverError, EdgeKind, Finding, Gemm, NodeKind, Work
from gpu.driver.status import Status
from gpu.software import module
from gpu.software.command_buffer import CommandBuffer
from gpu.software.executable import Executable
from gpu.software.executor import Executor, native_code
from gpu.software.graphs import Graphs
from gpu.software.handles import Handles, Refused
from gpu.software.resources import Resources
from gpu.software.streams import Captures, Event, Stream

Method = TypeVar("Method", bound=Callable[..., Any])

_opened: list[SoftwareDevice] = []
"""Like a primary context, a device lasts until the process ends: its threads point into it."""


def warm_up() -> None:
    """Starts no thread, so a fork may follow."""
    module.warm()
    native_code()


def _by_kind(template: str) -> Callable[[Work], str]:
    return lambda work: template.format(type(work).__name__)


def _call(name: str | Callable[[Work], str], *, unsafe: bool = False) -> Callable[[Method], Method]:
    """Makes a method behave as the driver call `name`, which may depend on its last argument.

    An `unsafe` call is one that the capturing thread must not make.
    """

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def checked(self: SoftwareDevice, *args: Any, **keywords: Any) -> Any:
            try:
                self._check_context()
                if unsafe:
                    self._captures.forbid_unsafe()
                return method(self, *args, **keywords)
            except (Refused, _Faulted) as reason:
                call = name if isinstance(name, str) else name(args[-1])
                raise self._error(reason, call) from None

        return cast(Method, checked)

    return decorate


class _Faulted(Exception):
    """A kernel has faulted, and every call from now on reports it."""


class _Thread(threading.local):
    attached = False


class SoftwareDevice:
    def __init__(
        self, info: DeviceInfo, *, cache_dir: Path, shuffle: bool = False, checking: bool = False
    ) -> None:
        self.info = info
        self._rng = random.Random(0) if shuffle else None
        self._thread = _Thread()
        self._executor = Executor()
        self._state = self._executor.state
        self.resources = Resources(info, self._executor, cache_dir, checking)
        self.graphs = Graphs(self.resources.memory, self._executor)
        self._captures = Captures(self.graphs, self._executor)
        self._streams: Handles[Stream] = Handles("stream")
        self._events: Handles[Event] = Handles("event")
        self._execs: Handles[Executable] = Handles("exec", Status.INVALID_VALUE)
        self.attach_thread()
        _opened.append(self)

    def attach_thread(self) -> None:
        self._thread.attached = True

    # Memory

    @_call("cuMemGetInfo")
    def free_memory(self) -> int:
        return self.resources.memory.capacity - self.resources.memory.used

    @_call("cuMemAddressReserve")
    def reserve(self, size: int) -> int:
        return self.resources.ranges.reserve(size)

    @_call("cuMemAddressFree")
    def unreserve(self, address: int, size: int) -> None:
        self.resources.ranges.unreserve(address, size)

    @_call("cuMemCreate", unsafe=True)
    def map(self, address: int, size: int) -> None:
        self.resources.map(address, size)

    @_call("cuMemUnmap", unsafe=True)
    def unmap(self, address: int, size: int) -> None:
        self.resources.unmap(address, size)

    @_call("cuMemSetAccess", unsafe=True)
    def protect(self, address: int, size: int) -> None:
        self.resources.ranges.protect(address, size)

    @_call("cuMemCreate")
    def carve(self, address: int, size: int) -> int:
        return self.resources.carve(address, size)

    @_call("cuMemUnmap")
    def discard(self, tensor: int) -> None:
        self.resources.discard(tensor)

    @_call("cuCtxSetLimit", unsafe=True)
    def set_stack(self, size: int) -> None:
        self.resources.set_stack(size)

    @_call("cuMemHostRegister", unsafe=True)
    def pin(self, address: int, size: int) -> int:
        return self.resources.pin(address, size)

    @_call("cuMemHostUnregister", unsafe=True)
    def unpin(self, address: int) -> None:
        self.resources.unpin(address)

    # Modules

    @_call("cuModuleLoadDataEx")
    def load_module(self, cubin: bytes, ptx: str) -> int:
        return self.resources.load(cubin, ptx)

    @_call("cuModuleUnload", unsafe=True)
    def unload_module(self, module: int) -> None:
        self.resources.unload(module)

    @_call("cuModuleGetFunction")
    def function(self, module: int, name: str) -> int:
        return self.resources.function(module, name)

    @_call("cuFuncSetAttribute")
    def allow_shared(self, function: int, size: int) -> None:
        self.resources.allow_shared(function, size)

    @_call("cublasCreate", unsafe=True)
    def load_cublas(self) -> None:
        self.resources.load_cublas()

    @_call("cuModuleGetGlobal", unsafe=True)
    def variable(self, module: int, name: str) -> int:
        return self.resources.variable(module, name)

    # Streams and events

    @_call("cuStreamCreate")
    def create_stream(self) -> int:
        return self._streams.add(Stream())

    @_call("cuStreamDestroy")
    def destroy_stream(self, stream: int) -> None:
        destroyed = self._streams.take(stream)
        self._captures.abandon(destroyed)
        self._executor.poll(destroyed.queue)  # Its work still gets done.

    @_call(enqueue_call)
    def enqueue(self, stream: int, work: Work | Gemm) -> None:
        target = self._streams[stream]
        if target.capture:
            self._captures.add(target, lambda: self.resources.node_ops(work))
            return
        for op in self.resources.ops(work):
            self._executor.push(target.queue, CommandBuffer(op.code, op.cost))
            if op.is_pageable:  # As on a GPU, the caller may reuse such memory once this returns.
                self._executor.wait(target.queue)
                self._check_context()

    def is_idle(self, stream: int) -> bool:
        # This and `launch` are a replay's whole path, so they spell `_call` out.
        try:
            target = self._streams[stream]
            if self._captures.active:
                self._captures.forbid_unsafe(target)
            idle = self._executor.poll(target.queue)
            self._check_context()
        except (Refused, _Faulted) as reason:
            raise self._error(reason, "cuStreamQuery") from None
        return idle

    @_call("cuStreamSynchronize")
    def synchronize(self, stream: int) -> None:
        target = self._streams[stream]
        self._captures.forbid_unsafe(target)
        self._executor.wait(target.queue)
        self._check_context()

    @_call("cuEventCreate")
    def create_event(self) -> int:
        return self._events.add(Event())

    @_call("cuEventDestroy")
    def destroy_event(self, event: int) -> None:
        self._events.take(event)

    @_call("cuEventRecord")
    def record_event(self, event: int, stream: int) -> None:
        self._captures.record(self._events[event], self._streams[stream])

    @_call("cuStreamWaitEvent")
    def wait_event(self, stream: int, event: int) -> None:
        self._captures.wait(self._streams[stream], self._events[event])

    # Graphs

    @_call("cuGraphCreate")
    def create_graph(self) -> int:
        return self.graphs.create().handle

    @_call("cuGraphDestroy")
    def destroy_graph(self, graph: int) -> None:
        self.graphs.destroy(self.graphs.whole(graph))

    @_call("cuStreamBeginCaptureToGraph")
    def begin_capture(self, stream: int, graph: int) -> None:
        self._captures.begin(self._streams[stream], self.graphs.graphs[graph])

    @_call("cuStreamEndCapture")
    def end_capture(self, stream: int) -> None:
        self._captures.end(self._streams[stream])

    @_call("cuStreamGetCaptureInfo")
    def capture_tail(self, stream: int) -> list[int]:
        return self._captures.tail(self._streams[stream])

    @_call("cuStreamUpdateCaptureDependencies")
    def set_capture_tail(self, stream: int, nodes: Sequence[int]) -> None:
        self._captures.set_tail(self._streams[stream], nodes)

    @_call(_by_kind("cuGraphAdd{}Node"))
    def add_node(self, graph: int, after: Sequence[int], work: Work) -> int:
        op = self.resources.node_op(work)
        return self.graphs.add_work(self.graphs.graphs[graph], after, op).handle

    @_call("cuGraphAddChildGraphNode")
    def add_child(self, graph: int, after: Sequence[int], child: int) -> int:
        graphs = self.graphs
        return graphs.add_child(graphs.graphs[graph], after, graphs.whole(child)).handle

    @_call(_by_kind("cuGraph{}NodeSetParams"))
    def set_node(self, node: int, work: Work) -> None:
        edited = self.graphs.nodes[node]
        self.graphs.edit(edited, self.resources.node_op(work, edited.work))

    @_call("cuGraphConditionalHandleCreate")
    def create_condition(self, graph: int) -> int:
        return self.graphs.create_condition(self.graphs.graphs[graph])

    @_call("cuGraphAddNode")
    def add_conditional(
        self, graph: int, after: Sequence[int], condition: int, *, loop: bool, bodies: int
    ) -> tuple[int, list[int]]:
        target = self.graphs.graphs[graph]
        positions = self.graphs.positions(target, after)
        node, owned = self.graphs.add_conditional(target, positions, condition, loop, bodies)
        return node.handle, [body.handle for body in owned]

    @_call("cuGraphGetNodes")
    def nodes(self, graph: int) -> dict[int, NodeKind]:
        return {node.handle: node.kind for node in self.graphs.graphs[graph].nodes}

    @_call("cuGraphGetEdges")
    def edges(self, graph: int) -> dict[tuple[int, int], EdgeKind]:
        return self.graphs.graphs[graph].edges()

    # Executable graphs

    @_call("cuGraphInstantiateWithParams")
    def instantiate(self, graph: int) -> int:
        source = self.graphs.whole(graph)
        return self._execs.add(Executable(source, self.resources, self._executor, self._rng))

    @_call("cuGraphExecDestroy")
    def destroy_exec(self, executable: int) -> None:
        self._execs.take(executable).close()

    @_call("cuGraphUpload")
    def upload(self, executable: int, stream: int) -> None:
        """The command buffer is ready as it is, so this only checks the call."""
        _, target = self._execs[executable], self._streams[stream]
        if target.capture:
            self._captures.forbid_unsafe(target)

    def launch(self, executable: int, stream: int) -> None:
        try:
            self._check_context()
            target = self._streams[stream]
            if target.capture:
                self._captures.forbid_unsafe(target)
            self._execs[executable].launch(target.queue)
        except (Refused, _Faulted) as reason:
            raise self._error(reason, "cuGraphLaunch") from None

    @_call(_by_kind("cuGraphExec{}NodeSetParams"))
    def patch(self, executable: int, node: int, work: Work) -> None:
        patched = self.graphs.nodes[node]
        self._execs[executable].patch(patched, self.resources.node_op(work, patched.work))

    @_call("cuGraphExecUpdate")
    def update(self, executable: int, graph: int) -> bool:
        return self._execs[executable].update(self.graphs.whole(graph))

    # Diagnostics

    def take_stdout(self) -> str:
        return self.resources.loader.take_stdout()

    def take_findings(self) -> list[Finding]:
        return self.resources.loader.take_findings()

    def _check_context(self) -> None:
        if self._state.fault:
            raise _Faulted
        if not self._thread.attached:
            raise Refused(Status.INVALID_CONTEXT, "the thread has not attached to the device")

    def _error(self, reason: Refused | _Faulted, call: str) -> DriverError:
        if isinstance(reason, Refused):
            return DriverError(reason.status, call, reason.detail)
        return self.resources.loader.fault(self._executor.faulted_scratch(), call)
