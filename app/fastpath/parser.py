"""Reads a request's line and headers."""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import unquote

import httptools

from app.api.head import Head, add_header, malformed, read_query
from gpu.pipeline.types import brief

_MAX_FIELDS = 100


@dataclass(frozen=True, slots=True)
class ParsedHead(Head):
    raw_path: bytes
    keep_alive: bool
    expects_continue: bool


class _Fields:
    """What the parser calls back."""

    def __init__(self) -> None:
        self.target = b""
        self.headers: dict[str, str] = {}
        self.keep_alive = False
        self.parser = httptools.HttpRequestParser(self)

    def on_url(self, target: bytes) -> None:
        self.target = target

    def on_header(self, name: bytes, value: bytes) -> None:
        add_header(self.headers, name, value)

    def on_headers_complete(self) -> None:
        self.keep_alive = self.parser.should_keep_alive()

    def parse(self, text: bytes) -> tuple[str, str]:
        """Returns the method and the version."""
        try:
            self.parser.feed_data(text)
        except httptools.HttpParserUpgrade:
            pass  # An offer of HTTP/2, which a server may ignore.
        except httptools.HttpParserError as error:
            raise malformed(str(error)) from None
        finally:
            parser = self.parser
            del self.parser  # It refers to us.
        return parser.get_method().decode(), parser.get_http_version()


def check_beginning(text: bytes) -> None:
    """Refuses what can never become a head, such as a TLS greeting, without waiting for more."""
    _Fields().parse(text)


def parse_head(text: bytes) -> ParsedHead:
    if text.count(b"\n") > _MAX_FIELDS:
        raise malformed(f"it has over {_MAX_FIELDS} headers", 431)
    fields = _Fields()
    method, version = fields.parse(text)
    headers = fields.headers
    try:
        url = httptools.parse_url(fields.target)
    except httptools.HttpParserError:
        raise malformed(f"its target is {brief(fields.target.decode('latin-1'))}") from None
    if version not in ("1.0", "1.1"):
        raise malformed(f"its version is {version}")
    # The parser has refused a length that is repeated, is no number, or comes with chunks.
    coding = headers.get("transfer-encoding")
    if coding is not None and (coding.lower(), version) != ("chunked", "1.1"):
        raise malformed(f"its transfer encoding is {brief(coding)}")
    raw_path = url.path or b"/"
    return ParsedHead(
        method,
        unquote(raw_path.decode("latin-1")),
        read_query(url.query or b""),
        version,
        headers,
        None if coding else int(headers.get("content-length", "").lstrip("0") or 0),
        raw_path,
        fields.keep_alive,
        version == "1.1" and headers.get("expect", "").lower() == "100-continue",
    )
