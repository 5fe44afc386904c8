"""Streams, events, and the rules of stream capture in thread-local mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import get_ident

from gpu.driver.status import Status
from gpu.software.executor import Executor, Job, Queue
from gpu.software.graphs import Graph, Graphs
from gpu.software.handles import Refused, invalid
from gpu.software.resources import Op


@dataclass(eq=False, slots=True)
class Stream:
    queue: Queue = field(default_factory=Queue)
    capture: Capture | None = None
    tail: tuple[int, ...] = ()
    """During a capture, the positions of the nodes that its next work would wait for."""


@dataclass(eq=False, slots=True)
class Event:
    """What it was last recorded after: a job, or a tail within a capture."""

    recorded: bool = False
    job: Job | None = None
    capture: Capture | None = None
    tail: tuple[int, ...] = ()


@dataclass(eq=False)
class Capture:
    graph: Graph
    streams: list[Stream]
    """The origin first. Empty once the capture has ended."""
    thread: int = field(default_factory=get_ident)
    valid: bool = True

    def spoil(self, status: Status, detail: str) -> Refused:
        self.valid = False
        return Refused(status, detail)

    def check(self) -> None:
        if not self.valid:
            raise Refused(Status.STREAM_CAPTURE_INVALIDATED, "an earlier call broke the capture")

    def is_joined(self) -> bool:
        reached = set(self.streams[0].tail)
        for node in reversed(self.graph.nodes):
            if node.position in reached:
                reached.update(node.after)
        return all(reached.issuperset(stream.tail) for stream in self.streams)


class Captures:
    def __init__(self, graphs: Graphs, executor: Executor) -> None:
        self._graphs = graphs
        self._executor = executor
        self.active: list[Capture] = []

    def forbid_unsafe(self, stream: Stream | None = None) -> None:
        """Refuses a call that a replay would not repeat, on a capturing thread or stream."""
        thread = get_ident()
        for capture in tuple(self.active):
            if capture.thread == thread or (stream and stream.capture is capture):
                if stream and stream.capture is capture:
                    capture.check()
                raise capture.spoil(Status.STREAM_CAPTURE_UNSUPPORTED, "a capture is under way")

    def begin(self, stream: Stream, graph: Graph) -> None:
        if stream.capture or graph.capturing:
            raise Refused(Status.ILLEGAL_STATE, "a capture is under way already")
        if graph.parent:
            raise Refused(Status.NOT_SUPPORTED, "a failed capture of a body crashes the driver")
        graph.capturing = True
        stream.capture, stream.tail = Capture(graph, [stream]), ()
        self.active.append(stream.capture)

    def end(self, stream: Stream) -> None:
        capture = self._capture_of(stream)
        if stream is not capture.streams[0]:
            raise capture.spoil(Status.STREAM_CAPTURE_UNMATCHED, "the stream is not the origin")
        try:
            if capture.thread != get_ident():
                raise capture.spoil(Status.STREAM_CAPTURE_WRONG_THREAD, "not the thread's capture")
            capture.check()
            if not capture.is_joined():
                raise capture.spoil(Status.STREAM_CAPTURE_UNJOINED, "a branch was not joined")
        finally:
            self._close(capture)

    def abandon(self, stream: Stream) -> None:
        """For a stream that is being destroyed."""
        if capture := stream.capture:
            capture.valid = False
            if stream is capture.streams[0]:
                self._close(capture)

    def add(self, stream: Stream, check: Callable[[], list[Op]]) -> None:
        graph = self._graph_of(stream)
        try:
            ops = check()
        except Refused as refused:
            raise self._capture_of(stream).spoil(refused.status, refused.detail) from None
        for op in ops:
            stream.tail = (self._graphs.add(graph, stream.tail, op).position,)

    def tail(self, stream: Stream) -> list[int]:
        nodes = self._graph_of(stream).nodes
        return [nodes[position].handle for position in stream.tail]

    def set_tail(self, stream: Stream, nodes: Sequence[int]) -> None:
        stream.tail = self._graphs.positions(self._graph_of(stream), nodes)

    def record(self, event: Event, stream: Stream) -> None:
        if stream.capture:
            stream.capture.check()
        event.recorded, event.capture, event.tail = True, stream.capture, stream.tail
        event.job = None if stream.capture else self._executor.mark(stream.queue)

    def wait(self, stream: Stream, event: Event) -> None:
        ours, theirs = stream.capture, event.capture
        if ours:
            ours.check()
        if theirs is None:
            if ours and event.recorded:
                raise ours.spoil(Status.STREAM_CAPTURE_ISOLATION, "the event is not the capture's")
            self._executor.follow(stream.queue, event.job)
            return
        if not theirs.streams:
            raise invalid("the event was recorded in a capture that has ended")
        theirs.check()
        if ours is None:
            stream.capture = theirs
            theirs.streams.append(stream)
        elif ours is not theirs:
            theirs.valid = False
            raise ours.spoil(Status.STREAM_CAPTURE_MERGE, "the event is another capture's")
        stream.tail = tuple(dict.fromkeys(stream.tail + event.tail))

    @staticmethod
    def _capture_of(stream: Stream) -> Capture:
        if stream.capture is None:
            raise Refused(Status.ILLEGAL_STATE, "the stream is not being captured")
        return stream.capture

    def _graph_of(self, stream: Stream) -> Graph:
        capture = self._capture_of(stream)
        capture.check()
        return capture.graph

    def _close(self, capture: Capture) -> None:
        self.active.remove(capture)
        for stream in capture.streams:
            stream.capture, stream.tail = None, ()
        capture.streams.clear()
        capture.graph.capturing = False
        if not capture.valid:
            self._graphs.destroy(capture.graph)
