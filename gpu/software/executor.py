"""Runs the streams' command buffers, each stream's in order.

Handing work to another thread costs more than most small graphs do. So work that is sure to end
soon waits in its queue, and the first call that asks after it runs it. All other work goes to a
runner: a thread that serves one busy queue, so that an endless kernel holds up nothing else.
Helpers, one for each further core, share out the blocks of large grids. Both kinds of thread
stay in native code (executor.ll), where they sleep while there is nothing to do.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_int64, c_void_p
from pathlib import Path

from gpu.software.command_buffer import CORES, UNBOUNDED, CommandBuffer
from gpu.software.jit import Library, compile_ir
from gpu.software.module import Scratch
from gpu.software.threads import start_thread

_QUICK_COST = 64_000_000
"""About a millisecond or two of vectorized code."""
_TIMED_COST = 2_000_000
_SLOW_SECONDS = 0.003
_SLOW_RUNS = 3
"""A command buffer that is slow this often in a row goes to a runner from then on."""

_NOTHING = CommandBuffer(b"", 0)
_libc = ctypes.PyDLL(None)  # Keeps the GIL: getting it back can take milliseconds.


class _Native:
    def __init__(self) -> None:
        source = Path(__file__).with_suffix(".ll").read_text()
        self._library = Library(compile_ir(source, level=1))
        address, pointer = self._library.address, c_void_p
        self.run = PYFUNCTYPE(None, pointer, pointer, pointer)(address("run"))
        self.is_done = PYFUNCTYPE(c_int64, pointer)(address("is_done"))
        self.wait = CFUNCTYPE(None, pointer, pointer)(address("await"))
        self.serve = CFUNCTYPE(None, pointer, pointer, pointer, pointer)(address("serve"))
        self.help = CFUNCTYPE(None, pointer, pointer)(address("help"))


native_code = functools.cache(_Native)


class _DeviceState(ctypes.Structure):
    _fields_ = [("fault", c_void_p), ("grid", c_void_p)]


class _JobState(ctypes.Structure):
    _fields_ = [("next", c_void_p), ("commands", c_void_p), ("after", c_void_p), ("done", c_int64)]


class Job:
    """A command buffer in a runner's hands. It keeps alive all that the runner will read."""

    __slots__ = ("address", "after", "commands", "state")

    def __init__(self, commands: CommandBuffer, after: Job | None = None) -> None:
        self.commands = commands
        self.after = after
        self.state = _JobState(None, commands.address, after.address if after else None)
        self.address: int = ctypes.addressof(self.state)


class _Runner:
    def __init__(self, device: int, scratch: Scratch) -> None:
        self._native = native_code()
        self._posted = (c_int64 * 8)()  # Room for a sem_t.
        _libc.sem_init(self._posted, 0, 0)
        self._finished = Job(_NOTHING)  # The thread finds each job through the one before it.
        self.jobs: deque[Job] = deque()
        first = self._finished.address
        start_thread("runner", self._native.serve, device, first, scratch.address, self._posted)

    def submit(self, job: Job) -> None:
        (self.jobs[-1] if self.jobs else self._finished).state.next = job.address
        self.jobs.append(job)
        _libc.sem_post(self._posted)

    def is_idle(self) -> bool:
        jobs = self.jobs
        while jobs and self._native.is_done(jobs[0].address):
            self._finished = jobs.popleft()
            self._finished.commands, self._finished.after = _NOTHING, None
        return not jobs


class Queue:
    """A stream's unfinished work: command buffers put off until asked for, or a runner's jobs."""

    __slots__ = ("cost", "put_off", "runner")

    def __init__(self) -> None:
        self.put_off: list[CommandBuffer] = []
        self.cost = 0
        self.runner: _Runner | None = None


