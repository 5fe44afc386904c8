"""Submits ONNX files, and compares their results with ONNX Runtime's at several shapes.

`bench.onnx_export` writes the usual ones. Each gets a new server, with an empty compile cache.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from bench.measure import in_seconds, print_table
from bench.serving import family
from gpu.errors import in_bytes
from graphreel import Client
from graphreel.pipeline_file import read_pipeline
from tests.harness import Server

SHAPES = (
    {"batch": 1, "sequence": 16, "cached": 0, "total": 16, "height": 224, "width": 224},
    {"batch": 2, "sequence": 1, "cached": 40, "total": 41, "height": 45, "width": 70},
    {"batch": 3, "sequence": 37, "cached": 5, "total": 42, "height": 97, "width": 64},
)


def request_for(session: Any, dims: dict[str, int]) -> dict[str, Any]:
    rng, inputs = np.random.default_rng(0), {}
    for port in session.get_inputs():
        shape = [n if isinstance(n, int) else dims[n.partition("_")[0]] for n in port.shape]
        if "float" in port.type:
            inputs[port.name] = rng.standard_normal(shape, np.float32)
        elif "mask" in port.name:
            inputs[port.name] = np.ones(shape, np.int64)
            inputs[port.name][1:, shape[1] // 2 + 1 :] = 0
        else:
            inputs[port.name] = rng.integers(2 if "type" in port.name else 20_000, size=shape)
    return inputs


def memory_of(server: Server) -> int:
    """Of all its processes. On the software device, that includes the weights."""
    total = 0
    with suppress(OSError, ValueError):  # A compile may end meanwhile.
        for member in family(server.process.pid):
            words = (member / "smaps_rollup").read_text().split()
            total += int(words[words.index("Pss:") + 1]) << 10
    return total


def measure(path: Path, precision: str, shapes: int) -> list[object]:
    size = sum(file.stat().st_size for file in read_pipeline(path).blobs.values())
    session = onnxruntime.InferenceSession(path)
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, "--cache-dir", folder, "--replay-timeout", 600) as server,
        Client(server.url) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        step = {"onnx": {"file": str(path.absolute())}}
        (file := Path(folder, "model.json")).write_text(
            json.dumps({"precision": precision, "steps": [step]})
        )
        idle = peak = memory_of(server)
        start = time.perf_counter()
        submitted = pool.submit(client.submit, file)
        while not submitted.done():
            peak = max(peak, memory_of(server))
            time.sleep(0.1)
        seconds, pipeline, errors = time.perf_counter() - start, submitted.result(), []
        for dims in SHAPES[:shapes]:
            inputs = request_for(session, dims)
            result = pipeline.replay(inputs)
            for port, answer in zip(session.get_outputs(), session.run(None, inputs), strict=True):
                assert result[port.name].shape == answer.shape
                errors.append(np.abs(result[port.name] - answer).max() / np.abs(answer).max())
        dims = {
            n: SHAPES[0][n.partition("_")[0]]
            for n in server.get(f"/v1/pipelines/{pipeline.name}")["dims"]
        }
        kernels = sum(bool(node.get("kernel")) for node in pipeline.graph(**dims)["nodes"])
    row = [in_bytes(size), in_seconds(seconds), in_bytes(peak - idle), kernels]
    return [path.stem, *row, f"{np.max(errors):.0e}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--precision", default="full")
    parser.add_argument("--shapes", type=int, default=len(SHAPES))
    arguments = parser.parse_args()
    header = "Model", "Files", "Submit", "Memory added", "Kernels", "Largest error"
    rows = [measure(path, arguments.precision, arguments.shapes) for path in arguments.files]
    print_table(f"ONNX models at {arguments.precision} precision", header, rows)
