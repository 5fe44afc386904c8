"""Mixed faults under traffic, cycles of submit, replay and delete, and failing requests."""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from bench.measure import in_seconds, print_table
from gpu.errors import in_bytes
from tests.engine import chaos
from tests.engine.pipelines import COUNTER, SINNER, WILD, named
from tests.harness import AXPY, Server, problem

TIMEOUT = 0.5


def faults(folder, count):
    with Server(folder, "--replay-timeout", TIMEOUT) as server:
        outcome = chaos.run(server, count)
        device = server.device()["name"]
    print_table(
        f"{count} faults under 32 clients, on {device}",
        ["Fault", "Times", "Slowest healthy request: median", "worst"],
        [
            (kind, len(waits), in_seconds(statistics.median(waits)), in_seconds(max(waits)))
            for kind, waits in outcome.longest_waits.items()
            if waits
        ],
    )
    print(f"\n{outcome.answered:,} healthy requests, each answered rightly;", end=" ")
    print(f"the counter went from 1 to {outcome.counted:,} without a skip or a repeat.")


def cycles(folder, count):
    requests = [(SINNER, {"x": [1]}), (COUNTER, {}), (AXPY, {"x": [1, 2, 3]})]
    rows = []
    with Server(folder) as server:
        for cycle in range(1, count + 1):
            document, inputs = requests[cycle % len(requests)]
            name = server.submit({**document, "name": f"cycle-{cycle}"})
            server.replay(name, inputs)
            server.http.delete(f"/v1/pipelines/{name}").raise_for_status()
            if cycle in (count // 10, count // 2, count):
                rows.append((cycle, *holdings(server)))
    header = ["Cycles", "Device", "Pinned", "Descriptors: server", "worker"]
    print_table("Submit, replay, delete", [*header, "Resident: server", "worker"], rows)


def failing_requests(folder, count=30, size=16 << 20):
    """What a failure leaves behind must not keep the request's body."""
    tensors = {"x": np.ones(1, np.int32), "sin": np.array([WILD], np.int32)}
    faulting = safetensors.numpy.save(tensors | {"ballast": np.zeros(size, np.uint8)})
    document = named(SINNER, "big", inputs=SINNER["inputs"] | {"ballast": "uint8[n]"})
    requests = {
        "GraphLaunch": ("/big/replay", faulting, "application/x-safetensors"),
        "Validation": ("", b'{"source": "' + b"x" * size, "application/json"),
    }
    with Server(folder) as server:
        server.submit(document)
        rows = [("none", holdings(server)[-2])]
        for code, (path, body, form) in requests.items():
            for _ in range(count):
                url, headers = f"/v1/pipelines{path}", {"Content-Type": form}
                problem(server.http.post(url, content=body, headers=headers), code)
            rows.append((f"{count} of {code}", holdings(server)[-2]))
    print_table(f"Failing requests of {in_bytes(size)}", ["After", "Resident: server"], rows)


def holdings(server):
    device = server.device()
    pids = server.process.pid, device["worker"]["pid"]
    pages = (int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
    return (
        in_bytes(device["memory"]["used"]),
        in_bytes(device["pinned"]),
        *(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids),
        *(in_bytes(count * os.sysconf("SC_PAGE_SIZE")) for count in pages),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--cycles", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        faults(Path(scratch, "faults"), arguments.faults)
        cycles(Path(scratch, "cycles"), arguments.cycles)
        failing_requests(Path(scratch, "failing"))
