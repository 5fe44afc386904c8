"""Who may call: holders of the token, or with no token, programs on this machine."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re

from app.api.head import Head, malformed
from app.settings import Settings
from gpu.compiler.confine import landlock_available
from gpu.errors import Code, Failure
from gpu.pipeline.types import brief

_OPEN_TO_ALL = re.compile(
    r"/|/healthz|/readyz|/v2/health/(live|ready)|/static/.*"
    r"|/docs|/docs/static/.*|/openapi\.json|/v1/errors(/\w+)?"
)
"""Probes, and pages that are the same on every server."""
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d*)?")
_TOKEN = re.compile(r"[!-~]+")


class Access:
    def __init__(self, settings: Settings) -> None:
        """Raises where the settings would leave the server open to strangers."""
        token = _read_token(settings)
        self._digest = None if token is None else _digest_of(token)
        if token is None and not is_loopback(settings.host):
            raise Failure(
                Code.Forbidden,
                f"listening on {brief(settings.host)} needs a token, since clients submit code",
                hint="Set GRAPHREEL_TOKEN or --token-file, or leave --host at 127.0.0.1.",
            )
        if token is not None and not settings.allow_unconfined and not landlock_available():
            raise Failure(
                Code.NotSupported,
                "this kernel lacks Landlock, so a client's #include could read the server's files",
                hint="Use Linux 5.13 or later with Landlock enabled, or pass --allow-unconfined.",
                feature="Landlock",
            )

    @property
    def needs_token(self) -> bool:
        return self._digest is not None

    def check_address(self, address: tuple[str, int | None] | None) -> None:
        """Checks the address that a client reached, since another server may listen anywhere."""
        # One with no port is a Unix socket.
        if self._digest is None and not (address and (not address[1] or is_loopback(address[0]))):
            detail = "with no token, this server answers only on loopback"
            raise Failure(Code.Forbidden, detail, hint="Set GRAPHREEL_TOKEN on the server.")

    def check(self, head: Head) -> None:
        is_open = head.method in ("GET", "HEAD") and _OPEN_TO_ALL.fullmatch(head.path)
        # Load balancers probe with HTTP/1.0, which does not require one.
        if not head.headers.get("host") and not (is_open and head.version == "1.0"):
            raise malformed("it has no Host header")
        if self._digest is None:
            _check_local(head.headers.get("host"), head.headers.get("origin"))
        elif not is_open:
            scheme, _, token = head.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer":
                raise Failure(Code.Unauthorized, "the request has no bearer token")
            if not hmac.compare_digest(_digest_of(token.strip()), self._digest):
                raise Failure(Code.Unauthorized, "the bearer token is wrong")


def _check_local(host: str | None, origin: str | None) -> None:
    """A web page can reach loopback, but its browser says which page it is."""
    if host is not None:
        authority = _AUTHORITY.fullmatch(host.lower())
        if not authority or not is_loopback(authority[1] or authority[2]):
            raise Failure(Code.Forbidden, f"the Host {brief(host)} is not a loopback name")
    if origin is not None and origin.lower() not in (
        f"{scheme}://{host}".lower() for scheme in ("http", "https")
    ):
        raise Failure(Code.Forbidden, f"pages from {brief(origin)} may not call this server")


def is_loopback(name: str) -> bool:
    try:
        name = name.removeprefix("::ffff:")
        return name in ("127.0.0.1", "localhost") or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _read_token(settings: Settings) -> str | None:
    if settings.token_file is not None:
        source = str(settings.token_file)
        try:
            token = settings.token_file.read_text("utf-8-sig", "replace").strip()
        except OSError as error:
            detail = f"cannot read {source}: {error.strerror}"
            raise Failure(Code.Io, detail, hint="Check the path in --token-file.") from None
    elif settings.token is not None:
        source, token = "GRAPHREEL_TOKEN", settings.token.get_secret_value().strip()
    else:
        return None
    if not _TOKEN.fullmatch(token):
        detail = f"the token in {source} must be one word of printable ASCII"
        raise Failure(Code.InvalidParameter, detail, hint="Make one with `openssl rand -hex 32`.")
    return token


def _digest_of(token: str) -> bytes:
    """Comparing digests hides the token's length too."""
    return hashlib.sha256(token.encode()).digest()
