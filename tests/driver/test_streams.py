"""Memory, modules, streams and events, on any device."""

import mmap
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from gpu.driver.interface import DEFAULT_STACK, Memcpy, Memset
from gpu.driver.status import Status
from tests.driver.rig import refused
from tests.harness import DEVICE, ROOT, eventually


@pytest.mark.parametrize(
    ("width", "value"), [(1, 0xAB), (2, 0x1234), (2, 0x7777), (4, 0xDEADBEEF), (4, 0)]
)
def test_a_memset_fills_its_elements_and_no_more(rig, width, value):
    x = rig.ints([-1] * 8)
    rig.run(Memset(x + width, value, width, 5))
    expected = np.full(8, -1, np.int32)
    expected.view(f"u{width}")[1:6] = value
    assert rig.read(x, 8) == expected.tolist()


def test_a_stream_runs_its_work_in_order(rig):
    x, y = rig.ints(1), rig.ints(0)
    rig.run(rig.affine(x, 2, 1), rig.affine(x, 5, 0), Memcpy(y, x, 4), rig.affine(y, 1, 2))
    assert rig.read(x) + rig.read(y) == [15, 17]


def test_a_large_grid_runs_every_block_once(rig):
    n = 1_000_001
    x = rig.ints(np.arange(n))
    rig.run(*[rig.kernel("affine", x, 3, 1, n, grid=-(-n // 128), block=128)] * 2)
    assert rig.read(x, n) == (9 * np.arange(n) + 4).tolist()


def test_copies_and_kernels_reach_pinned_memory(rig):
    host, mapped = rig.pinned()
    host[:2] = 3, 4
    x = rig.ints(0)
    rig.run(Memcpy(x, host.ctypes.data + 4, 4), rig.affine(mapped, 2, 1), Memcpy(mapped + 8, x, 4))
    assert host[:3].tolist() == [7, 4, 4]


def test_bad_allocations_and_pins_are_refused(rig, driver):
    host, _ = rig.pinned()
    with refused(Status.OUT_OF_MEMORY) as caught:
        rig.empty(2 * driver.info.memory)
    assert caught.value.call == "cuMemCreate"
    with refused(Status.INVALID_VALUE):
        driver.reserve(0)
    with refused(Status.HOST_MEMORY_ALREADY_REGISTERED):
        driver.pin(host.ctypes.data, mmap.PAGESIZE)
    with refused(Status.HOST_MEMORY_NOT_REGISTERED):
        driver.unpin(np.frombuffer(mmap.mmap(-1, 1), np.uint8).ctypes.data)
    assert 0 < driver.free_memory() < driver.info.memory + 1


def test_a_module_has_its_kernels_and_variables(rig, driver, module):
    assert rig.read(driver.variable(module, "counter")) == [7]
    with refused(Status.NOT_FOUND):
        driver.function(module, "missing")
    with refused(Status.NOT_FOUND):
        driver.variable(module, "missing")


def test_ptx_loads_without_a_cubin(rig, driver, binary):
    module = rig.own(driver.load_module(b"", binary.ptx), driver.unload_module)
    x = rig.ints(2)
    rig.run(rig.affine(x, 3, 1)._replace(function=driver.function(module, "affine")))
    assert rig.read(x) == [7]


def test_a_refused_module_says_why(driver):
    header = ".version {}\n.target sm_75\n.address_size 64\n"
    with refused(Status.UNSUPPORTED_PTX_VERSION) as caught:
        driver.load_module(b"", header.format("99.1"))
    assert (caught.value.report["major"], caught.value.report["minor"]) == (99, 1)
    with refused(Status.INVALID_PTX) as caught:
        driver.load_module(b"", header.format("8.0") + ".entry k( {")
    assert caught.value.report["log"]


@pytest.mark.parametrize(
    "shape",
    [
        {"block": (1025, 1, 1)},
        {"block": (32, 33, 1)},
        {"block": (1, 1, 65)},
        {"grid": (1, 65536, 1)},
        {"grid": (0, 1, 1)},
        {"shared": 49153},
    ],
    ids=str,
)
def test_a_launch_past_the_limits_is_refused(rig, shape):
    with refused(Status.INVALID_VALUE) as caught:
        rig.run(rig.affine(rig.ints(0), 1, 1)._replace(**shape))
    assert caught.value.call == "cuLaunchKernel"


def test_large_shared_memory_needs_the_opt_in(rig, driver):
    x = rig.ints(1)
    kernel = rig.kernel("through_shared", x, 15_999, shared=64_000)
    with refused(Status.INVALID_VALUE):
        rig.run(kernel)
    with refused(Status.INVALID_VALUE):
        driver.allow_shared(kernel.function, driver.info.limits.shared_opt_in + 1)
    driver.allow_shared(kernel.function, 64_000)
    rig.run(kernel)
    assert rig.read(x) == [8]


def test_an_endless_kernel_holds_up_only_its_own_stream(rig, driver):
    (seen, mapped), x, stuck = rig.pinned(), rig.ints(1), rig.new_stream()
    with rig.blocked(stuck):
        driver.enqueue(stuck, rig.affine(mapped, 0, 9))
        rig.run(rig.affine(x, 2, 0))
        assert rig.read(x) == [2]
        assert not driver.is_idle(stuck)
        assert seen[0] == 0
    eventually(lambda: driver.is_idle(stuck))
    assert seen[0] == 9


@pytest.mark.parametrize("call", ["stack", "unpin", "load", "unload"])
def test_some_calls_wait_for_kernels_that_they_have_nothing_to_do_with(rig, driver, binary, call):
    page = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
    load = partial(driver.load_module, binary.cubin, binary.ptx)
    if call == "stack":
        rig.callback(driver.set_stack, DEFAULT_STACK)
        action = partial(driver.set_stack, 2 * DEFAULT_STACK)
    elif call == "unpin":
        driver.pin(page.ctypes.data, page.size)
        action = partial(driver.unpin, page.ctypes.data)
    else:
        action = load if call == "load" else partial(driver.unload_module, load())
    with ThreadPoolExecutor(1, initializer=driver.attach_thread) as thread:
        with rig.blocked(rig.stream):
            waiting = thread.submit(action)
            with pytest.raises(TimeoutError):
                waiting.result(timeout=0.2)
        waiting.result()


def test_an_event_orders_two_streams(rig, driver):
    x, first, event = rig.ints(1), rig.new_stream(), rig.new_event()
    driver.wait_event(rig.stream, event)  # Not yet recorded, so there is nothing to wait for.
    with rig.blocked(first):
        driver.enqueue(first, rig.affine(x, 1, 2))
        driver.record_event(event, first)
        driver.wait_event(rig.stream, event)
        driver.enqueue(rig.stream, rig.affine(x, 10, 0))
        assert not driver.is_idle(rig.stream)
    assert rig.read(x) == [30]


def test_a_destroyed_stream_finishes_its_work(rig, driver):
    (seen, mapped), stream = rig.pinned(), driver.create_stream()
    driver.enqueue(stream, rig.affine(mapped, 0, 9))
    driver.destroy_stream(stream)
    eventually(lambda: seen[0] == 9)


def test_a_thread_must_attach(driver):
    with ThreadPoolExecutor(1) as thread:
        with refused(Status.INVALID_CONTEXT):
            thread.submit(driver.create_stream).result()
        thread.submit(driver.attach_thread).result()
        driver.destroy_stream(thread.submit(driver.create_stream).result())


def test_printed_text_is_bounded_and_a_fault_is_late_and_sticky(binary, cache_dir, tmp_path):
    """In a process of its own, since it needs the real stdout and ruins the context."""
    (tmp_path / "cubin").write_bytes(binary.cubin)
    (tmp_path / "ptx").write_text(binary.ptx)
    script = f"""
        from pathlib import Path
        from gpu.devices import open_device, select_devices
        from tests.driver.rig import Rig, refused

        driver = open_device(select_devices([{DEVICE!r}])[0], cache_dir=Path({str(cache_dir)!r}))
        files = Path({str(tmp_path)!r})
        module = driver.load_module((files / "cubin").read_bytes(), (files / "ptx").read_text())
        rig = Rig(driver, module)
        rig.run(rig.kernel("say", 1, grid=30, block=1000))
        assert 0 < len(driver.take_stdout()) < 30_000 * 38
        rig.run(rig.kernel("say", 2))
        assert driver.take_stdout() == "value 2 of a line that is forty bytes\\n"
        assert driver.take_stdout() == ""

        other = rig.new_stream()
        driver.enqueue(rig.stream, rig.affine(256, 1, 1))
        for call in driver.synchronize, driver.is_idle, lambda _: driver.free_memory():
            with refused(700):
                call(rig.stream)
        with refused(700):
            driver.synchronize(other)
        print("the end")
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "the end\n", result.stderr
