import asyncio
import random
import weakref
from typing import NamedTuple

import pytest

from app.store import checkpoints, sessions
from app.store.checkpoints import Checkpoint
from app.store.database import Database
from app.store.ownership import Elsewhere
from app.wire.replay import MAX_SESSION_NAME
from gpu.errors import Code, Failure
from tests.store.replica import fails, on_postgres, pipeline, replace, until

pytestmark = [pytest.mark.host, pytest.mark.anyio]

LEASE = 0.5
V1, V2 = '{"a": ["uint8", [4], 0, 4]}', '{"b": ["uint8", [4], 0, 4]}'


class Opened(NamedTuple):
    version: int
    data: bytes | None
    lost: str | None


async def open_session(claim, session, schema, resetting=False):
    state = await claim.peek(session, schema, with_data=not resetting)
    if resetting or not state.lost:
        await claim.mark_dirty(session, schema, state)
    return Opened(state.version, state.data, None if resetting else state.lost)


def save(claim, session, schema, version, data):
    return claim.save(
        session, Checkpoint(schema, version, None if data is None else memoryview(data))
    )


@pytest.fixture
def owner(start):
    """Starts a replica and has it claim the pipeline "p"."""

    async def owner(**changes):
        replica = await start(**changes)
        await replica.store.put(pipeline("p"))
        return replica, await replica.ownership.claim("p")

    return owner


async def elsewhere(replica):
    with pytest.raises(Elsewhere) as caught:
        await replica.ownership.claim("p")
    return caught.value


async def pause(replica):
    await replica.ownership._heart.close()


