"""Requests that a load, a replace or a write overtakes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.pipelines import named
from tests.engine.probes import queued
from tests.harness import AXPY, eventually

NAP = {
    "source": """
        __global__ void nap(long long ns, int* count) {
            long long began, now;
            asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
            do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - began < ns);
            ++*count;
        }""",
    "inputs": {"ns": "int64"},
    "state": {"count": "int32[1]"},
    "steps": [{"kernel": "nap", "grid": 1, "block": 1, "args": ["ns", "count"]}],
}


def test_the_time_that_a_replay_is_held_for_a_load_is_not_its_own(serve):
    server = serve("--replay-timeout", 2)
    name, _ = server.submit(NAP), server.submit(AXPY)
    with ThreadPoolExecutor(3) as threads:

        def nap(session):
            return threads.submit(server.replay, name, {"ns": 1_700_000_000}, session=session)

        for running in [nap("a"), nap("b")]:  # Now the worker knows that both lanes take long.
            running.result()
        first = nap("a")
        eventually(lambda: queued(server))
        threads.submit(server.submit, named(AXPY, "late"))
        time.sleep(0.3)
        assert [each.result()["state_version"] for each in (nap("b"), first)] == [2, 2]


@pytest.mark.parametrize("checkpoint", [True, False])
def test_a_request_from_before_a_replace_leaves_newer_state_alone(server, checkpoint):
    old = named(NAP, f"overtaken-{checkpoint}", checkpoint=checkpoint)
    new, state = (
        {**old, "state": {**old["state"], "extra": "int32[1]"}},
        {"count": [9], "extra": [7]},
    )
    path = f"/v1/pipelines/{server.submit(old)}"
    with ThreadPoolExecutor(8) as threads:
        for _ in range(8):
            threads.submit(server.post, old["name"], {"ns": 300_000_000})
        eventually(lambda: queued(server) >= 6)
        server.http.put(path, json=new).raise_for_status()
        server.http.put(f"{path}/state", json={"state": state}).raise_for_status()
    assert server.get(f"{path}/state")["state"] == state
