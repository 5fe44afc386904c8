"""Many callers at once, through a real server: state, sequences and batches."""

from __future__ import annotations

import argparse
import http.client
import json
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import safetensors.numpy
from numpy.testing import assert_array_equal

from bench.load import Request, run_load
from bench.measure import Samples, compare, in_seconds, print_table, timed
from bench.models import workloads
from bench.models.workloads import Model, Random
from examples.gpt2 import decode
from gpu.devices import select_devices
from gpu.errors import in_bytes
from graphreel import Client, Pipeline
from tests.harness import Server

Document = dict[str, Any]
Arrays = Mapping[str, Any]

CONTEXT = 1024
SECONDS = 2
ROUNDS = 3
SEQUENCE_CLIENTS = 16


@contextmanager
def serving(device: str) -> Iterator[tuple[Server, Client]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, "--device", device) as server,
        Client(server.url) as client,
    ):
        yield server, client


def with_weights(client: Client, model: Model) -> Document:
    rng = np.random.default_rng(0)
    constants = {
        name: {"type": each.type, "blob": client.upload(each.draw(rng))}
        for name, each in model.constants.items()
    }
    return model.document | {"constants": constants}


def rate(server: Server, paths: list[str], inputs: Arrays, connections: int) -> float:
    headers = {"Content-Type": "application/x-safetensors"}
    request = Request(server.url, paths, headers, safetensors.numpy.save(dict(inputs)))
    return run_load(request, connections, SECONDS).rate


def replay_path(pipeline: Pipeline) -> str:
    return f"/v1/pipelines/{pipeline.name}/replay"


def lookups(device: str) -> None:
    table = np.random.default_rng(0).random((100_000, 250), np.float32)
    ids = np.int32([3, 99_999, 512, 70_000])
    lookup = workloads.pipeline({"ids": "int32[4]"}, "float32[4, 250]", "y = table[ids]")
    with serving(device) as (_, client):
        declared = {"table": {"type": "float32[100000, 250]", "blob": client.upload(table)}}
        timers = {}
        for section in "constants", "state":
            pipeline = client.submit(lookup | {section: declared})
            assert_array_equal(pipeline(ids=ids)["y"], table[ids])
            timers[section] = timed(partial(pipeline, ids=ids), calls=500)
        rows = [(section, t.show(in_seconds)) for section, t in compare(timers).items()]
    print_table("A lookup in a table of 100 MB", ("Declared under", "A request"), rows)


def cache_step(client: Client) -> tuple[Document, Arrays]:
    """GPT-2's cache and its writes alone: on a CPU, the model itself would hide the commit."""
    cache = f"float32[12, 12, {CONTEXT}, 64]"
    step = f"""
        y = keys[0, 0, (position[0] + {CONTEXT - 1}) % {CONTEXT}]
        keys[:, :, position[0]] = x + position
        values[:, :, position[0]] = x - position
        position = (position + 1) % {CONTEXT}
    """
    state = {"keys": cache, "values": cache, "position": "int32"}
    document = workloads.pipeline({"x": "float32[64]"}, "float32[64]", step, state=state)
    return document, {"x": np.arange(64, dtype=np.float32)}


def gpt2_step(client: Client, **sizes: int) -> tuple[Document, Arrays]:
    with patch.object(decode, "CONTEXT", CONTEXT):
        model = workloads.decoder(**sizes)
    return with_weights(client, model), {
        "token": np.int32([7]),
        "position": np.int64([CONTEXT - 1]),
    }


def check_sessions(kept: Pipeline, unkept: Pipeline, inputs: Arrays) -> None:
    """What commits have put together on the host must be what the device holds."""
    for _ in range(3):
        assert_array_equal(kept(**inputs)["y"], unkept(**inputs)["y"])
    committed, on_device = kept.state(), unkept.state()
    assert committed["keys"].any()
    for name, array in on_device.items():
        assert_array_equal(committed[name], array)
    kept.reset()
    unkept.reset()


def decoding(device: str, on_gpu: bool) -> None:
    rows = []
    with serving(device) as (server, client):
        document, inputs = (gpt2_step if on_gpu else cache_step)(client)
        pipelines = [client.submit(document | {"checkpoint": keep}) for keep in (True, False)]
        check_sessions(*pipelines, inputs)
        for count in 1, 16:
            readings = []
            for pipeline in pipelines:  # Not in turns, or idle sessions would be saved meanwhile.
                sessions = [f"s{number}" for number in range(count)]
                for name in sessions * 2:
                    pipeline.session(name)(**inputs)
                paths = [f"{replay_path(pipeline)}?session={name}" for name in sessions]
                readings.append(
                    Samples([rate(server, paths, inputs, count) for _ in range(ROUNDS)])
                )
                for name in sessions:
                    pipeline.session(name).reset()
            kept, unkept = readings
            rows.append((count, kept.show(), unkept.show(), f"{kept.median / unkept.median:.2f}x"))
    what = "GPT-2 tokens" if on_gpu else "Steps that write 72 KiB"
    header = "Sessions", "With checkpoints", '"checkpoint": false', "Ratio"
    print_table(f"{what} a second, with a cache of 75 MB a session", header, rows)


