import asyncio
import json
import math
from datetime import datetime, timedelta, timezone

import pytest

from app.store import failures as table
from app.store.failure_log import RECORD_LIMIT, Filter
from gpu.errors import Code, Failure
from tests.store.replica import fails, on_postgres, on_sqlite, until

pytestmark = [pytest.mark.host, pytest.mark.anyio]

REFUSE_WRITES = (
    "CREATE TRIGGER refuse BEFORE INSERT ON failures BEGIN SELECT RAISE(ABORT, 'full'); END"
)


def record(log, /, code=Code.GraphLaunch, detail="it broke", **fields):
    failure = Failure(code, detail, **fields)
    log.record(failure)
    return failure.failure_id


async def stored(log):
    await until(lambda: not log.unstored)


async def listed(log, only=None, limit=100):
    ids, cursor = [], None
    while True:
        page = await log.page(only or Filter(), limit, cursor)
        ids += [failure["failure_id"] for failure in page["failures"]]
        if not (cursor := page["next"]):
            return ids


async def take(stream, n):
    async with asyncio.timeout(30):
        return [(await anext(stream)).id for _ in range(n)]


async def test_filters_pages_and_summary_agree_before_and_after_a_restart(start):
    replica = await start()
    log = replica.failures
    a = record(log, pipeline="a")
    b = record(log, Code.OutOfMemory, pipeline="a", stage="allocate")
    await stored(log)
    c = record(log, pipeline="b\0")
    d = record(log, Code.Io)

    async def check(log):
        assert await listed(log) == await listed(log, limit=1) == [d, c, b, a]
        assert await listed(log, Filter(code="GraphLaunch")) == [c, a]
        assert await listed(log, Filter(pipeline="b\0")) == [c]
        assert await listed(log, Filter(pipeline="a", stage="allocate")) == [b]
        moment = datetime.fromisoformat((await log.get(b))["time"])
        elsewhere = moment.astimezone(timezone(timedelta(hours=-7)))
        for since in (moment, elsewhere, moment.replace(tzinfo=None)):
            assert await listed(log, Filter(since=since)) == [d, c, b]
        assert await listed(log, Filter(since=datetime.max)) == []
        assert len(await listed(log, Filter(since=datetime.min))) == 4
        assert await log.summary() == {
            "total": 4,
            "by_code": {"GraphLaunch": 2, "OutOfMemory": 1, "Io": 1},
            "by_pipeline": {"a": 2, "b\0": 1},
        }
        assert (await log.summary(Filter(pipeline="a")))["total"] == 2

    await check(log)
    await replica.close()
    await check((await start()).failures)


@on_sqlite
async def test_each_failure_is_counted_and_logged_once_and_refusals_are_only_counted(start, caplog):
    log = (await start()).failures
    failure = Failure(Code.Timeout, "line one\nline two", limit=30)
    log.record(failure)
    log.record(failure)
    assert record(log, Code.NotFound) is None
    assert log.counts == {"Timeout": 1, "NotFound": 1}
    (line,) = caplog.messages
    assert "\n" not in line
    kept = await log.get(failure.failure_id)
    assert json.loads(line) == kept == {**failure.problem(), "time": kept["time"]}
    with fails("NotFound"):
        await log.get("nonsense")


@on_sqlite
async def test_only_the_log_line_has_a_bugs_traceback(start, caplog):
    log = (await start()).failures
    failure = Failure(Code.Internal, "a bug")
    failure.__cause__ = KeyError("the cause")
    log.record(failure)
    assert "the cause" in json.loads(caplog.messages[0])["traceback"]
    assert "traceback" not in await log.get(failure.failure_id)


async def test_a_huge_failure_is_cut_to_size(start):
    log = (await start()).failures
    diagnostics = [{"line": n, "message": "é" * 5000} for n in range(2000)]
    huge = {"diagnostics": diagnostics, "log": "\0" * 10**6, "got": math.nan}
    failure_id = record(log, Code.NvrtcCompilation, "x" * 10**6, pipeline="p" * 10**5, **huge)
    await stored(log)
    kept = await log.get(failure_id)
    assert len(json.dumps(kept, allow_nan=False)) <= RECORD_LIMIT
    assert kept["failure_id"] == failure_id
    assert kept["diagnostics"][0]["message"].startswith("éé")


async def test_only_the_newest_are_kept(start):
    log = (await start(max_failures=10)).failures
    ids = []
    for _ in range(5):
        ids += [record(log) for _ in range(7)]
        await stored(log)
    assert await listed(log) == ids[:-11:-1]


async def test_a_flush_that_is_repeated_stores_nothing_twice(start):
    replica = await start()
    records = [table.Record(f"{n}", "Io", None, None, "{}") for n in range(3)]
    for batch in (records[:2], records):
        await replica.store.database.write(lambda db, batch=batch: table.append(db, batch, 100))
    rows = await replica.sql("SELECT position, id FROM failures ORDER BY position")
    assert rows == [(1, "0"), (2, "1"), (3, "2")]


async def test_a_stream_starts_now_or_resumes_after_an_id(start):
    log = (await start()).failures
    old = record(log)
    live, filtered = log.stream(), log.stream(only=Filter(code="Io"))
    ids = [record(log) for _ in range(300)] + [record(log, Code.Io)]
    assert await take(live, 301) == ids
    assert await take(filtered, 1) == ids[-1:]
    assert await take(log.stream(ids[289]), 11) == ids[290:]
    assert await take(log.stream("0"), 2) == [old, ids[0]]
    assert await anext(log.stream(idle=0.01)) is None

    waiting = asyncio.ensure_future(anext(live, "ended"))
    await asyncio.sleep(0.05)
    log.end_streams()
    assert await waiting == "ended"


@on_sqlite
async def test_failures_that_cannot_be_stored_are_listed_streamed_and_stored_later(start):
    replica = await start(max_failures=5)
    log = replica.failures
    stream = log.stream()
    await replica.sql(REFUSE_WRITES)
    ids = [record(log) for _ in range(7)]
    assert await take(stream, 5) == ids[2:]
    assert await listed(log) == ids[:1:-1]
    assert (log.unstored, log.dropped, (await log.summary())["total"]) == (5, 2, 5)
    resumed = log.stream(ids[5])
    assert await take(resumed, 1) == ids[6:]

    await replica.sql("DROP TRIGGER refuse")
    await stored(log)
    later = record(log)
    assert await take(stream, 1) == await take(resumed, 1) == [later]


@on_postgres
async def test_lists_and_streams_cover_every_replica_through_an_outage(start, postgres):
    one, other = (await start()).failures, (await start()).failures
    stream = one.stream()
    first = record(other)
    assert (await one.get(first))["failure_id"] == first
    assert await take(stream, 1) == [first]

    with postgres.down():
        theirs, mine = record(other), record(one)
        assert await take(stream, 1) == [mine]
        page = await one.page()
        assert (len(page["failures"]), page["partial"]) == (1, True)
    assert await take(stream, 1) == [theirs]
    await stored(one)
    assert await listed(one) == await listed(other) == [mine, theirs, first]
