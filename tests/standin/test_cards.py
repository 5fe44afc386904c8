"""Machines with several kinds of card."""

import pytest

from tests.harness import AXPY, problem
from tests.standin.build import stand_in
from tests.standin.functions import Card
from tests.standin.test_nvidia import python

pytestmark = pytest.mark.host

MIXED = [{"arch": 61}, {"arch": 80}, {"arch": 90}]
"""CUDA numbers these the other way round."""
SELECT = """
import sys
from gpu.devices import select_devices
print(*(f"{device.ordinal}:sm_{device.arch}" for device in select_devices(sys.argv[1:])))
"""


@pytest.mark.parametrize(
    ("machine", "visible", "spec", "chosen"),
    [
        ({}, None, "auto", "1:sm_80 2:sm_90"),
        ({}, None, "1", "1:sm_80"),
        ({}, "0", "2", "2:sm_90"),
        ({"nvml": False}, None, "2", "2:sm_90"),
    ],
)
def test_indexes_are_nvidia_smis(tmp_path, machine, visible, spec, chosen):
    environment = stand_in(tmp_path, gpus=MIXED, **machine)
    if visible:
        environment["CUDA_VISIBLE_DEVICES"] = visible
    result = python(environment, "-c", SELECT, spec)
    assert result.stdout.strip() == chosen, result.stderr


def test_an_old_card_is_left_out_unless_it_is_named(serve, tmp_path):
    environment = stand_in(tmp_path, gpus=MIXED)
    server = serve("--device", "auto", env=environment)
    assert "GPU 0 (Stand-in GPU) is sm_61" in server.log.read_text()
    for index in 1, 2:
        name = server.submit({**AXPY, "device": index})
        assert server.replay(name, {"x": [1]})["outputs"] == {"y": [3]}
        programmatic = server.get(f"/v1/pipelines/{name}/graph", n=1)["programmatic"]
        assert len(programmatic) == (3 if index == 2 else 0)  # Copies and fills are kernels too.
    assert (
        "DeviceInit: GPU 0 (Stand-in GPU) is sm_61" in python(environment, "-c", SELECT, 0).stderr
    )


def test_mig_instances_are_devices(serve, tmp_path):
    cards = [{"index": 0, "instance": number} for number in range(3)]
    ids = [f"MIG-{Card(**card).uuid}" for card in cards]
    environment = stand_in(tmp_path, gpus=cards)
    server = serve("--device", ids[2], "--device", ids[1], env=environment)
    assert [device["uuid"] for device in server.get("/v1/devices")["devices"]] == [ids[2], ids[1]]
    for uuid in ids[1:]:
        name = server.submit({**AXPY, "device": uuid})
        assert server.replay(name, {"x": [1]})["outputs"] == {"y": [3]}
    problem(server.http.post("/v1/pipelines", json={**AXPY, "device": ids[0]}), "DeviceNotFound")
    assert "DeviceNotFound" in python(environment, "-c", SELECT, ids[0][:-1] + "f").stderr


@pytest.mark.parametrize("status", [720, 912])
def test_a_launch_that_the_driver_finds_too_large_is_the_clients_mistake(serve, tmp_path, status):
    server = serve("--device", "cuda", env=stand_in(tmp_path, fails={"cuLaunchKernelEx": status}))
    failure = problem(server.post(server.submit(AXPY), {"x": [1]}), "InvalidLaunchConfig")
    assert (failure["cuda"]["code"], failure["retryable"]) == (status, False)
    assert failure["step"]


@pytest.mark.parametrize("arch", [75, 120, 990])
def test_any_card_from_turing_on_replays(serve, tmp_path, arch):
    """The last is newer than the compiler, and so gets PTX."""
    server = serve("--device", "cuda", env=stand_in(tmp_path, gpus=[{"arch": arch}]))
    for mode in "graph", "check":
        assert server.replay(server.submit(AXPY), {"x": [1]}, mode=mode)["outputs"] == {"y": [3]}
