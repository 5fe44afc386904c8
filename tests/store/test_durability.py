"""What a real server keeps through a kill, a restart and a full disk."""

import os
import random
import resource
import signal
import time

import numpy as np
import pytest

from tests.deploy.programs import free_ports
from tests.harness import AXPY, eventually, limited, problem
from tests.store.traffic import COUNTER, ROUNDS, Stepper, Submitter, Traffic


def test_a_kill_at_any_moment_loses_no_pipeline_and_no_state(serve):
    server = serve("--port", *free_ports(1))
    server.submit(COUNTER)
    submitter = Submitter(server.url)
    steppers = [Stepper(server.url, name) for name in "ab"]
    moments = random.Random(3)
    with Traffic(submitter, *steppers) as traffic:
        for _ in range(ROUNDS):
            # A clean restart first, so that there is an old checkpoint to roll back to.
            traffic.flow()
            assert server.stop() == 0
            server.start()
            traffic.flow()
            assert traffic.take_errors().keys() == {"Unanswered"}

            for shutting_down in (False, True):
                time.sleep(moments.uniform(0, 0.1))
                if shutting_down:
                    server.process.terminate()
                    time.sleep(moments.uniform(0, 0.05))
                server.stop(signal.SIGKILL)
                server.start()
                traffic.flow()
                assert not traffic.take_errors()["StateLost"]
    submitter.check_nothing_is_lost(server)


def test_a_full_disk_gives_io_while_replays_go_on(serve):
    server = serve()
    server.submit(AXPY | {"name": "old"})
    server.submit(COUNTER)
    server.replay("old", {"x": [0]})
    server.replay("counter")

    with limited(server.process.pid, resource.RLIMIT_FSIZE, 0):
        refusals = [
            problem(server.http.post("/v1/pipelines", json=AXPY | {"name": "new"}), "Io"),
            problem(server.http.post("/v1/blobs", content=b"weights"), "Io"),
            problem(server.post("counter", session="new"), "Io"),
        ]
        assert server.replay("old", {"x": [1]})["outputs"] == {"y": [3]}
        assert server.replay("counter")["outputs"] == {"now": [2]}
        problem(server.http.get("/v1/pipelines/new"), "NotFound")

        def listed():
            return [f["failure_id"] for f in reversed(server.get("/v1/failures")["failures"])]

        assert listed() == [refusal["failure_id"] for refusal in refusals]

    server.submit(AXPY | {"name": "new"})
    eventually(lambda: "graphreel_failures_unstored 0.0" in server.http.get("/metrics").text)
    server.stop(signal.SIGKILL)
    server.start()
    assert listed() == [refusal["failure_id"] for refusal in refusals]
    assert server.replay("new", {"x": [1]})["outputs"] == {"y": [3]}


@pytest.mark.parametrize("lost", ["worker", "server"])
def test_a_damaged_blob_is_never_loaded_and_an_upload_mends_it(serve, lost):
    server, weights = serve(), np.int32([1, 2, 3]).tobytes()
    digest = server.upload(weights)
    constants = {"x": {"type": "int32[3]", "blob": digest}}
    steps = [{"copy": "x", "to": "y"}]
    name = server.submit({"constants": constants, "outputs": {"y": "int32[3]"}, "steps": steps})
    (server.folder / "data/blobs" / digest.replace(":", "-")).write_bytes(bytes(12))
    if lost == "worker":
        os.kill(server.device()["worker"]["pid"], signal.SIGKILL)
    else:
        server.stop()
        server.start()
    assert "damaged" in problem(server.post(name), "Io")["detail"]
    assert server.http.head(f"/v1/blobs/{digest}").status_code == 404
    server.http.post("/v1/blobs", content=weights).raise_for_status()
    assert server.replay(name)["outputs"] == {"y": [1, 2, 3]}
