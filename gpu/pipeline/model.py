"""A parsed pipeline: its declarations and its tree of steps, with sizes still symbolic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias

from gpu.compiler.binary import Dim3, Parameter, Unit
from gpu.compiler.graph import Graph
from gpu.errors import Code
from gpu.pipeline.expressions import ZERO, Expression, symbol
from gpu.pipeline.formulas import Formula
from gpu.pipeline.plan import Alarm, Contents, Values
from gpu.pipeline.types import Array, DType

STATUS = "$status"
"""A hidden uint32[1] tensor that starts at 0. A kernel raises `alarms[k]` by
`atomicCAS(status, 0, k + 1)`; steps that share it may still run side by side."""

OWN_CODE = ""
"""The name of the module that a document's own code members make."""

Shape: TypeAlias = tuple[Expression, ...]


def spell(dtype: DType, shape: Iterable[Expression | int]) -> str:
    """A type as documents write it, such as `float32[n, 3]`."""
    return f"{dtype.name}[{', '.join(map(str, shape))}]"


def marks_of(state: str) -> str:
    """The hidden uint8 tensor that is a state tensor's `Home.MARKS`."""
    return f"$marks {state}"


def element_name(name: str, index: int) -> str:
    """The hidden scalar that stands for one element of an input that goes by value."""
    return f"${name}[{index}]"


class Tensor(NamedTuple):
    dtype: DType
    shape: Shape


class Input(NamedTuple):
    dtype: DType
    shape: Shape | None
    """None for a scalar."""
    default: Array | int | float | None = None
    minimum: int | float | None = None
    maximum: int | float | None = None


class Stored(NamedTuple):
    """A constant or state: its shape is fixed, and it has a first value."""

    tensor: Tensor
    contents: Contents


class Reference(NamedTuple):
    """`x`, `x[start:stop]` with either end open, or `x[start]` if `indexed`."""

    tensor: str
    start: Expression | None = None
    stop: Expression | None = None
    indexed: bool = False

    @property
    def whole(self) -> bool:
        return self.start is None and self.stop is None

    def __str__(self) -> str:
        if self.indexed:
            return f"{self.tensor}[{self.start}]"
        return self.tensor if self.whole else f"{self.tensor}[{self.start or ''}:{self.stop or ''}]"


class Scalar(NamedTuple):
    """A scalar input, by value. An integer one may also stand in an `Expression`."""

    name: str

    @property
    def names(self) -> frozenset[str]:
        return symbol(self.name).names


Numeric: TypeAlias = Scalar | Expression | Formula | float | bool


class Numbers(NamedTuple):
    """One or more numbers side by side: a typed number, an array or a vector."""

    values: tuple[Numeric, ...]
    dtype: DType | None
    """None to take the parameter's."""


class Record(NamedTuple):
    """A struct by value. A reference is a pointer, and so is None."""

    members: tuple[Reference | Numbers | Record | bytes | None, ...]
    alignment: int


Argument: TypeAlias = Reference | Numeric | Numbers | Record | bytes | None


class Module(NamedTuple):
    units: tuple[Unit, ...]
    """With no kernels or variables named yet."""
    symbols: Mapping[str, str]
    """The constant or input that fills each variable."""


class Requirement(NamedTuple):
    """`low <= value <= high` on every request, or else InvalidParameter. None is no bound."""

    value: Expression
    low: Expression | None
    high: Expression | None
    field: str
    """The tensor or input to blame."""
    what: str
    """What the value is, to start a sentence, such as `axis 0 of 'b'`."""
    step: str | None = None
    """The step to blame, where several were fused into the one that has it."""


class Batch(NamedTuple):
    """Requests may share a launch along this dim, up to `max` rows in all."""

    dim: str
    max: int


class Origin(Enum):
    """Whose module a kernel is in."""

    USER = auto()
    GENERATED = auto()
    SUPPORT = auto()


@dataclass(frozen=True, kw_only=True, slots=True)
class _Step:
    pointer: str
    label: str
    """What errors and graphs call it: its `name`, else its pointer."""


@dataclass(frozen=True, kw_only=True, slots=True)
class KernelStep(_Step):
    kernel: str
    args: tuple[Argument, ...]
    grid: Shape
    """One to three sizes: in threads to cover if `covers`, else in blocks."""
    block: Shape
    """Empty for the kernel's own, or else the default."""
    covers: bool = False
    shared: Expression = ZERO
    cluster: Dim3 | None = None
    cooperative: bool | None = None
    """None leaves it to the kernel's code."""
    origin: Origin = Origin.USER
    module: str = OWN_CODE
    signature: tuple[Parameter, ...] | None = None
    """The types that the step says its kernel has. A size of 0 is any."""
    reads: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()
    """These two overrule what the signature says of a tensor."""
    overwrites: frozenset[str] = frozenset()
    """Tensors of which it writes every element before it reads any, so they need no zeroing."""
    requires: tuple[Requirement, ...] = ()
    statement: str | None = None
    """The `compute` text that it carries out."""


class Matrix(NamedTuple):
    """A batch of matrices inside a tensor, with every distance in elements.

    Element [b, i, j] is at `offset + b * stride + i * leading + j`; `transposed` swaps i and j.
    """

    tensor: str
    offset: Expression
    leading: Expression
    stride: Expression
    transposed: bool = False


