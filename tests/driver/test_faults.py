"""Injected faults, on any device."""

import pytest

from gpu.driver.faults import STAGES, FaultyDriver
from gpu.driver.interface import Memcpy
from gpu.driver.status import Status
from tests.driver.rig import Rig, refused


@pytest.fixture
def armed():
    return {}


@pytest.fixture
def rig(driver, module, armed):
    with Rig(FaultyDriver(driver, lambda stage: armed.pop(stage, 0)), module) as rig:
        yield rig


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage != "capture"])
def test_a_stage_fails_once_and_in_its_own_call(rig, binary, armed, stage):
    driver, x, y, (host, _) = rig.driver, rig.ints(1), rig.ints(0), rig.pinned()
    graph, _ = rig.chain(rig.affine(x, 1, 1))
    executable = rig.instantiate(graph)
    calls = {
        "create": rig.new_graph,
        "instantiate": lambda: rig.instantiate(graph),
        "launch": lambda: driver.launch(executable, rig.stream),
        "allocate": lambda: rig.empty(4),
        "upload": lambda: driver.enqueue(rig.stream, Memcpy(x + 2, host.ctypes.data, 2)),
        "download": lambda: driver.enqueue(rig.stream, Memcpy(host.ctypes.data, x, 4)),
        "stream": rig.new_stream,
        "sync": lambda: driver.synchronize(rig.stream),
        "load": lambda: driver.unload_module(driver.load_module(binary.cubin, binary.ptx)),
        "device": driver.attach_thread,
        "neither": lambda: driver.enqueue(rig.stream, Memcpy(y, x, 4)),
    }
    armed[stage] = Status.NOT_PERMITTED
    for other, call in calls.items():
        if other != stage:
            call()
    with refused(Status.NOT_PERMITTED):
        calls[stage]()
    calls[stage]()
    driver.synchronize(rig.stream)


def test_a_launch_fault_spares_captures_and_hits_plain_launches(rig, armed):
    driver, x = rig.driver, rig.ints(1)
    armed["launch"] = Status.INVALID_VALUE
    driver.begin_capture(rig.stream, rig.new_graph())
    driver.enqueue(rig.stream, rig.affine(x, 0, 0))
    driver.end_capture(rig.stream)
    with refused(Status.INVALID_VALUE):
        rig.run(rig.affine(x, 0, 0))
    assert rig.read(x) == [1]


def test_a_capture_fault_really_spoils_the_capture(rig, armed):
    driver, x = rig.driver, rig.ints(1)
    armed["capture"] = Status.NOT_PERMITTED
    driver.begin_capture(rig.stream, driver.create_graph())
    with refused(Status.NOT_PERMITTED):
        driver.enqueue(rig.stream, rig.affine(x, 0, 0))
    armed["capture"] = Status.NOT_PERMITTED
    with refused(Status.STREAM_CAPTURE_INVALIDATED):
        driver.end_capture(rig.stream)

    driver.begin_capture(rig.stream, driver.create_graph())
    with refused(Status.NOT_PERMITTED):  # An empty capture has no earlier call to fail.
        driver.end_capture(rig.stream)
    assert rig.read(x) == [1]
