"""Chooses the kernel that a step means, by its `signature` and its arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gpu.compiler.binary import Parameter, Signature
from gpu.errors import Code, Failure
from gpu.pipeline.arguments import Arguments, Window, spell_parameters
from gpu.pipeline.expressions import Expression
from gpu.pipeline.model import Argument, Input, KernelStep, Reference, Scalar
from gpu.pipeline.modules import Overload
from gpu.pipeline.types import DTYPES, is_float


def choose(
    step: KernelStep,
    overloads: Sequence[Overload],
    inputs: Mapping[str, Input],
    window: Callable[[Reference], Window],
) -> Overload:
    """Of those that take the arguments, the one that converts them least."""
    if len(overloads) == 1:
        return overloads[0]
    fitting: list[tuple[int, Overload]] = []
    for overload in overloads:
        try:
            parameters = parameters_for(step, overload.signature)
            Arguments(step, parameters, inputs, window)
        except Failure:
            continue
        pairs = zip(parameters, step.args, strict=True)
        fitting.append((sum(_conversion(*pair, inputs) for pair in pairs), overload))
    least = min((cost for cost, _ in fitting), default=0)
    if len(best := [overload for cost, overload in fitting if cost == least]) == 1:
        return best[0]
    listed = " and ".join(
        f"{step.kernel}({spell_parameters(each.signature.parameters)})"
        for each in best or overloads
    )
    raise Failure(
        Code.InvalidParameter,
        f"the arguments fit each of {listed}" if best else f"the arguments fit none of {listed}",
        hint='Choose one with the step\'s `signature`, or with typed numbers such as {"int64": 1}.',
        step=step.label,
        field="args",
        expected="arguments that fit exactly one overload",
        got=f"arguments that fit {len(best)}",
    )


def parameters_for(step: KernelStep, signature: Signature) -> tuple[Parameter, ...]:
    """The kernel's, with the types that the step's `signature` gives them."""
    known, claimed = signature.parameters, step.signature
    if claimed is None:
        if len(step.args) != len(known):
            raise _mismatch(step, "args", known, f"{len(step.args)}")
        return known
    if len(claimed) != len(known) or not all(map(_agrees, claimed, known)):
        raise _mismatch(step, "signature", known, f"({spell_parameters(claimed)})")
    if len(step.args) != len(known):
        raise _mismatch(step, "args", claimed, f"{len(step.args)}")
    return tuple(
        real if real.spelling else replace(given, size=real.size)
        for given, real in zip(claimed, known, strict=True)
    )


def _agrees(claimed: Parameter, real: Parameter) -> bool:
    if claimed.size not in (0, real.size):
        return False
    if real.spelling:
        return all(getattr(claimed, a) == getattr(real, a) for a in ("pointer", "dtype", "lanes"))
    return real.dtype is None or (real.dtype == claimed.dtype and not claimed.pointer)


def _mismatch(step: KernelStep, field: str, known: Sequence[Parameter], got: str) -> Failure:
    expected = f"{len(known)} arguments"
    return Failure(
        Code.InvalidParameter,
        f"{step.kernel}({spell_parameters(known)}) takes {expected}, "
        + (f"but got {got}" if field == "args" else f"which do not agree with the signature {got}"),
        hint=f"Make the step's `{field}` and the kernel's parameters agree.",
        step=step.label,
        field=field,
        expected=expected,
        got=got,
    )


def _conversion(parameter: Parameter, argument: Argument, inputs: Mapping[str, Input]) -> int:
    """0 for a parameter of the argument's own type, 1 for one of its kind, and else 2."""
    if isinstance(argument, Reference):
        return 0 if parameter.dtype and parameter.lanes == 1 else 1 if parameter.dtype else 2
    if isinstance(argument, Scalar | Expression) and (scalar := inputs.get(argument.name or "")):
        own = scalar.dtype
    elif isinstance(argument, Expression | bool):
        own = DTYPES["bool" if isinstance(argument, bool) else "int32"]
    else:
        return 0
    taken = DTYPES.get(parameter.dtype or "")
    return 2 if taken is None or is_float(taken) != is_float(own) else int(taken != own)
