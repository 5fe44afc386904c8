"""What can be known of each row without running it: its nodes, traffic and registers."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from app.wire.pipeline_file import digest_of_file
from bench.measure import in_seconds, print_table
from bench.models.race import drawn
from bench.models.workloads import Model, Row
from gpu.build import build
from gpu.compiler.service import Compiler
from gpu.driver.interface import DeviceInfo
from gpu.errors import in_bytes
from gpu.pipeline.plan import Address, Copy, Home, Launch, Product
from gpu.pipeline.program import Program
from gpu.pipeline.types import DTYPES


class Facts(NamedTuple):
    kernels: int
    library_calls: int
    moved: int
    """The bytes of a replay's tensors that its nodes name, once for each node. It leaves out
    constants and state, of which a node may use any part."""
    memory: int
    registers: int
    spills: int
    """Of any kernel of the pipeline, whether or not this shape uses it."""


def program_of(model: Model, compiler: Compiler, device: DeviceInfo) -> Program:
    members = {"constants": {n: {"type": c.type, "fill": 0} for n, c in model.constants.items()}}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        if model.onnx:
            path.write_bytes(model.onnx(drawn(model.constants, 0)))
            members = {"steps": [{"onnx": digest_of_file(path)}]}
        return build(
            model.document | members,
            compile=compiler.compile,
            read_model=compiler.read_model,
            device=device,
            blob_path=lambda digest: path,
            max_nodes=100_000,
            max_depth=8,
        )


def facts_of(program: Program, row: Row) -> Facts:
    values = program.read_dims({name: each.shape for name, each in row.inputs.items()})
    plan = program.plan(values, program.layout(values))
    launches = [node.op for node in plan.nodes if isinstance(node.op, Launch)]
    products = [node.op for node in plan.nodes if isinstance(node.op, Product)]
    named = [{arg for arg in op.args if isinstance(arg, Address)} for op in launches]
    named += [{side.address for side in (op.target, op.left, op.right)} for op in products]
    moved = sum(plan.tensors[at.name] for each in named for at in each if at.home is Home.LANE)
    moved += sum(node.op.size for node in plan.nodes if isinstance(node.op, Copy))
    signatures = [each for module in program.modules for each in module.kernels.values()]
    used = {op.symbol for op in launches}
    return Facts(
        len(launches),
        len(products),
        moved,
        sum(plan.tensors.values()),
        max((each.registers or 0 for each in signatures if each.symbol in used), default=0),
        max((each.spills for each in signatures), default=0),
    )


@contextmanager
def empty_compiler() -> Iterator[Compiler]:
    with tempfile.TemporaryDirectory() as folder:
        compiler = Compiler(Path(folder), timeout=120, memory=4 << 30, cache_limit=1 << 30)
        with closing(compiler):
            yield compiler


def inspect(rows: Sequence[Row], device: DeviceInfo) -> None:
    programs: dict[str, Program] = {}
    builds, lines = [], []
    with empty_compiler() as compiler:
        for row in rows:
            model = row.model
            if model.name not in programs:
                seconds = []
                for _ in ("cold", "cached"):
                    start = time.perf_counter()
                    programs[model.name] = program_of(model, compiler, device)
                    seconds.append(time.perf_counter() - start)
                compiled = sum(len(module.kernels) for module in programs[model.name].modules)
                builds.append([model.name, compiled, *map(in_seconds, seconds)])
            facts = facts_of(programs[model.name], row)
            weights = sum(
                DTYPES[each.dtype].itemsize * math.prod(each.shape)
                for each in model.constants.values()
            )
            sizes = map(in_bytes, (weights, facts.moved, facts.memory))
            lines.append([row.name, *facts[:2], *sizes, facts.registers, facts.spills])
    header = "Work", "Kernels", "cuBLAS", "Constants", "Other bytes moved", "Lane memory"
    title = f"What a replay is made of, compiled for sm_{device.arch} and not run"
    print_table(title, (*header, "Most registers", "Spills"), lines)
    print_table("Building each pipeline", ("Work", "Kernels compiled", "Cold", "Cached"), builds)
