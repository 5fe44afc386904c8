"""The Python client beside tritonclient, on one server, and how soon the command answers."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tritonclient.http as triton

import graphreel
from bench.measure import compare, in_seconds, print_table, timed
from tests.harness import AXPY, DEVICE, ROOT, Server


def compare_clients(server: Server, size: int, calls: int) -> list[str]:
    x = np.random.default_rng(0).integers(0, 100, size // 4).astype(np.float32)
    with (
        graphreel.Client(server.url) as client,
        triton.InferenceServerClient(server.url.removeprefix("http://")) as theirs,
    ):
        axpy = client.submit(AXPY, name="axpy")

        def infer() -> np.ndarray:
            tensor = triton.InferInput("x", list(x.shape), "FP32")
            tensor.set_data_from_numpy(x)
            return theirs.infer("axpy", [tensor]).as_numpy("y")

        contenders = {"graphreel": lambda: axpy(x=x)["y"], "tritonclient": infer}
        for call in contenders.values():
            np.testing.assert_array_equal(call(), 2 * x + 1)
        ours, other = compare(
            {name: timed(call, calls) for name, call in contenders.items()}, rounds=9
        ).values()
    return [ours.show(in_seconds), other.show(in_seconds), f"{other.median / ours.median:.2f}x"]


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
            rows = [
                ["4 KiB", *compare_clients(server, 4 << 10, calls=500)],
                ["4 MiB", *compare_clients(server, 4 << 20, calls=30)],
            ]
        header = "Tensor", "graphreel", "tritonclient", "Speed-up"
        print_table(f"One call of y = 2x + 1, NumPy in and out, device {DEVICE}", header, rows)
        print_table("The command line", ("Command", "Time"), time_commands(Path(folder)))


if __name__ == "__main__":
    main()
