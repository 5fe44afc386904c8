"""One generation of a pipeline: its program, the shapes it has seen, and how it has behaved."""

from __future__ import annotations

import asyncio
import itertools
import struct
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from app.engine.replay import Done, Options, Replay
from gpu.errors import Code, Failure
from gpu.pipeline.document import digest_of
from gpu.pipeline.plan import Layout, Values
from gpu.pipeline.problems import did_you_mean
from gpu.pipeline.program import Program
from gpu.pipeline.types import misfit

if TYPE_CHECKING:
    from app.engine.sessions import Sessions
    from app.scheduler.device import Device

MODES = ("graph", "eager", "check")
MAX_LAUNCHES = 1_000_000_000
_SHAPES_REMEMBERED = 1024
_STRIKES = 3
_STRIKE_SECONDS = 60
_CLEAN_RUN = 1000

_numbers = itertools.count(1)

Signature: TypeAlias = tuple[
    tuple[tuple[int, ...], ...], tuple[int | float, ...], tuple[str, ...], bool
]
"""What a request's shape follows from: its inputs' shapes, its structural scalars, the buffers
that it wants back, and whether it is eager."""


@dataclass
class Queue:
    """Counts the replays of all pipelines that have been admitted and have not ended."""

    length: int = 0


@dataclass
class Stats:
    replays: int = 0
    captures: int = 0
    updates: int = 0
    """Captures that reused an evicted exec."""
    graphs: int = 0
    failures: int = 0
    queue_ns: int = 0
    run_ns: int = 0
    latency: list[int] = field(default_factory=lambda: [0] * 64)
    """Replays by the bit length of their nanoseconds."""


@dataclass(eq=False)
class Shape:
    """Stands for all the requests that one graph serves. There is one at a time for each key."""

    pipeline: Pipeline
    layout: Layout
    dims: Values
    eager: bool


class UnknownShape(Exception):
    """Working it out may take long: `measure` it in a thread, `remember` it, and prepare again."""


