"""Ten chained elementwise steps on a million floats: `compute` steps against ten kernel steps."""

from __future__ import annotations

import tempfile
from functools import partial
from typing import Any

import numpy as np

from bench.measure import compare, in_seconds, print_table
from graphreel import Client, Pipeline
from tests.harness import Server

SIZE = 1_000_000
STEPS = 10
LAUNCHES = 50

SOURCE = """
__global__ void advance(const float* x, float* y, float shift, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] * 0.5f + shift;
}"""


def chain(fused: bool, resident: bool) -> dict[str, Any]:
    """Resident tensors stay on the device, so that a replay is the steps and nothing else."""
    vector = f"float32[{SIZE}]"
    names = ["x", *(f"t{k}" for k in range(1, STEPS)), "y"]
    links = [(names[k], names[k + 1], k) for k in range(STEPS)]
    document: dict[str, Any]
    if fused:
        document = {"steps": [{"compute": f"{y} = {x} * 0.5 + {k}"} for x, y, k in links]}
    else:  # Two buffers in turn, as one would write it by hand: there is less to zero and to cache.
        turn = {name: f"t{k % 2}" for k, name in enumerate(names[1:-1])}
        steps = [
            {
                "kernel": "advance",
                "threads": SIZE,
                "args": [turn.get(x, x), turn.get(y, y), k, SIZE],
            }
            for x, y, k in links
        ]
        document = {"source": SOURCE, "buffers": {"t0": vector, "t1": vector}, "steps": steps}
    if resident:
        state = {"x": vector, "y": vector}
        return document | {"state": state, "checkpoint": False}
    return document | {"inputs": {"x": vector}, "outputs": {"y": vector}}


def seconds_a_replay(pipeline: Pipeline, inputs: dict[str, Any]) -> float:
    return float(pipeline.replay(inputs, launches=LAUNCHES).timing["run_us"]) / 1e6 / LAUNCHES


def main() -> None:
    x = expected = np.random.default_rng(0).random(SIZE, np.float32)
    for k in range(STEPS):
        expected = expected * 0.5 + k
    rows = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder) as server,
        Client(server.url) as client,
    ):
        for resident in (True, False):
            inputs = {} if resident else {"x": x}
            contenders = {}
            for name, fused, kernels in (("kernel", False, STEPS), ("compute", True, 1)):
                pipeline = client.submit(chain(fused, resident))
                if resident:
                    pipeline.set_state({"x": x, "y": x})
                outputs = pipeline(**inputs)
                np.testing.assert_array_equal((outputs or pipeline.state())["y"], expected)
                kinds = [node["kind"] for node in pipeline.graph()["nodes"]]
                assert kinds.count("kernel") == kernels, kinds
                contenders[name] = partial(seconds_a_replay, pipeline, inputs)
            apart, together = compare(contenders, rounds=9).values()
            where = "on the device" if resident else "uploaded and downloaded"
            gain = f"{apart.median / together.median:.1f}x"
            rows.append([where, apart.show(in_seconds), together.show(in_seconds), gain])
        device = client.devices()[0]["name"]
    header = ["x and y", "Ten kernel steps", "Ten compute steps (one kernel)", "Gain"]
    print_table(f"A replay of ten steps on {SIZE:,} floats ({device})", header, rows)


if __name__ == "__main__":
    main()
