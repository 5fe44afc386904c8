"""The Python client beside tritonclient, on one server, and how soon the command answers."""

from __future__ import annotations

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import numpy as np
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from gevent.pool import Pool

import graphreel
from bench.measure import Samples, compare, in_seconds, print_table, take_turns, timed
from tests.harness import AXPY, DEVICE, ROOT, Server

Run = Callable[[np.ndarray, int], np.ndarray]
"""Sends an input so many times, and returns the last output."""

IN_FLIGHT = 100
SIZES = {"4 KiB": (4 << 10, 1000), "256 KiB": (256 << 10, 200), "4 MiB": (4 << 20, 20)}


def as_triton_inputs(x: np.ndarray) -> list[triton.InferInput]:
    return [triton.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x)]


def one_by_one(call: Callable[[np.ndarray], np.ndarray]) -> Run:
    def run(x: np.ndarray, calls: int) -> np.ndarray:
        for _ in range(calls):
            y = call(x)
        return y

    return run


def in_tasks(loop: asyncio.Runner, tasks: int, call: Callable[[np.ndarray], Awaitable]) -> Run:
    async def task(x: np.ndarray, calls: int) -> np.ndarray:
        for _ in range(calls):
            y = await call(x)
        return y

    async def run(x: np.ndarray, calls: int, results: list[np.ndarray]) -> None:
        results += await asyncio.gather(*(task(x, calls // tasks) for _ in range(tasks)))

    def wait(x: np.ndarray, calls: int) -> np.ndarray:
        loop.run(run(x, calls, results := []))  # A Runner would spell out a returned array.
        return results[-1]

    return wait


def race(ours: Run, theirs: Run, size: int, calls: int) -> list[str]:
    """The time and the client's CPU time of one call, for both, and the ratio of the times."""
    x = np.random.default_rng(0).integers(0, 100, size // 4).astype(np.float32)

    def contender(run: Run) -> tuple[float, float]:
        start, cpu = time.perf_counter(), time.process_time()
        y = run(x, calls)
        reading = (time.perf_counter() - start) / calls, (time.process_time() - cpu) / calls
        np.testing.assert_array_equal(y, 2 * x + 1)
        return reading

    turns = take_turns({"ours": lambda: contender(ours), "theirs": lambda: contender(theirs)}, 6)
    (wall, cpu), (their_wall, their_cpu) = (
        map(Samples, zip(*readings[1:], strict=True)) for readings in turns.values()
    )
    times = wall.show(in_seconds), their_wall.show(in_seconds)
    ratio = f"{their_wall.median / wall.median:.2f}x"
    return [*times, ratio, in_seconds(cpu.median), in_seconds(their_cpu.median)]


def compare_clients(server: Server) -> list[list[str]]:
    address = server.url.removeprefix("http://")
    client, async_client = graphreel.Client(server.url), graphreel.AsyncClient(server.url)
    theirs = triton.InferenceServerClient(address, concurrency=IN_FLIGHT)
    axpy = client.submit(AXPY, name="axpy")

    async def connect() -> tuple[graphreel.AsyncPipeline, triton_aio.InferenceServerClient]:
        return await async_client.pipeline("axpy"), triton_aio.InferenceServerClient(address)

    async def call(x: np.ndarray) -> np.ndarray:
        return (await async_axpy(x=x))["y"]

    async def infer(x: np.ndarray) -> np.ndarray:
        return (await async_theirs.infer("axpy", as_triton_inputs(x))).as_numpy("y")

    def mapped(x: np.ndarray, calls: int) -> np.ndarray:
        for result in axpy.map([{"x": x}] * calls, concurrency=IN_FLIGHT):
            y = result["y"]
        return y

    def in_greenlets(x: np.ndarray, calls: int) -> np.ndarray:
        """Their `async_infer` sleeps for 10 ms in each call, so this is the faster way."""
        run = one_by_one(lambda x: theirs.infer("axpy", as_triton_inputs(x)).as_numpy("y"))
        return Pool(IN_FLIGHT).map(lambda _: run(x, calls // IN_FLIGHT), range(IN_FLIGHT))[-1]

    with asyncio.Runner() as loop, client, theirs:
        async_axpy, async_theirs = loop.run(connect())
        alone = {
            "`Client`": (
                one_by_one(lambda x: axpy(x=x)["y"]),
                one_by_one(lambda x: theirs.infer("axpy", as_triton_inputs(x)).as_numpy("y")),
            ),
            "`AsyncClient`": (in_tasks(loop, 1, call), in_tasks(loop, 1, infer)),
        }
        together = {
            f"`map`, {IN_FLIGHT} in flight": (mapped, in_greenlets),
            f"`AsyncClient`, {IN_FLIGHT} in flight": (
                in_tasks(loop, IN_FLIGHT, call),
                in_tasks(loop, IN_FLIGHT, infer),
            ),
        }
        rows = [
            [name, label, *race(*runs, size, calls)]
            for name, runs in (alone | together).items()
            for label, (size, calls) in SIZES.items()
            if name in alone or calls >= IN_FLIGHT
        ]
        loop.run(async_client.close())
        loop.run(async_theirs.close())
    return rows


def time_commands(folder: Path) -> list[list[str]]:
    def command(*words: object) -> bytes:
        return subprocess.check_output([sys.executable, "-m", "app", *map(str, words)], cwd=ROOT)

    (folder / "axpy.json").write_text(json.dumps(AXPY))
    run = "run", folder / "axpy.json", "--input", "x=[1,2,3]", "--device", DEVICE
    assert json.loads(command(*run))["outputs"] == {"y": [3, 5, 7]}
    assert b"serve" in command("--help")
    samples = compare(
        {
            "`graphreel --help`": timed(lambda: command("--help")),
            "`graphreel run`, cached": timed(lambda: command(*run)),
        }
    )
    return [[name, times.show(in_seconds)] for name, times in samples.items()]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        with Server(folder) as server:
            rows = compare_clients(server)
        header = "Client", "Tensor", "graphreel", "tritonclient", "Speed-up", "CPU", "Their CPU"
        print_table(f"One call of y = 2x + 1, NumPy in and out, device {DEVICE}", header, rows)
        print_table("The command line", ("Command", "Time"), time_commands(Path(folder)))


if __name__ == "__main__":
    main()
