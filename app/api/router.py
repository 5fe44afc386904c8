"""From a request's head to its limit and its handler. Replays bypass the ASGI application."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from starlette.types import ASGIApp

from app.api.access import Access
from app.api.compression import body_coding, inflating, reply_coding
from app.api.forward import Forwarder
from app.api.head import Head
from app.api.json_process import JsonProcess
from app.api.limits import Limit, Limits
from app.api.problems import not_allowed
from app.api.replay import ReplayRoute
from app.engine.service import Service
from app.fastpath.bridge import Bridge
from app.fastpath.connection import Connection, Route
from app.fastpath.upload import BACKLOG
from app.wire import inference, native, safetensors
from app.wire.documents import unreadable
from gpu.errors import Failure
from gpu.pipeline.types import brief

_REPLAY = re.compile(r"/v1/pipelines/([^/]+)/replay")
_INFER = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_STATE = re.compile(r"/v1/pipelines/[^/]+/state")
_JSON, _SAFETENSORS = native.JsonForm(), native.SafetensorsForm()

_Handling = tuple[Limit, Callable[[Connection, Any], None]]


class Router:
    def __init__(
        self,
        service: Service,
        app: ASGIApp,
        access: Access,
        helper: JsonProcess,
        forwarder: Forwarder,
    ) -> None:
        self._access = access
        self._limits = Limits(service.settings)
        self._upload_buffers = min(3 * BACKLOG, service.settings.max_in_flight)
        self._bridge = Bridge(app, forwarder)
        self._replay_route = partial(ReplayRoute, service.engine, self._limits, helper, forwarder)

    def route(self, head: Head) -> Route:
        """Depends on nothing but the head and the settings, since the answer is remembered."""
        self._access.check(head)
        coding = body_coding(head)
        if (head.method, head.path) == ("POST", "/v1/blobs"):
            if coding:
                raise unreadable("a blob cannot be sent compressed", "Send it as it is.", 415)
            if head.media_type.startswith("multipart/"):
                hint = "Send the file itself as the body: curl -X POST -T FILE."
                raise unreadable("a blob cannot be sent as a form", hint, 415)
            self._limits.blob.check(head.length or 0)
            reserve = min(head.length or self._upload_buffers, self._upload_buffers)
            return Route(head, self._limits.blob, self._bridge.handle, reserve, streamed=True)

        match = _REPLAY.fullmatch(head.path) or _INFER.fullmatch(head.path)
        try:
            limit, handle = self._replay(head, match) if match else self._control(head)
            limit.check(head.length or 0)
        except Failure as failure:
            failure.pipeline = match[1] if match else None
            raise
        if coding:
            handle = inflating(handle, coding, limit)
        return Route(head, limit, handle, head.length or 0)

    def _control(self, head: Head) -> _Handling:
        if _STATE.fullmatch(head.path):
            binary = head.media_type == safetensors.MEDIA_TYPE
            limit = self._limits.binary_body if binary else self._limits.json_body
        else:
            limit = self._limits.document
        return limit, self._bridge.handle

    def _replay(self, head: Head, match: re.Match[str]) -> _Handling:
        if head.method != "POST":
            raise not_allowed(head.method, ["POST"])
        if match.re is _REPLAY:
            route = self._native(head, match[1])
        else:
            route = self._infer(head, match[1], match[2])
        all_json = route.json_size is None
        return self._limits.json_body if all_json else self._limits.binary_body, route.handle

    def _native(self, head: Head, name: str) -> ReplayRoute:
        query = native.read_query(parse_qsl(head.query.decode("latin-1"), keep_blank_values=True))
        form = _SAFETENSORS if head.wants_safetensors() else _JSON
        if head.media_type != safetensors.MEDIA_TYPE:
            return self._replay_route(name, partial(native.read_json, query, form), None)
        options = native.ReplayOptions(**query)
        return self._replay_route(name, partial(native.read_safetensors, options, form), 0)

    def _infer(self, head: Head, name: str, version: str | None) -> ReplayRoute:
        inference.check_version(name, version)
        json_size = None
        if (text := head.headers.get(inference.HEADER_LENGTH)) is not None:
            if not re.fullmatch(r"[0-9]{1,18}", text):
                raise unreadable(f"{inference.HEADER_LENGTH} is {brief(text)}, not a size")
            json_size = int(text)
            self._limits.json_body.check(json_size)
        read = partial(inference.read_infer, name, json_size)
        return self._replay_route(name, read, json_size, reply_coding(head))