@dataclass(frozen=True, kw_only=True)
class ProductStep(_Step):
    """`target = left @ right` by cuBLAS, of [m, k] by [k, n]. Skipped where a size is 0."""

    target: Matrix
    left: Matrix
    right: Matrix
    m: Expression
    n: Expression
    k: Expression
    batch: Expression
    tf32: bool = False
    overwrites: frozenset[str] = frozenset()
    requires: tuple[Requirement, ...] = ()
    statement: str | None = None
    """The `compute` text that it carries out."""


@dataclass(frozen=True, kw_only=True)
class ComputeStep(_Step):
    text: str


@dataclass(frozen=True, kw_only=True)
class ModelStep(ComputeStep):
    """An `onnx` step. It is lowered together with the `compute` steps around it."""

    graph: Graph
    files: Mapping[str, Path]
    """Those that hold its weights, by the names that it knows them by. Its own has none."""
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    """These two have the pipeline's name for each of the model's."""
    returned: tuple[str, ...]
    """Its outputs that become the pipeline's, once lowering has found their types."""


@dataclass(frozen=True, kw_only=True)
class CopyStep(_Step):
    source: Reference
    target: Reference


@dataclass(frozen=True, kw_only=True)
class FillStep(_Step):
    target: Reference
    value: Scalar | Expression | float | bool


@dataclass(frozen=True, kw_only=True)
class RepeatStep(_Step):
    count: Expression
    variable: str | None
    steps: tuple[Step, ...]


@dataclass(frozen=True, kw_only=True)
class WhileStep(_Step):
    flag: Reference
    limit: Expression
    steps: tuple[Step, ...]


@dataclass(frozen=True, kw_only=True)
class IfStep(_Step):
    flag: Reference
    steps: tuple[Step, ...]
    otherwise: tuple[Step, ...]


@dataclass(frozen=True, kw_only=True)
class ChoiceStep(_Step):
    """Stands for `options[selector]`, which is settled at capture. Only lowering makes one."""

    selector: Expression
    options: tuple[tuple[Step, ...], ...]


Step: TypeAlias = (
    KernelStep
    | ProductStep
    | ChoiceStep
    | ComputeStep
    | CopyStep
    | FillStep
    | RepeatStep
    | WhileStep
    | IfStep
)


@dataclass(frozen=True, kw_only=True)
class Parsed:
    """Every name in it is declared, or is the target of a `compute` step."""

    name: str | None
    device: str | None
    modules: Mapping[str, Module]
    """`OWN_CODE` comes first."""
    dims: tuple[str, ...]
    inputs: Mapping[str, Input]
    outputs: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor]
    """A name that starts with `$` is hidden: no document can spell it."""
    constants: Mapping[str, Stored]
    state: Mapping[str, Stored]
    steps: tuple[Step, ...]
    warm: tuple[Values, ...]
    checkpoint: bool
    blobs: frozenset[str]
    batch: Batch | None
    stack: int
    """The bytes that a thread of a recursive kernel has for its calls."""
    tf32: bool = False
    """Whether float32 products may round their operands for the tensor cores."""
    temporaries: frozenset[str] = frozenset()
    """The targets of `compute` steps that have no memory unless a build is asked to show them."""
    float16: bool = False
    """Whether the float32 products of models become float16 ones."""
    generated: str | None = None
    """The CUDA C++ of the kernels whose origin is GENERATED."""
    alarms: tuple[Alarm, ...] = ()

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """Every tensor of every section."""
        return {
            **{n: Tensor(i.dtype, i.shape) for n, i in self.inputs.items() if i.shape is not None},
            **self.outputs,
            **self.buffers,
            **{n: stored.tensor for n, stored in {**self.constants, **self.state}.items()},
        }


def loop_limit(step: WhileStep) -> Alarm:
    """What the device raises when a loop would pass its `max`."""
    limit = str(step.limit) if step.limit.constant is None else step.limit.constant
    detail = f"'{step.flag}' was still set after {limit} rounds"
    return Alarm(Code.LoopLimit.name, step.label, detail, {"limit": limit})


def bodies_of(step: Step) -> tuple[tuple[Step, ...], ...]:
    match step:
        case RepeatStep() | WhileStep():
            return (step.steps,)
        case IfStep():
            return step.steps, step.otherwise
        case ChoiceStep():
            return step.options
    return ()


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """Every step, nested ones too, in document order."""
    for step in steps:
        yield step
        for body in bodies_of(step):
            yield from walk(body)


def references_in(arguments: Iterable[Argument]) -> Iterator[Reference]:
    """Those inside structs too."""
    for argument in arguments:
        if isinstance(argument, Reference):
            yield argument
        elif isinstance(argument, Record):
            yield from references_in(argument.members)


def references(step: Step) -> tuple[Reference, ...]:
    """The tensors that a step names itself, outside its nested steps and `compute` text."""
    match step:
        case KernelStep():
            return tuple(references_in(step.args))
        case ProductStep():
            return tuple(Reference(each.tensor) for each in (step.target, step.left, step.right))
        case CopyStep():
            return step.source, step.target
        case FillStep():
            return (step.target,)
        case WhileStep() | IfStep():
            return (step.flag,)
    return ()
