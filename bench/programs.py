"""Whole programs as one graph: a loop on the device, a long pipeline, and many shapes."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from bench.measure import Samples, compare, in_seconds, print_table, timed
from tests.harness import AXPY, Server

ROUNDS = 1000
SHAPES = 5000
MEMORY_LIMIT = 4 << 20

COLLATZ = """
__global__ void advance(unsigned* x, int* left) {
    *x = *x % 2 ? 3 * *x + 1 : *x / 2;
    --*left;
}"""
ADVANCE = {"kernel": "advance", "grid": 1, "block": 1, "args": ["y", "left"]}


def collatz(x: int, steps: int) -> int:
    for _ in range(steps):
        x = 3 * x + 1 if x % 2 else x // 2
    return x


def advancing(*steps: dict[str, Any]) -> dict[str, Any]:
    return {
        "source": COLLATZ,
        "inputs": {"x": "uint32[1]", "left": "int32[1]"},
        "outputs": {"y": "uint32"},
        "steps": [{"copy": "x", "to": "y"}, *steps],
    }


def print_ratio(title: str, goal: str, samples: dict[str, Samples]) -> None:
    """Each row's time, and that as a multiple of the first row's."""
    unit = next(iter(samples.values())).median
    rows = [(name, s.show(in_seconds), f"{s.median / unit:.1f}x") for name, s in samples.items()]
    print_table(title, ["", "Time", f"Ratio (goal: {goal})"], rows)


def device_loop(server: Server) -> None:
    looping = server.submit(advancing({"while": "left", "steps": [ADVANCE]}))
    single = server.submit(advancing(ADVANCE))

    def one_request() -> Any:
        return server.replay(looping, {"x": [27], "left": [ROUNDS]})["outputs"]["y"]

    def many_requests() -> Any:
        x = [27]
        for _ in range(ROUNDS):
            x = server.replay(single, {"x": x, "left": [1]})["outputs"]["y"]
        return x

    assert one_request() == many_requests() == [collatz(27, ROUNDS)]
    samples = compare({"one `while`": timed(one_request, 20), "requests": timed(many_requests)})
    print_ratio(f"{ROUNDS:,} rounds", "at least 20x", samples)


def long_pipelines(server: Server) -> None:
    numbers = count()

    def submitting(steps: int) -> Callable[[], float]:
        def submit() -> float:
            document = advancing(*[ADVANCE] * steps) | {"description": str(next(numbers))}
            start = time.perf_counter()
            name = server.submit(document)
            seconds = time.perf_counter() - start
            reply = server.replay(name, {"x": [27], "left": [0]})
            assert (reply["outputs"]["y"], reply["captured"]) == ([collatz(27, steps)], False)
            server.http.delete(f"/v1/pipelines/{name}")
            return seconds

        return submit

    submitting(1)()  # Compiles, so that a fixed cost does not flatter the ratio.
    samples = compare({f"{steps:,} steps": submitting(steps) for steps in (1000, 10_000)})
    print_ratio("Submit: validate, capture and instantiate", "at most 12x", samples)


def many_shapes(server: Server) -> None:
    name = server.submit(AXPY)
    headers = {"Content-Type": "application/x-safetensors"}
    seconds, most, unbounded = [], 0, 0
    for n in np.random.default_rng(0).permutation(SHAPES) + 1:
        x = np.arange(n, dtype=np.float32)
        start = time.perf_counter()
        reply = server.http.post(
            f"/v1/pipelines/{name}/replay", content=save({"x": x}), headers=headers
        )
        seconds.append(time.perf_counter() - start)
        assert reply.status_code == 200, reply.text
        assert np.array_equal(load(reply.content)["y"], 2 * x + 1)
        unbounded += 2 * x.nbytes
        if len(seconds) % 25 == 0:
            most = max(most, server.device()["memory"]["used"])
    assert most <= MEMORY_LIMIT
    stats = server.get(f"/v1/pipelines/{name}")["stats"]
    rows = [
        ("Failures", stats["failures"]),
        ("Captures", f"{stats['captures']:,}"),
        ("Of those, updates of an evicted exec", f"{stats['updates']:,}"),
        ("Most device memory seen", f"{most / 2**20:.1f} MiB"),
        ("What keeping every shape would take", f"{unbounded / 2**20:.1f} MiB"),
        ("Median request", in_seconds(Samples(seconds).median)),
    ]
    print_table(f"{SHAPES:,} shapes under --memory-limit {MEMORY_LIMIT >> 20}MiB", ["", ""], rows)


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, "--memory-limit", MEMORY_LIMIT) as server,
    ):
        print(f"Device: {server.device()['name']}")
        device_loop(server)
        long_pipelines(server)
        many_shapes(server)


if __name__ == "__main__":
    main()
