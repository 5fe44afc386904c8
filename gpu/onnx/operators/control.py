"""Operators that hold graphs: `If`, `Loop` and `Scan`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gpu.compiler.graph import Graph
from gpu.compute import views
from gpu.compute.elementwise import same_size
from gpu.compute.shaping import Axes
from gpu.compute.sizes import at_least_zero
from gpu.compute.values import Load, Value, count, permuted
from gpu.compute.views import axis_of, stretched
from gpu.onnx.call import Call, Operators
from gpu.onnx.refusals import Unsupported
from gpu.onnx.rewrites import needed_by, reads_of
from gpu.pipeline.expressions import Expression, integer

Body: TypeAlias = Callable[[Expression, Sequence[Value]], Sequence[Value]]
"""Takes the round and what is carried. Gives what is carried on, then what the round emits."""

_WRITTEN_OUT = 8
"""An innermost loop of so few rounds is lowered once for each, so that they fuse and fold."""
_MAX_ROUNDS = integer(1_000_000)


def repeated(call: Call, rounds: Expression, carried: Sequence[Value], body: Body) -> list[Value]:
    """What is carried after the last round, then each emitted value with the rounds as axis 0."""
    trace, kept = call.trace, len(carried)
    inner = (node for graph in call.node.graphs() for each in graph.walk() for node in each.nodes)
    is_innermost = all(node.operator not in ("Loop", "Scan") for node in inner)
    if rounds.constant in range(1, _WRITTEN_OUT + 1) and is_innermost:
        emitted = []
        for turn in range(rounds.evaluate({})):
            results = body(integer(turn), carried)
            carried = [trace.settle(each) for each in results[:kept]]
            emitted.append(results[kept:])
        return [
            *carried,
            *(call("stack(parts)", parts=parts) for parts in zip(*emitted, strict=True)),
        ]
    variables, stacks = _variables(call, carried), []
    with trace.repeat(rounds) as position:
        results = body(position, variables)
        for each in results[kept:]:
            if any(position.names & size.names for size in each.shape):
                raise Unsupported("a shape that changes from round to round")
            stacks.append(stack := trace.variable(each.dtype, (rounds, *each.shape)))
            trace.store(stack.tensor, views.index(trace, stack, [count(position)]), each)
        _carry(call, variables, results[:kept])
    return [*variables, *stacks]


def _variables(call: Call, values: Sequence[Value]) -> list[Load]:
    variables = [call.trace.variable(each.dtype, each.shape) for each in values]
    for variable, value in zip(variables, values, strict=True):
        call.trace.store(variable.tensor, variable, value)
    return variables


def _carry(call: Call, variables: Sequence[Load], values: Sequence[Value]) -> None:
    """All are worked out before any is stored, since each may read the others."""
    trace = call.trace
    for variable, value in zip(variables, values, strict=True):
        _check_alike(call, variable, value, "a shape that changes from round to round")
    for variable, value in zip(variables, [*map(trace.spill, values)], strict=True):
        trace.store(variable.tensor, variable, stretched(trace, value, variable.shape))


def _check_alike(call: Call, a: Value, b: Value, otherwise: str) -> None:
    sizes = zip(a.shape, b.shape, strict=False)
    differ = any(
        (x - y).constant or (x.names ^ y.names) - call.trace.catalogue.dims for x, y in sizes
    )
    if a.rank != b.rank or a.dtype != b.dtype or differ:
        raise Unsupported(otherwise)
    for axis, size in enumerate(a.shape):
        same_size(call.trace, size, b, axis)


def _truth(call: Call, value: Value) -> bool | None:
    """None unless it is the same in every request."""
    known = call.known(value)
    return None if known is None or known.dtype == object else bool(known.item())


def _if(call: Call, condition: Value, then_branch: Graph, else_branch: Graph) -> list[Value]:
    if (truth := _truth(call, condition)) is not None:
        return call.scope.run(then_branch if truth else else_branch, [])
    results = []
    for a, b in zip(call.scope.run(then_branch, []), call.scope.run(else_branch, []), strict=True):
        _check_alike(call, a, b, "branches of different shapes")
        results.append(
            call("where(truth, a, b)", truth=call("reshape(c, ())", c=condition), a=a, b=b)
        )
    return results


def _loop(
    call: Call, trips: Value | None, going: Value | None, *carried: Value, body: Graph
) -> list[Value]:
    true = call("True")
    if trips and call.known(trips) is not None and (not going or _never_stops(call, going, body)):
        rounds = at_least_zero(call.sizes(trips)[0], call.trace.naturals)

        def turn(position: Expression, values: Sequence[Value]) -> list[Value]:
            return call.scope.run(body, [call("int64(at)", at=position), true, *values])[1:]

        return repeated(call, rounds, carried, turn)
    if any(map(call.wants, range(len(carried), len(call.node.outputs)))):
        raise Unsupported("data that decides the length of an output")
    limit = call("reshape(trips, ())", trips=trips) if trips else call("int64(2 ** 62)")

    def goes_on(truth: Value, done: Value) -> Value:
        truth = call("reshape(truth, ())", truth=truth) if going or not trips else true
        return call("(truth & (done < limit))[None]", truth=truth, done=done, limit=limit)

    start = call("int64(0)")
    flag, done, *values = variables = _variables(
        call, [goes_on(going or true, start), start, *carried]
    )
    with call.trace.while_(flag, _MAX_ROUNDS):
        truth, *results = call.scope.run(body, [done, true, *values])
        following = call("done + 1", done=done)
        _carry(call, variables, [goes_on(truth, following), following, *results[: len(carried)]])
    return list(values)


def _never_stops(call: Call, going: Value, body: Graph) -> bool:
    """Whether a loop's condition is true at first, and is then only handed on or set to true."""
    test = needed_by(body, body.outputs[:1])
    counter, _, *carried = (port.name for port in body.inputs)
    read = {body.outputs[0], *(name for node in test.nodes for name in reads_of(node))}
    if not _truth(call, going) or not read.isdisjoint([counter, *carried]):
        return False
    return bool(_truth(call, *call.scope.run(test, [call("True")] * len(body.inputs))))


