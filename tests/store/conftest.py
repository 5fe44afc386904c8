from contextlib import AsyncExitStack

import pytest

from app.settings import Settings
from tests.deploy.programs import Postgres
from tests.store.replica import Replica


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as instance:
        yield instance


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    if request.param == "sqlite":
        return Settings(data_dir=tmp_path / "data")
    url = request.getfixturevalue("postgres").new_database()
    return Settings(database=url, data_dir=tmp_path / "data", blob_dir=tmp_path / "blobs")


@pytest.fixture
async def start(settings):
    """Starts the storage side of a server on the test's database, with some settings changed."""
    async with AsyncExitStack() as stack:

        async def start(**changes):
            replica = await Replica.open(settings.model_copy(update=changes))
            stack.push_async_callback(replica.close)
            return replica

        yield start
