"""One HTTP exchange on a libcurl handle, and the settings that all of a client's handles share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import certifi
import pycurl

from graphreel.arguments import require

File = str | os.PathLike[str]

_CONNECT_TIMEOUT = 10
_BUFFER = 256 << 10
_UNREAD_EVENTS = 1 << 20


class Head(NamedTuple):
    method: str
    url: str
    headers: list[str]


class Stream(NamedTuple):
    """A body that is read as it is sent, and can be sent again."""

    size: int
    pieces: Callable[[], Iterable[bytes | memoryview]]


class Request(NamedTuple):
    head: Head
    body: bytes | Stream | None
    repeatable: bool
    """No harm is done if the server carries it out twice."""


def curl_options(
    verify: bool | File, cert: File | tuple[File, File] | None, proxy: str | None
) -> dict[int, Any]:
    options: dict[int, Any] = {
        pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
        pycurl.PATH_AS_IS: True,
        pycurl.NOSIGNAL: True,
        pycurl.CONNECTTIMEOUT: _CONNECT_TIMEOUT,
        pycurl.BUFFERSIZE: _BUFFER,
        # Unless both are set, libcurl reads the proxy variables.
        pycurl.PROXY: proxy or "",
        pycurl.NOPROXY: "",
    }
    require(not proxy or (proxy.isascii() and proxy.isprintable()), "proxy", "a URL")
    if verify is False:
        options |= {pycurl.SSL_VERIFYPEER: 0, pycurl.SSL_VERIFYHOST: 0}
    else:
        if verify is True:
            named = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")
            verify = named if named and os.path.exists(named) else certifi.where()
        require(os.path.exists(verify), "verify", "a bool, or a file or folder of certificates")
        authorities = os.fsencode(verify)
        if os.path.isdir(verify):
            options |= {pycurl.CAPATH: authorities, pycurl.PROXY_CAPATH: authorities}
        else:
            options |= {pycurl.CAINFO: authorities, pycurl.PROXY_CAINFO: authorities}
    if cert is not None:
        files = cert if isinstance(cert, tuple) else (cert, cert)
        found = [isinstance(file, str | os.PathLike) and os.path.isfile(file) for file in files]
        require(found == [True, True], "cert", "a PEM file, or a certificate's and its key's")
        options |= {pycurl.SSLCERT: os.fsencode(files[0]), pycurl.SSLKEY: os.fsencode(files[1])}
    return options


class Transfer:
    """A libcurl handle and the state of its request. It serves one request after another."""

    def __init__(self, options: Mapping[int, Any]) -> None:
        self.curl = pycurl.Curl()
        for option, value in options.items():
            self.curl.setopt(option, value)
        self.curl.setopt(pycurl.PREREQFUNCTION, self._allow_sending)
        self.curl.setopt(pycurl.READFUNCTION, self._read)
        self.curl.setopt(pycurl.WRITEFUNCTION, self._write)
        self._head: Head | None = None
        self.clear()

    def clear(self) -> None:
        """Forgets the last request, and lets go of its memory."""
        self.received = bytearray()
        self.sent = False
        self.done = False
        self.error: BaseException | None = None
        self.streaming = False
        """Whether its owner takes the reply piece by piece."""
        self.wake: Callable[[], object] | None = None
        self._pieces: Iterator[bytes | memoryview] | None = None
        self._unsent: bytes | memoryview = b""

    def prepare(self, request: Request) -> None:
        head, body, _ = request
        setopt = self.curl.setopt
        if head is not self._head:
            self._head = None
            setopt(pycurl.URL, head.url)
            setopt(pycurl.HTTPHEADER, head.headers)
            setopt(pycurl.CUSTOMREQUEST, head.method)
            setopt(pycurl.HTTPGET, True)  # Also undoes UPLOAD and NOBODY.
            setopt(pycurl.NOBODY, head.method == "HEAD")
        if isinstance(body, Stream):
            self._head = None
            self._pieces = iter(body.pieces())
            setopt(pycurl.UPLOAD, True)
            setopt(pycurl.UPLOAD_BUFFERSIZE, _BUFFER)  # The handle keeps it, so not sooner.
            setopt(pycurl.INFILESIZE_LARGE, body.size)
        else:
            self._head = head
            if body is not None:
                setopt(pycurl.POSTFIELDS, body)

    @property
    def has_news(self) -> bool:
        return self.done or (self.streaming and bool(self.received))

    def bytes_moved(self) -> int:
        getinfo = self.curl.getinfo
        return int(getinfo(pycurl.SIZE_UPLOAD_T) + getinfo(pycurl.SIZE_DOWNLOAD_T))

    def take(self) -> bytearray:
        """What a streaming reply has brought since the last call."""
        taken, self.received = self.received, bytearray()
        if len(taken) > _UNREAD_EVENTS and self.curl.multi() is not None:
            self.curl.unpause()
        return taken

    def end(self, error: BaseException | None) -> None:
        self.done = True
        self.error = self.error or error
        if self.wake:
            self.wake()

    def _allow_sending(self, *_: object) -> int:
        """When a kept connection breaks, libcurl sends its request again, even a POST."""
        if self.sent:
            self.error = pycurl.error(pycurl.E_GOT_NOTHING, "the connection was closed")
            return pycurl.PREREQFUNC_ABORT
        self.sent = True
        return pycurl.PREREQFUNC_OK

    def _read(self, size: int) -> bytes | memoryview | int:
        try:
            while not self._unsent:
                if self._pieces is None or (piece := next(self._pieces, None)) is None:
                    return b""
                self._unsent = memoryview(piece)
        except Exception as error:  # pycurl would only print it.
            self.error = error
            return pycurl.READFUNC_ABORT
        piece, self._unsent = self._unsent[:size], self._unsent[size:]
        return piece

    def _write(self, data: bytes) -> int | None:
        if self.streaming:
            if len(self.received) > _UNREAD_EVENTS:
                return pycurl.WRITEFUNC_PAUSE
            if self.wake:
                self.wake()
        self.received += data
        return None
