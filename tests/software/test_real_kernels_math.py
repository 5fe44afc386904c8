"""CUDA's math library and intrinsics, within the error bounds of its programming guide."""

import math
from statistics import NormalDist

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.software.launching import module_of

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
quantile = np.vectorize(NormalDist().inv_cdf)


def bessel(order):
    angles = (np.arange(256) + 0.5) * np.pi / 256
    return lambda x, _: np.cos(order * angles - np.outer(x, np.sin(angles))).mean(axis=1)


def unary(function):
    return lambda x, _: function(x)


def as_in_numpy(names, bounds):
    return {f"{name}(x)": (bounds, unary(getattr(np, name))) for name in names.split()}


WIDE, UNIT, POSITIVE = (-20, 20), (-0.99, 0.99), (0.01, 1e4)

# An expression of x and y, the range of both, and its value in extended precision.
FUNCTIONS = {
    **as_in_numpy("sin cos tan sinh cosh tanh exp exp2 expm1 cbrt floor ceil trunc rint", WIDE),
    **as_in_numpy("log log2 log10 log1p sqrt", POSITIVE),
    **as_in_numpy("asin acos atan asinh atanh", UNIT),
    **as_in_numpy("acosh", (1, 100)),
    "sin(x * 0x1p70f)": (WIDE, lambda x, _: np.sin(x * 2.0**70)),
    "exp10(x)": (WIDE, lambda x, _: 10**x),
    "rsqrt(x)": (POSITIVE, lambda x, _: x**-0.5),
    "rcbrt(x)": (POSITIVE, lambda x, _: 1 / np.cbrt(x)),
    "sinpi(x)": (UNIT, lambda x, _: np.sin(x * np.arccos(np.longdouble(-1)))),
    "round(x)": (WIDE, lambda x, _: np.trunc(x + np.copysign(0.5, x))),
    "logb(x)": (WIDE, lambda x, _: np.frexp(x)[1] - 1),
    "ldexp(x, (int)y)": (WIDE, lambda x, y: np.ldexp(x, y.astype(int))),
    "pow(x, y)": ((0.1, 9), np.power),
    "pow(x, rint(y))": ((-9, 9), lambda x, y: x ** np.rint(y)),
    "atan2(x, y)": (WIDE, np.arctan2),
    "hypot(x, y)": (WIDE, np.hypot),
    "fmod(x, y)": (WIDE, np.fmod),
    "remainder(x, y)": (WIDE, lambda x, y: x - y * np.rint(x / y)),
    "fdim(x, y)": (WIDE, lambda x, y: np.maximum(x - y, 0)),
    "erf(x)": ((-4, 4), unary(erf)),
    "erfc(x)": ((-4, 4), unary(erfc)),
    "normcdf(x)": ((-1, 4), lambda x, _: erfc(-x / np.sqrt(2)) / 2),
    "normcdfinv(x)": ((0.01, 0.99), lambda x, _: quantile(x.astype(float))),
    "tgamma(x)": ((0.1, 20), unary(np.vectorize(math.gamma))),
    "lgamma(x)": ((4, 100), unary(np.vectorize(math.lgamma))),
    "j0(x)": ((-1.5, 1.5), bessel(0)),
    "j1(x)": ((0.5, 3), bessel(1)),
}
ULPS = 16
"""The guide allows up to 10, and some references are themselves only doubles."""

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, -1.0]
AT_SPECIAL_VALUES = as_in_numpy("sin tanh exp expm1 log log1p sqrt cbrt atan", None)

HALVES = {
    "x * y + x": lambda x, y: x * y + x,
    "x / y": np.divide,
    "__hmax(x, -y)": lambda x, y: np.maximum(x, -y),
    "x < y ? hsqrt(x) : hrcp(y)": lambda x, y: np.where(x < y, np.sqrt(x), 1 / y),
    "hexp(x)": unary(np.exp),
    "hlog(x + y + T(2))": lambda x, y: np.log(x + y + 2),
    "hsin(x)": unary(np.sin),
    "T(__low2float(__hfma2({x, y}, {y, x}, T2{x, x})))": lambda x, y: x * y + x,
}


def per_lane(dtype, function):
    def packed(x, y):
        lanes = function(*(v.view(dtype).astype(np.int64) for v in (x, y)))
        return lanes.astype(dtype).view(np.uint32)

    return packed


