"""State never skips, repeats, rolls back or silently starts again."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.pipelines import COUNTER, ENDLESS, WILD, named
from tests.engine.probes import descendants, parent, pinned, queued
from tests.harness import AXPY, eventually, problem

BOTH = pytest.mark.parametrize("checkpoint", [True, False])


def step(server, name, **options):
    return server.replay(name, **options)["outputs"]["seen"][0]


def state(name):
    return f"/v1/pipelines/{name}/state"


def kill_worker(server):
    worker = eventually(lambda: (worker := server.device()["worker"])["pid"] and worker)
    os.kill(worker["pid"], signal.SIGKILL)
    eventually(lambda: server.device()["worker"]["restarts"] > worker["restarts"])


@BOTH
def test_sessions_and_modes_interleave(server, checkpoint):
    name = server.submit(named(COUNTER, f"interleave-{checkpoint}", checkpoint=checkpoint))
    assert server.get(state(name)) == {"state": {"count": [0]}, "state_version": 0}
    assert [step(server, name, session=session) for session in "aababba"] == [1, 2, 1, 3, 2, 3, 4]
    assert step(server, name, session="a", mode="eager") == 5
    assert step(server, name, session="a") == 6
    assert step(server, name, session="a", mode="check") == 7
    assert step(server, name, session="a", launches=100) == 106
    assert server.get(state(name), session="a") == {"state": {"count": [106]}, "state_version": 7}
    assert step(server, name, session="a") == 107
    assert step(server, name) == 1


@BOTH
def test_concurrent_replays_of_a_session_run_one_at_a_time(server, checkpoint):
    name = server.submit(named(COUNTER, f"concurrent-{checkpoint}", checkpoint=checkpoint))
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda n: server.replay(name, session=str(n % 2)), range(100)))
    assert all(reply["outputs"]["seen"] == [reply["state_version"]] for reply in replies)
    assert sorted(reply["state_version"] for reply in replies[::2]) == list(range(1, 51))


def test_a_retry_with_if_version_cannot_step_twice(server):
    name = server.submit(named(COUNTER, "retried"))
    assert step(server, name, if_version=0) == 1
    assert problem(server.post(name, if_version=0), "Conflict")["state_version"] == 1
    problem(server.http.delete(state(name), params={"if_version": 0}), "Conflict")
    assert step(server, name, if_version=1) == 2
    stateless = server.post(server.submit(AXPY), {"x": [1]}, if_version=0)
    assert problem(stateless, "InvalidParameter")["field"] == "if_version"


@BOTH
def test_set_and_reset(server, checkpoint):
    first = {"count": {"type": "int64[1]", "fill": 10}}
    name = server.submit(named(COUNTER, f"set-{checkpoint}", state=first, checkpoint=checkpoint))
    assert step(server, name) == 11
    was_set = server.http.put(state(name), json={"state": {"count": [2**62]}})
    assert was_set.json() == {"state_version": 2}
    assert step(server, name) == 2**62 + 1
    for bad in ({"count": [1, 2]}, {}, {"count": [1], "cont": [1]}):
        problem(server.http.put(state(name), json={"state": bad}), "InvalidParameter")
    assert step(server, name) == 2**62 + 2
    assert server.http.delete(state(name)).json() == {"state_version": 5}
    assert step(server, name, if_version=5) == 11


def test_a_checkpoint_survives_a_fault_and_a_workers_death(server):
    name = server.submit(named(COUNTER, "survivor"))
    assert step(server, name) == 1
    problem(server.post(name, {"sin": 1}), "GraphLaunch")
    assert step(server, name) == 2
    kill_worker(server)
    assert step(server, name, if_version=2) == 3


@pytest.mark.parametrize("accident", ["fault", "kill"])
@pytest.mark.parametrize("noticed_by", ["replay", "read"])
def test_without_a_checkpoint_state_is_lost_loudly(server, accident, noticed_by):
    name = server.submit(named(COUNTER, f"loud-{accident}-{noticed_by}", checkpoint=False))
    assert step(server, name) == 1
    if accident == "fault":
        problem(server.post(name, {"sin": 1}), "GraphLaunch")
    else:
        kill_worker(server)
    if noticed_by == "read":
        problem(server.http.get(state(name)), "StateLost")
    for _ in range(2):
        assert problem(server.post(name), "StateLost")["session"] == "default"
    server.http.delete(state(name)).raise_for_status()
    assert step(server, name) == 1


def test_a_step_that_waited_while_its_pipeline_was_isolated_outlasts_that_worker(serve):
    server = serve("--replay-timeout", 2)
    # The variable makes replays take turns, so one can wait behind the third strike.
    source = "__device__ volatile int turns;" + COUNTER["source"].replace(
        "if (sin)", "do turns = 1; while (sin == 3); if (sin)"
    )
    name = server.submit({**COUNTER, "source": source, "checkpoint": False})
    for session in "ab":
        problem(server.post(name, {"sin": WILD}, session=session), "GraphLaunch")
    with ThreadPoolExecutor() as pool:
        third = pool.submit(server.post, name, {"sin": ENDLESS}, session="c")
        eventually(lambda: queued(server))
        assert step(server, name) == 1
        problem(third.result(), "Timeout")
    assert server.get(f"/v1/pipelines/{name}")["isolated"]
    main = eventually(lambda: server.device()["worker"]["pid"])
    (isolation,) = set(descendants(parent(main))) - {main}
    os.kill(isolation, signal.SIGKILL)
    eventually(lambda: isolation not in descendants(parent(main)))
    assert step(server, name) == 2


@BOTH
def test_a_replace_keeps_state_unless_its_declarations_change(server, checkpoint):
    document = named(COUNTER, f"replaced-{checkpoint}", checkpoint=checkpoint)
    name = server.submit(document)
    assert step(server, name) == 1
    doubled = {**document, "source": COUNTER["source"].replace("++*count", "*count += 2")}
    server.http.put(f"/v1/pipelines/{name}", json=doubled).raise_for_status()
    assert step(server, name) == 3

    url, wider = f"/v1/pipelines/{name}", {**doubled, "state": {"count": "int64[2]"}}
    assert "'count'" in problem(server.http.put(url, json=wider), "Conflict")["detail"]
    assert step(server, name) == 5
    server.http.put(url, json=wider, params={"reset_state": True}).raise_for_status()
    reply = server.replay(name)
    assert (reply["outputs"], reply["state_version"] > 3) == ({"seen": [2]}, True)


@BOTH
@pytest.mark.parametrize("restart", [False, True])
def test_tensors_carry_over_however_they_are_spelt(serve, checkpoint, restart):
    server = serve()
    first = {"count": "int64[1]", "kept": {"type": "float32[70]", "fill": 1}}
    name = server.submit(named(COUNTER, "spelt", state=first, checkpoint=checkpoint))
    server.http.put(state(name), json={"state": {"count": [4], "kept": [2] * 70}})
    assert step(server, name) == 5
    respelt = {
        "added": {"type": "int8[2]", "data": [3, 4]},
        "kept": {"type": "float32[ 70 ]", "fill": 9, "description": "new words"},
        "count": "int64[1]",
    }
    server.http.put(f"/v1/pipelines/{name}", json={**COUNTER, "state": respelt}).raise_for_status()
    if restart and checkpoint:
        server.stop(signal.SIGKILL)
        server.start()
    expected = {"added": [3, 4], "kept": [2] * 70, "count": [5]}
    assert server.get(state(name)) == {"state": expected, "state_version": 2}
    assert step(server, name, if_version=2) == 6
    back = server.http.put(f"/v1/pipelines/{name}", json={**COUNTER, "state": first})
    assert "'added'" in problem(back, "Conflict")["detail"]


def test_state_that_a_replace_took_away_is_freed_and_does_not_come_back(serve):
    server = serve()
    name = server.submit(named(COUNTER, "interlude"))
    assert step(server, name) == 1
    problem(server.http.put(f"/v1/pipelines/{name}", json=AXPY), "Conflict")
    server.http.put(f"/v1/pipelines/{name}?reset_state=true", json=AXPY).raise_for_status()
    eventually(lambda: not pinned(server), timeout=10)
    server.http.put(f"/v1/pipelines/{name}", json=COUNTER).raise_for_status()
    problem(server.post(name, if_version=1), "Conflict")
    assert step(server, name) == 1


def test_a_deleted_pipeline_takes_its_state_along(server):
    name = server.submit(named(COUNTER, "reborn"))
    assert [step(server, name), step(server, name)] == [1, 2]
    server.http.delete(f"/v1/pipelines/{name}")
    server.submit(named(COUNTER, "reborn"))
    assert step(server, name) == 1


def test_restarts(serve):
    server = serve()
    kept = server.submit(named(COUNTER, "kept"))
    fleeting = server.submit(named(COUNTER, "fleeting", checkpoint=False))
    assert [step(server, kept), step(server, kept, session="idle"), step(server, fleeting)] == [
        1
    ] * 3
    assert server.stop() == 0
    server.start()
    assert step(server, kept, if_version=1) == 2
    problem(server.post(fleeting), "StateLost")
    server.stop(signal.SIGKILL)
    server.start()
    assert step(server, kept, if_version=2) == 3
    assert step(server, kept, session="idle") == 2


def test_limits_on_sessions(serve):
    server = serve("--max-sessions", 2, "--pinned-limit", "3MiB")
    name = server.submit(COUNTER)
    assert [step(server, name, session=session) for session in "ab"] == [1, 1]
    assert problem(server.post(name, session="c"), "Overloaded")["limit"] == 2
    server.http.delete(state(name), params={"session": "a"})
    assert step(server, name, session="c") == 1

    large = server.submit({**COUNTER, "state": {"count": "int64[131072]"}})
    assert step(server, large, session="a") == 1
    assert problem(server.post(large, session="b"), "OutOfMemory")["field"] == "state"
    assert step(server, large, session="a") == 2