async def test_saved_state_survives_a_restart_and_unsaved_state_is_lost(owner, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHUNK", 1000)
    data = random.Random(0).randbytes(3001)
    replica, claim = await owner()
    for session in ("saved", "untouched", "unsaved"):
        assert await open_session(claim, session, V1) == (0, None, None)
    await save(claim, "saved", V1, 7, memoryview(data))
    await save(claim, "untouched", V1, 0, None)
    await replica.close()

    replica, claim = await owner()
    assert await open_session(claim, "saved", V1) == (7, data, None)
    assert (await claim.peek("untouched", V1))[:3] == (0, None, None)
    for _ in range(2):
        assert (await open_session(claim, "unsaved", V1)).lost
    await replica.close()

    _, claim = await owner()
    assert (await open_session(claim, "saved", V1))[1:] == (None, sessions.UNSAVED), "rolled back"
    assert await open_session(claim, "untouched", V1) == (0, None, None)


async def test_a_checkpoint_replaces_the_last_and_a_reset_frees_it(owner, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHUNK", 2)
    replica, claim = await owner()
    await open_session(claim, "s", V1)
    for data in (b"abcde", b"vwxyz", b"123", b"ABCD", b""):
        await save(claim, "s", V1, 1, data)
        assert await open_session(claim, "s", V1) == (1, data, None)
    await claim.forget("s", 1)
    assert await replica.sql("SELECT 1 FROM state_chunks") == []


async def test_a_save_that_is_cut_short_leaves_the_state_lost(owner, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHUNK", 2)
    replica, claim = await owner()
    await open_session(claim, "s", V1)
    saving = asyncio.create_task(save(claim, "s", V1, 1, bytes(100_000)))
    while not await replica.sql("SELECT 1 FROM state_chunks"):
        pass
    saving.cancel()
    await replica.close()
    assert (await open_session((await owner())[1], "s", V1)).lost


async def test_a_version_never_repeats(owner):
    replica, claim = await owner()
    await open_session(claim, "s", V1)
    assert await claim.forget("s", 41) == 42
    assert await open_session(claim, "s", V1) == (42, None, None)
    await replica.close()  # it may have stepped any number of times

    replica, claim = await owner()
    after_loss = await open_session(claim, "s", V1, resetting=True)
    assert 10**12 < after_loss.version < 2**53
    assert after_loss.lost is None
    await replica.close()

    _, claim = await owner()
    assert (await open_session(claim, "s", V1)).lost
    after_reset = await claim.forget("s")
    assert after_reset > after_loss.version + 1000
    assert await open_session(claim, "s", V2) == (after_reset, None, None)


async def test_a_commit_whose_answer_is_lost_neither_loses_nor_restarts_state(owner, monkeypatch):
    replica, claim = await owner()
    write = replica.store.database.write

    async def unanswered(call):
        async def commit_and_fail(work, **options):
            monkeypatch.undo()
            await write(work, **options)
            raise Failure(Code.Io, "the connection broke")

        await pause(replica)
        monkeypatch.setattr(replica.store.database, "write", commit_and_fail)
        with fails("Io"):
            await call

    await unanswered(open_session(claim, "s", V1))
    assert await open_session(claim, "s", V1) == (0, None, None)
    await unanswered(claim.forget("s", 5))  # so the owner steps on, and then dies
    await replica.close()
    assert (await open_session((await owner())[1], "s", V1)).lost


async def test_other_declarations_lose_the_state(owner):
    _, claim = await owner()
    for session in ("saved", "open"):
        await open_session(claim, session, V1)
    await save(claim, "saved", V1, 3, b"old")
    for session in ("saved", "open"):
        assert "declarations" in (await open_session(claim, session, V2)).lost
    assert await open_session(claim, "saved", V2, resetting=True) == (4, None, None)
    await save(claim, "saved", V2, 5, b"new!")
    assert await open_session(claim, "saved", V2) == (5, b"new!", None)


async def test_sessions_are_limited_and_ended_ones_take_bounded_room(owner):
    replica, claim = await owner(max_sessions=2)
    await open_session(claim, "a", V1)
    await open_session(claim, "b", V1)
    with fails("Overloaded"):
        await open_session(claim, "c", V1)
    assert await claim.forget("b", 100) == 101
    for n in range(8):
        name = f"{n}" + "\U0001f39e" * (MAX_SESSION_NAME - 1)
        await claim.forget(name, (await open_session(claim, name, V1)).version)
    assert len(await replica.sql("SELECT 1 FROM sessions")) <= 3
    assert (await open_session(claim, "b", V1)).version >= 101


async def test_a_replace_keeps_the_state_and_a_delete_takes_it(owner):
    replica, claim = await owner()
    await open_session(claim, "s", V1)
    await save(claim, "s", V1, 1, b"x")
    await replace(replica.store, pipeline("p", 2), schema=V1)
    await replica.store.delete("another")
    assert await open_session(claim, "s", V1) == (1, b"x", None)

    await replica.store.delete("p")
    await save(claim, "s", V1, 2, b"y")
    assert not claim.held()
    with fails("NotFound"):
        await replica.ownership.claim("p")
    assert await replica.sql("SELECT 1 FROM state_chunks") == []
    await replica.store.put(pipeline("p"))
    assert await open_session((await replica.ownership.claim("p")), "s", V1) == (0, None, None)


@on_postgres
async def test_of_racing_replicas_one_owns_and_hands_over_on_release(start):
    replicas = {f"http://127.0.0.1:{port}": await start(port=port) for port in (1, 2, 3)}
    await replicas["http://127.0.0.1:1"].store.put(pipeline("p"))
    racers = [replica.ownership.claim("p") for replica in replicas.values() for _ in range(3)]
    outcomes = await asyncio.gather(*racers, return_exceptions=True)
    (claim,) = {outcome for outcome in outcomes if not isinstance(outcome, Elsewhere)}
    (url,) = {outcome.url for outcome in outcomes if isinstance(outcome, Elsewhere)}
    assert await replicas.pop(url).ownership.claim("p") is claim

    heir = replicas.popitem()[1]
    gone = (await elsewhere(heir)).gone
    await open_session(claim, "s", V1)
    await save(claim, "s", V1, 9, b"nine")
    await claim.release()
    assert not claim.held()
    await until(gone.is_set)
    assert await open_session((await heir.ownership.claim("p")), "s", V1) == (9, b"nine", None)


@on_postgres
async def test_a_paused_owner_has_stopped_before_it_is_deposed_and_writes_nothing(owner, start):
    paused, old = await owner(port=1, lease=LEASE)
    await open_session(old, "s", V1)
    heir = await start(port=2, lease=LEASE)
    await pause(paused)
    await until((await elsewhere(heir)).gone.is_set)
    assert not old.held()
    new = await heir.ownership.claim("p")

    await save(old, "s", V1, 5, b"late")
    for write in (old.forget("s"), open_session(old, "t", V1)):
        with fails("WorkerLost"):
            await write
    await old.release()
    assert (await open_session(new, "s", V1)).lost
    assert (await elsewhere(paused)).url == "http://127.0.0.1:2"


@on_postgres
async def test_an_owner_that_wakes_in_time_keeps_its_state(owner, start):
    paused, claim = await owner(port=1, lease=LEASE)
    rival = await start(port=2, lease=LEASE)
    await pause(paused)
    await until((await elsewhere(rival)).gone.is_set)
    assert await paused.ownership.claim("p") is claim
    await elsewhere(rival)


@on_postgres
async def test_an_outage_longer_than_the_lease_deposes_nobody(owner, start, postgres):
    first, claim = await owner(port=1, lease=1.5)
    rival = await start(port=2, lease=1.5)
    gone = (await elsewhere(rival)).gone
    with postgres.down():
        await until(lambda: not claim.held())
        with fails("Io"):
            await first.ownership.claim("p")
        await asyncio.sleep(0.5)
    await elsewhere(rival)
    await until(claim.held)
    assert not gone.is_set()


@on_postgres
@pytest.mark.parametrize("latency", [0, LEASE / 10])
async def test_a_replica_waits_out_the_process_that_had_its_address(owner, latency, monkeypatch):
    async def slowly(*arguments, read=Database.read, **keywords):
        await asyncio.sleep(latency)
        return await read(*arguments, **keywords)

    monkeypatch.setattr(Database, "read", slowly)
    dead, old = await owner(lease=LEASE)
    await pause(dead)
    await owner(lease=LEASE)
    assert not old.held()


@on_postgres
async def test_two_live_replicas_with_one_address_are_told_so(owner):
    await owner(lease=1)
    with fails("Conflict") as caught:
        await owner(lease=1)
    assert "--advertise" in caught.value.hint


async def test_a_deleted_pipelines_claim_is_forgotten_and_no_other(owner):
    replica, kept = await owner(lease=1)
    await replica.store.put(pipeline("q"))
    deleted = weakref.ref(await replica.ownership.claim("q"))
    await replica.store.delete("q")
    replica.ownership.doubt("q")
    await until(lambda: deleted() is None)
    assert await replica.ownership.claim("p") is kept


@on_postgres
async def test_a_delete_at_another_replica_voids_the_claim(owner, start):
    first, old = await owner(port=1)
    other = await start(port=2)
    await other.store.delete("p")
    await other.store.put(pipeline("p"))
    await until(lambda: not old.held())
    assert await first.ownership.claim("p") is not old
