"""A fault costs its own request, and the others at most a delay."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.engine import chaos
from tests.engine.pipelines import ASSERT, COUNTER, ENDLESS, SINNER, SLOW, WILD, named
from tests.engine.probes import descendants, queued
from tests.harness import AXPY, IMPORT_PATH, eventually, problem


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def rounds_lasting(server, slow, seconds):
    run_us = server.replay(slow, {"x": [0], "rounds": 200_000})["timing"]["run_us"]
    return int(200_000 * seconds * 1e6 / run_us)


def test_mixed_faults_under_traffic_hurt_nobody_else(serve):
    outcome = chaos.run(serve("--replay-timeout", 2), faults=8)
    assert outcome.counted > 8


@pytest.mark.parametrize("sin", [WILD, ASSERT])
@pytest.mark.parametrize(("mode", "code"), [("graph", "GraphLaunch"), ("eager", "KernelLaunch")])
def test_a_fault_names_its_step_and_kernel(server, sin, mode, code):
    name = server.submit(named(SINNER, f"names-{mode}-{sin}"))
    failure = problem(server.post(name, {"x": [1], "sin": sin}, mode=mode), code)
    assert (failure["status"], failure["stage"]) == (422, "launch")
    assert (failure["step"], failure["kernel"]) == ("guilty", "misbehave")
    expected = "CUDA_ERROR_ILLEGAL_ADDRESS" if sin == WILD else "CUDA_ERROR_ASSERT"
    assert failure["cuda"]["name"] == expected
    assert server.replay(name, {"x": [1]}, mode=mode)["outputs"] == {"y": [4]}


LATE_COMMIT = """
from contextlib import suppress
from gpu.runtime.commit import Commit

def late(self, slot, stream, launch=Commit.launch):
    with suppress(Exception):
        self._driver.synchronize(stream)
    launch(self, slot, stream)

