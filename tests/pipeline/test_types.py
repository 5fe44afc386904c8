import math

import numpy as np
import pytest

from gpu.errors import Code, Failure
from gpu.pipeline.types import DTYPES, INTEGER_RANGES, is_float, is_integer, to_array, to_scalar

pytestmark = pytest.mark.host


@pytest.mark.parametrize("dtype", list(filter(is_integer, DTYPES.values())), ids=str)
def test_integers_are_exact_up_to_their_range_and_no_further(dtype):
    low, high = INTEGER_RANGES[dtype]
    assert to_array([low, high], dtype, "x").tolist() == [low, high]
    assert to_array([high, 3.0], dtype, "x").tolist() == [high, 3]
    for outside in (low - 1, high + 1, 0.5, math.nan, "1", True, None, float(-(2**63))):
        with pytest.raises(Failure, match=r"'x\[1\]' must be an integer") as raised:
            to_array([0, outside], dtype, "x")
        assert (raised.value.code, raised.value.members["field"]) == (Code.InvalidParameter, "x")


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_16_bit_float_round_trips(name):
    with np.errstate(invalid="ignore"):
        every = np.arange(1 << 16, dtype=np.uint16).view(DTYPES[name]).astype(np.float64)
    np.testing.assert_array_equal(to_array(every.tolist(), DTYPES[name], "x").astype(float), every)


@pytest.mark.parametrize("dtype", list(filter(is_float, DTYPES.values())), ids=str)
def test_non_finite_floats_come_in_quoted_or_bare_but_never_by_overflow(dtype):
    given = ["NaN", "Infinity", "-Infinity", math.inf, 1]
    expected = [math.nan, math.inf, -math.inf, math.inf, 1]
    np.testing.assert_array_equal(to_array(given, dtype, "x").astype(float), expected)
    np.testing.assert_array_equal([to_scalar(each, dtype, "x") for each in given], expected)
    too_large = 10**400 if dtype.name == "float64" else 1e39
    for wrong in (too_large, "nan", "1.5", True, None, {}):
        with pytest.raises(Failure):
            to_array([1.0, wrong], dtype, "x")


def test_a_float_that_rounds_to_the_largest_is_in_range():
    assert to_scalar(3.4028235e38, DTYPES["float32"], "a") == float(np.finfo(np.float32).max)


@pytest.mark.parametrize("ragged", [[[1], [2, 3]], [[1], 2], [1, [2]], [[[1]], [1]], [[], [1]]])
def test_ragged_lists_are_refused(ragged):
    with pytest.raises(Failure):
        to_array(ragged, DTYPES["int32"], "x")


@pytest.mark.parametrize(
    ("value", "shape"), [(1, ()), ([], (0,)), ([[], []], (2, 0)), ([[[1, 0]]], (1, 1, 2))]
)
def test_the_shape_is_that_of_the_lists(value, shape):
    assert to_array(value, DTYPES["bool"], "x").shape == shape


def test_deep_nesting_is_refused():
    value = []
    for _ in range(5000):
        value = [value]
    with pytest.raises(Failure, match="32 deep"):
        to_array(value, DTYPES["int32"], "x")


def test_a_scalar_may_arrive_as_an_array_of_one():
    assert to_scalar(np.array([2**64 - 1], np.uint64), DTYPES["uint64"], "a") == 2**64 - 1
    with pytest.raises(Failure):
        to_scalar(np.zeros(2), DTYPES["float64"], "a")
