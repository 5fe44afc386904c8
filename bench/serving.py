"""The serving path beside Triton's, on y = 2x + 1: rates, tails, start-up and idle cost.

Triton runs its Python backend, with and without dynamic batching, and the better one counts.
"""

from __future__ import annotations

import argparse
import json
import os
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import safetensors.numpy

from bench import triton
from bench.load import Reading, Request, run_load
from bench.measure import Samples, compare, in_seconds, print_table, take_turns
from gpu.errors import in_bytes
from gpu.pipeline.types import Array
from tests.harness import AXPY, PlainUvicorn, Server, eventually

HEADER_LENGTH = "Inference-Header-Content-Length"
OURS, NATIVE = "graphreel", "native"


class Row(NamedTuple):
    floats: int
    binary: bool
    connections: int

    def __str__(self) -> str:
        size = (
            f"{in_bytes(4 * self.floats)} binary" if self.binary else f"{self.floats:,} floats JSON"
        )
        return f"{size}, {self.connections} conn."

    def tensor(self) -> Array:
        return np.random.default_rng(0).random(self.floats, np.float32)


def rows_of(*sizes: tuple[int, bool]) -> list[Row]:
    return [Row(n, binary, c) for n, binary in sizes for c in (1, 4 if n > 100_000 else 32)]


GOAL_ROWS = rows_of((16, False), (1000, False), (1024, True), (1 << 20, True))
NEARBY_ROWS = rows_of((24, False), (1500, False), (2500, True), (1_500_000, True))


def send(request: Request) -> httpx.Response:
    """As wrk will: with no header but the request's own."""
    with httpx.Client(verify=False, timeout=60) as client:
        url = request.url + request.paths[0]
        bare = httpx.Request("POST", url, headers=request.headers, content=request.body)
        return client.send(bare).raise_for_status()


def inference_request(url: str, model: str, row: Row) -> Request:
    """The request, once its answer has been checked."""
    x = row.tensor()
    shape = [1, len(x)] if model == triton.BATCHED else [len(x)]
    tensor = {"name": "x", "datatype": "FP32", "shape": shape}
    paths = [f"/v2/models/{model}/infer"]
    if row.binary:
        inputs = [{**tensor, "parameters": {"binary_data_size": x.nbytes}}]
        text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
        request = Request(url, paths, {HEADER_LENGTH: str(len(text))}, text + x.tobytes())
        reply = send(request)
        y = np.frombuffer(reply.content[int(reply.headers[HEADER_LENGTH]) :], np.float32)
    else:
        text = json.dumps({"inputs": [{**tensor, "data": x.tolist()}]}).encode()
        request = Request(url, paths, {}, text)
        y = np.array(send(request).json()["outputs"][0]["data"], np.float32)
    np.testing.assert_array_equal(y, 2 * x + 1)
    return request


def native_request(url: str, name: str, row: Row) -> Request:
    x = row.tensor()
    paths = [f"/v1/pipelines/{name}/replay"]
    if row.binary:
        headers = {"Content-Type": "application/x-safetensors"}
        request = Request(url, paths, headers, safetensors.numpy.save({"x": x}))
        y = safetensors.numpy.load(send(request).content)["y"]
    else:
        request = Request(url, paths, {}, json.dumps({"inputs": {"x": x.tolist()}}).encode())
        y = np.array(send(request).json()["outputs"]["y"], np.float32)
    np.testing.assert_array_equal(y, 2 * x + 1)
    return request


