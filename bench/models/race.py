"""Times each row through a server, beside CUDA graphs of PyTorch's eager and compiled code.

Each contender copies its inputs in from pinned memory, copies its output back, and waits.
"""

from __future__ import annotations

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bench.measure import compare, in_seconds, print_table
from bench.models.workloads import Model, Random, Row, Tensors
from gpu.driver.interface import DeviceInfo
from gpu.driver.nvidia import cuda_ordinal
from graphreel import Client, Pipeline
from tests.harness import Server

SECONDS_A_READING = 0.1
OURS = "graphreel"


class Contender(NamedTuple):
    answer: Callable[[], Any]
    seconds: Callable[[], float]
    """Runs it once, and gives the time from launch to finish."""


class WrongAnswer(Exception):
    pass


def drawn(tensors: Mapping[str, Random], seed: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    return {name: each.draw(rng) for name, each in tensors.items()}


def ours(pipeline: Pipeline, inputs: Tensors) -> Contender:
    return Contender(
        lambda: pipeline(**inputs)["y"], lambda: pipeline.replay(inputs).timing["run_us"] / 1e6
    )


class Peer:
    """A model's tensors in PyTorch. On a CPU there are no graphs, and its functions are called."""

    def __init__(self, torch: Any, device: DeviceInfo, model: Model, stored: Tensors) -> None:
        self._torch, self._model = torch, model
        self._on_gpu = device.kind == "cuda"
        self._device = f"cuda:{cuda_ordinal(device)}" if self._on_gpu else "cpu"
        if self._on_gpu:
            torch.cuda.set_device(self._device)
            torch.backends.cudnn.benchmark = True
        self._stored = self._uploaded(stored)

    def _uploaded(self, tensors: Tensors) -> dict[str, Any]:
        return {name: self._torch.tensor(a, device=self._device) for name, a in tensors.items()}

    def right_answer(self, inputs: Tensors) -> Any:
        """In float64, from the same numbers."""
        tensors = self._stored | self._uploaded(inputs)
        wide = {n: t.double() if t.is_floating_point() else t for n, t in tensors.items()}
        return self._model.peer(self._torch, wide).cpu().numpy()

    def contenders(self, inputs: Tensors) -> dict[str, Contender]:
        torch = self._torch

        def eager(tensors: Tensors) -> Any:
            return self._model.peer(torch, tensors)

        torch.compiler.reset()  # Or its cache fills up, and it falls back to eager code unnoticed.
        functions = {"eager": eager}
        if self._model.compiles:
            functions["compiled"] = torch.compile(eager, dynamic=False)
        return {f"PyTorch, {name}": self._contender(f, inputs) for name, f in functions.items()}

    def _contender(self, function: Callable[[Tensors], Any], inputs: Tensors) -> Contender:
        torch, on_device = self._torch, self._uploaded(inputs)
        tensors = self._stored | on_device
        on_host = {name: self._pinned(tensor) for name, tensor in on_device.items()}
        y = self._pinned(function(tensors))

        def enqueue() -> None:
            for name, tensor in on_device.items():
                tensor.copy_(on_host[name], non_blocking=True)
            y.copy_(function(tensors), non_blocking=True)

        run = self._captured(enqueue) if self._on_gpu else enqueue

        def answer() -> Any:
            y.fill_(torch.nan if y.is_floating_point() else -1)
            run()
            return y.numpy()

        def seconds() -> float:
            start = time.perf_counter()
            run()
            return time.perf_counter() - start

        return Contender(answer, seconds)

    def _pinned(self, tensor: Any) -> Any:
        return tensor.cpu().pin_memory() if self._on_gpu else tensor.clone()

    def _captured(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        cuda = self._torch.cuda
        enqueue()  # Whatever loads or compiles on first use must do so before the capture.
        cuda.synchronize()
        graph, stream = cuda.CUDAGraph(), cuda.current_stream()
        with cuda.graph(graph):
            enqueue()

        def replay() -> None:
            graph.replay()
            stream.synchronize()

        return replay


def check(name: str, got: Any, right: Any, tolerance: float) -> None:
    if got.shape != right.shape:
        raise WrongAnswer(f"{name} gave the shape {got.shape}, not {right.shape}")
    error = np.linalg.norm(got.astype(float) - right)
    if not error <= tolerance * np.linalg.norm(right):
        raise WrongAnswer(f"{name} is off by {error:.3g}, in {np.linalg.norm(right):.3g}")


def median_of_many(seconds: Callable[[], float]) -> Callable[[], float]:
    def reading() -> float:
        times, end = [seconds()], time.monotonic() + SECONDS_A_READING
        while time.monotonic() < end:
            times.append(seconds())
        return statistics.median(times)

    return reading


def race_model(
    torch: Any, client: Client, device: DeviceInfo, model: Model, rows: Sequence[Row]
) -> Iterator[tuple[list[str], bool]]:
    """Each row's cells, and whether its answers were right."""
    constants, state = drawn(model.constants, 0), drawn(model.state, 1)
    if model.onnx:
        members = {"steps": [{"onnx": client.upload(model.onnx(constants))}]}
    else:
        declared = {
            name: {"type": each.type, "blob": client.upload(constants[name])}
            for name, each in model.constants.items()
        }
        members = {"constants": declared}
    pipeline = client.submit(model.document | members)
    if state:
        pipeline.set_state(state)
    peer = Peer(torch, device, model, constants | state)
    for row in rows:
        inputs = drawn(row.inputs, 2)
        right = peer.right_answer(inputs)
        contenders = {OURS: ours(pipeline, inputs)} | peer.contenders(inputs)
        try:
            for name, contender in contenders.items():
                check(name, contender.answer(), right, model.tolerance)
        except WrongAnswer as wrong:
            yield [row.name, f"WRONG: {wrong}", "", "", "", ""], False
            continue
        readers = {name: median_of_many(each.seconds) for name, each in contenders.items()}
        compare(readers, rounds=1)  # Warms the clocks and the caches.
        mine, *theirs = compare(readers).values()
        gain = min(each.median for each in theirs) / mine.median
        times = [each.show(in_seconds) for each in (mine, *theirs)] + [""] * (2 - len(theirs))
        goal = ""
        if row.goal and device.kind == "cuda":
            goal = f"{row.goal}x, {'met' if gain >= row.goal else 'missed'}"
        yield [row.name, *times, f"{gain:.2f}x", goal], True
    pipeline.delete()


def race(torch: Any, rows: Sequence[Row], device: DeviceInfo, spec: str) -> bool:
    """Prints the table, and returns whether every answer was right."""
    results: list[tuple[list[str], bool]] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, "--device", spec) as server,
        Client(server.url) as client,
        torch.no_grad(),
    ):
        for _, same in itertools.groupby(rows, lambda row: row.model.name):
            own = list(same)
            results += race_model(torch, client, device, own[0].model, own)
    header = "Work", OURS, "PyTorch, eager", "PyTorch, compiled", "Against the better", "Goal"
    print_table(f"From launch to finish on {device.name}", header, (cells for cells, _ in results))
    return all(right for _, right in results)
