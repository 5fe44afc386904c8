"""The scheduler by its own interface: real workers, and no engine, store or HTTP."""

import asyncio
import os
import pickle
import signal
import struct
from contextlib import asynccontextmanager

import numpy as np
import pytest
from msgspec.structs import replace

from app.scheduler.core import Scheduler
from app.scheduler.jobs import Completion, GraphVariant, Job, ProgramSpec, target_of
from app.settings import Settings
from gpu.build import build
from gpu.errors import Code
from gpu.runtime.messages import StateMove
from gpu.runtime.state_slot import StateLayout, StateSlot
from tests.engine.pipelines import COUNTER, ENDLESS, SINNER, SLOW, WILD
from tests.harness import AXPY, DEVICE

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Environment:
    def report(self, failure):
        raise failure

    async def verify(self, blobs):
        assert not blobs


class Ticket:
    def __init__(self):
        self.outcome = asyncio.get_running_loop().create_future()

    def finish(self, outcome):
        if isinstance(outcome, Completion):
            outcome = replace(outcome, outputs={n: a.tolist() for n, a in outcome.outputs.items()})
        self.outcome.set_result(outcome)  # It raises if this is the second time.

    def has_left(self):
        return False


class Registered:
    def __init__(self, scheduler, compiler, document):
        self.scheduler, device = scheduler, scheduler.devices[0]
        limits = {"max_nodes": 100, "max_depth": 2}
        program = build(document, compile=compiler.compile, device=device, blob_path=None, **limits)
        code, devices = {target_of(device): pickle.dumps(program)}, range(len(scheduler.devices))
        self.program = program
        self.handle = scheduler.register(
            ProgramSpec(code, tuple(devices), program.scalars, program.scalar_format)
        )

    def job(self, *arrays, **scalars):
        program = self.program
        dims = {dim: len(arrays[0]) for dim in program.dims}
        variant = GraphVariant.of(self.handle, program.layout(dims), dims)
        return Job(
            variant, arrays, struct.pack(program.scalar_format, *program.check_scalars(scalars))
        )

    def submit(self, job):
        self.scheduler.submit(job, ticket := Ticket())
        return ticket.outcome

    def run(self, *arrays, **scalars):
        return self.submit(self.job(*arrays, **scalars))


@pytest.fixture
def opened(compiler):
    @asynccontextmanager
    async def open_with(**settings):
        async with Scheduler.open(
            Settings(**{"device": [DEVICE], **settings}), Environment()
        ) as scheduler:
            yield scheduler, lambda document: Registered(scheduler, compiler, document)

    return open_with


def restarts(scheduler):
    return scheduler.device_status()[0].worker.restarts


async def rounds_lasting(slow, seconds):
    probes = [await slow.run(np.int32([0]), rounds=2_000_000) for _ in range(3)]
    return int(2_000_000 * seconds * 1e9 / min(probe.run_ns for probe in probes))


async def test_each_job_gets_its_own_answer_and_unregistering_frees_all(opened):
    async with opened() as (scheduler, register):
        axpy = register(AXPY)
        cases = [(np.arange(1 + i % 3, dtype=np.float32) + i, i) for i in range(200)]
        done = await asyncio.gather(*(axpy.run(x, a=a) for x, a in cases))
        assert [each.outputs["y"] for each in done] == [(a * x + 1).tolist() for x, a in cases]
        status = scheduler.program_status(axpy.handle)
        assert 3 <= sum(each.captured for each in done) <= status.captures
        await scheduler.unregister(axpy.handle)
        while scheduler.device_status()[0].memory.used:  # A lane may still be opening.
            await asyncio.sleep(0.01)
        assert (status.graphs, scheduler.pinned) == (0, 0)


async def test_a_job_is_plain_data(opened):
    async with opened() as (_, register):
        axpy = register(AXPY)
        job = pickle.loads(pickle.dumps(axpy.job(np.float32([1, 2]))))
        assert (await axpy.submit(job)).outputs == {"y": [3, 5]}
        assert not (await axpy.run(np.float32([3, 4]))).captured


@pytest.mark.software
async def test_jobs_spread_over_devices_and_outlive_a_worker(opened):
    async with opened(device=["software", "software"]) as (scheduler, register):
        axpy = register(AXPY)
        outcomes = [axpy.run(np.float32([i])) for i in range(50)]
        os.kill(scheduler.device_status()[0].worker.pid, signal.SIGKILL)
        done = await asyncio.gather(*outcomes)
        assert [each.outputs["y"] for each in done] == [[2 * i + 1] for i in range(50)]
        assert scheduler.device_status()[1].graphs


async def test_a_fault_fails_its_own_job_alone(opened):
    async with opened() as (_, register):
        sinner = register(SINNER)
        sins = [0] * 10 + [WILD] + [0] * 10
        done = await asyncio.gather(*(sinner.run(np.int32([1]), sin=sin) for sin in sins))
        guilty = done.pop(10)
        assert (guilty.code, guilty.step) == (Code.GraphLaunch, "guilty")
        assert [each.outputs for each in done] == [{"y": [4]}] * 20


async def test_a_job_leaves_its_changes_beside_the_state(opened):
    async with opened() as (scheduler, register):
        counter = register(COUNTER)
        layout = StateLayout(counter.program)
        start = await scheduler.allocate_state(layout.slot_size)
        slot = StateSlot(layout, scheduler.bytes_at(start, layout.slot_size), 0)
        count = layout.regions["count"].view(slot.data)
        count[0], slot.stamp = 41, 1
        job = replace(counter.job(), move=StateMove(start, True, 1, 2))
        assert ((await counter.submit(job)).outputs, count[0]) == ({"seen": [42]}, 41)
        slot.apply(2)
        assert count[0] == 42


@pytest.mark.parametrize("programs", [1, 16])
async def test_load_is_not_taken_for_an_endless_loop(opened, programs):
    async with opened(replay_timeout=1) as (scheduler, register):
        slow = [register(SLOW) for _ in range(programs)]
        rounds = await rounds_lasting(slow[0], 0.1)
        await asyncio.gather(*(slow[i % programs].run(np.int32([0]), rounds=1) for i in range(300)))
        outcomes = [slow[i % programs].run(np.int32([i]), rounds=rounds) for i in range(32)]
        done = await asyncio.gather(*outcomes)
        assert [getattr(d, "outputs", d) for d in done] == [{"y": [i + 1]} for i in range(32)]
        assert not any(scheduler.program_status(each.handle).isolated for each in slow)


async def test_long_jobs_take_turns(opened):
    async with opened(replay_timeout=2) as (scheduler, register):
        slow = register(SLOW)
        rounds = await rounds_lasting(slow, 0.25)  # Long even if load distorted that estimate.
        done = await asyncio.gather(*(slow.run(np.int32([0]), rounds=rounds) for _ in range(12)))
        spans = [(each.launched, each.launched + each.run_ns) for each in done]
        assert max(sum(start <= now < end for start, end in spans) for now, _ in spans) <= 4
        assert restarts(scheduler) == 0


async def test_only_the_endless_job_of_a_crowd_times_out(opened):
    async with opened(replay_timeout=0.5) as (_, register):
        sinner, slow = register(SINNER), register(SLOW)
        rounds = await rounds_lasting(slow, 0.03)
        endless = sinner.run(np.int32([1]), sin=ENDLESS)
        while not endless.done():
            done = await asyncio.gather(*(slow.run(np.int32([1]), rounds=rounds) for _ in range(8)))
            assert [each.outputs for each in done] == [{"y": [2]}] * 8
        assert (endless.result().code, endless.result().step) == (Code.Timeout, "guilty")
