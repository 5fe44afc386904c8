"""Small HTTP servers for the client: one follows a script, and one relays to a real server."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import httpx

HANG_UP = object()
SILENCE = object()


class Request(NamedTuple):
    method: str
    target: str
    headers: Any
    body: bytes


class Reply(NamedTuple):
    """A body is bytes, a dict for JSON, or pieces after which the connection closes."""

    status: int
    body: Any
    headers: Any = ()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError, httpx.TransportError):
            super().handle()

    def log_message(self, *_):
        pass

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(request := Request(self.command, self.path, self.headers, body))
        reply = self.server.answer(request)
        if reply is SILENCE:
            self.rfile.read()
        if reply is SILENCE or reply is HANG_UP:
            self.close_connection = True
            return
        body = json.dumps(reply.body).encode() if isinstance(reply.body, dict) else reply.body
        self.close_connection = not isinstance(body, bytes)
        length = {} if self.close_connection else {"Content-Length": len(body)}
        self.send_response(reply.status)
        for name, value in (dict(reply.headers) | length).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.writelines(body if self.close_connection else [body])

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _serve


class _Peer(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def lines(self):
        return [f"{each.method} {each.target.partition('?')[0]}" for each in self.requests]


class Scripted(_Peer):
    """Gives the replies of `script` in turn. A function stands for what it returns."""

    def __init__(self, script, tls=None):
        self._script = iter(script)
        super().__init__(tls)

    def answer(self, _):
        step = next(self._script)
        return step() if callable(step) else step


class Relay(_Peer):
    """Passes requests on to a server, and can lose a reply after the server has acted."""

    def __init__(self, server):
        self._http = server.http
        self.lose_next_reply = False
        self.on_stream = None
        super().__init__()

    def answer(self, request):
        method, target, headers, body = request
        forwarded = self._http.build_request(method, target, headers=dict(headers), content=body)
        response = self._http.send(forwarded, stream=True)
        if "/stream" in target:
            self.on_stream()
            return Reply(response.status_code, response.iter_raw())
        body = response.read()
        if self.lose_next_reply:
            self.lose_next_reply = False
            return HANG_UP
        media_type = response.headers.get("Content-Type", "")
        return Reply(response.status_code, body, {"Content-Type": media_type})
