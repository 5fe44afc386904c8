"""The storage side of a server, in the test's own process."""

import asyncio
from contextlib import contextmanager

import pytest

from app.store.blobs import Blobs
from app.store.core import Change, Store, StoredPipeline
from app.store.failure_log import FailureLog
from app.store.ownership import Ownership
from gpu.errors import Failure

on_postgres = pytest.mark.parametrize("settings", ["postgresql"], indirect=True)
on_sqlite = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)


class Replica:
    def __init__(self, store, settings):
        self.store = store
        self.blobs = Blobs(store, settings)
        self.failures = FailureLog(store, settings)
        self.ownership = Ownership(store, settings)
        self._open = True

    @classmethod
    async def open(cls, settings):
        return cls(await Store.open(settings), settings)

    async def close(self):
        if self._open:
            self._open = False
            await self.ownership.close()
            await self.failures.close()
            await self.store.close()

    async def sql(self, statement):
        def execute(connection):
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

        return await self.store.database.write(execute)


def pipeline(name, version=1, **document):
    return StoredPipeline(name, f"sha256:{version}", {"version": version, **document}, ("n",))


def replace(store, stored, uses=(), **terms):
    return store.put(stored, uses, Change(replace=True, **terms))


async def chunks(*parts):
    for part in parts:
        yield part


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@contextmanager
def fails(code):
    with pytest.raises(Failure) as caught:
        yield caught
    assert caught.value.code.name == code, caught.value
