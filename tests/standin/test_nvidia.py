"""The NVIDIA code, over the stand-in: the driver's own tests, then a whole server."""

import os
import subprocess
import sys

import numpy as np
import pytest

from graphreel import Client
from tests.harness import AXPY, ROOT, Server, problem
from tests.standin.build import stand_in
from tests.standin.functions import NAME

pytestmark = pytest.mark.host


def python(environment, *args):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return stand_in(tmp_path_factory.mktemp("libcuda"), gpus=2)


@pytest.fixture(scope="module")
def server(tmp_path_factory, environment):
    flags = "--device", "e4:00", "--allow-faults", "--shake", "--max-graphs", 2
    with Server(tmp_path_factory.mktemp("server"), *flags, env=environment) as running:
        yield running
    assert "Traceback" not in running.log.read_text()


def test_the_drivers_tests_pass(environment):
    choice = "tests/driver", "-m", "not software and not host", "-p", "no:cacheprovider"
    result = python(environment | {"GRAPHREEL_TEST_DEVICE": "cuda"}, "-m", "pytest", "-q", *choice)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_device_is_described(server):
    device = server.device()
    assert (device["kind"], device["name"], device["pci"]) == ("cuda", NAME, "0000:e4:00.0")
    assert device["uuid"] == "GPU-a1000001-0203-0405-0607-08090a0b0c0d"
    assert server.submit({**AXPY, "device": device["uuid"]})
    for spec, code in ("e3:00", "DeviceNotFound"), ("7", "DeviceNotFound"), ("e3", "InvalidId"):
        problem(server.http.post("/v1/pipelines", json={**AXPY, "device": spec}), code)


def test_independent_steps_become_branches(server):
    steps = [
        {"kernel": "axpy", "threads": "n", "args": [a, "x", out, "n"], "name": out}
        for a, out in ((2, "y"), (3, "z"))
    ]
    outputs = {"y": "float32[n]", "z": "float32[n]"}
    name = server.submit({**AXPY, "outputs": outputs, "steps": steps})
    reply = server.replay(name, {"x": [1, 2]})
    assert (reply["device"], reply["outputs"]) == ("cuda", {"y": [3, 5], "z": [4, 7]})
    graph = server.get(f"/v1/pipelines/{name}/graph", n=2)
    kernels = {node["id"] for node in graph["nodes"] if node["kind"] == "kernel"}
    assert len(kernels) == 2
    assert graph["edges"] and not any(kernels.issuperset(edge) for edge in graph["edges"])


def test_scalars_and_slices_are_patched(server):
    name = server.submit(
        {
            **AXPY,
            "inputs": {"x": "float32[3, 2]", "a": "float32", "i": "int32"},
            "outputs": {"y": "float32[2]", "rows": "float32[3, 2]"},
            "steps": [
                {"kernel": "axpy", "threads": 2, "args": ["a", "x[i]", "y", 2]},
                {"copy": "y", "to": "rows[i]"},
                {"fill": "rows[(i + 1) % 3]", "value": 0.5},
            ],
        }
    )
    x = np.arange(6).reshape(3, 2)
    for a, i in (2, 0), (5, 1), (-1, 2):
        expected = np.zeros((3, 2))
        expected[i], expected[(i + 1) % 3] = a * x[i] + 1, 0.5
        assert server.replay(name, {"x": x, "a": a, "i": i})["outputs"]["rows"] == expected.tolist()
    assert server.get(f"/v1/pipelines/{name}")["stats"]["captures"] == 1


def test_a_new_shape_updates_an_evicted_exec(server):
    name = server.submit({**AXPY, "name": "shapes"})
    for n in range(1, 8):
        for a in (2, n):
            reply = server.replay(name, {"x": np.arange(100 * n), "a": a})
            assert reply["outputs"]["y"] == (a * np.arange(100 * n) + 1).tolist()
    assert server.get(f"/v1/pipelines/{name}")["stats"]["updates"] > 0


def test_shapes_on_both_sides_of_the_limit_for_kernel_copies(server):
    """An evicted exec of one side cannot be updated to the other: its nodes are of other types."""
    with Client(server.url) as client:
        axpy = client.submit(AXPY, name="both-sides")
        for n in 65_535, 65_536, 65_537, 70_000, 3, 65_538:
            x = np.arange(n, dtype=np.float32)
            np.testing.assert_array_equal(axpy(x=x, a=n % 7)["y"], n % 7 * x + 1)
            kinds = sorted(node["kind"] for node in axpy.graph(n=n)["nodes"])
            assert kinds == ["kernel", "memcpy", "memcpy", "memset"]


