"""The compiler process, its limits, and the cache."""

import os
import resource
import signal
import subprocess
import sys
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
from tests.harness import ROOT, eventually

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


def test_compiles_share_their_memory(tmp_path):
    limit = 1 << 30
    with ThreadPoolExecutor(3) as pool, opened(tmp_path, memory=limit) as compiler:
        process = started(compiler)
        compiler.compile(SMALL, 90)
        eventually(lambda: not children(process))
        jobs = [pool.submit(compiler.compile, ENDLESS, arch) for arch in (80, 86, 90)]

        def limits():
            return [resource.prlimit(pid, resource.RLIMIT_DATA)[0] for pid in children(process)]

        eventually(lambda: limits() == [limit // 2] * 2)
        os.kill(first := min(children(process)), signal.SIGKILL)  # As one past its share ends.
        eventually(lambda: first not in children(process))
        eventually(lambda: compiler.compiles == 4 and limits() == [limit // 2] * 2)
        for pid in children(process):
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: limits() == [limit])
        assert not any(job.done() for job in jobs)


def in_python(script, tmp_path):
    """What the script's `attempt()` prints, in a process of its own."""
    prelude = f"""
import os, pathlib, platform, resource
from gpu.compiler.service import *
compiler = Compiler(pathlib.Path({str(tmp_path)!r}), timeout=60, memory=1 << 32, cache_limit=0)
def attempt():
    try:
        print(bool(compiler.compile(Source({SMALL.text!r}, ("k",)), 90).cubin))
    except Failure as failure:
        print(failure.code.name, failure.hint)
"""
    command = [sys.executable, "-c", prelude + script]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "Traceback" not in done.stderr
    return done.stdout.splitlines()


def test_running_out_of_descriptors_is_said_and_passes(tmp_path):
    script = """
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
for _ in range(2):
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    attempt()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    attempt()"""
    refusal = "Overloaded Raise `ulimit -n`, or have fewer connections open."
    assert in_python(script, tmp_path) == [refusal, "True"] * 2


def test_too_little_address_space_is_said(tmp_path):
    script = """
compiler.start()
compiler._process.stop()
resource.setrlimit(resource.RLIMIT_AS, (150 << 20, 150 << 20))
attempt()"""
    [said] = in_python(script, tmp_path)
    assert "ulimit -v" in said


def test_landlock_is_asked_for_without_reading_the_kernels_release(monkeypatch):
    monkeypatch.setattr("platform.release", lambda: "6.1.85+")
    monkeypatch.setattr("gpu.compiler.confine._CREATE_RULESET", 100_000)  # No such call.
    assert landlock_available() is False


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
