"""Sessions run side by side, end as sequences do, and follow a model through anything."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from tests.engine.pipelines import COUNTER, ENDLESS, HOG, SINNER, named
from tests.engine.probes import pinned, queued
from tests.harness import eventually, problem

ROWS, WIDTH = 300, 100
# One tensor of each kind that a commit tells apart: small, marked, compared and never written.
LOG = {
    "source": """
        __global__ void note(int* notes, const int* at, int value, int sin) {
            notes[*at * 100] += value;
            if (sin) notes[1ll << 34] = 1;
        }""",
    "inputs": {"value": "int32", "sin": {"type": "int32", "default": 0}},
    "state": {
        "at": "int32[1]",
        "rows": f"int32[{ROWS}, {WIDTH}]",
        "notes": f"int32[{ROWS * WIDTH}]",
        "table": {"type": "int32[9000]", "fill": 3},
    },
    "outputs": {"total": "int64[1]"},
    "steps": [
        {"compute": "rows[at[0]] = value"},
        {"kernel": "note", "grid": 1, "block": 1, "args": ["notes", "at", "value", "sin"]},
        {"compute": f"at = (at + 7) % {ROWS}"},
        {"compute": "total = sum(rows) + sum(notes) + table[5]"},
    ],
}


class Model:
    def __init__(self):
        self.at, self.rows = 0, np.zeros((ROWS, WIDTH), np.int32)
        self.notes = np.zeros(ROWS * WIDTH, np.int32)

    def step(self, value):
        self.rows[self.at] = value
        self.notes[self.at * WIDTH] += value
        self.at = (self.at + 7) % ROWS
        return [int(self.rows.sum() + self.notes.sum() + 3)]


def read(server, name, session):
    accept = {"Accept": "application/x-safetensors"}
    reply = server.http.get(f"/v1/pipelines/{name}/state?session={session}", headers=accept)
    return safetensors.numpy.load(reply.raise_for_status().content)


def listed(server, name):
    return {
        each.pop("name"): each for each in server.get(f"/v1/pipelines/{name}/sessions")["sessions"]
    }


@pytest.mark.parametrize("seed", [0, 1])
def test_sessions_follow_a_model_through_replaces_evictions_faults_and_restarts(serve, seed):
    server = serve("--memory-limit", "4MiB", "--shake")
    name, hog = server.submit(named(LOG, "log")), server.submit(HOG)
    rng, models = random.Random(seed), {session: Model() for session in "abcde"}
    extra = {}

    def step(session):
        value, mode = rng.randrange(99), rng.choice(["graph"] * 9 + ["eager"])
        reply = server.replay(name, {"value": value}, session=session, mode=mode)
        assert reply["outputs"]["total"] == models[session].step(value)

    def check(session):
        state, model = read(server, name, session), models[session]
        assert (state["at"], set(state["table"])) == ([model.at], {3})
        np.testing.assert_array_equal(state["rows"], model.rows)
        np.testing.assert_array_equal(state["notes"], model.notes)

    def reset(session):
        server.http.delete(f"/v1/pipelines/{name}/state?session={session}").raise_for_status()
        models[session] = Model()

    def write_back(session):
        body = safetensors.numpy.save(read(server, name, session))
        url, headers = f"/v1/pipelines/{name}/state", {"Content-Type": "application/x-safetensors"}
        server.http.put(
            url, params={"session": session}, content=body, headers=headers
        ).raise_for_status()

    def replace(_):
        extra[f"more{len(extra)}"] = f"int8[{rng.choice([1, 40_000])}]"
        document = {**LOG, "state": {**extra, **LOG["state"]}}
        server.http.put(f"/v1/pipelines/{name}", json=document).raise_for_status()

    def evict(_):
        server.replay(hog, {"size": (7 << 19) + rng.randrange(99)})

    def fault(session):
        problem(server.post(name, {"value": 1, "sin": 1}, session=session), "GraphLaunch")

    def restart(_):
        server.stop(rng.choice([signal.SIGKILL, signal.SIGTERM]))
        server.start()

    actions = [step] * 90 + [check, evict] * 8 + [reset, write_back] * 3 + [replace, fault] * 2
    actions += [restart] * 2
    rng.shuffle(actions)
    for action in actions:
        action(rng.choice("abcde"))
    for session in models:
        check(session)


@pytest.mark.parametrize("checkpoint", [True, False])
def test_more_sessions_than_the_device_holds_take_turns(serve, checkpoint):
    server = serve("--memory-limit", "2MiB")
    name = server.submit({**LOG, "checkpoint": checkpoint})

    def client(session):
        model = Model()
        for value in range(session, session + 8):
            reply = server.replay(name, {"value": value}, session=str(session))
            assert reply["outputs"]["total"] == model.step(value)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(24)))
    assert server.device()["worker"]["restarts"] == 0


def test_a_long_replay_holds_up_no_other_session_and_no_delete(serve):
    server = serve()
    name = server.submit(named(SINNER, "side", state={"b": "int32[1]"}, buffers={"a": "int32[1]"}))
    with ThreadPoolExecutor() as pool:
        pool.submit(server.post, name, {"x": [1], "sin": ENDLESS}, session="slow")
        eventually(lambda: queued(server))
        assert server.replay(name, {"x": [1]}, session="quick")["outputs"] == {"y": [4]}
        server.http.delete(f"/v1/pipelines/{name}/state?session=quick").raise_for_status()
        server.http.delete(f"/v1/pipelines/{name}").raise_for_status()
        assert (queued(server), server.device()["worker"]["restarts"]) == (1, 0)
        server.stop(signal.SIGKILL)


def infer(server, name, sin=0, **parameters):
    inputs = [{"name": "sin", "datatype": "INT32", "shape": [1], "data": [sin]}]
    body = {"inputs": inputs, "parameters": parameters}
    reply = server.http.post(f"/v2/models/{name}/infer", json=body).json()
    return reply["outputs"][0]["data"][0] if "outputs" in reply else reply["code"]


def test_ended_sequences_leave_nothing_behind(serve):
    server = serve("--max-sessions", 4)
    name = server.submit(COUNTER)
    infer(server, name, sequence_id=1, sequence_start=True, sequence_end=True)
    before = pinned(server)
    for number in range(1, 40):
        assert infer(server, name, sequence_id=number, sequence_start=True) == 1
        assert infer(server, name, sequence_id=number, sequence_end=True) == 2
        assert infer(server, name, sequence_id=number) == "InvalidParameter"
    assert (listed(server, name), os.listdir(server.folder / "data/state")) == ({}, [])
    eventually(lambda: pinned(server) <= before)  # `before` may still count the first sequence.


def test_the_rules_of_sequences(server):
    name = server.submit(named(COUNTER, "sequences"))
    for parameters in [
        {"sequence_start": True},
        {"sequence_id": "", "sequence_end": True},
        {"sequence_id": 9},
        {"sequence_id": 9, "sequence_start": True, "session": "other"},
        {"session_id": "a"},
        {"sequenceId": 3},
    ]:
        assert infer(server, name, **parameters) == "InvalidParameter", parameters
    assert listed(server, name) == {}
    assert [infer(server, name, sequence_id=none, trace="on") for none in (0, "")] == [1, 2]

    start = {"sequence_id": "s", "sequence_start": True}
    assert infer(server, name, sin=1, **start) == "GraphLaunch"
    assert infer(server, name, sequence_id="s") == "InvalidParameter"
    assert [infer(server, name, **start), infer(server, name, sequence_id="s")] == [1, 2]
    # None of these resets it or ends it.
    assert infer(server, name, sin=1, **start) == "GraphLaunch"
    assert infer(server, name, sin=2**40, **start) == "InvalidParameter"
    assert infer(server, name, mode="check", sequence_end=True, **start) == 1
    assert infer(server, name, sequence_id="s") == 3
    assert listed(server, name) == {
        "default": {"state_version": 2, "sequence": False, "lost": False},
        "s": {"state_version": 3, "sequence": True, "lost": False},
    }
    page = server.get(f"/v1/pipelines/{name}/sessions", limit=1)
    assert server.get(f"/v1/pipelines/{name}/sessions", cursor=page["next"])["next"] is None


@pytest.mark.parametrize("restart", [False, True])
def test_an_idle_sequence_expires_and_a_named_session_does_not(serve, restart):
    server = serve("--sequence-timeout", 1, "--max-sessions", 2)
    name = server.submit(COUNTER)
    assert infer(server, name, session="named") == 1
    assert infer(server, name, sequence_id=1, sequence_start=True) == 1
    if restart:
        server.stop()
        server.start()
    eventually(lambda: listed(server, name).keys() == {"named"})
    assert infer(server, name, sequence_id=1) == "InvalidParameter"
    assert infer(server, name, sequence_id=2, sequence_start=True) == 1
    assert infer(server, name, session="named") == 2