Commit.launch = late
"""


def test_a_fault_that_the_commit_meets_first_is_still_the_kernels(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LATE_COMMIT)
    server = serve(env={"PYTHONPATH": f"{tmp_path}:{IMPORT_PATH}"})
    name = server.submit(COUNTER)
    failure = problem(server.post(name, {"sin": WILD}), "GraphLaunch")
    assert (failure["status"], failure["kernel"], failure["retryable"]) == (422, "step", False)
    assert server.replay(name)["outputs"] == {"seen": [1]}


@pytest.mark.software
def test_the_software_device_names_the_line_thread_and_tensor(server):
    name = server.submit(named(SINNER, "names-the-line"))
    failure = problem(server.post(name, {"x": [1], "sin": WILD}), "GraphLaunch")
    assert (failure["line"], failure["field"]) == (3, "b")
    assert (failure["block"], failure["thread"]) == ([0, 0, 0], [0, 0, 0])
    assert "allocation" not in failure
    assert "of 'b'" in failure["detail"]


@pytest.mark.software
def test_an_eager_fault_keeps_what_was_printed(server):
    source = '__global__ void k(int* y) { printf("so far"); y[1ll << 34] = 1; }'
    steps = [{"kernel": "k", "grid": 1, "block": 1, "args": ["y"]}]
    name = server.submit({"source": source, "outputs": {"y": "int32"}, "steps": steps})
    assert problem(server.post(name, mode="eager"), "KernelLaunch")["stdout"] == "so far"


def test_a_worker_is_replaced_whatever_signal_ends_it(server):
    name = server.submit(AXPY)
    os.kill(eventually(lambda: server.device()["worker"]["pid"]), signal.SIGRTMIN + 3)
    assert server.replay(name, {"x": [1]})["outputs"] == {"y": [3]}


def test_an_endless_kernel_does_not_hold_up_others_while_it_runs(serve):
    server = serve("--replay-timeout", 3)
    sinner, healthy = server.submit(SINNER), server.submit({**AXPY, "warm": [{"n": 1}]})
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(server.post, sinner, {"x": [1], "sin": ENDLESS})
        eventually(lambda: queued(server))
        assert server.replay(healthy, {"x": [1]})["outputs"] == {"y": [3]}
        assert server.device()["worker"]["restarts"] == 0
        failure = problem(endless.result(), "Timeout")
    assert (failure["step"], failure["limit"], failure["status"]) == ("guilty", 3, 504)


@pytest.mark.parametrize("chore", ["submit", "delete"])
def test_nor_does_a_load_or_a_free_that_has_to_wait_for_it(serve, chore):
    server = serve("--replay-timeout", 3)
    sinner = server.submit({**SINNER, "warm": [{}]})
    healthy, spare = (server.submit(named(AXPY, n, warm=[{"n": 1}])) for n in ("healthy", "spare"))
    chores = {
        "submit": lambda: server.submit(named(AXPY, "late")),
        "delete": lambda: server.http.delete(f"/v1/pipelines/{spare}").raise_for_status(),
    }
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(server.post, sinner, {"x": [1], "sin": ENDLESS})
        eventually(lambda: queued(server))
        waiting = pool.submit(chores[chore])
        for _ in range(25):
            assert server.replay(healthy, {"x": [1]})["outputs"] == {"y": [3]}
            time.sleep(0.02)
        assert server.device()["worker"]["restarts"] == 0
        problem(endless.result(), "Timeout")
        waiting.result()


def test_no_chore_but_a_load_waits_for_a_long_replay(serve):
    server = serve("--max-graphs", 4)
    sinner, counter = server.submit(SINNER), server.submit(COUNTER)
    healthy, spare = (server.submit(named(AXPY, name)) for name in ("healthy", "spare"))
    server.replay(counter)
    with ThreadPoolExecutor() as pool:
        pool.submit(server.post, sinner, {"x": [1], "sin": ENDLESS})
        eventually(lambda: queued(server))
        load = pool.submit(server.submit, SLOW)
        for n in range(1, 30):
            assert server.replay(healthy, {"x": [1] * n})["outputs"] == {"y": [3] * n}
            time.sleep(0.02)
        server.http.delete(f"/v1/pipelines/{counter}/state").raise_for_status()
        server.http.delete(f"/v1/pipelines/{spare}").raise_for_status()
        device = server.device()
        assert (device["worker"]["restarts"], queued(server), load.done()) == (0, 1, False)
        assert device["evictions"]
        server.stop(signal.SIGKILL)


def test_long_replays_that_always_overlap_do_not_starve_a_submit(serve):
    server = serve("--compile-timeout", 20)
    slow, finished = server.submit(SLOW), threading.Event()
    rounds = rounds_lasting(server, slow, 0.05)

    def client():
        while not finished.is_set():
            assert server.replay(slow, {"x": [1], "rounds": rounds})["outputs"] == {"y": [2]}

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            eventually(lambda: queued(server) == 3)
            assert server.replay(server.submit(AXPY), {"x": [1]})["outputs"] == {"y": [3]}
        finally:
            finished.set()
        for each in clients:
            each.result()
    assert server.device()["worker"]["restarts"] == 0


def test_an_endless_eager_replay_names_its_step_though_a_free_waits_for_it(serve):
    server = serve("--replay-timeout", 1)
    sinner, spare = server.submit(SINNER), server.submit(AXPY)
    for name in (sinner, spare):
        server.replay(name, {"x": [1]}, mode="eager")
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(server.post, sinner, {"x": [1], "sin": ENDLESS}, mode="eager")
        eventually(lambda: queued(server))
        server.http.delete(f"/v1/pipelines/{spare}").raise_for_status()
        assert problem(endless.result(), "Timeout")["step"] == "guilty"
    assert server.device()["worker"]["restarts"] == 0


def test_an_innocent_replay_in_flight_is_run_again(serve):
    server = serve()
    slow, sinner = server.submit(SLOW), server.submit(SINNER)
    half_a_second = rounds_lasting(server, slow, 0.5)
    with ThreadPoolExecutor() as pool:
        innocent = pool.submit(server.replay, slow, {"x": [41], "rounds": half_a_second})
        eventually(lambda: queued(server) or innocent.done())
        failure = problem(server.post(sinner, {"x": [1], "sin": WILD}), "GraphLaunch")
        assert innocent.result()["outputs"] == {"y": [42]}
    assert failure["step"] == "guilty"
    assert [each["pipeline"] for each in server.get("/v1/failures")["failures"]] == [sinner]


def test_three_faults_isolate_a_pipeline_until_it_is_replaced(serve):
    server = serve()
    name = server.submit(named(SINNER, "offender"))
    for _ in range(3):
        assert not server.get(f"/v1/pipelines/{name}")["isolated"]
        problem(server.post(name, {"x": [1], "sin": WILD}), "GraphLaunch")
    assert server.get(f"/v1/pipelines/{name}")["isolated"]

    worker = eventually(lambda: (w := server.device()["worker"])["pid"] and w)
    assert problem(server.post(name, {"x": [1], "sin": WILD}), "GraphLaunch")["step"] == "guilty"
    assert server.replay(name, {"x": [1]})["outputs"] == {"y": [4]}
    assert server.device()["worker"] == worker

    mended = {**SINNER, "source": [*SINNER["source"], "// mended"]}
    assert not server.http.put(f"/v1/pipelines/{name}", json=mended).json()["isolated"]


def test_a_long_clean_run_ends_isolation(serve):
    server = serve()
    name = server.submit(SINNER)
    for _ in range(3):
        problem(server.post(name, {"x": [1], "sin": WILD}), "GraphLaunch")
    for _ in range(999):
        server.replay(name, {"x": [1]})
    assert server.get(f"/v1/pipelines/{name}")["isolated"]
    server.replay(name, {"x": [1]})
    eventually(lambda: not server.get(f"/v1/pipelines/{name}")["isolated"])


def test_readyz_tells_the_truth_and_requests_wait_for_a_bounded_time(serve):
    server = serve("--allow-faults", "--replay-timeout", 1, "--compile-timeout", 6)
    name = server.submit(AXPY)
    fault = {"stage": "device", "cuda": "CUDA_ERROR_DEVICE_UNAVAILABLE", "times": 1000}
    server.http.post("/v1/faults", json=fault).raise_for_status()
    os.kill(server.device()["worker"]["pid"], signal.SIGKILL)

    eventually(lambda: server.http.get("/readyz").status_code == 503)
    assert server.http.get("/healthz").status_code == 200
    failure = problem(server.post(name, {"x": [1]}), "DeviceInit")
    assert failure["cuda"]["name"] == fault["cuda"]
    assert server.device()["worker"]["restarts"] < 15, "restarts must back off"

    server.http.delete("/v1/faults")
    eventually(lambda: server.http.get("/readyz").status_code == 200)
    assert server.replay(name, {"x": [1]})["outputs"] == {"y": [3]}


def test_the_server_outlives_all_its_children(serve):
    server = serve()
    name = server.submit(AXPY)
    for pid in descendants(server.process.pid)[::-1]:
        os.kill(pid, signal.SIGKILL)
    assert server.replay(name, {"x": [1]})["outputs"] == {"y": [3]}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_no_process_outlives_the_server(serve, how):
    server = serve("--drain-timeout", 0.5)
    name = server.submit(SINNER)
    server.replay(name, {"x": [1]}, mode="eager")
    with ThreadPoolExecutor() as pool:
        pool.submit(server.post, name, {"x": [1], "sin": ENDLESS})
        eventually(lambda: queued(server))
        family = descendants(server.process.pid)
        assert len(family) >= 3
        server.process.send_signal(how)
        server.process.wait(20)
    eventually(lambda: not any(map(is_running, family)))


def test_workers_get_no_secrets(serve):
    server = serve(env={"GRAPHREEL_TOKEN": "s3cret" * 6, "CLOUD_KEY": "s3cret"})
    server.submit(AXPY)
    for pid in descendants(server.process.pid):
        with suppress(FileNotFoundError, ProcessLookupError):  # A compile has just ended.
            assert b"s3cret" not in Path(f"/proc/{pid}/environ").read_bytes()