def run_sequences(server: Server, name: str, ids: range) -> None:
    """Each has a start, a step and an end, and must count 1, 2, 3."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        for number in ids:
            for count in 1, 2, 3:
                edges = {"sequence_start": count == 1, "sequence_end": count == 3}
                one = {"name": "x", "datatype": "INT32", "shape": [1], "data": [1]}
                body = {"inputs": [one], "parameters": {"sequence_id": number, **edges}}
                connection.request("POST", f"/v2/models/{name}/infer", json.dumps(body))
                reply = json.loads(connection.getresponse().read())
                assert reply.get("outputs") and reply["outputs"][0]["data"] == [count], reply


def resident(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) << 10


def size_of_folder(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def sequences(device: str, total: int) -> None:
    steps = "count += x", "y = count"
    counter = workloads.pipeline({"x": "int32[1]"}, "int32[1]", *steps, state={"count": "int32[1]"})
    rows, part = [], total // 5
    with serving(device) as (server, _), ThreadPoolExecutor(SEQUENCE_CLIENTS) as clients:
        name = server.submit(counter)
        for done in range(0, 5 * part, part):
            ids, began = range(1 + done, 1 + done + part), time.perf_counter()
            shares = (ids[first::SEQUENCE_CLIENTS] for first in range(SEQUENCE_CLIENTS))
            list(clients.map(partial(run_sequences, server, name), shares))
            speed = part / (time.perf_counter() - began)
            pids = server.process.pid, server.device()["worker"]["pid"]
            sizes = *map(resident, pids), size_of_folder(server.folder / "data")
            rows.append((f"{done + part:,}", f"{speed:,.0f}", *map(in_bytes, sizes)))
    header = "Ended", "A second", "Server's memory", "Worker's memory", "Data directory"
    print_table(f"Sequences of three requests over /v2, {SEQUENCE_CLIENTS} at once", header, rows)


def launches_and_rows(server: Server, pipeline: Pipeline) -> Any:
    metrics = server.http.get("/metrics").text
    pattern = rf'graphreel_batch_size_(count|sum){{pipeline="{pipeline.name}"}} (\S+)'
    found = dict(re.findall(pattern, metrics))
    return np.float64([found["count"], found["sum"]])


def batches(device: str, model: Model, dim: str, name: str, row: Random) -> None:
    rng, rows = np.random.default_rng(1), []
    requests = [{name: row.draw(rng)} for _ in range(64)]
    with serving(device) as (server, client), ThreadPoolExecutor(len(requests)) as clients:
        document = with_weights(client, model)
        alone = client.submit(document)
        shared = client.submit(document | {"batch": {"dim": dim, "max": 64}})
        right = np.float32([alone(**inputs)["y"] for inputs in requests])
        got = np.float32(list(clients.map(lambda inputs: shared(**inputs)["y"], requests)))
        assert np.linalg.norm(got - right) <= model.tolerance * np.linalg.norm(right)

        for connections in 1, 32, 256:
            contenders = {
                each.name: partial(rate, server, [replay_path(each)], requests[0], connections)
                for each in (alone, shared)
            }
            compare(contenders, rounds=1)  # Captures the graphs of these batch sizes.
            before = launches_and_rows(server, shared)
            off, on = compare(contenders, ROUNDS).values()
            launches, jobs = launches_and_rows(server, shared) - before
            gain = f"{on.median / off.median:.2f}x"
            rows.append((connections, off.show(), on.show(), gain, f"{jobs / launches:.1f}"))
    header = "Connections", "Without `batch`", "With it", "Gain", "Mean batch"
    print_table(f"{model.name}: requests a second, each {row.type}", header, rows)


def batching(device: str, on_gpu: bool) -> None:
    widths = (512, 1024, 512, 256, 1) if on_gpu else (64, 128, 64, 1)
    batches(device, workloads.mlp(*widths), "n", "x", Random("float16", (1, widths[0])))
    encoder = workloads.encoder() if on_gpu else workloads.encoder(1, 32, 2, words=1000)
    batches(device, encoder, "b", "ids", Random("int32", (1, 128 if on_gpu else 8), 1000))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--sequences", type=int, default=100_000)
    parser.add_argument("--only", choices=["lookups", "decoding", "sequences", "batching"])
    options = parser.parse_args()
    info = select_devices([options.device])[0]
    device, on_gpu = (info.uuid, True) if info.kind == "cuda" else (options.device, False)
    print(f"Device: {info.name}.")
    if not on_gpu:
        print("These are a CPU's figures, of smaller models. They say nothing of a GPU.")
    parts = {
        "lookups": partial(lookups, device),
        "decoding": partial(decoding, device, on_gpu),
        "sequences": partial(sequences, device, options.sequences),
        "batching": partial(batching, device, on_gpu),
    }
    for name, part in parts.items():
        if options.only in (None, name):
            part()


if __name__ == "__main__":
    main()