def _scan(
    call: Call,
    *inputs: Value,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Axes = (),
    scan_input_directions: Axes = (),
    scan_output_axes: Axes = (),
    scan_output_directions: Axes = (),
) -> list[Value]:
    kept = len(inputs) - num_scan_inputs
    rows = []
    for x, axis, backwards in _with_sides(inputs[kept:], scan_input_axes, scan_input_directions):
        x = permuted(x, [axis, *(other for other in range(x.rank) if other != axis)])
        rows.append(call("x[::-1]", x=x) if backwards else x)
        same_size(call.trace, rows[0].shape[0], x, 0)

    def turn(position: Expression, values: Sequence[Value]) -> list[Value]:
        return call.scope.run(body, [*values, *(call("x[at]", x=x, at=position) for x in rows)])

    results = repeated(call, rows[0].shape[0], inputs[:kept], turn)
    outputs = results[:kept]
    for y, axis, backwards in _with_sides(results[kept:], scan_output_axes, scan_output_directions):
        y = call("y[::-1]", y=y) if backwards else y
        outputs.append(permuted(y, [*range(1, axis + 1), 0, *range(axis + 1, y.rank)]))
    return outputs


def _with_sides(
    values: Sequence[Value], axes: Axes, directions: Axes
) -> list[tuple[Value, int, int]]:
    zeros = (0,) * len(values)
    each = zip(values, axes or zeros, directions or zeros, strict=True)
    return [(x, axis_of(axis, x.rank), direction) for x, axis, direction in each]


OPERATORS: Operators = {"If": _if, "Loop": _loop, "Scan": _scan}