class Pipeline:
    def __init__(
        self,
        name: str,
        digest: str,
        document: dict[str, Any],
        program: Program,
        pickled: Mapping[int, bytes],
        devices: tuple[Device, ...],
        queue: Queue,
    ) -> None:
        self.number = next(_numbers)
        self.name = name
        self.digest = digest
        self.document = document
        self.program = program
        self.pickled = pickled
        """The program for each architecture, ready to send."""
        self.devices = devices
        self.queue = queue
        self.stats = Stats()
        self.isolated = False
        self.sessions: Sessions | None = None
        self.takes_turns = bool(program.state) or program.exclusive
        """All its lanes share memory that a replay writes."""
        self.turn = asyncio.Lock()
        self.holds_state = False
        """A session's state is nowhere but in this generation's device memory."""
        offsets = {name: region.offset for name, region in program.state.items()}
        self.schema = digest_of({"state": document.get("state"), "offsets": offsets})
        """Equal for generations that can take over each other's state."""
        self.last: Values | None = None
        """What it was last captured for."""
        self.references = 1
        """One is the registry's, for as long as this generation has the name."""
        self.on_unused: Callable[[Pipeline], object] | None = None

        self._tensors = [
            (name, declared.dtype, declared.default)
            for name, declared in program.inputs.items()
            if declared.shape is not None
        ]
        self._pack = struct.Struct(program.scalar_format).pack
        self._structural = [program.scalars.index(name) for name in program.structural]
        self._shapes: WeakValueDictionary[Hashable, Shape] = WeakValueDictionary()
        self._known: dict[Signature, Shape] = {}
        self._strikes: deque[float] = deque(maxlen=_STRIKES)
        self._clean_run = 0

    def prepare(self, inputs: Mapping[str, Any], options: Options, done: Done) -> Replay:
        """Checks a request."""
        arrays, shapes = [], []
        given = 0
        for name, dtype, default in self._tensors:
            array = inputs.get(name)
            if array is None:
                array = default
            else:
                given += 1
            if not isinstance(array, np.ndarray) or array.dtype != dtype:
                self._check_names(inputs)
                got = "nothing" if array is None else str(getattr(array, "dtype", "a number"))
                raise misfit(name, self._spell(name), got)
            arrays.append(array)
            shapes.append(array.shape)

        scalars, structural = self._scalars(inputs) if given < len(inputs) else self._defaults
        if options.if_version is not None and not self.program.state:
            raise misfit("if_version", "left out, since the pipeline has no state", "given")
        if options.mode == "graph" and options.outputs is None and options.launches == 1:
            signature: Signature = tuple(shapes), structural, (), False
        else:
            buffers = self._check_options(options)
            signature = tuple(shapes), structural, buffers, options.mode != "graph"
        if (shape := self._known.get(signature)) is None:
            if self.program.slow_layout:
                raise UnknownShape(signature)
            shape = self.remember(signature, self.measure(signature))
        if caller := options.caller:
            outputs = shape.layout.outputs
            wanted = options.outputs
            caller.fits(outputs if wanted is None else {name: outputs[name] for name in wanted})
        return Replay(shape, arrays, scalars, options, done)

    def _scalars(self, inputs: Mapping[str, Any]) -> tuple[bytes, tuple[int | float, ...]]:
        """All of them packed for the staging, and the structural ones."""
        self._check_names(inputs)
        scalars = self.program.check_scalars(inputs)
        return self._pack(*scalars), tuple([scalars[at] for at in self._structural])

    @cached_property
    def _defaults(self) -> tuple[bytes, tuple[int | float, ...]]:
        return self._scalars({})

    def measure(self, signature: Signature) -> Shape:
        """Safe in any thread."""
        shapes, structural, buffers, eager = signature
        names = (name for name, _, _ in self._tensors)
        dims = self.program.read_dims(dict(zip(names, shapes, strict=True)))
        scalars = dict(zip(self.program.structural, structural, strict=True))
        return Shape(self, self.program.layout({**dims, **scalars}, buffers), dims, eager)

    def remember(self, signature: Signature, measured: Shape) -> Shape:
        if len(self._known) >= _SHAPES_REMEMBERED:
            del self._known[next(iter(self._known))]
        shape = self._known[signature] = self.intern(measured)
        return shape

    async def shape_for(self, values: Values) -> Shape:
        """For a capture that no request asked for."""
        layout = await asyncio.to_thread(self.program.layout, values)
        dims = {name: values[name] for name in self.program.dims}
        return self.intern(Shape(self, layout, dims, eager=False))

    def intern(self, shape: Shape) -> Shape:
        return self._shapes.setdefault((shape.layout.key, shape.eager), shape)

    def forget_shapes(self) -> None:
        """They refer back to the pipeline, which would keep it until a full collection."""
        self._known.clear()

    def _spell(self, name: str) -> str:
        declared = self.program.inputs[name]
        return f"{declared.dtype}[{', '.join(map(str, declared.shape or ()))}]"

    def _check_names(self, inputs: Mapping[str, Any]) -> None:
        known = self.program.inputs
        if not inputs.keys() <= known.keys():
            raise unknown_name("input", next(name for name in inputs if name not in known), known)

    def _check_options(self, options: Options) -> tuple[str, ...]:
        """Returns the buffers that are wanted as outputs."""
        if options.mode not in MODES:
            raise misfit("mode", "graph, eager or check", options.mode)
        if not 1 <= options.launches <= MAX_LAUNCHES:
            raise misfit("launches", f"1 to {MAX_LAUNCHES}", str(options.launches))
        buffers = set(options.outputs or ()) - self.program.outputs.keys()
        for name in sorted(buffers):
            if name not in self.program.buffers:
                raise unknown_name("output", name, self.program.outputs)
            if options.mode == "graph":
                failure = misfit("outputs", "names of outputs", f"the buffer '{name}'")
                failure.hint = 'Replay with "mode": "eager" to read a buffer.'
                raise failure
        return tuple(sorted(buffers))

    def blame(self, failure: Failure) -> None:
        failure.pipeline = self.name
        self.stats.failures += failure.code.value.recorded

    def release(self) -> None:
        self.references -= 1
        if not self.references and self.on_unused:
            self.on_unused(self)

    def strike(self, failure: Failure) -> None:
        """Notes a fault or a timeout. Too many in a minute isolate the pipeline."""
        self._strikes.append(time.monotonic())
        self._clean_run = 0
        if len(self._strikes) == _STRIKES:
            # The time that timeouts take to happen does not count, or three might never fit.
            waited = (_STRIKES - 1) * failure.members.get("limit", 0)
            self.isolated |= self._strikes[-1] - self._strikes[0] - waited < _STRIKE_SECONDS

    def note_clean_replay(self) -> None:
        self._clean_run += 1
        if self._clean_run >= _CLEAN_RUN:
            self.isolated = False
            self._strikes.clear()


def unknown_name(kind: str, name: str, known: Mapping[str, object]) -> Failure:
    return Failure(
        Code.InvalidParameter,
        f"there is no {kind} {name[:80]!r}{did_you_mean(name, known)}",
        field=name[:80],
        expected=f"one of: {', '.join(itertools.islice(known, 50))}" if known else f"no {kind}",
        got=name[:80],
    )
