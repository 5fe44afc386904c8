"""What follows from a request's head alone: whether it may come in, and under which limit.

The middleware and the fast path both ask here, so they admit and refuse alike.
"""

from __future__ import annotations

import re
from functools import partial
from typing import NamedTuple

from app.api.access import Access
from app.api.codings import body_coding, reply_coding
from app.api.context import Context
from app.api.head import Head
from app.api.limits import Limit
from app.api.replay import HEADER_LENGTH, ReplayEndpoint
from app.wire import inference, native, safetensors
from app.wire.documents import unreadable
from app.wire.native import NativeForm
from app.wire.replay import unknown_name
from gpu.errors import Code, Failure
from gpu.pipeline.types import brief

_REPLAY = re.compile(r"/v1/pipelines/([^/]+)/replay")
_INFER = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_STATE = re.compile(r"/v1/pipelines/[^/]+/state")
_UPLOAD_BUFFERS = 3 << 20
"""About what a blob has in memory on its way to disk."""


class Admission(NamedTuple):
    limit: Limit
    reserve: int
    """Bytes to take from the budget before the body is read."""
    coding: str | None = None
    streamed: bool = False
    """The route reads the body itself, piece by piece."""
    endpoint: ReplayEndpoint | None = None


class Gate:
    def __init__(self, access: Access, context: Context) -> None:
        self.access = access
        self.context = context
        self._limits = context.limits

    def admit(self, head: Head) -> Admission:
        """Raises the refusal, if any. The answer depends on nothing else, so it may be kept."""
        self.access.check(head)
        if "\0" in head.path:  # No route has one, and a file's name cannot.
            raise Failure(Code.NotFound, f"there is no route {brief(head.path)}")
        coding = body_coding(head)
        if (head.method, head.path) == ("POST", "/v1/blobs"):
            return self._admit_blob(head, coding)
        match = _REPLAY.fullmatch(head.path) or _INFER.fullmatch(head.path)
        if not (match and head.method == "POST"):
            limit = self._limit_of_control(head)
            limit.check(head.length or 0)
            return Admission(limit, head.length or 0, coding)
        try:
            endpoint = (self._native if match.re is _REPLAY else self._infer)(head, match)
            all_json = endpoint.json_size is None
            limit = self._limits.json_body if all_json else self._limits.binary_body
            limit.check(head.length or 0)
        except Failure as failure:
            failure.pipeline = match[1]
            raise
        return Admission(limit, head.length or 0, coding, endpoint=endpoint)

    def _admit_blob(self, head: Head, coding: str | None) -> Admission:
        if coding:
            raise unreadable("a blob cannot be sent compressed", "Send it as it is.", 415)
        if head.media_type.startswith("multipart/"):
            hint = "Send the file itself as the body: curl -X POST -T FILE."
            raise unreadable("a blob cannot be sent as a form", hint, 415)
        self._limits.blob.check(head.length or 0)
        buffers = min(_UPLOAD_BUFFERS, self.context.budget.size)
        return Admission(self._limits.blob, min(head.length or buffers, buffers), streamed=True)

    def _limit_of_control(self, head: Head) -> Limit:
        if not _STATE.fullmatch(head.path):
            return self._limits.document
        binary = head.media_type == safetensors.MEDIA_TYPE
        return self._limits.binary_body if binary else self._limits.json_body

    def _native(self, head: Head, match: re.Match[str]) -> ReplayEndpoint:
        query = native.read_query(head.parameters())
        form = NativeForm.SAFETENSORS if head.wants_safetensors() else NativeForm.JSON
        endpoint = partial(ReplayEndpoint, self.context, match[1])
        if head.media_type != safetensors.MEDIA_TYPE:
            return endpoint(partial(native.read_json, query, form), None)
        return endpoint(partial(native.read_safetensors, native.ReplayOptions(**query), form), 0)

    def _infer(self, head: Head, match: re.Match[str]) -> ReplayEndpoint:
        name, version = match.groups()
        inference.check_version(name, version)
        for parameter, _ in head.parameters():
            failure = unknown_name("query parameter", parameter, {})
            failure.hint = 'Options go in the body, as in {"parameters": {"session": "a"}}.'
            raise failure
        json_size = None
        if (text := head.headers.get(HEADER_LENGTH)) is not None:
            if not re.fullmatch(r"[0-9]{1,18}", text):
                raise unreadable(f"{HEADER_LENGTH} is {brief(text)}, not a size")
            json_size = int(text)
            self._limits.json_body.check(json_size)
        read = partial(inference.read_infer, name, json_size)
        return ReplayEndpoint(self.context, name, read, json_size, reply_coding(head))
