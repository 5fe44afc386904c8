import asyncio
import math
import traceback

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from app.store import core, tables
from app.store.sessions import StoredState
from gpu.errors import Failure
from tests.deploy.programs import free_ports, run
from tests.store.replica import fails, on_postgres, on_sqlite, pipeline, replace, until

pytestmark = [pytest.mark.host, pytest.mark.anyio]


async def test_the_migrations_make_the_tables_that_the_code_uses(start):
    replica = await start()
    differences = await replica.store.database.read(
        lambda connection: compare_metadata(MigrationContext.configure(connection), tables.metadata)
    )
    assert differences == []
    assert await replica.sql("SELECT version_num FROM alembic_version") == [(tables.REVISION,)]


async def test_a_database_from_a_newer_version_is_refused(start):
    replica = await start()
    await replica.sql("UPDATE alembic_version SET version_num = '9999'")
    await replica.close()
    with fails("Io") as caught:
        await start()
    assert "9999" in caught.value.detail


async def test_create_replace_and_delete(start):
    store = (await start()).store
    assert await store.put(pipeline("a")) is True
    assert await store.put(pipeline("a")) is False
    with fails("Conflict") as caught:
        await store.put(pipeline("a", 2))
    assert caught.value.digest == "sha256:1"
    assert await store.get("a") == pipeline("a")

    assert await replace(store, pipeline("a", 2)) is False
    assert await replace(store, pipeline("b")) is True
    assert await store.get("a") == pipeline("a", 2)
    assert await store.delete("a") is True
    assert await store.delete("a") is False
    assert await store.get("a") is None


async def test_any_name_and_any_document_come_back_as_they_were(start):
    first = await start()
    name = "x\0'; DROP TABLE pipelines;-- \\u00e9é\ud800%s"
    odd = pipeline(name, z=2**70, a=[math.inf, 0.1], text="\0\r\n\ufeff\ud800é")
    await first.store.put(odd)
    await first.close()
    found = await (await start()).store.get(name)
    assert found == odd
    assert list(found.document) == list(odd.document)


async def test_pages_cover_every_pipeline_once_and_shrink_for_large_ones(start, monkeypatch):
    store = (await start()).store
    monkeypatch.setattr(core, "_PAGE_BYTES", 1000)
    for name in ("b", "a_1", "B", "a-2", "c", "d"):
        await store.put(pipeline(name, source="x" * (2000 if name == "c" else 10)))
    pages, cursor = [], None
    while not pages or cursor:
        found, cursor = await store.page(3, cursor)
        pages.append([stored.name for stored in found])
    assert pages == [["B", "a-2", "a_1"], ["b"], ["c"], ["d"]]


@on_sqlite
async def test_one_server_locks_a_data_directory(start):
    first = await start()
    with fails("Io") as caught:
        await start()
    assert "another server" in caught.value.detail
    await first.close()
    await start()


@on_sqlite
async def test_a_damaged_database_file_is_reported_and_left_alone(start, settings):
    settings.data_dir.mkdir()
    (settings.data_dir / "graphreel.db").write_bytes(b"not a database" * 100)
    with fails("Io"):
        await start()
    assert (settings.data_dir / "graphreel.db").read_bytes() == b"not a database" * 100


@on_sqlite
async def test_nothing_runs_while_a_single_server_is_idle(start):
    replica = await start()
    before = asyncio.all_tasks()
    await replica.store.put(pipeline("a"))
    await (await replica.ownership.claim("a")).mark_dirty("s", "{}", StoredState(0))
    assert asyncio.all_tasks() == before


@on_postgres
async def test_of_replicas_that_race_for_a_name_one_wins(start):
    stores = [replica.store for replica in await asyncio.gather(start(), start(), start())]
    for name in "abcde":
        racers = (store.put(pipeline(name, n)) for n, store in enumerate(stores))
        outcomes = await asyncio.gather(*racers, return_exceptions=True)
        assert [o.code.name for o in outcomes if o is not True] == ["Conflict", "Conflict"]
        assert await stores[0].get(name) == pipeline(name, outcomes.index(True))


@on_postgres
async def test_a_replica_hears_of_the_writes_of_others_only(start):
    mine, theirs = (await start()).store, (await start()).store
    heard = []
    mine.watch(lambda *change: heard.append(change))
    for name in ("replaced", "deleted", "reborn", "own"):
        await theirs.put(pipeline(name))
        await mine.get(name)

    await replace(mine, pipeline("own", 2))
    await replace(theirs, pipeline("replaced", 2))
    await mine.get("replaced")  # reading the new one must not hide the change
    await theirs.delete("deleted")
    await theirs.delete("reborn")
    await theirs.put(pipeline("reborn"))
    await until(lambda: len(heard) >= 3)
    assert sorted(heard) == [("deleted", True), ("reborn", True), ("replaced", False)]

    await replace(theirs, pipeline("replaced", 3))
    await until(lambda: len(heard) >= 4)
    assert heard[3:] == [("replaced", False)]


@on_postgres
async def test_an_outage_is_io_and_leaves_nothing_to_repair(start, postgres):
    mine, theirs = (await start()).store, (await start()).store
    heard = []
    mine.watch(lambda *change: heard.append(change))
    await mine.put(pipeline("a"))
    with postgres.down(), fails("Io"):
        await mine.put(pipeline("b"))
    assert await theirs.delete("a")
    await until(lambda: heard == [("a", True)])
    assert await mine.get("b") is None


@on_postgres
async def test_a_database_that_does_not_answer_is_io(start, monkeypatch):
    replica = await start()
    monkeypatch.setattr("app.store.database.DEADLINE", 0.05)
    with fails("Io") as caught:
        await replica.sql("SELECT pg_sleep(1)")
    monkeypatch.undo()
    assert "no answer" in caught.value.detail


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://reel:hunter2@127.0.0.1:{port}/postgres",
        "postgresql://reel@127.0.0.1:{port}/postgres?password=hunter2",
        "postgresql://reel:my@hunter2@127.0.0.1:{port}/postgres",
        "postgresql://reel:hunter2/postgres",
        "mysql://reel:hunter2@127.0.0.1:{port}/postgres",
        "host=127.0.0.1 password=hunter2",
    ],
)
async def test_no_error_shows_the_password(url, postgres, tmp_path):
    settings = core.Settings(database=url.format(port=postgres.port), data_dir=tmp_path)
    with pytest.raises(Failure) as caught:
        await core.Store.open(settings)
    assert caught.value.code.name == "Io"
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


async def opens(url, folder):
    store = await core.Store.open(core.Settings(database=url, data_dir=folder))
    try:
        await store.put(stored := pipeline("é", note="ü"))
        return await store.get("é") == stored
    finally:
        await store.close()


async def test_a_url_may_name_several_hosts(postgres, tmp_path):
    (closed,) = free_ports(1)
    assert await opens(postgres.new_database().replace("@", f"@127.0.0.1:{closed},"), tmp_path)


async def test_a_database_with_no_encoding_works(postgres, tmp_path):
    run("psql", "-Xc", "CREATE DATABASE bytes ENCODING SQL_ASCII TEMPLATE template0", postgres.url)
    assert await opens(postgres.url.removesuffix("postgres") + "bytes", tmp_path)


async def test_a_user_who_may_not_create_tables_is_told_so(postgres, tmp_path):
    run("psql", "-Xc", f"CREATE USER guest PASSWORD '{postgres.PASSWORD}'", postgres.url)
    with fails("Io") as caught:
        await opens(postgres.url.replace("reel:", "guest:"), tmp_path)
    assert "GRANT" in caught.value.hint