class Executor:
    """One device's threads. They last until the process ends."""

    def __init__(self) -> None:
        self._native = native_code()
        self._run = self._native.run
        self.state = _DeviceState()
        self._device = ctypes.addressof(self.state)
        self._lock = threading.Lock()
        self._active: set[Queue] = set()
        self._idle_runners: list[_Runner] = []
        self._scratches: dict[int, Scratch] = {}
        self._own_scratch = self._new_scratch().address
        self._has_helpers = False
        self._retired: list[tuple[list[Job], Callable[[], None]]] = []

    def faulted_scratch(self) -> Scratch:
        """That of the first thread to fault, once `state.fault` is set."""
        return self._scratches[self.state.fault]

    def start_helpers(self) -> None:
        with self._lock:
            if not self._has_helpers:
                self._has_helpers = True
                for _ in range(CORES - 1):
                    start_thread(
                        "helper", self._native.help, self._device, self._new_scratch().address
                    )

    def push(self, queue: Queue, commands: CommandBuffer) -> None:
        with self._lock:
            self._active.add(queue)
            cost = queue.cost + commands.cost
            if cost <= _QUICK_COST and queue.runner is None:
                queue.put_off.append(commands)
                queue.cost = cost
            else:
                self._submit(queue, Job(commands))

    def poll(self, queue: Queue) -> bool:
        """Whether all of the queue's work is done."""
        with self._lock:
            return self._poll(queue)

    def wait(self, queue: Queue) -> None:
        """Returns early if the device faults."""
        if job := self.mark(queue):
            self._native.wait(self._device, job.address)
            self.poll(queue)

    def mark(self, queue: Queue, commands: CommandBuffer | None = None) -> Job | None:
        """The queue's last unfinished job, or the last that runs `commands`."""
        with self._lock:
            return self._mark(queue, commands)

    def follow(self, queue: Queue, job: Job | None) -> None:
        """Has the queue's later work wait for `job`."""
        if job:
            with self._lock:
                self._active.add(queue)
                self._submit(queue, Job(_NOTHING, after=job))

    def when_idle(self, action: Callable[[], None] = lambda: None) -> None:
        """Waits for all work, then acts. As on a GPU, no other thread can launch meanwhile."""
        with self._lock:
            for job in self._unfinished():
                self._native.wait(self._device, job.address)
            self._retired.append(([], action))
            self._release_retired()

    def retire(self, release: Callable[[], None]) -> None:
        """Never waits: `release` is left for a call that finds the work now running done."""
        with self._lock:
            self._retired.append((self._unfinished(), release))
            self._release_retired()

    def forget_local_memory(self) -> None:
        """Only while nothing runs."""
        for scratch in self._scratches.values():
            scratch.forget_local_memory()

    def _release_retired(self) -> None:
        if self.state.fault:  # Kernels may still run, and the report needs names.
            return
        retired, self._retired = self._retired, []
        for jobs, release in retired:
            if all(self._native.is_done(job.address) for job in jobs):
                release()
            else:
                self._retired.append((jobs, release))

    def _unfinished(self) -> list[Job]:
        return [job for queue in list(self._active) if (job := self._mark(queue))]

    def _poll(self, queue: Queue) -> bool:
        if queue.put_off:
            for commands in queue.put_off:
                if commands.cost < _TIMED_COST:
                    self._run(self._device, commands.address, self._own_scratch)
                else:
                    self._run_timed(commands)
            queue.put_off.clear()
            queue.cost = 0
        elif runner := queue.runner:
            if not runner.is_idle():
                return False
            queue.runner = None
            self._idle_runners.append(runner)
        self._active.discard(queue)
        return True

    def _run_timed(self, commands: CommandBuffer) -> None:
        began = time.thread_time()
        self._run(self._device, commands.address, self._own_scratch)
        commands.slow_runs = (
            commands.slow_runs + 1 if time.thread_time() - began > _SLOW_SECONDS else 0
        )
        if commands.slow_runs == _SLOW_RUNS:
            commands.cost += UNBOUNDED

    def _mark(self, queue: Queue, commands: CommandBuffer | None = None) -> Job | None:
        if self._poll(queue) or queue.runner is None:
            return None
        jobs = reversed(queue.runner.jobs)
        return next((job for job in jobs if commands is None or job.commands is commands), None)

    def _submit(self, queue: Queue, job: Job) -> None:
        if queue.runner is None:
            queue.runner = self._lease_runner()
            for commands in queue.put_off:
                queue.runner.submit(Job(commands))
            queue.put_off.clear()
            queue.cost = 0
        queue.runner.submit(job)

    def _lease_runner(self) -> _Runner:
        if not self._idle_runners:
            # A queue that nobody polls, such as a destroyed stream's, may be sitting on one.
            for queue in [queue for queue in self._active if queue.runner]:
                self._poll(queue)
        if self._idle_runners:
            return self._idle_runners.pop()
        return _Runner(self._device, self._new_scratch())

    def _new_scratch(self) -> Scratch:
        scratch = Scratch()
        self._scratches[scratch.address] = scratch
        return scratch
