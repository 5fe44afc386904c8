import pytest

from gpu.devices import open_device, select_devices
from tests.driver.rig import SOURCE, Rig


@pytest.fixture(scope="session")
def binary(compiler, driver):
    return compiler.compile(SOURCE, driver.info.arch)


@pytest.fixture(scope="session")
def module(driver, binary):
    return driver.load_module(binary.cubin, binary.ptx)


@pytest.fixture
def rig(driver, module):
    with Rig(driver, module) as rig:
        yield rig


@pytest.fixture(scope="session")
def own_rig(binary, cache_dir):
    """Makes rigs on new software devices, which a test may poison.

    They are kept, since a kernel on a poisoned device may still be reading their pinned pages.
    """
    rigs = []

    def make(**options):
        device = open_device(select_devices(["software"])[0], cache_dir=cache_dir, **options)
        rigs.append(Rig(device, device.load_module(binary.cubin, binary.ptx)))
        return rigs[-1]

    return make
