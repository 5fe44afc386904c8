import asyncio
import hashlib
import os
import random

import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from app.store.checkpoints import Checkpoint
from app.store.sessions import StoredState
from tests.store.replica import chunks, fails, on_postgres, on_sqlite, pipeline, replace

pytestmark = [pytest.mark.host, pytest.mark.anyio]


def files(tmp_path):
    return [path for path in tmp_path.glob("**/blobs/**/*") if path.is_file()]


async def test_a_blob_is_named_by_its_contents(start, tmp_path):
    blobs = (await start()).blobs
    data = random.Random(0).randbytes(2_500_000)
    blob, new = await blobs.put(chunks(data[:7], data[7:1_500_000], b"", data[1_500_000:]))
    assert (blob, new) == ((f"sha256:{hashlib.sha256(data).hexdigest()}", len(data)), True)
    assert await blobs.put(chunks(data)) == (blob, False)
    assert await blobs.stat(blob.digest) == blob
    assert blobs.path(blob.digest).read_bytes() == data
    assert len(files(tmp_path)) == 1

    await blobs.delete(blob.digest)
    assert files(tmp_path) == []
    for missing in (blob.digest, "../lock", "\0"):
        assert blobs.path(missing) is None
        for call in (blobs.stat, blobs.delete):
            with fails("NotFound"):
                await call(missing)


async def test_pages(start):
    blobs = (await start()).blobs
    stored = sorted([(await blobs.put(chunks(b"x" * size)))[0] for size in range(4)])
    first, cursor = await blobs.page(2, None)
    assert first == stored[:2]
    assert await blobs.page(2, cursor) == (stored[2:], None)


async def test_a_blob_in_use_stays(start):
    replica = await start()
    blob, _ = await replica.blobs.put(chunks(b"weights"))
    await replica.store.put(pipeline("a"), [blob.digest])
    await replica.store.put(pipeline("b"), [blob.digest])
    await replica.store.delete("a")
    with fails("Conflict") as caught:
        await replica.blobs.delete(blob.digest)
    assert caught.value.pipeline == "b"

    await replace(replica.store, pipeline("b", 2))
    await replica.blobs.delete(blob.digest)
    with fails("Conflict"):
        await replace(replica.store, pipeline("b", 3), [blob.digest])
    assert await replica.store.get("b") == pipeline("b", 2)


@on_sqlite
async def test_a_refused_or_broken_upload_leaves_nothing(start, tmp_path):
    blobs = (await start(max_blob=3 << 20)).blobs

    async def broken():
        yield bytes(2 << 20)
        raise ConnectionResetError

    with fails("TooLarge") as caught:
        await blobs.put(chunks(bytes(3 << 20), b"x"))
    assert caught.value.members == {"limit": 3 << 20}
    with fails("TooLarge"):
        await blobs.put(broken(), size=4 << 20)
    with pytest.raises(ConnectionResetError):
        await blobs.put(broken())
    assert files(tmp_path) == []
    assert await blobs.page(10, None) == ([], None)


@on_sqlite
async def test_the_reserve_makes_room_on_a_full_disk_to_delete_and_to_save(start, settings):
    replica = await start()
    blob, _ = await replica.blobs.put(chunks(b"what fills the disk"))
    await replica.store.put(pipeline("a"), [blob.digest])
    claim = await replica.ownership.claim("a")
    await claim.mark_dirty("s", "{}", StoredState(0))
    reserve = settings.data_dir / "reserve"

    def full_while_the_reserve_is_there(_connection, _cursor, statement, *_):
        if statement == "BEGIN IMMEDIATE" and reserve.exists():
            raise OperationalError(statement, None, OSError("database or disk is full"))

    engine = replica.store.database._engine
    event.listen(engine, "before_cursor_execute", full_while_the_reserve_is_there)
    with fails("Io"):
        await replica.store.put(pipeline("b"))
    await claim.save("s", Checkpoint("{}", 1, memoryview(b"x")))
    assert (await claim.peek("s", "{}"))[:3] == (1, b"x", None)
    assert await replica.store.delete("a")
    await replica.blobs.delete(blob.digest)
    assert replica.blobs.path(blob.digest) is None
    assert reserve.stat().st_size == 4 << 20


@on_postgres
async def test_a_start_sweeps_dead_uploads_and_spares_live_ones(start, settings):
    uploads = settings.blob_dir / "uploads"
    uploads.mkdir(parents=True)
    (uploads / "live").touch()
    (uploads / "dead").touch()
    os.utime(uploads / "dead", (0, 0))
    await start()
    assert [path.name for path in uploads.iterdir()] == ["live"]


@on_postgres
async def test_a_listed_blob_has_its_file_however_uploads_and_deletes_race(start):
    one, other = (await start()).blobs, (await start()).blobs
    for _ in range(20):
        blob, _ = await one.put(chunks(b"contested"))
        await asyncio.gather(other.put(chunks(b"contested")), one.delete(blob.digest))
        listed, _ = await one.page(1, None)
        assert bool(listed) == bool(one.path(blob.digest))
