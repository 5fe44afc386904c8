"""Graphs are captured once a shape, patched for scalars, evicted when idle, and never shared."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests.engine.pipelines import COUNTER, HOG, SINNER, named
from tests.harness import AXPY, eventually, problem


def stats(server, name):
    return server.get(f"/v1/pipelines/{name}")["stats"]


def test_scalars_are_patched_and_shapes_are_captured_once(server):
    name = server.submit(named(AXPY, "patched"))
    requests = [(2, 1), (2, 5), (3, 5), (2, -0.5), (3, 0), (0, 1)]
    replies = [server.replay(name, {"x": [2] * n, "a": a}) for n, a in requests]
    assert [reply["outputs"]["y"] for reply in replies] == [[2 * a + 1] * n for n, a in requests]
    assert [reply["captured"] for reply in replies] == [True, False, True, False, False, True]
    assert (stats(server, name)["captures"], stats(server, name)["replays"]) == (3, 6)


def test_32_clients_get_their_own_answers_while_pipelines_come_and_go(serve):
    server = serve("--max-graphs", 24, "--shake")
    name = server.submit(AXPY)
    finished = threading.Event()

    def client(seed):
        rng = np.random.default_rng(seed)
        for _ in range(20):
            x, a = rng.integers(-99, 99, rng.integers(1, 40)), int(rng.integers(-9, 9))
            assert server.replay(name, {"x": x, "a": a})["outputs"]["y"] == (a * x + 1).tolist()

    def churn():
        while True:
            passing = server.submit(named(SINNER, "passing"))
            assert server.replay(passing, {"x": [1]})["outputs"] == {"y": [4]}
            assert server.http.delete(f"/v1/pipelines/{passing}").status_code == 204
            if finished.is_set():
                return

    with ThreadPoolExecutor(33) as pool:
        churning = pool.submit(churn)
        try:
            list(pool.map(client, range(32)))
        finally:
            finished.set()
        churning.result()
    assert server.device()["graphs"] <= 24
    assert server.device()["worker"]["restarts"] == 0


def test_a_replace_under_load_gives_the_old_answer_or_the_new(server):
    def version(offset):
        return named(AXPY, "shifting", source=AXPY["source"].replace("+ 1;", f"+ {offset};"))

    name = server.submit(version(1))
    finished = threading.Event()

    def client():
        seen = []
        while not finished.is_set():
            seen += server.replay(name, {"x": [0]})["outputs"]["y"]
        return seen

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client) for _ in range(4)]
        try:
            for offset in (2, 3, 4):
                server.http.put(f"/v1/pipelines/{name}", json=version(offset)).raise_for_status()
                assert server.replay(name, {"x": [0]})["outputs"]["y"] == [offset]
            broken = server.http.put(f"/v1/pipelines/{name}", json=version("oops"))
            problem(broken, "NvrtcCompilation")
        finally:
            finished.set()
    for seen in (client.result() for client in clients):
        assert seen == sorted(seen)
        assert set(seen) <= {1, 2, 3, 4}
    assert server.replay(name, {"x": [0]})["outputs"]["y"] == [4]


def test_the_least_recently_used_graph_is_evicted_and_its_exec_updated(serve):
    server = serve("--max-graphs", 2, "--shake")
    name = server.submit(AXPY)
    sizes = [1, 2, 1, 300, 1, 2, 2]
    replies = [server.replay(name, {"x": [1] * n, "a": a}) for a, n in enumerate(sizes)]
    assert [r["outputs"]["y"] for r in replies] == [[a + 1] * n for a, n in enumerate(sizes)]
    assert [r["captured"] for r in replies] == [True, True, False, True, False, True, False]
    assert (stats(server, name)["graphs"], stats(server, name)["updates"]) == (2, 2)
    graph = server.get(f"/v1/pipelines/{name}/graph", n=2)
    assert [node["step"] for node in graph["nodes"] if node["kind"] == "kernel"] == ["/steps/0"]


@pytest.mark.parametrize(
    "limit", [("--memory-limit", "4MiB"), ("--max-cached-nodes", 10), ("--pinned-limit", "8KiB")]
)
def test_clients_that_together_pass_a_budget_take_turns(serve, limit):
    server = serve(*limit)
    name = server.submit(HOG)
    sizes = random.Random(0).sample(range(1 << 20, 3 << 20), 60)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda size: server.replay(name, {"size": size}), sizes))
    assert [reply["outputs"] for reply in replies] == [{"y": [7]}] * 60
    assert server.device()["graphs"] <= 3


def test_idle_pipelines_make_room_and_state_without_a_checkpoint_moves_to_the_host(serve):
    server = serve("--memory-limit", "4MiB")
    ballast = {"count": "int64[131072]"}
    kept = server.submit(named(COUNTER, "kept", state=ballast, checkpoint=False))
    movable = server.submit(named(COUNTER, "movable", state=ballast))
    hog = server.submit(HOG)
    for turn in (1, 2):
        for name in (kept, movable):
            assert server.replay(name)["outputs"] == {"seen": [turn]}
        assert server.replay(hog, {"size": (7 << 19) + turn})["outputs"] == {"y": [7]}


def test_a_blob_tensor_is_on_the_device_once(serve):
    server = serve()
    table = np.arange(1 << 18, dtype=np.float32)
    blob = server.http.post("/v1/blobs", content=safetensors.numpy.save({"t": table})).json()
    document = {
        "inputs": {"n": "int32"},
        "constants": {"table": {"blob": blob["digest"], "key": "t"}},
        "outputs": {"y": "float32[n]"},
        "steps": [{"copy": "table[5:5 + n]", "to": "y"}],
    }
    for name in ("one", "two"):
        server.submit(named(document, name))
        for n in (1, 2):
            assert server.replay(name, {"n": n})["outputs"]["y"] == [5, 6][:n]
    assert table.nbytes <= server.device()["memory"]["used"] < 2 * table.nbytes
    server.http.delete("/v1/pipelines/one")
    assert server.replay("two", {"n": 3})["outputs"]["y"] == [5, 6, 7]
    server.http.delete("/v1/pipelines/two")
    assert server.device()["memory"]["used"] == 0


def test_cycles_of_submit_replay_and_delete_leak_nothing(serve):
    server = serve()

    def cycle():
        for document, inputs in ((SINNER, {"x": [1]}), (COUNTER, {})):
            name = server.submit(document)
            server.replay(name, inputs)
            assert server.http.delete(f"/v1/pipelines/{name}").status_code == 204

    def descriptors():
        pids = server.process.pid, server.device()["worker"]["pid"]
        # The database's connections are a bounded pool, which grows when two are needed at once.
        opened = [[*map(os.path.realpath, Path(f"/proc/{pid}/fd").iterdir())] for pid in pids]
        return [sum("graphreel.db" not in name for name in names) for names in opened]

    cycle()
    cycle()
    before = descriptors()
    for _ in range(20):
        cycle()
    device = server.device()
    assert (device["memory"]["used"], device["pinned"], device["graphs"]) == (0, 0, 0)
    eventually(lambda: all(now <= then for now, then in zip(descriptors(), before, strict=True)))