def test_an_if_inside_a_while_with_a_scalar_inside_both(server):
    collatz = [
        {"compute": "odd = x % 2 == 1"},
        {
            "if": "odd",
            "steps": [{"compute": "x = 3 * x + 1"}, {"compute": "score = score + bonus"}],
            "else": [{"compute": "x = x // 2"}],
        },
        {"compute": "going = x != 1"},
    ]
    name = server.submit(
        {
            "inputs": {"start": "int32[1]", "bonus": "int32"},
            "outputs": {"score": "int32"},
            "buffers": {"x": "int32"},
            "steps": [
                {"copy": "start", "to": "x"},
                {"compute": "going = x != 1"},
                {"while": "going", "max": 200, "steps": collatz},
            ],
        }
    )
    for start, odd_steps, bonus in (27, 41, 1), (27, 41, 10), (1, 0, 3), (6, 2, 3):
        for mode in ("graph", "eager"):
            reply = server.replay(name, {"start": [start], "bonus": bonus}, mode=mode)
            assert reply["outputs"] == {"score": [odd_steps * bonus]}
    problem(server.post(name, {"start": [0], "bonus": 1}), "LoopLimit")


def test_state_symbols_and_printf(server):
    name = server.submit(
        {
            "source": """
                __constant__ int stride;
                __device__ int offset = 100;
                __global__ void advance(int* total, int* y) {
                    *y = (*total += stride) + offset++;
                    printf("total %d\\n", *total);
                }""",
            "inputs": {"by": "int32[1]"},
            "symbols": {"stride": "by"},
            "state": {"total": "int32"},
            "outputs": {"y": "int32"},
            "steps": [{"kernel": "advance", "grid": 1, "block": 1, "args": ["total", "y"]}],
        }
    )
    assert [server.replay(name, {"by": [by]})["outputs"]["y"] for by in (1, 5)] == [[101], [106]]
    reply = server.replay(name, {"by": [2]}, mode="eager")
    assert (reply["outputs"]["y"], reply["stdout"]) == ([108], "total 8\n")


@pytest.mark.parametrize(
    ("stage", "code"),
    [
        ("create", "GraphCreate"),
        ("capture", "GraphCapture"),
        ("instantiate", "GraphInstantiate"),
        ("launch", "GraphLaunch"),
    ],
)
def test_an_injected_fault_passes(server, stage, code):
    name = server.submit({**AXPY, "name": f"fails-to-{stage}"})
    fault = {"stage": stage, "cuda": "CUDA_ERROR_INVALID_VALUE", "times": 1}
    assert server.http.post("/v1/faults", json=fault).is_success
    assert problem(server.post(name, {"x": [1]}), code)["cuda"]["name"] == fault["cuda"]
    assert server.replay(name, {"x": [1]})["outputs"] == {"y": [3]}


def test_a_call_outside_every_stage_fails_as_cuda_driver(tmp_path):
    environment = stand_in(tmp_path, fails={"cuGraphGetEdges": 1})
    with Server(tmp_path, "--device", "cuda", env=environment) as server:
        name = server.submit(AXPY)
        failure = problem(server.http.get(f"/v1/pipelines/{name}/graph?n=1"), "CudaDriver")
        assert failure["cuda"]["call"] == "cuGraphGetEdges"
        assert server.replay(name, {"x": [1]})["outputs"] == {"y": [3]}


def test_a_kernel_fault_costs_a_worker_and_no_more(server):
    wild = {"kernel": "axpy", "threads": "n", "args": ["a", None, "y", "n"], "name": "wild"}
    name = server.submit({**AXPY, "steps": [*AXPY["steps"], wild]})
    failure = problem(server.post(name, {"x": [1]}), "GraphLaunch")
    assert (failure["step"], failure["cuda"]["name"]) == ("wild", "CUDA_ERROR_ILLEGAL_ADDRESS")
    assert server.replay(server.submit(AXPY), {"x": [1]})["outputs"] == {"y": [3]}
    assert server.device()["worker"]["restarts"] > 0


def test_gpus_are_selected_once_each(environment):
    script = (
        "from gpu.devices import select_devices as select\n"
        "for specs in ['auto'], ['1', 'cuda'], ['E3:00', 'software']:\n"
        "    print(*(f'{device.kind}{device.ordinal}' for device in select(specs)))"
    )
    result = python(environment, "-c", script)
    assert result.stdout == "cuda0 cuda1\ncuda1 cuda0\ncuda0 software0\n", result.stderr


@pytest.mark.parametrize(
    ("machine", "said"),
    [
        ({"gpus": 0}, ("CudaNotAvailable", "CUDA_ERROR_NO_DEVICE")),
        ({"version": 12040}, ("CudaNotAvailable", "12.4")),
        ({"fails": {"cuInit": 803}}, ("CudaNotAvailable", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH")),
        ({"fails": {"cuDevicePrimaryCtxRetain": 46}}, ("DeviceInit", "DEVICE_UNAVAILABLE")),
        ({"gpus": [{"virtual_memory": False}]}, ("DeviceInit", "unified memory")),
        (None, ("CudaNotAvailable", "does not load")),
    ],
    ids=str,
)
def test_a_broken_driver_ends_the_server_instead_of_falling_back(tmp_path, machine, said):
    environment = stand_in(tmp_path, **(machine or {}))
    if machine is None:
        (tmp_path / "libcuda.so.1").write_bytes(b"cut short")
    flags = "--device", "auto", "--port", 0, "--data-dir", tmp_path / "data"
    result = python(environment, "-m", "app", "serve", *flags)
    assert result.returncode == 1
    assert all(words in result.stderr for words in said), result.stderr
