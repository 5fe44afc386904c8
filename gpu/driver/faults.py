"""Makes driver calls fail on purpose, so that users can rehearse their error handling."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from contextlib import suppress
from threading import Lock, get_ident
from typing import Any

from gpu.driver.calls import enqueue_call
from gpu.driver.interface import Driver, DriverError, Gemm, Kernel, Memcpy, Work
from gpu.driver.status import name_of

STAGES = (
    "create",
    "capture",
    "instantiate",
    "launch",
    "allocate",
    "upload",
    "download",
    "stream",
    "sync",
    "load",
    "device",
)

_GUARDED = {
    "attach_thread": ("device", "cuCtxSetCurrent"),
    "pin": ("allocate", "cuMemHostRegister"),
    "load_module": ("load", "cuModuleLoadDataEx"),
    "create_stream": ("stream", "cuStreamCreate"),
    "is_idle": ("sync", "cuStreamQuery"),
    "synchronize": ("sync", "cuStreamSynchronize"),
    "create_graph": ("create", "cuGraphCreate"),
    "instantiate": ("instantiate", "cuGraphInstantiateWithParams"),
    "update": ("instantiate", "cuGraphExecUpdate"),
    "launch": ("launch", "cuGraphLaunch"),
}


class FaultyDriver:
    """A driver that first asks `take(stage)` for a status to fail with, or 0."""

    def __init__(self, driver: Driver, take: Callable[[str], int]) -> None:
        self._driver = driver
        self._take = take
        self._device_ranges: list[tuple[int, int]] = []
        self._ranges_lock = Lock()  # One thread copies while another allocates and frees.
        self._capturing_thread: int | None = None
        self._capture_spoiled = False

    def __getattr__(self, name: str) -> Any:
        """Runs once a name: what no stage guards becomes the driver's own bound method."""
        member = getattr(self._driver, name)
        if name in _GUARDED:
            member = self._guard(member, *_GUARDED[name])
        setattr(self, name, member)
        return member

    def carve(self, address: int, size: int) -> int:
        """Every allocation comes here, also one that pages mapped earlier have room for."""
        self._maybe_fail("allocate", "cuMemCreate")
        tensor = self._driver.carve(address, size)
        with self._ranges_lock:
            insort(self._device_ranges, (tensor, size))
        return tensor

    def discard(self, tensor: int) -> None:
        self._driver.discard(tensor)
        with self._ranges_lock:
            del self._device_ranges[bisect_left(self._device_ranges, (tensor, 0))]

    def begin_capture(self, stream: int, graph: int) -> None:
        self._driver.begin_capture(stream, graph)
        self._capturing_thread, self._capture_spoiled = get_ident(), False

    def enqueue(self, stream: int, work: Work | Gemm) -> None:
        if self._capturing_thread == get_ident():
            self._driver.enqueue(stream, work)
            if error := self._spoil_capture(stream, enqueue_call(work)):
                raise error
            return
        if isinstance(work, Kernel | Gemm):
            self._maybe_fail("launch", enqueue_call(work))
        elif isinstance(work, Memcpy):
            direction = self._is_allocated(work.target) - self._is_allocated(work.source)
            if direction:
                self._maybe_fail("upload" if direction > 0 else "download", enqueue_call(work))
        self._driver.enqueue(stream, work)

    def end_capture(self, stream: int) -> None:
        self._capturing_thread = None
        error = self._spoil_capture(stream, "cuStreamEndCapture")
        try:
            self._driver.end_capture(stream)
        except DriverError as invalidated:
            raise error or invalidated from None

    def _spoil_capture(self, stream: int, call: str) -> DriverError | None:
        """Really invalidates the capture, so that the caller has to recover from it."""
        if self._capture_spoiled or not (status := self._take("capture")):
            return None
        self._capture_spoiled = True
        with suppress(DriverError):
            self._driver.is_idle(stream)  # Forbidden during a capture.
        return _injected(status, call)

    def _guard(self, method: Callable[..., Any], stage: str, call: str) -> Callable[..., Any]:
        def guarded(*args: Any, **keywords: Any) -> Any:
            self._maybe_fail(stage, call)
            return method(*args, **keywords)

        return guarded

    def _maybe_fail(self, stage: str, call: str) -> None:
        if status := self._take(stage):
            raise _injected(status, call)

    def _is_allocated(self, address: int) -> bool:
        with self._ranges_lock:
            after = bisect_right(self._device_ranges, (address + 1, 0))
            return after > 0 and address < sum(self._device_ranges[after - 1])


def _injected(status: int, call: str) -> DriverError:
    return DriverError(status, call, f"{call} returned {name_of(status)}: the fault was injected")
