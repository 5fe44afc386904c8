"""What a graph gains, measured at the worker: `python -m bench.gpu [--device cuda]`.

Every contender copies its input in from pinned memory, copies its output back, and waits.
CuPy and PyTorch take part on a GPU, where they are installed.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import importlib.util
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from bench.measure import Samples, compare, in_seconds, print_table, timed
from gpu.build import build
from gpu.compiler.service import Compiler
from gpu.devices import open_device, select_devices
from gpu.driver.nvidia import cuda_ordinal
from gpu.errors import in_bytes
from gpu.pipeline.plan import Block, Launch, Plan, Region
from gpu.pipeline.program import Program
from gpu.runtime.arena import Arena, whole_pages
from gpu.runtime.context import Context
from gpu.runtime.copy_kernels import CopyKernels
from gpu.runtime.lane import GraphLane
from gpu.runtime.loaded_program import LoadedProgram
from gpu.runtime.messages import STATELESS
from tests.harness import Server

Floats = NDArray[np.float32]
Document = dict[str, Any]

SMALL = 1024
BLOCK = 256
SECONDS_A_READING = 0.05
SECONDS_TO_WARM = 0.2
SOURCE = """
extern "C" __global__ void step(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] + 1;
}
extern "C" __global__ void gather(float* y, int n,
    const float* a, const float* b, const float* c, const float* d,
    const float* e, const float* f, const float* g, const float* h) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a[i] + b[i] + c[i] + d[i] + e[i] + f[i] + g[i] + h[i];
}
"""


class Contender(NamedTuple):
    """`run` reads `x` and writes `y`."""

    run: Callable[[], object]
    x: Floats
    y: Floats


def chain(source: str, target: str, length: int, n: int) -> list[Document]:
    return [
        {"kernel": "step", "threads": n, "args": [target if at else source, target, n]}
        for at in range(length)
    ]


def kernels(steps: list[Document], n: int, buffers: str = "") -> Document:
    tensor = f"float32[{n}]"
    return {
        "source": SOURCE,
        "inputs": {"x": tensor},
        "outputs": {"y": tensor},
        "buffers": dict.fromkeys(buffers, tensor),
        "steps": steps,
    }


def in_one_stream(block: Block) -> Block:
    return tuple(node._replace(after=(at - 1,) if at else ()) for at, node in enumerate(block))


def with_ordinary_edges(block: Block) -> Block:
    return tuple(
        node._replace(op=node.op._replace(waits=False)) if isinstance(node.op, Launch) else node
        for node in block
    )


class Rewritten:
    """A program whose plan goes through `rewrite`."""

    def __init__(self, program: Program, rewrite: Callable[[Block], Block]) -> None:
        self._program = program
        self._rewrite = rewrite

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program, name)

    def plan(self, *args: Any) -> Plan:
        plan = self._program.plan(*args)
        return dataclasses.replace(plan, nodes=self._rewrite(plan.nodes))


class Worker:
    """The runtime as a worker process uses it, without the socket."""

    def __init__(self, spec: str, cache: Path, compiler: Compiler) -> None:
        self.info = select_devices([spec])[0]
        self.driver = open_device(self.info, cache_dir=cache)
        self._compiler = compiler
        self._copy_kernels = CopyKernels(self.driver, self.info.small_copy)
        descriptor = os.memfd_create("arena")
        os.ftruncate(descriptor, 1 << 30)
        self._arena = Arena(descriptor)
        self._arena_used = Arena.RESERVED

    def lane(
        self,
        document: Document,
        rewrite: Callable[[Block], Block] = tuple,
        copy_kernels: CopyKernels | None = None,
    ) -> tuple[GraphLane, Contender]:
        program = build(
            document,
            compile=self._compiler.compile,
            device=self.info,
            blob_path=lambda digest: None,
            max_nodes=100_000,
            max_depth=8,
        )
        layout, staging = program.layout({}), self._arena_used
        self._arena_used += whole_pages(layout.size)
        rewritten = cast(Program, Rewritten(program, rewrite))
        copy_kernels = copy_kernels or self._copy_kernels
        context = Context(self.driver, self._arena, copy_kernels, None, lambda: None)
        loaded = LoadedProgram(rewritten, context)
        lane = GraphLane(loaded, {}, layout, staging)

        def replay() -> None:
            lane.start(1, STATELESS)
            while not lane.poll():
                pass

        def view(region: Region) -> Floats:
            return np.ndarray(region.shape, np.float32, self._arena.memory, staging + region.offset)

        return lane, Contender(replay, view(layout.inputs["x"]), view(layout.outputs["y"]))

    def graph(self, document: Document, rewrite: Callable[[Block], Block] = tuple) -> Contender:
        return self.lane(document, rewrite)[1]

    def peer(self, name: str) -> Any:
        usable = self.info.kind == "cuda" and importlib.util.find_spec(name)
        return importlib.import_module(name) if usable else None


def cupy_chains(worker: Worker, length: int) -> dict[str, Contender]:
    if not (cupy := worker.peer("cupy")):
        return {}
    cupy.cuda.Device(cuda_ordinal(worker.info)).use()
    runtime, stream = cupy.cuda.runtime, cupy.cuda.Stream(non_blocking=True)
    step, grid, n = cupy.RawKernel(SOURCE, "step"), (SMALL // BLOCK,), np.int32(SMALL)
    x, y = (worker.peer("cupyx").empty_pinned(SMALL, np.float32) for _ in "xy")
    on_device = cupy.empty(SMALL, np.float32)
    upload = on_device.data.ptr, x.ctypes.data, x.nbytes, runtime.memcpyHostToDevice, stream.ptr
    download = y.ctypes.data, on_device.data.ptr, y.nbytes, runtime.memcpyDeviceToHost, stream.ptr

    def enqueue() -> None:
        runtime.memcpyAsync(*upload)
        for _ in range(length):
            step(grid, (BLOCK,), (on_device, on_device, n), stream=stream)
        runtime.memcpyAsync(*download)

    def launches() -> None:
        enqueue()
        stream.synchronize()

    launches()  # Compiles the kernel, which a capture could not.
    stream.begin_capture()
    enqueue()
    graph = stream.end_capture()

    def replay() -> None:
        graph.launch(stream)
        stream.synchronize()

    return {"CuPy launches": Contender(launches, x, y), "CuPy graph": Contender(replay, x, y)}


def torch_graph(
    worker: Worker,
    shape: tuple[int, ...],
    operations: Callable[[Any], Any],
    name: str = "PyTorch graph",
) -> dict[str, Contender]:
    torch = worker.peer("torch")
    if not (torch and torch.cuda.is_available()):
        return {}
    torch.cuda.set_device(cuda_ordinal(worker.info))
    x, y = (torch.zeros(shape, pin_memory=True) for _ in "xy")
    on_device, graph = torch.zeros(shape, device="cuda"), torch.cuda.CUDAGraph()
    stream = torch.cuda.current_stream()

    def enqueue() -> None:
        y.copy_(operations(on_device.copy_(x, non_blocking=True)), non_blocking=True)

    def replay() -> None:
        graph.replay()
        stream.synchronize()

    enqueue()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        enqueue()
    return {name: Contender(replay, x.numpy(), y.numpy())}


def race(
    contenders: Mapping[str, Contender], reference: Callable[[Floats], Floats]
) -> dict[str, Samples]:
    """Checks each answer, then has the contenders take turns."""
    timers = {}
    for name, (run, x, y) in contenders.items():
        x[...] = np.random.default_rng(0).standard_normal(x.shape)
        y[...] = np.nan
        run()
        np.testing.assert_allclose(y, reference(x), rtol=1e-4, atol=1e-4, err_msg=name)
        warm_until = time.monotonic() + SECONDS_TO_WARM
        while time.monotonic() < warm_until:
            run()
        timers[name] = timed(run, calls=1 + int(SECONDS_A_READING / timed(run, calls=3)()))
    return compare(timers)


def report(title: str, times: Mapping[str, Samples]) -> None:
    first = next(iter(times.values())).median
    rows = [(name, t.show(in_seconds), f"{t.median / first:.2f}x") for name, t in times.items()]
    print_table(title, ("Contender", "Time", "Against the first"), rows)


def chain_of_kernels(worker: Worker, length: int = 100) -> None:
    def add_ones(x: Any) -> Any:
        for _ in range(length):
            x.add_(1)
        return x

    def launch_steps(x: Any) -> Any:
        cupy, pointer = worker.peer("cupy"), np.uint64(x.data_ptr())
        step = cupy.RawKernel(SOURCE, "step")
        with cupy.cuda.Stream.from_external(worker.peer("torch").cuda.current_stream()):
            for _ in range(length):
                step((SMALL // BLOCK,), (BLOCK,), (pointer, pointer, np.int32(SMALL)))
        return x

    document = kernels(chain("x", "y", length, SMALL), SMALL)
    ours = {
        "graphreel": worker.graph(document),
        "with ordinary edges": worker.graph(document, with_ordinary_edges),
    }
    peers = cupy_chains(worker, length)
    if peers:
        peers |= torch_graph(worker, (SMALL,), launch_steps)
    peers |= torch_graph(worker, (SMALL,), add_ones, "PyTorch graph of its own add_")
    report(f"A chain of {length} small kernels", race(ours | peers, lambda x: x + length))


def branches(worker: Worker, length: int = 12) -> None:
    names = "abcdefgh"
    steps = [step for name in names for step in chain("x", name, length, SMALL)]
    steps.append({"kernel": "gather", "threads": SMALL, "args": ["y", SMALL, *names]})
    document = kernels(steps, SMALL, names)
    contenders = {
        "graphreel": worker.graph(document),
        "captured on one stream": worker.graph(document, in_one_stream),
    }
    report(f"Eight branches of {length} kernels", race(contenders, lambda x: 8 * (x + length)))


def norm_and_activation(worker: Worker, shape: tuple[int, int]) -> None:
    def layer(x: Any, rsqrt: Callable[[Any], Any], tanh: Callable[[Any], Any]) -> Any:
        centred = x - x.mean(-1, keepdims=True)
        h = centred * rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
        return 0.5 * h * (1 + tanh(0.7978846 * (h + 0.044715 * h * h * h)))

    tensor = f"float32[{shape[0]}, {shape[1]}]"
    steps = (
        "centred = x - mean(x, axis=-1, keepdims=True)",
        "h = centred / sqrt(mean(centred * centred, axis=-1, keepdims=True) + 1e-5)",
        "y = 0.5 * h * (1 + tanh(0.7978846 * (h + 0.044715 * h * h * h)))",
    )
    ours = worker.graph(
        {
            "inputs": {"x": tensor},
            "outputs": {"y": tensor},
            "steps": [{"compute": step} for step in steps],
        }
    )
    peers = torch_graph(worker, shape, lambda x: layer(x, lambda t: t.rsqrt(), lambda t: t.tanh()))
    times = race({"graphreel": ours} | peers, lambda x: layer(x, lambda t: t**-0.5, np.tanh))
    report(f"Layer norm and GELU on {tensor}", times)


def copies_or_mapping(worker: Worker, lanes: int = 4) -> None:
    def at_once(document: Document, copy_kernels: CopyKernels) -> Contender:
        opened = [worker.lane(document, copy_kernels=copy_kernels) for _ in range(lanes)]

        def run() -> None:
            for lane, _ in opened:
                lane.start(1, STATELESS)
            for lane, _ in opened:
                while not lane.poll():
                    pass

        return opened[0][1]._replace(run=run)

    ways = {
        "copy nodes": CopyKernels(worker.driver, 0),
        "kernels": CopyKernels(worker.driver, 1 << 30),
    }
    rows = []
    for n in (16, 1 << 10, 1 << 14, 1 << 16, 1 << 18, 1 << 20):
        document = kernels(chain("x", "y", 1, n), n)
        contenders = {way: worker.lane(document, copy_kernels=ways[way])[1] for way in ways}
        contenders |= {f"{lanes} at once: {way}": at_once(document, ways[way]) for way in ways}
        times = race(contenders, lambda x: x + 1)
        rows.append((in_bytes(4 * n), *(each.show(in_seconds) for each in times.values())))
    title = "One kernel, its tensors moved by copy nodes or by kernels on mapped memory"
    print_table(title, ("Each way", *times), rows)


def host_time(worker: Worker) -> None:
    def starts(length: int) -> Callable[[], float]:
        lane, (run, _, y) = worker.lane(kernels(chain("x", "y", length, 32), 32))
        run()
        np.testing.assert_array_equal(y, length)

        def one() -> float:
            began = time.perf_counter()
            lane.start(1, STATELESS)
            elapsed = time.perf_counter() - began
            worker.driver.synchronize(lane.stream)
            return elapsed

        return lambda: statistics.median(one() for _ in range(200))

    times = compare({f"steps: {length:,}": starts(length) for length in (1, 100, 1000)})
    report("Host time to start a replay", times)


def over_http(spec: str, folder: Path, length: int = 10) -> None:
    x = np.arange(SMALL, dtype=np.float32)
    body = safetensors.numpy.save({"x": x})
    with Server(folder, "--device", spec) as server:
        name = server.submit(kernels(chain("x", "y", length, SMALL), SMALL))
        request = (
            f"POST /v1/pipelines/{name}/replay HTTP/1.1\r\nHost: 127.0.0.1:{server.port}\r\n"
            f"Content-Type: application/x-safetensors\r\nContent-Length: {len(body)}\r\n\r\n"
        ).encode() + body
        with socket.create_connection(("127.0.0.1", server.port)) as connection:

            def call() -> bytes:
                connection.sendall(request)
                head, _, reply = connection.recv(1 << 16).partition(b"\r\n\r\n")
                size = int(head.lower().partition(b"content-length:")[2].split()[0])
                return reply + connection.recv(size - len(reply), socket.MSG_WAITALL)

            np.testing.assert_array_equal(safetensors.numpy.load(call())["y"], x + length)
            one = timed(call)
            times = compare({"graphreel": lambda: statistics.median(one() for _ in range(2000))})
    report(f"{length} kernels, 4 KiB each way, over loopback HTTP", times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    spec = parser.parse_args().device
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        compiler = Compiler(folder, timeout=60, memory=4 << 30, cache_limit=1 << 30)
        worker = Worker(spec, folder, stack.enter_context(closing(compiler)))
        print(f"Device: {worker.info.name}.")
        if worker.info.kind == "software":
            print("These are a CPU's figures. They show that the rows run, and nothing of a GPU.")
        elif missing := [name for name in ("cupy", "torch") if not worker.peer(name)]:
            print(f"Not installed, and so left out: {', '.join(missing)}.")
        for row in (chain_of_kernels, branches, copies_or_mapping, host_time):
            row(worker)
        for shape in (1, 768), (8, 1024), (32, 4096), (512, 4096):
            norm_and_activation(worker, shape)
        over_http(spec, folder / "server")


if __name__ == "__main__":
    main()
