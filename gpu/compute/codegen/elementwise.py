"""Elementwise kernels."""

from __future__ import annotations

from gpu.compute.codegen.runs import SINGLE, Run, best_run, is_light
from gpu.compute.codegen.writer import Context, Writer
from gpu.compute.geometry import BLOCK, starts_next
from gpu.compute.kernels import Elementwise
from gpu.compute.sizes import is_multiple
from gpu.compute.stages import Stage
from gpu.pipeline.expressions import ONE, Expression, cdiv
from gpu.pipeline.model import Step

_SPACED = Run("i", 4, "lanes")
"""Where no access can be wide, a thread still has several in flight, and each is coalesced."""


def launch(context: Context, stage: Stage) -> list[Step]:
    writer, device = Writer(context, [stage]), context.catalogue.device
    threads, lines = thread_lines(writer, stage, device.multiprocessors * BLOCK)
    blocks = cdiv(threads, BLOCK)
    body = [
        writer.wait(starts_next(blocks, BLOCK, device)),
        f"const Index thread = Index(blockIdx.x) * {BLOCK} + threadIdx.x;",
        f"if (thread >= {writer.size(threads)}) return;",
        *lines,
    ]
    return [writer.launch("elementwise", body, (blocks,), BLOCK)]


def thread_lines(writer: Writer, stage: Stage, at_hand: int) -> tuple[Expression, list[str]]:
    """How many threads a stage takes, and what each `thread` does.

    While there are threads `at_hand` for all the elements, each takes one.
    """
    kernel = stage.kernel
    assert isinstance(kernel, Elementwise)
    run = SINGLE
    if kernel.size.constant is None or kernel.size.constant > at_hand:
        run = best_run("i", stage.stores, writer.catalogue)
        run = _SPACED if run == SINGLE and is_light(stage.roots) else run
    lanes, length = cdiv(kernel.columns, run.length), run.length
    lines, lane = [], "thread"
    if kernel.rows != ONE or run.spacing:
        lines.append(f"const Index lanes = {writer.size(lanes)};")
    if kernel.rows != ONE:
        lines.append("const Index row = thread / lanes;")
        lane = "(thread - row * lanes)"
    lines.append(f"const Index i = {lane}{'' if length == 1 or run.spacing else f' * {length}'};")
    if length > 1:
        if is_multiple(kernel.columns, length):
            count = str(length)
        elif run.spacing:
            count = f"spaced_length<{length}, Index>(i, lanes, {writer.size(kernel.columns)})"
        else:
            count = f"run_length<{length}, Index>(i, {writer.size(kernel.columns)})"
        lines.append(f"const int count = {count};")
    return kernel.rows * lanes, lines + writer.block(stage.stores, run=run)
