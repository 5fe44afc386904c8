import pytest

from tests.harness import PlainUvicorn, Server
from tests.http.kit import WAYS, stocked


@pytest.fixture(scope="session", params=[Server, PlainUvicorn], ids=["serve", "uvicorn"])
def server_kind(request):
    """Every test here runs against both ways in, unless it is marked `fastpath`."""
    return request.param


@pytest.fixture(scope="session")
def server(server_kind, tmp_path_factory):
    with server_kind(tmp_path_factory.mktemp("server"), "--allow-faults", "--shake") as running:
        yield running


@pytest.fixture(scope="session")
def stock(server):
    """The shared server, with the pipelines of `kit`."""
    return stocked(server)


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


def pytest_collection_modifyitems(items):
    def is_wanted(item):
        kind = getattr(item, "callspec", None) and item.callspec.params.get("server_kind")
        return not (kind is PlainUvicorn and item.get_closest_marker("fastpath"))

    items[:] = filter(is_wanted, items)
