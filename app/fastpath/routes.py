"""Which way a request goes, remembered by the exact bytes of its head. Clients repeat them."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from app.api.gate import Gate
from app.api.replay import ReplayEndpoint
from app.fastpath.parser import ParsedHead, parse_head
from gpu.errors import Failure

_REMEMBERED = 2048
_LONGEST_REMEMBERED = 2048


class Route(NamedTuple):
    head: ParsedHead
    endpoint: ReplayEndpoint | None
    """For a replay that the gate admits, with a plain body of known length. The application gets
    all else, and gives the refusals."""
    length: int


class Routes(dict[bytes, Route]):
    def __init__(self, gate: Gate) -> None:
        self.gate = gate

    def __missing__(self, text: bytes) -> Route:
        """Raises only for what is not HTTP."""
        head, endpoint = parse_head(text), None
        if head.method == "POST" and head.length is not None:
            with suppress(Failure):
                admission = self.gate.admit(head)
                endpoint = None if admission.coding else admission.endpoint
        route = Route(head, endpoint, head.length or 0)
        if len(text) <= _LONGEST_REMEMBERED:
            if len(self) == _REMEMBERED:
                self.clear()
            self[text] = route
        return route
