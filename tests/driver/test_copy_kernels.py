"""The kernels that stand in for small copies and fills, on any device."""

import itertools

import numpy as np
import pytest

from gpu.driver.interface import Kernel, Memcpy, Memset
from gpu.runtime.copy_kernels import CopyKernels

LIMIT = 600


@pytest.fixture(scope="module")
def copy_kernels(driver):
    return CopyKernels(driver, LIMIT)


def test_a_copy_moves_its_bytes_and_no_more_at_any_alignment(rig, copy_kernels):
    (source, from_host), (target, to_host) = rig.pinned(), rig.pinned()
    source, target, between = source.view(np.uint8), target.view(np.uint8), rig.ints([0] * 1024)
    source[:] = np.random.default_rng(0).integers(1, 256, source.size)
    for size, start, end in itertools.product((1, 6, 257, 4 * LIMIT), range(4), range(4)):
        copies = Memcpy(between, from_host + start, size), Memcpy(to_host + end, between, size)
        kernels = list(map(copy_kernels.quickest, copies))
        assert {type(kernel) for kernel in kernels} == {Kernel}
        target[:] = 0
        rig.run(*kernels)
        expected = np.zeros_like(target)
        expected[end : end + size] = source[start : start + size]
        np.testing.assert_array_equal(target, expected)


@pytest.mark.parametrize(("width", "value"), [(1, 0xAB), (2, 0x1234), (4, 0xDEADBEEF)])
@pytest.mark.parametrize("elements", [1, 256, LIMIT])
def test_a_fill_sets_its_elements_and_no_more(rig, copy_kernels, width, value, elements):
    x = rig.ints([-1] * 1024)
    kernel = copy_kernels.quickest(Memset(x + width, value, width, elements))
    assert isinstance(kernel, Kernel)
    rig.run(kernel)
    expected = np.full(1024, -1, np.int32)
    expected.view(f"u{width}")[1 : 1 + elements] = value
    assert rig.read(x, 1024) == expected.tolist()


def test_larger_work_stays_as_it_is(copy_kernels):
    for work in Memcpy(8, 4, 4 * LIMIT + 4), Memcpy(8, 4, LIMIT + 1), Memset(8, 0, 4, LIMIT + 1):
        assert copy_kernels.quickest(work) is work
