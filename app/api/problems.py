"""Failures as replies: problem JSON, or under /v2 the inference protocol's one string."""

from __future__ import annotations

from app.store.failure_log import FailureLog
from app.wire.documents import write_document
from app.wire.native import JSON_HEADER
from gpu.errors import Code, Failure

MEDIA_TYPE = "application/problem+json"

_PROBLEM_HEADER = b"content-type: %b\r\n" % MEDIA_TYPE.encode()
_HEADERS = {
    Code.Overloaded: b"retry-after: 1\r\n",
    Code.Unauthorized: b"www-authenticate: Bearer\r\n",
}


def not_allowed(method: str, allowed: list[str]) -> Failure:
    detail = f"this route takes {', '.join(allowed)}, not {method}"
    return Failure(Code.MethodNotAllowed, detail, allow=allowed)


def as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    failure = Failure(Code.Internal, f"unexpected {type(error).__name__}")
    failure.__cause__ = error
    return failure


def _forget_frames(error: BaseException | None) -> None:
    """They hold the request's body, and a cycle through any of them would keep it."""
    while error:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


def report(log: FailureLog, failure: Failure, path: str) -> tuple[bytes, bytes]:
    """Records the failure, and returns the header lines and the body of its reply."""
    log.record(failure)
    _forget_frames(failure)
    headers = _HEADERS.get(failure.code, b"")
    if failure.code is Code.MethodNotAllowed:
        headers += b"allow: %b\r\n" % ", ".join(failure.members.pop("allow")).encode()
    if path != "/v2" and not path.startswith("/v2/"):
        return _PROBLEM_HEADER + headers, write_document(failure.problem())
    # The protocol's clients keep only this string.
    step = f" in step {failure.step}" if failure.step else ""
    reference = f" (failure {failure.failure_id})" if failure.failure_id else ""
    error = f"{failure.code.name}{step}: {failure.detail}. {failure.hint}{reference}"
    return JSON_HEADER + headers, write_document({"error": error, **failure.problem()})