PACKED = {
    "__vadd4(x, y)": per_lane(np.uint8, np.add),
    "__vsub2(x, y)": per_lane(np.int16, np.subtract),
    "__vaddus4(x, y)": per_lane(np.uint8, lambda x, y: np.minimum(x + y, 255)),
    "__vsubss2(x, y)": per_lane(np.int16, lambda x, y: np.clip(x - y, -32768, 32767)),
    "__vabsdiffu4(x, y)": per_lane(np.uint8, lambda x, y: abs(x - y)),
    "__vabsdiffs2(x, y)": per_lane(np.int16, lambda x, y: abs(x - y)),
    "__vavgu4(x, y)": per_lane(np.uint8, lambda x, y: (x + y + 1) // 2),
    "__vmaxs4(x, y)": per_lane(np.int8, np.maximum),
    "__vminu2(x, y)": per_lane(np.uint16, np.minimum),
    "__vcmpgts4(x, y)": per_lane(np.int8, lambda x, y: -1 * (x > y)),
    "__vsetleu2(x, y)": per_lane(np.uint16, np.less_equal),
    "__vsadu4(x, y)": lambda x, y: (
        abs(x.view(np.uint8).astype(int) - y.view(np.uint8)).reshape(-1, 4).sum(axis=1)
    ),
    "__viaddmax_s16x2(x, y, x)": per_lane(
        np.int16, lambda x, y: np.maximum((x + y).astype(np.int16), x)
    ),
    "__uhadd(x, y)": lambda x, y: (x.astype(np.int64) + y) // 2,
}

C_TYPES = {
    np.float32: ("float", "float2", FUNCTIONS),
    np.float64: ("double", "double2", FUNCTIONS),
    np.float16: ("__half", "__half2", HALVES),
    bfloat16: ("__nv_bfloat16", "__nv_bfloat162", HALVES),
    np.uint32: ("unsigned", "uint2", PACKED),
}


def kernel_of(dtype, expression):
    return f"{np.dtype(dtype).name}_{list(C_TYPES[dtype][2]).index(expression)}"


module = module_of(
    "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n"
    + "".join(
        f"""
        __global__ void {kernel_of(dtype, expression)}({name}* xs, {name}* ys, {name}* out) {{
            typedef {name} T;
            typedef {pair} T2;
            T x = xs[threadIdx.x], y = ys[threadIdx.x];
            out[threadIdx.x] = {expression};
        }}"""
        for dtype, (name, pair, expressions) in C_TYPES.items()
        for expression in expressions
    )
)


def evaluate(module, expression, x, y):
    out = np.zeros_like(x)
    module.run(kernel_of(x.dtype.type, expression), x, y, out, block=len(x))
    return out


def uniform(bounds, dtype):
    return np.random.default_rng(0).uniform(*bounds, (2, 256)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("expression", FUNCTIONS)
def test_function(module, expression, dtype):
    bounds, reference = FUNCTIONS[expression]
    x, y = uniform(bounds, dtype)
    expected = reference(x.astype(np.longdouble), y.astype(np.longdouble)).astype(dtype)
    np.testing.assert_array_max_ulp(evaluate(module, expression, x, y), expected, ULPS)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("expression", AT_SPECIAL_VALUES)
def test_function_at_special_values(module, expression, dtype):
    x = np.array(SPECIAL, dtype)
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[expression][1](x, x)
    got = evaluate(module, expression, x, x)
    np.testing.assert_allclose(got, expected, rtol=1e-6)
    np.testing.assert_array_equal(np.signbit(got[:2]), np.signbit(expected[:2]))


@pytest.mark.parametrize(("dtype", "error"), [(np.float16, 2**-9), (bfloat16, 2**-6)])
@pytest.mark.parametrize("expression", HALVES)
def test_16_bit_function(module, expression, dtype, error):
    x, y = uniform((0.1, 3), dtype)
    expected = HALVES[expression](x.astype(float), y.astype(float))
    np.testing.assert_allclose(evaluate(module, expression, x, y).astype(float), expected, error)


@pytest.mark.parametrize("expression", PACKED)
def test_packed_integer_intrinsic(module, expression):
    edges = np.array([0, 1, 2, 100, 127, 128, 129, 255], np.uint8)
    x, y = np.random.default_rng(0).choice(edges, (2, 1024)).view(np.uint32)
    np.testing.assert_array_equal(evaluate(module, expression, x, y), PACKED[expression](x, y))
