"""One block for several small stages, with barriers between them and their loops around them."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace

from gpu.compute.codegen.elementwise import thread_lines
from gpu.compute.codegen.module import Module, indent
from gpu.compute.codegen.rows import RowCode, declare_row, scan_lines
from gpu.compute.codegen.runs import SINGLE
from gpu.compute.codegen.writer import Context, Local, Writer, boolean
from gpu.compute.geometry import ONE_BLOCK, WARP
from gpu.compute.kernels import AlongRows, Rows
from gpu.compute.merging import MAX_ROUNDS, tensors_of, work_of
from gpu.compute.operations import stored_as
from gpu.compute.sizes import elements, power_of_two
from gpu.compute.stages import Nest, Node, Stage, nodes_in, stage_of, stages_in
from gpu.compute.syntax import blaming
from gpu.compute.terms import AlarmNumber, raises_alarms
from gpu.compute.values import INT64, UINT64
from gpu.pipeline.expressions import (
    ONE,
    ZERO,
    Expression,
    cdiv,
    integer,
    maximum,
    minimum,
    names_in,
)
from gpu.pipeline.model import (
    ChoiceStep,
    IfStep,
    Reference,
    RepeatStep,
    Requirement,
    Step,
    WhileStep,
    loop_limit,
)
from gpu.pipeline.sizes import round_up
from gpu.pipeline.types import INTEGER_RANGES

_MAX_THREADS = 1024
_MAX_LOCAL_BYTES = 64 << 10
_STATIC_BYTES = 17 << 10
"""The most shared memory that reductions take."""


def launch(context: Context, nodes: Sequence[Node], private: Set[str]) -> list[Step]:
    """`private` has the temporaries that no other kernel uses."""
    return _OneBlock(context, nodes, private).steps()


@dataclass
class _Checks:
    """What the host still checks of a list of steps, as it would if they were launched apart."""

    requires: list[Requirement] = field(default_factory=list)
    loops: list[Step] = field(default_factory=list)

    def steps(self, module: Module, like: Step) -> tuple[Step, ...]:
        return *([module.check(like, self.requires)] if self.requires else []), *self.loops


class _OneBlock:
    def __init__(self, context: Context, nodes: Sequence[Node], private: Set[str]) -> None:
        self._context, self._nodes, self._private = context, nodes, private
        self._stages = stages_in(nodes)
        self._writer = Writer(context, self._stages)
        sizes = [work_of(stage).constant for stage in self._stages]
        most = max(_MAX_THREADS if size is None else size for size in sizes)
        self._threads = min(max(1 << (most - 1).bit_length(), WARP), _MAX_THREADS)
        last = nodes[-1]
        self._last = last.statement.step if isinstance(last, Stage) else last.step

    def steps(self) -> list[Step]:
        writer, overwrites = self._writer, _overwrites(self._nodes)
        loops = any(isinstance(node, Nest) for node in self._nodes)
        before, after, shared = self._keep_in_shared_memory(overwrites) if loops else ([], [], 0)
        checks = _Checks()
        lines = self._lines(self._nodes, checks)
        body = [writer.wait(ZERO if loops else ONE), *before, *lines, *after]
        kernel = writer.launch(
            "one_block",
            body,
            (ONE,),
            self._threads,
            shared=shared,
            headers=[
                "loops",
                *["rows"] * any(isinstance(s.kernel, AlongRows) for s in self._stages),
            ],
            overwrites=overwrites,
            named_after=self._last,
        )
        if not checks.loops:
            return [replace(kernel, requires=tuple(checks.requires))]
        return [*checks.steps(self._context.module, self._last), kernel]

    def _keep_in_shared_memory(self, overwrites: Set[str]) -> tuple[list[str], list[str], int]:
        """Moves there the tensors that it writes, smallest first, until the kernel ends."""
        writer, catalogue = self._writer, self._context.catalogue
        written = dict.fromkeys(tensor for stage in self._stages for tensor in stage.stores)
        sizes = {name: elements(catalogue.tensors[name].shape).constant or 0 for name in written}
        room = min(_MAX_LOCAL_BYTES, catalogue.device.limits.shared_opt_in - _STATIC_BYTES)
        before, after, used = [], [], 0
        for tensor, size in sorted(sizes.items(), key=lambda item: item[1]):
            dtype = catalogue.tensors[tensor].dtype
            fits = 0 < size <= 2 * ONE_BLOCK and used + size * dtype.itemsize <= room
            if not fits or tensor in writer.marked:
                continue
            name, element = writer.fresh("local"), stored_as(dtype)
            writer.locals[tensor] = Local(name)
            before.append(
                f"{element}* {name} = reinterpret_cast<{element}*>(dynamic_shared + {used});"
            )
            used += round_up(size * dtype.itemsize, 16)
            if tensor not in self._private:
                after.append(f"copy({writer.pointer(tensor)}, {name}, {size});")
                if tensor not in overwrites:
                    before.append(f"copy({name}, {writer.pointer(tensor)}, {size});")
        return [*before, "__syncthreads();"], after, used

    def _lines(self, nodes: Sequence[Node], checks: _Checks) -> list[str]:
        lines = []
        for node in nodes:
            if isinstance(node, Nest):
                lines += self._nest(node, checks)
                continue
            stage = stage_of(node)
            assert stage
            with blaming(stage.statement.step, stage.statement.text):
                lines += [*self._stage(stage), "__syncthreads();"]
            self._require(stage.statement.step, checks, *stage.requires)
        return lines

    def _stage(self, stage: Stage) -> list[str]:
        writer, kernel, threads = self._writer, stage.kernel, self._threads
        if not isinstance(kernel, AlongRows):
            count, lines = thread_lines(writer, stage, threads)
            loop = f"Index thread = threadIdx.x; thread < {writer.size(count)}; thread += {threads}"
            return [f"for ({loop}) {{", *indent(lines), "}"]
        spare = maximum(integer(threads) // power_of_two(kernel.rows), 1)
        lanes = minimum(power_of_two(cdiv(kernel.columns, 4)), spare)
        if isinstance(kernel, Rows):
            code = RowCode(writer, stage)
            code.run = SINGLE
            lines = code.lines(lanes, hold=False)
        else:
            lines = scan_lines(writer, stage)
        rows, step = writer.size(kernel.rows), writer.size(integer(threads) // lanes)
        return [
            f"for (Index first = 0; first < {rows}; first += {step}) {{",
            *indent([declare_row(writer, kernel, SINGLE, threads, lanes, "first"), *lines]),
            "}",
        ]

    def _nest(self, nest: Nest, checks: _Checks) -> list[str]:
        writer, step = self._writer, nest.step
        match step:
            case RepeatStep():
                return self._repeat(step, nest.bodies[0], checks)
            case WhileStep():
                head = self._while(step, nest, checks)
                return [head, *indent(self._lines(nest.bodies[0], checks)), "}"]
            case IfStep():
                first, second = (self._lines(body, checks) for body in nest.bodies)
                test = f"is_set({self._flag(step.flag)})"
            case ChoiceStep():  # Both ways round of a sweep have the same requirements.
                first, second = (
                    self._lines(nest.bodies[0], checks),
                    self._lines(nest.bodies[1], _Checks()),
                )
                test = f"{writer.size(step.selector)} == 0"
                writer.evaluated.clear()
        otherwise = ["} else {", *indent(second)] if second else []
        return [f"if ({test}) {{", *indent(first), *otherwise, "}"]

    def _repeat(self, step: RepeatStep, body: Sequence[Node], checks: _Checks) -> list[str]:
        writer = self._writer
        count, name = writer.size(step.count), writer.fresh("round")
        limit = Requirement(
            step.count, ZERO, integer(MAX_ROUNDS), "repeat", "the count of a repeat"
        )
        self._require(step, checks, *[limit] * (step.count.constant is None))
        inner = _Checks()
        if step.variable:
            writer.rounds[step.variable] = name
        lines = self._lines(body, inner)
        writer.rounds.pop(step.variable or "", None)
        if steps := inner.steps(self._context.module, step):
            bounds = (e for each in inner.requires for e in (each.value, each.low, each.high) if e)
            varies = inner.loops or step.variable in names_in(bounds)
            rounds = step.count if varies else minimum(step.count, 1)
            checks.loops.append(replace(step, count=rounds, steps=steps))
        return [f"for (int64 {name} = 0; {name} < {count}; ++{name}) {{", *indent(lines), "}"]

    def _while(self, step: WhileStep, nest: Nest, checks: _Checks) -> str:
        writer = self._writer
        number = AlarmNumber(self._context.catalogue.alarm_number(loop_limit(step)))
        inner = nodes_in(nest.bodies[0])
        raises = any(isinstance(each, Nest) and isinstance(each.step, WhileStep) for each in inner)
        raises = raises or any(raises_alarms(stage.roots) for stage in stages_in([nest]))
        name, limit = (
            writer.fresh("round"),
            writer.size(minimum(step.limit, INTEGER_RANGES[INT64][1])),
        )
        most = integer(INTEGER_RANGES[UINT64][1])
        self._require(step, checks, Requirement(step.limit, ZERO, most, "max", "'max'"))
        arguments = self._flag(step.flag), name, limit, writer.spell(number)
        test = f"goes_on<{boolean(raises)}>({', '.join(arguments)})"
        return f"for (uint64 {name} = 0; {test}; ++{name}) {{"

    def _flag(self, flag: Reference) -> str:
        local = self._writer.locals.get(flag.tensor)
        return local.name if local else self._writer.pointer(flag.tensor)

    def _require(self, step: Step, checks: _Checks, *requires: Requirement) -> None:
        """Also has the host check that what the kernel works out by itself has a value."""
        low, high = map(integer, INTEGER_RANGES[INT64])
        evaluated = [
            value for value in self._writer.evaluated if not _is_harmless(value, self._writer)
        ]
        self._writer.evaluated.clear()
        ranges = (Requirement(e, low, high, min(e.names), f"the integer {e}") for e in evaluated)
        checks.requires += [r._replace(step=r.step or step.label) for r in (*requires, *ranges)]


def _is_harmless(value: Expression, writer: Writer) -> bool:
    """Whether it is like `4 * i + 1`, which cannot overflow in so few rounds."""
    return all(
        len(factors) <= 1 and set(factors) <= writer.rounds.keys() and abs(coefficient) < 1 << 32
        for factors, coefficient in value.terms
    )


def _overwrites(nodes: Sequence[Node]) -> frozenset[str]:
    """The tensors that are certain to be written whole before anything else is done with them."""
    found: set[str] = set()
    seen: set[str] = set()
    for node in nodes:
        if stage := stage_of(node):
            found |= stage.overwrites - seen
        seen |= tensors_of(node)
    return frozenset(found)
