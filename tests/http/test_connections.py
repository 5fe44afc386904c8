"""HTTP itself, on every way in."""

import gzip
import socket
import time
import zlib
from email.utils import parsedate_to_datetime

import numpy as np
import pytest
import safetensors.numpy

from tests.harness import eventually, problem
from tests.http.kit import (
    WAYS,
    Socket,
    binary_replay,
    chunks,
    exchange,
    head,
    metric,
    worker_paused,
)

CHUNKED = {"Transfer-Encoding": "chunked"}


def test_a_request_may_come_a_byte_at_a_time(stock, way):
    with Socket(stock) as client:
        for request in way.request(), way.head(CHUNKED) + chunks(way.body()):
            for byte in request:
                client.send(bytes([byte]))
            way.check(client.reply())


def test_pipelined_requests_are_answered_in_order(stock, way):
    requests = [
        way.request(),
        way.head(CHUNKED) + chunks(way.body()[:3], way.body()[3:]) + b"\r\n",
        head("GET", "/nowhere"),
        way.request(body=way.body(200_000)),
        way.request({"Origin": "http://elsewhere.test"}),
        way.request(body=b"{"),
        way.request(),
    ]
    with Socket(stock, b"".join(requests)) as client:
        assert [client.reply().status_code for _ in requests] == [200, 200, 404, 200, 403, 400, 200]


def test_a_long_pipeline_of_replays_keeps_each_answer(stock):
    requests = [binary_replay("http-axpy", x=np.float32([i])) for i in range(1500)]
    with Socket(stock) as client:
        for start in range(0, len(requests), 500):
            client.send(b"".join(requests[start : start + 500]))
            for i in range(start, start + 500):
                assert safetensors.numpy.load(client.reply().content)["y"] == [2 * i + 1]


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_is_asked_for(stock, way, chunked):
    framing = CHUNKED if chunked else {"Content-Length": len(way.body())}
    with Socket(stock, way.head({"Expect": "100-continue", **framing})) as client:
        assert client.reply().status_code == 100
        client.send(chunks(way.body()) if chunked else way.body())
        way.check(client.reply())


@pytest.mark.fastpath
def test_an_offer_to_upgrade_is_ignored(stock, way):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    way.check(exchange(stock, way.request(offer)))


@pytest.mark.fastpath
def test_when_a_connection_ends(stock, way):
    old = way.request().replace(b"HTTP/1.1", b"HTTP/1.0")
    for request in way.request({"Connection": "close"}), old:
        with Socket(stock, request) as client:
            way.check(client.reply())
            assert client.is_closed()
    kept = way.request({"Connection": "keep-alive"}).replace(b"HTTP/1.1", b"HTTP/1.0")
    with Socket(stock, kept * 2) as client:
        assert [client.reply().headers["connection"] for _ in "12"] == ["keep-alive"] * 2


@pytest.mark.fastpath
def test_a_client_that_has_stopped_sending_gets_its_replies(stock, way):
    with Socket(stock, way.request() * 2) as client:
        client.socket.shutdown(socket.SHUT_WR)
        way.check(client.reply())
        way.check(client.reply())
        assert client.is_closed()


@pytest.mark.parametrize(("coding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compressed_bodies(stock, way, coding, pack):
    headers, body = {"Content-Encoding": coding}, pack(way.body(1000))
    way.check(exchange(stock, way.request(headers, body)))
    for broken in body[:-3], body + b"x", way.body():
        way.refused(exchange(stock, way.request(headers, broken)), 400, "Validation")
    way.refused(exchange(stock, way.request({"Content-Encoding": "br"})), 415, "Validation")


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"\x16\x03\x01\x02\x00", 400),
        (b"GET /\r\n\r\n", 400),
        (b"GET / HTTP/1.1\nHost: localhost\n\n", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (head("POST", "/v1/pipelines", {"Content-Length": "-1"}), 400),
        (head("POST", "/v1/pipelines", {"Content-Length": 1, "content-length": 2}), 400),
        (head("POST", "/v1/pipelines", {"Content-Length": 1, **CHUNKED}), 400),
        (head("POST", "/v1/pipelines", {"Transfer-Encoding": "gzip, chunked"}), 400),
        (head("POST", "/v1/pipelines", CHUNKED) + b"zz\r\n", 400),
        (head("POST", "/v1/blobs", CHUNKED) + b"zz\r\n", 400),
        (head("GET", "/", {"Cookie": "x" * 40_000}), 431),
    ],
    ids=range(11),
)
@pytest.mark.fastpath
def test_what_is_not_http_is_refused_and_cut_off(server, request_, status):
    with Socket(server, request_) as client:
        assert problem(client.reply(), "Validation")["status"] == status
        assert client.is_closed()


def test_half_a_body_never_runs(stock):
    way = WAYS["control"]._replace(path="/v1/pipelines/http-counter/state?session=cut")
    for start in way.head({"Content-Length": 999}), way.head(CHUNKED) + b"fff\r\n":
        with Socket(stock, start + way.body()) as client:
            client.socket.shutdown(socket.SHUT_WR)
            assert client.is_closed()
    assert stock.replay("http-counter", session="cut")["outputs"] == {"y": [1]}


def test_clients_that_leave_in_mid_replay_hurt_nobody(stock):
    def request(value):
        return binary_replay("http-axpy", x=np.full(50_000, value, np.float32))

    assert exchange(stock, request(0)).status_code == 200
    with worker_paused(stock):
        for value in range(8):
            with Socket(stock, request(-value)):
                eventually(lambda n=value + 1: metric(stock, "graphreel_queue_depth") == n)
        patient = Socket(stock, request(100))
    with patient:
        assert (safetensors.numpy.load(patient.reply().content)["y"] == 201).all()
    eventually(lambda: metric(stock, "graphreel_queue_depth") == 0)


def test_a_slow_reader_never_gets_the_bytes_of_a_later_replay(stock):
    n = 3 << 20  # More than the kernel's buffers take.
    with Socket(stock, binary_replay("http-fill", n=n, value=1), receive_buffer=4096) as slow:
        slow.file.peek(1)
        for value in 2, 3:
            reply = exchange(stock, binary_replay("http-fill", n=n, value=value))
            assert (safetensors.numpy.load(reply.content)["y"] == value).all()
        assert (safetensors.numpy.load(slow.reply().content)["y"] == 1).all()
        slow.send(WAYS["replay"].request())
        WAYS["replay"].check(slow.reply())


def test_every_reply_has_the_date(stock, way):
    for request in way.request(), way.request({"Origin": "null"}), head("GET", "/nowhere"):
        date = parsedate_to_datetime(exchange(stock, request).headers["date"])
        assert abs(date.timestamp() - time.time()) < 60


def test_a_request_needs_a_host(stock, way):
    for request in way.request(), way.request().replace(b"HTTP/1.1", b"HTTP/1.0"):
        way.refused(exchange(stock, request.replace(b"Host:", b"Guest:")), 400, "Validation")
    assert exchange(stock, b"GET /healthz HTTP/1.1\r\n\r\n").status_code == 400
    assert exchange(stock, b"GET /healthz HTTP/1.0\r\n\r\n").status_code == 200
