import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from tests.harness import DEVICE, Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """One compile cache for the whole run, empty at first unless the caller names one."""
    if "GRAPHREEL_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="graphreel-cache-")
        config.add_cleanup(folder.cleanup)
        os.environ["GRAPHREEL_CACHE_DIR"] = folder.name


@pytest.fixture(scope="session")
def cache_dir():
    return Path(os.environ["GRAPHREEL_CACHE_DIR"])


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared by all tests: give pipelines names of your own, or none."""
    with Server(tmp_path_factory.mktemp("server"), "--allow-faults", "--shake") as running:
        yield running


@pytest.fixture
def serve(tmp_path_factory):
    """Starts fresh servers with the given flags, and stops them after the test."""
    with ExitStack() as stack:
        yield lambda *flags, env=None: stack.enter_context(
            Server(tmp_path_factory.mktemp("server"), *flags, env=env)
        )


@pytest.fixture(scope="session")
def compiler(cache_dir):
    from gpu.compiler.service import Compiler

    compiler = Compiler(cache_dir, timeout=60, memory=4 << 30, cache_limit=1 << 30)
    yield compiler
    compiler.close()


@pytest.fixture(scope="session")
def driver(cache_dir):
    """The device under test, in this process. A fault would poison it for every later test."""
    from gpu.devices import open_device, select_devices

    return open_device(select_devices([DEVICE])[0], cache_dir=cache_dir)
