"""One pipeline's memory and another's, on a device that lets overruns through as a GPU does."""

import numpy as np
import pytest

from gpu.driver.interface import PAGE
from tests.harness import AXPY, Server, eventually, problem
from tests.standin.build import stand_in

pytestmark = pytest.mark.host

STRAY = {
    "source": """
        __global__ void stray(float* y, const float* own, int to_constant, long from, int count) {
            float* target = to_constant ? const_cast<float*>(own) : y;
            for (int i = threadIdx.x; i < count; i += blockDim.x) target[from + i] = -1;
        }""",
    "inputs": {"to_constant": "int32", "start": "int64", "count": "int32"},
    "constants": {"own": {"type": "float32[4]", "fill": 3}},
    "outputs": {"y": "float32[100]"},
    "steps": [
        {
            "kernel": "stray",
            "grid": 1,
            "block": 256,
            "args": ["y", "own", "to_constant", "start", "count"],
        }
    ],
}
VICTIM = {
    "constants": {"seven": {"type": "float32[100]", "fill": 7}},
    "state": {"count": "float32[1]"},
    "outputs": {"y": "float32[100]", "seen": "float32[1]"},
    "steps": [
        {"copy": "seven", "to": "y"},
        {"compute": "count = count + 1"},
        {"copy": "count", "to": "seen"},
    ],
}


@pytest.fixture(scope="module")
def h100(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvidia")
    with Server(folder, "--device", "cuda", env=stand_in(folder)) as running:
        yield running
    assert "Traceback" not in running.log.read_text()


def used(server):
    return server.device()["memory"]["used"]


def delete(server, name):
    server.http.delete(f"/v1/pipelines/{name}").raise_for_status()


def test_an_overrun_stays_in_its_pipeline_or_faults(serve):
    server = serve("--device", "software:unchecked")
    before, stray, after = (
        server.submit({**document, "name": name})
        for name, document in (("before", VICTIM), ("stray", STRAY), ("after", VICTIM))
    )
    for seen, count in enumerate([100, 256, PAGE // 4], 1):
        reply = server.replay(stray, {"to_constant": 0, "start": 0, "count": count})
        assert reply["outputs"]["y"] == [-1] * 100
        for victim in before, after:
            assert server.replay(victim)["outputs"] == {"y": [7] * 100, "seen": [seen]}

    # With no guards, the neighbours' pages would be at one of these distances.
    for pages in 1, -2, 2047, 2048, -2048:
        name = server.submit({**STRAY, "name": f"stray{pages}"})
        server.replay(server.submit({**VICTIM, "name": f"next{pages}"}))
        inputs = {"to_constant": 0, "start": pages * PAGE // 4, "count": 1}
        assert "unmapped memory" in problem(server.post(name, inputs), "GraphLaunch")["detail"]


def test_a_constant_cannot_be_written(h100):
    name = h100.submit(STRAY)
    failure = problem(h100.post(name, {"to_constant": 1, "start": 0, "count": 1}), "GraphLaunch")
    assert failure["cuda"]["name"] == "CUDA_ERROR_ILLEGAL_ADDRESS"


def test_small_tensors_share_pages(serve, tmp_path):
    server = serve("--device", "cuda", env=stand_in(tmp_path, gpus=[{"memory": 4 * PAGE}]))
    many = {f"c{i}": {"type": "float32[3]", "fill": i} for i in range(50)}
    name = server.submit(
        {**AXPY, "constants": many, "buffers": {f"b{i}": "int8[n]" for i in range(50)}}
    )
    for n in range(1, 20):
        assert server.replay(name, {"x": [1] * n})["outputs"] == {"y": [3] * n}
    assert (server.device()["graphs"], server.device()["evictions"]) == (19, 0)


def test_a_blob_is_on_the_device_once_and_leaves_with_its_last_user(h100):
    small, large = np.arange(1000, dtype=np.float32), np.arange(5 << 20, dtype=np.float32)
    idle = used(h100)

    def reader(**arrays):
        constants = {
            name: {
                "type": f"float32[{len(array)}]",
                "blob": h100.upload(array.tobytes()),
            }
            for name, array in arrays.items()
        }
        steps = [
            {"copy": f"{name}[999:1000]", "to": f"y[{i}:{i + 1}]"} for i, name in enumerate(arrays)
        ]
        return h100.submit({"constants": constants, "outputs": {"y": "float32[2]"}, "steps": steps})

    both, one = reader(a=small, b=large), reader(c=small, d=small)
    for name in both, one:
        assert h100.replay(name)["outputs"] == {"y": [999, 999]}
    assert used(h100) == idle + small.nbytes + large.nbytes + 2 * 8
    delete(h100, both)
    eventually(lambda: used(h100) == idle + small.nbytes + 8)
    assert h100.replay(one)["outputs"] == {"y": [999, 999]}
    delete(h100, one)
    eventually(lambda: used(h100) == idle)


def with_local_array(kibibytes):
    return {
        "source": f"""__global__ void k(int* y) {{
            volatile int local[{kibibytes} * 256];
            local[*y] = 5;
            *y = local[*y];
        }}""",
        "outputs": {"y": "int32[1]"},
        "steps": [{"kernel": "k", "grid": 1, "block": 1, "args": ["y"]}],
    }


def test_local_memory_is_counted_refused_and_returned(h100):
    idle, threads = used(h100), 132 * 2048
    name = h100.submit(with_local_array(128))
    assert h100.replay(name)["outputs"] == {"y": [5]}
    assert used(h100) == idle + 127 * 1024 * threads + 4

    failure = problem(h100.http.post("/v1/pipelines", json=with_local_array(400)), "OutOfMemory")
    assert "400.0 KiB of local memory" in failure["detail"] and "local arrays" in failure["hint"]
    delete(h100, name)
    eventually(lambda: used(h100) <= idle)
    # 60 of the card's 80 GiB, which it has only if the stacks have really shrunk.
    hog = {"buffers": {"all": f"uint8[{60 << 30}]"}, "outputs": {"y": "uint8[1]"}}
    hog = h100.submit({**hog, "steps": [{"copy": "all[0:1]", "to": "y"}]})
    assert used(h100) > 60 << 30
    delete(h100, hog)


DEEP = {
    "source": """
        __device__ __noinline__ int descend(int n) {
            volatile int kept[8];
            kept[n % 8] = n;
            return n ? descend(n - 1) + kept[n % 8] : 0;
        }
        __global__ void k(int n, int* y) { *y = descend(n); }""",
    "inputs": {"n": "int32"},
    "outputs": {"y": "int32[1]"},
    "steps": [{"kernel": "k", "grid": 1, "block": 1, "args": ["n", "y"]}],
}


def test_recursion_has_the_stack_that_its_pipeline_asks_for(serve):
    server = serve()
    name = server.submit(DEEP)
    assert server.replay(name, {"n": 100})["outputs"] == {"y": [5050]}
    assert "`stack`" in problem(server.post(name, {"n": 400}), "GraphLaunch")["detail"]
    roomy = server.submit({**DEEP, "stack": 32 << 10})
    assert server.replay(roomy, {"n": 400})["outputs"] == {"y": [80200]}
