"""Requests share launches, and each still gets its own answer or its own failure."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from tests.engine.probes import queued
from tests.harness import eventually
from tests.http.kit import Socket, head, worker_paused

TABLE = np.arange(40).reshape(10, 4)
LOOKUP = {
    "source": """
        __global__ void touch(const int* ids, int* marks, int n) {
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i < n) marks[ids[i] == 9 ? 1ll << 34 : i] = 1;
        }""",
    "batch": {"dim": "b", "max": 48},
    "inputs": {
        "ids": "int32[b]",
        "bias": {"type": "int32[4]", "default": [0, 0, 0, 0]},
        "gain": {"type": "int32", "default": 1},
    },
    "constants": {"table": {"type": "int32[10, 4]", "data": TABLE.tolist()}},
    "outputs": {"rows": "int32[b, 4]", "columns": "int32[4, b]", "marks": "int32[b]"},
    "steps": [
        {"compute": "rows = table[ids] * gain + bias"},
        {"compute": "columns = rows.T"},
        {"kernel": "touch", "threads": "b", "args": ["ids", "marks", "b"]},
    ],
}
FAULTY, OUT_OF_RANGE = 9, 10


def check(reply, ids, bias=0, gain=1):
    rows = TABLE[ids] * gain + bias
    expected = {"rows": rows.tolist(), "columns": rows.T.tolist(), "marks": [1] * len(ids)}
    assert reply["outputs"] == expected


def together(server, name, requests):
    """The replies to requests that all arrive, in order, while nothing can run."""
    with ExitStack() as stack:
        clients = []
        with worker_paused(server):
            for inputs in requests:
                body = json.dumps({"inputs": inputs}).encode()
                start = head("POST", f"/v1/pipelines/{name}/replay", {"Content-Length": len(body)})
                clients.append(stack.enter_context(Socket(server, start + body)))
            eventually(lambda: queued(server) == len(requests))
        return [client.reply().json() for client in clients]


@pytest.fixture(scope="module")
def lookup(server):
    return server.submit({"name": "batched", **LOOKUP})


def test_a_lone_request_has_a_launch_of_its_own(server, lookup):
    for ids in [3], [1, 2, 3], [5] * 100:
        reply = server.replay(lookup, {"ids": ids})
        check(reply, ids)
        assert reply["batched"] == 1
    tensor = {"name": "ids", "datatype": "INT32", "shape": [1], "data": [1]}
    reply = server.http.post(f"/v2/models/{lookup}/infer", json={"inputs": [tensor]}).json()
    assert reply["parameters"]["batched"] == 1


def test_only_requests_that_agree_on_all_else_share_and_never_past_the_most(server, lookup):
    kinds = [{}, {"gain": 2}, {"bias": [1, 2, 3, 4]}]
    requests = [{"ids": [i % 9] * (1 + i % 5), **kinds[i % 3]} for i in range(92)]
    replies = together(server, lookup, requests)
    for reply, inputs in zip(replies, requests, strict=True):
        check(reply, **inputs)
    sizes = [reply["batched"] for reply in replies]
    assert sizes.count(1) <= 5
    assert 10 <= max(sizes) <= 20
    assert (
        'graphreel_batch_size_bucket{le="31",pipeline="batched"}'
        in server.http.get("/metrics").text
    )
    [stats] = server.get(f"/v2/models/{lookup}/stats")["model_stats"]
    assert stats["execution_count"] < stats["inference_count"] / 2


@pytest.mark.parametrize("bad", [OUT_OF_RANGE, pytest.param(FAULTY, marks=pytest.mark.software)])
def test_a_bad_row_fails_only_its_request(server, bad):
    name = server.submit({"name": f"batched-{bad}", **LOOKUP})
    requests = [{"ids": [bad if i == 7 else i % 9]} for i in range(12)]
    replies = together(server, name, requests)
    assert replies.pop(7)["code"] == ("GraphLaunch" if bad == FAULTY else "InvalidParameter")
    del requests[7]
    for reply, inputs in zip(replies, requests, strict=True):
        check(reply, **inputs)
    assert len(server.get("/v1/failures", pipeline=name)["failures"]) == 1


def test_256_clients_get_their_own_answers_while_others_send_bad_rows(server, lookup):
    def client(seed):
        rng, most = np.random.default_rng(seed), 1
        with Socket(server) as socket:
            for _ in range(12):
                ids = rng.integers(0, 9, rng.integers(1, 4)).tolist()
                is_bad = seed % 16 == 0 and rng.random() < 0.3
                body = json.dumps({"inputs": {"ids": ids + [OUT_OF_RANGE] * is_bad}}).encode()
                start = head(
                    "POST", f"/v1/pipelines/{lookup}/replay", {"Content-Length": len(body)}
                )
                socket.send(start + body)
                reply = socket.reply().json()
                if is_bad:
                    assert reply["code"] == "InvalidParameter"
                else:
                    check(reply, ids)
                    most = max(most, reply["batched"])
        return most

    with ThreadPoolExecutor(256) as pool:
        with worker_paused(server):
            clients = pool.map(client, range(256))
            eventually(lambda: queued(server) == 256)
        assert max(clients) > 1
