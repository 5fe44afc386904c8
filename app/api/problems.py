"""Failures as replies: problem JSON, or under /v2 the inference protocol's one string."""

from __future__ import annotations

from app.store.failure_log import FailureLog
from app.wire.documents import JSON, write_document
from gpu.errors import Code, Failure, as_failure

MEDIA_TYPE = "application/problem+json"

_HEADERS = {
    Code.Overloaded: b"retry-after: 1\r\n",
    Code.Unauthorized: b"www-authenticate: Bearer\r\n",
}


def content_type(media_type: str) -> bytes:
    return b"content-type: %b\r\n" % media_type.encode()


def not_allowed(method: str, allowed: list[str]) -> Failure:
    detail = f"this route takes {', '.join(allowed)}, not {method}"
    return Failure(Code.MethodNotAllowed, detail, allow=allowed)


def report(
    log: FailureLog, error: Exception, path: str, pipeline: str | None = None
) -> tuple[int, bytes, list[bytes | memoryview]]:
    """Records an error, and returns the status, the header lines and the body of its reply."""
    failure = as_failure(error)
    if failure.pipeline is None and failure.code is not Code.NotFound:
        failure.pipeline = pipeline
    log.record(failure)
    _forget_frames(failure)
    headers = _HEADERS.get(failure.code, b"")
    if failure.code is Code.MethodNotAllowed:
        headers += b"allow: %b\r\n" % ", ".join(failure.members.pop("allow")).encode()
    media_type, document = MEDIA_TYPE, failure.problem()
    if path == "/v2" or path.startswith("/v2/"):
        # The protocol's clients keep only this string.
        step = f" in step {failure.step}" if failure.step else ""
        reference = f" (failure {failure.failure_id})" if failure.failure_id else ""
        text = f"{failure.code.name}{step}: {failure.detail}. {failure.hint}{reference}"
        media_type, document = JSON, {"error": text, **document}
    return failure.status, content_type(media_type) + headers, [write_document(document)]


def _forget_frames(error: BaseException | None) -> None:
    """They hold the request's body, and a cycle through any of them would keep it."""
    while error:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
