"""The compiler process, its limits, and the cache."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from gpu.compiler.binary import Source
from gpu.compiler.cache import DiskCache
from gpu.compiler.confine import landlock_available
from gpu.compiler.service import Compiler
from gpu.errors import Code, Failure
from tests.harness import eventually

pytestmark = pytest.mark.host

SMALL = Source("__global__ void k(float* y) { *y = 1; }", ("k",))
DOUBLING = "".join(f"#define M{i + 1} M{i} M{i}\n" for i in range(40))
ENDLESS = Source(f"#define M0\n{DOUBLING}M40", ())
HUGE = Source(f"#define M0 1,\n{DOUBLING}__device__ int a[] = {{M30}};", ())


def opened(folder, timeout=60, memory=4 << 30):
    return closing(Compiler(folder, timeout=timeout, memory=memory, cache_limit=1 << 30))


def children(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return {int(child) for task in tasks for child in (task / "children").read_text().split()}


def started(compiler):
    """The process id of its process."""
    before = children(os.getpid())
    compiler.start()
    (pid,) = children(os.getpid()) - before
    return pid


def test_a_cached_source_needs_no_process(tmp_path):
    with opened(tmp_path) as first, ThreadPoolExecutor(8) as pool:
        binaries = list(pool.map(first.compile, [SMALL] * 8, [90] * 8))
        assert first.compiles == 1
        first.compile(SMALL, 80)
        assert first.compiles == 2
    before = children(os.getpid())
    with opened(tmp_path) as second:
        assert binaries == [second.compile(SMALL, 90)] * 8
        assert children(os.getpid()) == before


def test_a_long_compile_holds_up_no_other(tmp_path):
    with ThreadPoolExecutor(1) as pool, opened(tmp_path) as compiler:
        process = started(compiler)
        compiler.compile(Source(""), 90)  # The warm-up has children too.
        eventually(lambda: not children(process))
        long = pool.submit(compiler.compile, ENDLESS, 90)
        (fork,) = eventually(lambda: children(process))
        assert compiler.compile(SMALL, 90).cubin
        assert not long.done()
        assert os.getpriority(os.PRIO_PROCESS, fork) >= min(os.nice(0) + 1, 19)
    assert long.exception().code is Code.PtxGeneration


def test_a_compile_is_stopped_at_its_time_limit(tmp_path):
    with opened(tmp_path, timeout=0.3) as compiler:
        process = started(compiler)
        with pytest.raises(Failure) as raised:
            compiler.compile(ENDLESS, 90)
        failure = raised.value
        assert (failure.code, failure.stage) == (Code.Timeout, "compile")
        assert failure.members == {"limit": 0.3}
        eventually(lambda: not children(process))


def test_a_compile_is_stopped_at_its_memory_limit(tmp_path):
    with opened(tmp_path, memory=128 << 20) as compiler:
        with pytest.raises(Failure) as raised:
            compiler.compile(HUGE, 90)
        assert raised.value.code is Code.PtxGeneration
        assert "memory" in raised.value.detail
        assert compiler.compile(SMALL, 90).cubin


def test_a_dead_process_is_replaced(tmp_path):
    with opened(tmp_path) as compiler:
        os.kill(started(compiler), signal.SIGKILL)
        assert compiler.compile(SMALL, 90).cubin


def test_the_process_outlives_the_thread_that_started_it(tmp_path):
    with opened(tmp_path) as compiler:
        pids = []
        thread = threading.Thread(target=lambda: pids.append(started(compiler)))
        thread.start()
        thread.join()
        compiler.compile(SMALL, 90)
        assert pids[0] in children(os.getpid())


@pytest.mark.skipif(not landlock_available(), reason="the kernel lacks Landlock")
def test_no_file_of_the_server_can_be_included(compiler, tmp_path):
    (tmp_path / "private.h").write_text("the contents")
    with pytest.raises(Failure) as raised:
        compiler.compile(Source(f'#include "{tmp_path}/private.h"', ()), 90)
    assert raised.value.code is Code.NvrtcCompilation
    assert "Permission denied" in raised.value.detail
    assert "the contents" not in str(raised.value.problem())


def test_the_cache_drops_what_was_least_recently_used(tmp_path):
    cache = DiskCache(tmp_path, 10_000)
    cache.put("favourite", b"kept")
    for i in range(50):
        cache.put(f"entry{i}", bytes(500))
        os.utime(tmp_path / f"entry{i}", (i, i))
        os.utime(tmp_path / "favourite", (0, 0))
        assert cache.get("favourite") == b"kept"
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 10_000
    assert (cache.get("entry0"), cache.get("entry40")) == (None, bytes(500))


def test_a_damaged_entry_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path, 10_000)
    cache.put("entry", b"content")
    (tmp_path / "entry").write_bytes((tmp_path / "entry").read_bytes()[:-1])
    assert cache.get("entry") is None


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    with opened(tmp_path / "file") as compiler:
        assert compiler.compile(SMALL, 90) == compiler.compile(SMALL, 90)
        assert compiler.compiles == 2