@contextmanager
def running_triton() -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, process = f"http://127.0.0.1:{port}", triton.launch(port)

    def ready() -> bool:
        assert process.poll() is None, "Triton did not start"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return httpx.get(f"{url}/v2/health/ready", verify=False).is_success
        return False

    try:
        eventually(ready, 120)
        yield url, process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def running_graphreel() -> Iterator[Server]:
    """With default settings and an empty compile cache."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, "--cache-dir", Path(folder, "cache")) as server,
    ):
        yield server


class Bench:
    def __init__(self, server: Server, triton_url: str, seconds: int, rounds: int) -> None:
        self.server, self.triton_url = server, triton_url
        self.seconds, self.rounds = seconds, rounds
        server.submit({"name": OURS, **AXPY})

    def race(self, requests: dict[str, Request], connections: int) -> dict[str, list[Reading]]:
        contenders = {
            name: partial(run_load, request, connections, self.seconds)
            for name, request in requests.items()
        }
        return take_turns(contenders, self.rounds)

    def against_triton(self, title: str, rows: Sequence[Row], *, native: bool) -> None:
        table = []
        for row in rows:
            requests = {m: inference_request(self.triton_url, m, row) for m in triton.SCHEDULING}
            requests[OURS] = inference_request(self.server.url, OURS, row)
            if native:
                requests[NATIVE] = native_request(self.server.url, OURS, row)
            readings = self.race(requests, row.connections)
            rate = {name: Samples([r.rate for r in each]) for name, each in readings.items()}
            p99 = {name: Samples([r.p99 for r in each]) for name, each in readings.items()}
            peer = max(triton.SCHEDULING, key=lambda model: rate[model].median)
            table.append(
                [
                    row,
                    rate[OURS].show(),
                    f"{rate[peer].show()} ({peer})",
                    f"{rate[OURS].median / rate[peer].median:.2f}x",
                    p99[OURS].show(in_seconds),
                    p99[peer].show(in_seconds),
                    *([rate[NATIVE].show()] if native else []),
                ]
            )
        header = ["Request", "/v2, req/s", "Triton, req/s", "Ratio", "p99", "Triton's p99"]
        print_table(title, header + ["Native route, req/s"] * native, table)

    def beside_a_compile(self) -> None:
        request = native_request(self.server.url, OURS, GOAL_ROWS[0])
        load = partial(run_load, request, 1, 2 * self.seconds)

        def while_submitting(steps: int) -> Reading:
            with ThreadPoolExecutor(1) as thread:
                reading = thread.submit(load)
                while not reading.done():
                    source = AXPY["source"].replace("+ 1", f"+ {uuid.uuid4().int % 10**7}")
                    changes = {"source": source, "steps": AXPY["steps"] * steps}
                    name = self.server.submit({**AXPY, **changes, "warm": [{"n": 16}]})
                    self.server.http.delete(f"/v1/pipelines/{name}")
                return reading.result()

        cases = {"Alone": load} | {
            f"Beside submits of {steps:,}-step pipelines": partial(while_submitting, steps)
            for steps in (1, 10_000)
        }
        table = []
        for case, readings in take_turns(cases, self.rounds).items():
            _, p99, longest = map(Samples, zip(*readings, strict=True))
            table.append([case, p99.show(in_seconds), longest.show(in_seconds)])
        print_table("One pipeline's latency", ["Case", "p99", "Longest"], table)

    def through_asgi(self) -> None:
        with tempfile.TemporaryDirectory() as folder, PlainUvicorn(folder) as plain:
            plain.submit({"name": OURS, **AXPY})
            urls, table = {"graphreel serve": self.server.url, "uvicorn": plain.url}, []
            for row in GOAL_ROWS[1], GOAL_ROWS[-1]:
                requests = {name: inference_request(url, OURS, row) for name, url in urls.items()}
                readings = self.race(requests, row.connections).values()
                table.append([row, *(Samples([r.rate for r in each]).show() for each in readings)])
        print_table("The two ways in, req/s", ["Request", *urls], table)

    def many_pipelines(self) -> None:
        row = GOAL_ROWS[1]
        names = [self.server.submit({**AXPY, "name": f"turn-{i}"}) for i in range(100)]
        each = [native_request(self.server.url, name, row) for name in names]
        requests = {
            "1": each[0]._replace(paths=[each[0].paths[0]] * len(each)),
            "100": each[0]._replace(paths=[request.paths[0] for request in each]),
        }
        readings = self.race(requests, row.connections)
        rates = {count: Samples([r.rate for r in each]) for count, each in readings.items()}
        print_table(
            f"Pipelines served in turn ({row})",
            ["Pipelines", "req/s", "Share"],
            (
                [n, rate.show(), f"{rate.median / rates['1'].median:.0%}"]
                for n, rate in rates.items()
            ),
        )


def family(pid: int) -> list[Path]:
    """The /proc folders of a process and its descendants."""
    folder = Path(f"/proc/{pid}")
    children = " ".join(file.read_text() for file in folder.glob("task/*/children")).split()
    return [folder, *(member for child in children for member in family(int(child)))]


def idle_cost(pid: int) -> tuple[float, float]:
    """Bytes of memory, with shared pages counted once, and the share of a core."""

    def cpu_seconds() -> float:
        threads = [file for member in family(pid) for file in member.glob("task/*/schedstat")]
        return sum(int(file.read_text().split()[0]) for file in threads) / 1e9

    time.sleep(0.5)
    before, span = cpu_seconds(), 1.5
    time.sleep(span)
    share = (cpu_seconds() - before) / span
    rollups = [(member / "smaps_rollup").read_text().split() for member in family(pid)]
    return sum(int(words[words.index("Pss:") + 1]) << 10 for words in rollups), share


def starts(rounds: int) -> None:
    def of_graphreel() -> tuple[float, ...]:
        start = time.perf_counter()
        with running_graphreel() as server:
            ready = time.perf_counter()
            inference_request(server.url, server.submit(AXPY), GOAL_ROWS[0])
            return ready - start, time.perf_counter() - start, *idle_cost(server.process.pid)

    def of_triton() -> tuple[float, ...]:
        start = time.perf_counter()
        with running_triton() as (url, process):
            ready = time.perf_counter()
            inference_request(url, triton.PLAIN, GOAL_ROWS[0])
            return ready - start, time.perf_counter() - start, *idle_cost(process.pid)

    spellings: list[Callable[[float], str]] = [
        in_seconds,
        in_seconds,
        lambda size: in_bytes(int(size)),
        "{:.2%}".format,
    ]
    readings = take_turns({OURS: of_graphreel, "Triton (two models)": of_triton}, rounds)
    print_table(
        "From a cold start",
        ["Server", "Ready", "First result", "Idle memory", "Idle CPU"],
        (
            [name, *map(Samples.show, map(Samples, zip(*each, strict=True)), spellings)]
            for name, each in readings.items()
        ),
    )


def new_pipeline(server: Server) -> None:
    def submit_and_replay() -> float:
        addend = uuid.uuid4().int % 10**6
        document = {**AXPY, "source": AXPY["source"].replace("+ 1", f"+ {addend}")}
        start = time.perf_counter()
        reply = server.replay(server.submit(document), {"x": [1]})
        elapsed = time.perf_counter() - start
        assert reply["outputs"] == {"y": [2 + addend]}
        return elapsed

    [(case, samples)] = compare({"POST to first result": submit_and_replay}, 7).items()
    print_table("A new pipeline", ["Case", "Time"], [[case, samples.show(in_seconds)]])


def main() -> None:
    parts = ("goal", "nearby", "asgi", "compile", "pipelines", "new", "start")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rows", nargs="+", type=int, choices=range(8), default=range(8))
    parser.add_argument("--seconds", type=int, default=1, help="of each reading")
    parser.add_argument("--rounds", type=int, default=5)
    chosen = parser.parse_args()

    triton.install()
    with running_graphreel() as server, running_triton() as (triton_url, _):
        print(f"Device: {server.device()['name']}. {os.cpu_count()} cores, shared with wrk.")
        bench = Bench(server, triton_url, chosen.seconds, chosen.rounds)
        if "goal" in chosen.only:
            bench.against_triton("Serving", [GOAL_ROWS[i] for i in chosen.rows], native=True)
        if "nearby" in chosen.only:
            bench.against_triton(
                "Nearby sizes", [NEARBY_ROWS[i] for i in chosen.rows], native=False
            )
        if "asgi" in chosen.only:
            bench.through_asgi()
        if "compile" in chosen.only:
            bench.beside_a_compile()
        if "new" in chosen.only:
            new_pipeline(server)
        if "pipelines" in chosen.only:
            bench.many_pipelines()
    if "start" in chosen.only:
        starts(chosen.rounds)


if __name__ == "__main__":
    main()
