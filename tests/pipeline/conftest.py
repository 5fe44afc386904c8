import pytest

from gpu.build import build as build_program
from gpu.driver.interface import DeviceInfo

_DEVICE = DeviceInfo("software", 0, "an H100's limits", "GPU-0", None, 1 << 30)


@pytest.fixture(scope="session")
def build(compiler):
    """Builds a program with the real compiler, and no device."""

    def build(document, max_nodes=100_000):
        return build_program(
            document,
            compile=compiler.compile,
            device=_DEVICE,
            blob_path=lambda _: None,
            max_nodes=max_nodes,
            max_depth=8,
        )

    return build
