import pytest

from tests.harness import Server


@pytest.fixture(scope="session")
def old_card(tmp_path_factory):
    """A server whose device is a T4's: no tensor cores of today's kind, and no overlap."""
    folder = tmp_path_factory.mktemp("old_card")
    with Server(folder, "--shake", "--device", "software:sm_75") as running:
        yield running
