import pytest

from tests.http.kit import WAYS, stocked


@pytest.fixture(scope="session")
def stock(server):
    """The shared server, with the pipelines of `kit`."""
    return stocked(server)


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]
