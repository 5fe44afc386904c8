"""Which way a request goes, remembered by the exact bytes of its head. Clients repeat them."""

from __future__ import annotations

from contextlib import suppress

from msgspec import Struct

from app.api.gate import Gate
from app.api.replay import ReplayEndpoint
from app.fastpath.framing import BLANK_LINE
from app.fastpath.parser import ParsedHead, parse_head
from gpu.errors import Failure

_REMEMBERED = 2048
_LONGEST_REMEMBERED = 2048


class Route(Struct, frozen=True):
    head: ParsedHead
    endpoint: ReplayEndpoint | None
    """For a replay that the gate admits, with a plain body of known length. The application gets
    all else, and gives the refusals."""
    length: int


class Routes:
    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.known: dict[bytes, Route] = {}
        """By the head, less its blank line."""

    def find(self, text: bytes) -> Route:
        """Raises only for what is not HTTP."""
        head, endpoint = parse_head(text + BLANK_LINE), None
        if head.method == "POST" and head.length is not None:
            with suppress(Failure):
                admission = self.gate.admit(head)
                endpoint = None if admission.coding else admission.endpoint
        route = Route(head, endpoint, head.length or 0)
        if len(text) <= _LONGEST_REMEMBERED:
            if len(self.known) == _REMEMBERED:
                self.known.clear()
            self.known[text] = route
        return route
