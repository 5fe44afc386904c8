"""Sizes, the budget, the queue, connections and time."""

import gzip
import mmap
import select
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests.engine.pipelines import SINNER, WILD
from tests.harness import eventually, problem
from tests.http.kit import (
    SAFETENSORS,
    WAYS,
    Socket,
    binary_replay,
    chunks,
    exchange,
    head,
    metric,
    stocked,
    worker_paused,
)

MIB = 1 << 20
QUEUE, CONNECTIONS = 8, 100
REPLAY = WAYS["replay"]


@pytest.fixture(scope="module")
def strict(server_kind, tmp_path_factory):
    flags = ["--max-json=1MiB", "--max-body=16MiB", "--max-in-flight=17MiB", "--max-blob=2MiB"]
    flags += [f"--max-queue={QUEUE}", f"--max-connections={CONNECTIONS}"]
    with server_kind(tmp_path_factory.mktemp("strict"), *flags) as server:
        yield stocked(server, "http-axpy", "http-counter", "http-fill")


@pytest.fixture(scope="module")
def impatient(server_kind, tmp_path_factory):
    with server_kind(tmp_path_factory.mktemp("impatient"), "--client-timeout=1") as server:
        server.http.headers["Connection"] = "close"
        yield stocked(server, "http-axpy", "http-counter", "http-fill")


def announce(server, size):
    """A client that has been granted room for a body, and does not send it."""
    client = Socket(
        server, REPLAY.head({"Content-Length": size, "Expect": "100-continue", **SAFETENSORS})
    )
    return client, client.reply().status_code


def budget_is_free(server):
    (first, one), (second, other) = announce(server, 16 * MIB), announce(server, MIB)
    with first, second:
        pass
    return one == other == 100


@pytest.fixture(autouse=True)
def nothing_leaks(strict):
    yield
    eventually(lambda: budget_is_free(strict))
    eventually(lambda: exchange(strict, REPLAY.request(body=b" " * MIB)).status_code == 400)


def test_a_body_at_the_limit_passes_and_one_past_it_is_not_read(strict, way):
    way.check(exchange(strict, way.request(body=way.body(MIB))))
    refusal = exchange(strict, way.head({"Content-Length": MIB + 1, "Expect": "100-continue"}))
    failure = way.refused(refusal, 413, "TooLarge")
    assert failure["limit"] == MIB
    assert "safetensors" in failure["hint"]


def test_the_limit_holds_however_the_body_comes(strict, way):
    large = way.body(12 * MIB)
    for request in (
        way.request(body=large),
        way.head({"Transfer-Encoding": "chunked"}) + chunks(large),
        way.request({"Content-Encoding": "gzip"}, gzip.compress(large, 1)),
    ):
        assert way.refused(exchange(strict, request), 413, "TooLarge")["limit"] == MIB


def test_binary_bodies_have_their_own_limit(strict):
    x = np.ones(MIB, np.float32)
    assert exchange(strict, binary_replay("http-axpy", x=x)).status_code == 200
    refusal = exchange(strict, REPLAY.head({"Content-Length": 16 * MIB + 1, **SAFETENSORS}))
    assert problem(refusal, "TooLarge")["limit"] == 16 * MIB
    all_json = {"Content-Length": 2 * MIB, "Inference-Header-Content-Length": 2 * MIB}
    assert WAYS["infer"].refused(exchange(strict, WAYS["infer"].head(all_json)), 413, "TooLarge")


@pytest.mark.parametrize("chunked", [False, True])
def test_a_blob_past_the_limit_leaves_nothing(strict, chunked):
    body = iter([bytes(MIB)] * 5) if chunked else bytes(5 * MIB)
    assert problem(strict.http.post("/v1/blobs", content=body), "TooLarge")["limit"] == 2 * MIB
    with Socket(strict, head("POST", "/v1/blobs", {"Content-Length": 9}) + b"half"):
        pass
    eventually(lambda: not any((strict.folder / "data/blobs/uploads").iterdir()))
    assert strict.get("/v1/blobs")["blobs"] == []


def test_a_reply_is_refused_before_the_state_steps(strict):
    failure = problem(strict.post("http-counter", {"n": MIB}, session="large"), "TooLarge")
    assert (failure["limit"], "safetensors" in failure["hint"]) == (MIB, True)
    assert strict.replay("http-counter", session="large")["outputs"] == {"y": [1]}
    assert exchange(strict, binary_replay("http-counter", n=MIB)).status_code == 200
    problem(exchange(strict, binary_replay("http-counter", n=5 * MIB)), "TooLarge")


