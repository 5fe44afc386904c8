"""How the model names its objects, and how it says no."""

from __future__ import annotations

import itertools
from typing import NoReturn, TypeVar

from gpu.driver.status import Status

T = TypeVar("T")

_numbers = itertools.count(0x1000, 0x10)


class Refused(Exception):
    """Becomes a DriverError where the name of the call is known."""

    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail


def invalid(detail: str) -> Refused:
    return Refused(Status.INVALID_VALUE, detail)


class Handles(dict[int, T]):
    """Live objects of one kind. No handle is ever given twice, so a stale one is always refused."""

    def __init__(self, kind: str, status: Status = Status.INVALID_HANDLE) -> None:
        super().__init__()
        self._kind = kind
        self._status = status

    def __missing__(self, handle: int) -> NoReturn:
        raise Refused(self._status, f"{handle:#x} is not a live {self._kind}")

    def add(self, value: T) -> int:
        handle = next(_numbers)
        self[handle] = value
        return handle

    def take(self, handle: int) -> T:
        value = self[handle]
        del self[handle]
        return value
