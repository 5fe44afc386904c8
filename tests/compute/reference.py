"""Runs the text of `compute` steps in NumPy itself, with the differences that the manual lists."""

import ast
import math

import numpy as np

from gpu.pipeline.types import DTYPES, is_float, is_integer
from tests.compute.reference_layers import LAYERS


def cast(value, dtype):
    """`astype`, except that float to integer saturates."""
    value = np.asarray(value)
    if not (is_float(value.dtype) and is_integer(dtype)):
        return value.astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    whole = [0 if math.isnan(v) else int(min(max(float(v), low), high)) for v in value.flat]
    return np.array(whole, dtype).reshape(value.shape)


class Type:
    """A name such as `int8`: a cast when it is called, and a dtype otherwise."""

    def __init__(self, dtype):
        self.dtype = dtype

    def __call__(self, value):
        return cast(value, self.dtype)


def is_half(x):
    return is_float(x.dtype) and x.dtype.itemsize == 2


def adding_up(function):
    """16-bit floats add up in float32, and a full reduction is [1]."""

    def wrapped(x, *args, **options):
        x = np.asarray(x)
        if is_half(x) and "dtype" not in options:
            return np.atleast_1d(function(x.astype(np.float32), *args, **options)).astype(x.dtype)
        return np.atleast_1d(function(x, *args, **options))

    return wrapped


def real(function):
    def wrapped(x):
        dtype = x.dtype if is_float(x.dtype) else np.exp(np.zeros((), x.dtype)).dtype
        return np.vectorize(function, [float])(x.astype(float)).astype(dtype)

    return wrapped


def logsumexp(x, axis=None, keepdims=False):
    return np.logaddexp.reduce(x * 1.0, axis, keepdims=keepdims)


def log_softmax(x, axis=-1):
    shifted = x - np.max(x, axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def matmul(a, b):
    """16-bit floats add up in float32, where NumPy is also far quicker."""
    if is_half(a) and a.dtype == b.dtype:
        return (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype)
    return a @ b


class ProductsAsCalls(ast.NodeTransformer):
    def visit_BinOp(self, node):
        self.generic_visit(node)
        is_product = isinstance(node.op, ast.MatMult)
        return ast.Call(ast.Name("matmul"), [node.left, node.right], []) if is_product else node


def picking(function):
    return lambda *args, **options: np.atleast_1d(function(*args, **options))


NAMES = {
    **{name: getattr(np, name) for name in np.__all__},
    **{name: Type(dtype) for name, dtype in DTYPES.items()},
    **{
        name: adding_up(getattr(np, name))
        for name in ("sum", "prod", "mean", "var", "std", "cumsum", "cumprod")
    },
    **{
        name: picking(getattr(np, name))
        for name in ("max", "min", "argmax", "argmin", "any", "all", "count_nonzero")
    },
    **LAYERS,
    "np": np,
    "matmul": matmul,
    "erf": real(math.erf),
    "erfc": real(math.erfc),
    "rsqrt": real(lambda x: 1 / np.sqrt(x)),
    "sigmoid": real(lambda x: 1 / (1 + np.exp(-x))),
    "logsumexp": adding_up(logsumexp),
    "log_softmax": adding_up(log_softmax),
    "softmax": adding_up(lambda x, axis=-1: np.exp(log_softmax(x, axis))),
}


def evaluate(lines, values):
    """Every name's last value. The arrays in `values` are declared, so they keep their types."""
    names = {name: np.copy(v) if isinstance(v, np.ndarray) else v for name, v in values.items()}
    for statement in ast.parse("\n".join(lines)).body:
        if isinstance(statement, ast.AugAssign):
            target = statement.target
            right = ast.BinOp(target, statement.op, statement.value)
        else:
            [target], right = statement.targets, statement.value
        with np.errstate(all="ignore"):
            value = eval(ast.unparse(ProductsAsCalls().visit(right)), NAMES, names)
            if isinstance(target, ast.Name) and target.id not in values:
                names[target.id] = np.copy(value) if isinstance(value, np.ndarray) else value
                continue
            place = ast.unparse(target)
            value = cast(value, names[place.partition("[")[0]].dtype)
        exec(f"{place}{'' if '[' in place else '[...]'} = value", NAMES | {"value": value}, names)
    return names