@pytest.mark.parametrize("holder", ["writer", "reader"])
def test_slow_clients_hold_the_budget_and_no_more(strict, way, holder):
    if holder == "writer":
        slow, _ = announce(strict, 16 * MIB)
    else:
        slow = Socket(strict, binary_replay("http-fill", n=4 * MIB), receive_buffer=4096)
        slow.file.peek(1)
    with slow, announce(strict, MIB // 2)[0]:
        refusal = exchange(strict, way.head({"Content-Length": MIB}))
        assert way.refused(refusal, 429, "Overloaded")["limit"] == 17 * MIB
        assert refusal.headers["retry-after"] == "1"
        problem(exchange(strict, binary_replay("http-fill", n=MIB)), "Overloaded")
        way.check(exchange(strict, way.request()))


def test_ten_times_the_queue(strict):
    def request(value):
        return binary_replay("http-axpy", x=np.float32([value]))

    assert exchange(strict, request(0)).status_code == 200
    with ExitStack() as stack:
        with worker_paused(strict):
            clients = [stack.enter_context(Socket(strict, request(i))) for i in range(10 * QUEUE)]
            sockets = [client.socket for client in clients]
            # The refusals come while nothing can run.
            eventually(lambda: len(select.select(sockets, [], [], 0)[0]) == 9 * QUEUE)
            assert metric(strict, "graphreel_queue_depth") == QUEUE
        replies = dict(enumerate(client.reply() for client in clients))
    served = {i: reply for i, reply in replies.items() if reply.status_code != 429}
    assert len(served) == QUEUE
    assert all(safetensors.numpy.load(r.content)["y"] == [2 * i + 1] for i, r in served.items())


@pytest.mark.fastpath
def test_connections_are_capped(strict):
    with ExitStack() as stack:
        for _ in range(CONNECTIONS):
            stack.enter_context(Socket(strict))
        refusal = exchange(strict, REPLAY.request())
        assert problem(refusal, "Overloaded")["limit"] == CONNECTIONS


@pytest.mark.fastpath
def test_stalled_clients_are_cut_off(impatient):
    """All at once, since each takes a timeout."""
    with ExitStack() as stack:

        def connect(first, **options):
            return stack.enter_context(Socket(impatient, first, **options))

        reader = connect(binary_replay("http-fill", n=4 * MIB), receive_buffer=4096)
        reader.file.peek(1)
        idle = connect(b"")
        writers = [connect(way.request()[:cut]) for way in WAYS.values() for cut in (20, -1)]
        writers.append(connect(head("POST", "/v1/blobs", {"Content-Length": 9})))
        dripping = connect(REPLAY.head({"Content-Length": 100_000}))

        def drip():
            with suppress(OSError):
                dripping.send(b" ")
            return select.select([dripping.socket], [], [], 0)[0]

        eventually(drip)
        for writer in *writers, dripping:
            reply = writer.reply()
            assert (reply.status_code, reply.json()["code"]) == (408, "Timeout")
        assert idle.is_closed()
        assert connect(b"").is_closed()  # Another timeout, in which the reader has moved nothing.
        with suppress(ConnectionResetError):
            assert len(reader.reply().content) < 16 * MIB


@pytest.mark.fastpath
def test_waiting_for_the_server_is_not_stalling(impatient):
    impatient.replay("http-axpy", {"x": [1, 2]})
    with worker_paused(impatient):
        waiting = Socket(impatient, REPLAY.request())
        with Socket(impatient) as idle:
            assert idle.is_closed()
    with waiting:
        REPLAY.check(waiting.reply())


def test_a_stalled_body_or_reader_gives_its_memory_back(impatient):
    with ExitStack() as stack:
        reader = Socket(impatient, binary_replay("http-fill", n=4 * MIB), receive_buffer=4096)
        stack.enter_context(reader).file.peek(1)
        for _ in range(2):  # After two timeouts the reader has moved nothing for a whole one.
            writers = [
                stack.enter_context(Socket(impatient, w.request()[:-1])) for w in WAYS.values()
            ]
            for writer in writers:
                assert writer.reply().json()["code"] == "Timeout"
                assert writer.is_closed()
        with suppress(ConnectionResetError):
            assert len(reader.reply().content) < 16 * MIB


def test_no_body_outlasts_its_request_however_that_ends(server_kind, tmp_path):
    ballast = np.zeros(33 * MIB, np.uint8)  # malloc gives a block of this size back at once.
    with server_kind(tmp_path) as server:
        name = server.submit({**SINNER, "inputs": {**SINNER["inputs"], "ballast": "uint8[n]"}})

        def heap():
            _, resident, shared, *_ = Path(f"/proc/{server.process.pid}/statm").read_text().split()
            return (int(resident) - int(shared)) * mmap.PAGESIZE

        def replay(mode, sin, x):
            tensors = {"x": np.int32(x), "sin": np.int32([sin]), "ballast": ballast}
            body = safetensors.numpy.save(tensors)
            url = f"/v1/pipelines/{name}/replay?mode={mode}"
            return server.http.post(url, content=body, headers=SAFETENSORS)

        limit = heap() + ballast.nbytes
        for mode, sin, x, code in [
            ("graph", WILD, [1], "GraphLaunch"),
            ("eager", WILD, [1], "KernelLaunch"),
            ("graph", 0, [1, 2], "InvalidParameter"),
        ]:
            problem(replay(mode, sin, x), code)
            eventually(lambda: heap() < limit, 5)
        assert safetensors.numpy.load(replay("graph", 0, [1]).content)["y"] == [4]
        eventually(lambda: heap() < limit, 5)
