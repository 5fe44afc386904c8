"""Acknowledged state outlives every process, and a lost machine loses only what was in use."""

import os
import random
import shutil
import signal
import sqlite3
import time
from contextlib import closing, suppress

import numpy as np
import pytest

from app.store import state_files
from app.store.checkpoints import SessionKey
from tests.deploy.programs import free_ports
from tests.engine.probes import descendants
from tests.harness import eventually, problem
from tests.store.replica import pipeline
from tests.store.traffic import COUNTER, ROUNDS, Stepper, Traffic

STATE = "/v1/pipelines/counter/state"


def count(server, session="default", **options):
    return server.replay("counter", session=session, **options)["outputs"]["now"][0]


def dirty_sessions(server):
    with closing(sqlite3.connect(server.folder / "data/graphreel.db")) as database:
        return database.execute("SELECT count(opened_by) FROM sessions").fetchone()[0]


def test_killing_every_process_at_any_moment_loses_no_step_and_repeats_none(serve):
    server = serve("--port", *free_ports(1))
    server.submit(COUNTER | {"state": {"count": "int64[40000]"}})
    steppers = [Stepper(server.url, str(number)) for number in range(16)]
    moments = random.Random(5)
    with Traffic(*steppers) as traffic:
        for _ in range(3 * ROUNDS):
            traffic.flow()
            time.sleep(moments.uniform(0, 0.1))
            for pid in [server.process.pid, *descendants(server.process.pid)]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            server.stop(signal.SIGKILL)
            server.start()
        traffic.flow()
        assert traffic.take_errors().keys() <= {"Unanswered", "Conflict"}


def test_a_closed_terminal_drains(serve):
    server = serve()
    server.submit(COUNTER)
    assert count(server) == 1
    assert server.stop(signal.SIGHUP) == 0
    assert (dirty_sessions(server), os.listdir(server.folder / "data/state")) == (0, [])
    assert count(server.start()) == 2


def test_a_lost_machine_loses_only_what_had_just_changed_and_that_can_be_restored(serve):
    server = serve()
    server.submit(COUNTER)
    assert [count(server, session) for session in ("idle", "busy", "busy")] == [1, 1, 2]
    eventually(lambda: dirty_sessions(server) == 0)
    assert count(server, "busy") == 3
    server.stop(signal.SIGKILL)
    shutil.rmtree(server.folder / "data/state")

    assert count(server.start(), "idle") == 2
    problem(server.http.post(f"{STATE}/restore?session=idle"), "Conflict")
    assert problem(server.post("counter", session="busy"), "StateLost")["saved_version"] == 2
    assert server.get("/v1/pipelines/counter/sessions")["sessions"][0]["lost"]
    version = server.http.post(f"{STATE}/restore?session=busy").json()["state_version"]
    assert version > 3
    assert count(server, "busy", if_version=version) == 3


def test_state_that_the_disk_cannot_hold_is_refused_at_once(server):
    free = shutil.disk_usage(server.folder).free
    document = COUNTER | {"name": "vast", "state": {"count": f"int64[{free // 16}]"}}
    failure = problem(server.http.post("/v1/pipelines", json=document), "Io")
    assert (failure["status"], "of disk" in failure["detail"]) == (507, True)


@pytest.mark.parametrize("outage", ["short", "longer than the drain"])
def test_a_shutdown_during_an_outage_of_the_database_loses_nothing(serve, postgres, outage):
    drain = {} if outage == "short" else {"GRAPHREEL_DRAIN_TIMEOUT": "0.2"}
    server = serve("--lease", 1, env={"GRAPHREEL_DATABASE": postgres.new_database(), **drain})
    server.submit(COUNTER)
    assert count(server) == 1
    with postgres.down():
        server.process.terminate()
        if outage == "short":
            time.sleep(1.5)
        else:
            assert server.process.wait(60) == 1
    assert server.process.wait(60) == (outage != "short")
    server.stop()
    if outage == "short":
        shutil.rmtree(server.folder / "data/state")
    else:  # It would also cut short the wait for the old process's lease.
        del server.env["GRAPHREEL_DRAIN_TIMEOUT"]
    assert count(server.start()) == 2


class Layout:
    size, most_changes = 1024, 4


@pytest.mark.host
@pytest.mark.anyio
@pytest.mark.parametrize(
    ("cut_short", "rebooted", "synced"),
    [(False, False, False), (True, False, False), (False, True, False), (False, True, True)],
)
async def test_a_file_is_trusted_while_the_machine_runs_or_once_synced(
    start, monkeypatch, cut_short, rebooted, synced
):
    replica = await start()
    await replica.store.put(pipeline("p"))
    claim, files = await replica.ownership.claim("p"), replica.store.state_files
    files.check_room(Layout.size)
    file = files.create(SessionKey("p", "s"), claim.epoch, "{}", Layout, sequence=False)
    file.set_version(0)
    await claim.mark_dirty("s", "{}", await claim.peek("s", "{}"))
    file.commit(1, np.uint32([2, 0]), np.full((2, 256), 7, np.uint8))
    assert not await files.recover(), "its owner lives"
    if cut_short:
        file._data[0] = 0
        file.set_version(0)
    if synced:
        file.leave()
    del file
    await replica.close()
    if rebooted:
        monkeypatch.setattr(state_files, "_boot", lambda: "another")

    state = await (await (await start()).ownership.claim("p")).peek("s", "{}")
    if rebooted and not synced:
        assert (bool(state.lost), state.saved_version) == (True, 0)
    else:
        assert state[:3] == (1, (b"\7" * 256 + bytes(256)) * 2, None)
