"""Walks the syntax tree of a statement as Python would, making lazy values."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping

import numpy as np

from gpu.compute import views
from gpu.compute.arguments import as_integer, as_size, as_tensor, as_tensors, call
from gpu.compute.collectives import matmul
from gpu.compute.elementwise import apply, cast
from gpu.compute.functions import FUNCTIONS
from gpu.compute.operations import OPERATIONS
from gpu.compute.operators import OPERATORS, operate
from gpu.compute.shaping import swapaxes, transpose
from gpu.compute.sizes import elements
from gpu.compute.sorting import Top
from gpu.compute.squeezing import after_elementwise, after_product, require_kept
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Trace
from gpu.compute.values import (
    FLOAT64,
    INT64,
    Load,
    ScalarInput,
    Value,
    count,
    is_hidden,
    number,
)
from gpu.errors import Code, Failure
from gpu.pipeline.expressions import (
    maximum,
    minimum,
    symbol,
)
from gpu.pipeline.problems import child, did_you_mean
from gpu.pipeline.types import DTYPES, DType, is_integer

ALIASES = {
    "absolute": "abs",
    "amax": "max",
    "amin": "min",
    "atan2": "arctan2",
    "concat": "concatenate",
    "flatten": "ravel",
    "mod": "remainder",
    "pow": "power",
    "true_divide": "divide",
    **{f"a{name[3:]}": name for name in OPERATIONS if name.startswith("arc")},
}
_RECIPES = {
    "clamp": "clip(x, low, high)",
    "diff": "x[1:] - x[:-1]",
    "gelu": "x * (1 + erf(x / 2 ** 0.5)) / 2",
    "linspace": "low + (high - low) * arange(n) / (n - 1)",
    "norm": "sqrt(sum(x * x))",
    "median": "(sort(x)[(n - 1) // 2] + sort(x)[n // 2]) / 2",
    "relu": "maximum(x, 0)",
    "silu": "x * sigmoid(x)",
}
_TYPES: Mapping[str, DType] = {**DTYPES, "float": FLOAT64, "int": INT64}
_CONSTANTS: Mapping[str, object] = {
    **{name: number(getattr(math, name)) for name in ("pi", "e", "inf", "nan")},
    "newaxis": None,
    **_TYPES,
}


def tensor_of(trace: Trace, node: ast.expr) -> Value:
    return as_tensor(_evaluate(trace, node))


def tensors_of(trace: Trace, node: ast.expr, count: int) -> tuple[Value, ...]:
    found = _evaluate(trace, node)
    if not isinstance(found, tuple) or len(found) != count:
        raise LoweringError(f"the right side is not {count} tensors")
    return as_tensors(found)


def look_up(trace: Trace, name: str) -> Value:
    return as_tensor(_look_up(trace, name))


def subscripted(trace: Trace, value: Value, node: ast.expr) -> Value:
    subscripts: list[views.Subscript] = []
    require_kept(trace, value)
    for item in node.elts if isinstance(node, ast.Tuple) else [node]:
        if isinstance(item, ast.Slice):
            bounds = (b and _evaluate(trace, b) for b in (item.lower, item.upper, item.step))
            subscripts.append(
                views.Slice(*(None if b is None else as_size(trace, b) for b in bounds))
            )
        else:
            found = _evaluate(trace, item)
            subscripts.append(found if found is None or found is ... else as_tensor(found))
    require_kept(
        trace, *(each for each in subscripts if isinstance(each, Value) and len(subscripts) > 1)
    )
    result = views.index(trace, value, subscripts)
    return after_elementwise(trace, result, *(s for s in subscripts if isinstance(s, Value)))


def _evaluate(trace: Trace, node: ast.expr) -> object:
    """A `Value`, or what else an argument can be: a tuple, a type, None or `...`."""
    result = _dispatch(trace, node)
    return trace.lighten(result) if isinstance(result, Value) else result


def _dispatch(trace: Trace, node: ast.expr) -> object:
    match node:
        case ast.Constant(value=int(literal) | float(literal)):
            return number(literal)
        case ast.Constant(value=str(text)):
            return DTYPES.get(text, text)
        case ast.Constant(value=constant) if constant is None or constant is ...:
            return constant
        case ast.Name(id=name):
            return _look_up(trace, name)
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(_evaluate(trace, item) for item in items)
        case ast.BinOp():
            return _chain(trace, node)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
            return _operate(trace, op, tensor_of(trace, operand))
        case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in OPERATORS:
            return _operate(trace, op, tensor_of(trace, left), tensor_of(trace, right))
        case ast.Attribute(value=owner, attr=name):
            if _is_numpy(trace, owner) and name in _CONSTANTS:
                return _CONSTANTS[name]
            found = _evaluate(trace, owner)
            if isinstance(found, Top) and name in Top._fields:
                return getattr(found, name)
            return _attribute(trace, as_tensor(found), name)
        case ast.Subscript(value=owner, slice=item):
            found = _evaluate(trace, owner)
            if isinstance(found, tuple):
                return found[views.axis_of(as_integer(_evaluate(trace, item)), len(found))]
            return subscripted(trace, as_tensor(found), item)
        case ast.Call():
            return _call(trace, node)
        case ast.BoolOp() | ast.UnaryOp() | ast.Compare():
            raise LoweringError("combine conditions with &, | and ~, as in `(a < x) & (x < b)`")
        case ast.IfExp():
            raise LoweringError("use `where(condition, a, b)` in place of `a if condition else b`")
    raise LoweringError("only numbers, names, operators, indexing and calls are allowed")


def _look_up(trace: Trace, name: str) -> object:
    catalogue = trace.catalogue
    if name in catalogue.dims or name in trace.variables:
        return count(symbol(name))
    if name in trace.locals:
        return trace.locals[name]
    if name in catalogue.tensors:
        catalogue.pass_on_kept_axes(name, load := Load(*catalogue.tensors[name], name))
        return load
    if name in catalogue.scalars:
        dtype = catalogue.scalars[name].dtype
        return ScalarInput(dtype, (), name, exact=symbol(name) if is_integer(dtype) else None)
    if name in _CONSTANTS:
        return _CONSTANTS[name]
    tensors = (tensor for tensor in catalogue.tensors if not is_hidden(tensor))
    guess = did_you_mean(name, [*trace.locals, *catalogue.scalars, *catalogue.dims, *tensors])
    detail = f"'{name}' is not declared, and no earlier step assigns it{guess}"
    pointer = child(trace.statement.step.pointer, "compute")
    errors = [{"pointer": pointer, "detail": detail}]
    raise Failure(Code.Validation, f"{pointer}: {detail}", errors=errors)


def _is_numpy(trace: Trace, node: ast.expr) -> bool:
    return _is_module(trace, node, "np", "numpy")


def _is_other_module(trace: Trace, node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute):
        return _is_numpy(trace, node.value) and node.attr not in _CONSTANTS
    return _is_module(trace, node, "math", "torch", "cupy", "cp", "jnp", "scipy")


def _is_module(trace: Trace, node: ast.expr, *names: str) -> bool:
    if not isinstance(node, ast.Name) or node.id not in names:
        return False
    catalogue = trace.catalogue
    return all(node.id not in s for s in (trace.locals, catalogue.tensors, catalogue.scalars))


def _attribute(trace: Trace, value: Value, name: str) -> object:
    if name in ("T", "mT", "shape"):
        require_kept(trace, value)
    match name:
        case "T":
            return transpose(trace, value)
        case "mT":
            return swapaxes(trace, value, -1, -2)
        case "shape":
            return tuple(map(count, value.shape))
        case "size":
            return count(elements(value.shape))
        case "dtype":
            return value.dtype
    raise LoweringError(f"a tensor has .T, .mT, .shape, .size and .dtype, but no .{name}")


def _chain(trace: Trace, node: ast.expr) -> Value:
    """`a + b - c ...` by a loop, so that its length is free."""
    links = []
    while isinstance(node, ast.BinOp):
        links.append(node)
        node = node.left
    result = tensor_of(trace, node)
    for link in reversed(links):
        right = tensor_of(trace, link.right)
        if isinstance(link.op, ast.MatMult):
            result = after_product(trace, matmul(trace, result, right), result, right)
        else:
            result = _operate(trace, link.op, result, right)
    return result


def _operate(trace: Trace, op: ast.AST, *operands: Value) -> Value:
    return after_elementwise(trace, operate(trace, op, *operands), *operands)


def _call(trace: Trace, node: ast.Call) -> object:
    arguments = []
    match node.func:
        case ast.Name(id=name):
            pass
        case ast.Attribute(value=owner, attr=name):
            if _is_other_module(trace, owner):
                raise LoweringError(f"there is no module {ast.unparse(owner)}{_spelling_of(name)}")
            arguments += [] if _is_numpy(trace, owner) else [_evaluate(trace, owner)]
        case _:
            raise LoweringError("only functions and methods can be called")
    arguments += [_evaluate(trace, argument) for argument in node.args]
    keywords = {str(keyword.arg): _evaluate(trace, keyword.value) for keyword in node.keywords}
    if name in ("min", "max") and _means_pairwise(trace, node, arguments):
        raise LoweringError(f"write {name}imum(a, b) to compare, or {name}(a, axis=b) to reduce")
    name = ALIASES.get(name, name)
    if name in FUNCTIONS:
        return _call_function(trace, name, arguments, keywords)
    if name not in OPERATIONS and name not in _TYPES:
        missing = (
            f"NumPy's '{name}' is not supported"
            if _is_numpys(name)
            else f"there is no function '{name}'"
        )
        raise LoweringError(f"{missing}{_spelling_of(name)}")
    wanted = OPERATIONS[name].ufunc.nin if name in OPERATIONS else 1
    if keywords or len(arguments) != wanted:
        raise LoweringError(f"{name} takes {('one argument', 'two arguments')[wanted - 1]}")
    values = list(map(as_tensor, arguments))
    if name not in _TYPES:
        return after_elementwise(trace, apply(trace, name, *values), *values)
    if name == "int" and values[0].weak and values[0].dtype == INT64:
        return values[0]  # Python's own, which leaves its numbers as they are.
    return after_elementwise(trace, cast(trace, values[0], _TYPES[name]), *values)


def _is_numpys(name: str) -> bool:
    return name in np.__all__


def _spelling_of(function: str) -> str:
    """An ending for a message, that says what to write for a function of another library."""
    if function in _RECIPES:
        return f"; write `{_RECIPES[function]}`"
    if _is_numpys(function) and function not in {*FUNCTIONS, *OPERATIONS, *ALIASES}:
        return ""  # It is no slip, and the nearest name means something else.
    return did_you_mean(function, [*FUNCTIONS, *OPERATIONS, *ALIASES, *DTYPES])


def _means_pairwise(trace: Trace, node: ast.Call, arguments: list[object]) -> bool:
    """In CUDA `max(x, 0)` compares with 0, and in NumPy it reduces along axis 0."""
    match arguments:
        case [Value() as x, Value() as axis] if not _are_sizes(arguments):
            target = trace.catalogue.tensors.get(trace.statement.target)
            assigned = node is trace.statement.value and not trace.statement.subscripts
            return axis.exact is None or (assigned and bool(target and target.shape == x.shape))
    return False


def _are_sizes(arguments: list[object]) -> bool:
    return all(isinstance(a, Value) and a.exact is not None for a in arguments)


def _call_function(
    trace: Trace, name: str, arguments: list[object], keywords: dict[str, object]
) -> object:
    if name in ("min", "max") and len(arguments) > 1 and _are_sizes(arguments):
        sizes = (as_size(trace, argument) for argument in arguments)
        return count(minimum(*sizes) if name == "min" else maximum(*sizes))
    if name in ("reshape", "transpose") and len(arguments) > 2:
        arguments = [arguments[0], tuple(arguments[1:])]
    return call(trace, name, arguments, keywords)
