"""Prometheus metrics, read from plain counters at each scrape, so they cost a replay nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram
from prometheus_client.registry import Collector

from app.api.forward import Forwarder
from app.engine.core import Engine
from app.engine.pipeline import Pipeline
from app.scheduler.jobs import DeviceStatus
from app.store.failure_log import FailureLog
from gpu.errors import Code

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Kind = type[Counter] | type[Gauge]

_LATENCY_BITS = range(14, 37)
"""The buckets end at these powers of two, in nanoseconds: from 16 µs to 69 s."""

_OF_PIPELINES: tuple[tuple[Kind, str, str, Callable[[Pipeline], float]], ...] = (
    (Counter, "replays", "Replays that succeeded.", lambda p: p.counters.replays),
    (Counter, "captures", "Graphs captured.", lambda p: p.status.captures),
    (Counter, "pipeline_failures", "Replays that failed.", lambda p: p.counters.failures),
    (Counter, "queued_seconds", "Time that replays waited.", lambda p: p.counters.queue_ns / 1e9),
    (Gauge, "pipeline_isolated", "1 while in the isolation worker.", lambda p: p.status.isolated),
)
_OF_DEVICES: tuple[tuple[Kind, str, str, Callable[[DeviceStatus], float]], ...] = (
    (Gauge, "memory_used_bytes", "Device memory in use.", lambda d: d.memory.used),
    (
        Gauge,
        "memory_limit_bytes",
        "Device memory allowed.",
        lambda d: d.memory.total,
    ),
    (Gauge, "graphs", "Instantiated graphs.", lambda d: d.graphs),
    (Counter, "evictions", "Idle graphs dropped to make room.", lambda d: d.evictions),
    (Counter, "device_faults", "Errors of the hardware or its driver.", lambda d: d.faults),
    (Counter, "worker_restarts", "Workers replaced.", lambda d: d.worker.restarts),
)


class Metrics(Collector):
    def __init__(self, engine: Engine, failures: FailureLog, forwarder: Forwarder) -> None:
        self._engine = engine
        self._failures = failures
        self._forwarder = forwarder
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        """Call it on the event loop, which owns the counters."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        engine, failures = self._engine, self._failures
        yield Gauge("graphreel_ready", "1 while replays can run.", engine.scheduler.ready)
        yield Gauge("graphreel_queue_depth", "Replays waiting or running.", len(engine.queue))
        yield Gauge(
            "graphreel_pinned_bytes", "Host memory in staging and state.", engine.scheduler.pinned
        )
        yield Counter(
            "graphreel_forwarded", "Requests passed to a state's owner.", self._forwarder.forwarded
        )
        yield Gauge("graphreel_failures_unstored", "Failures only in memory.", failures.unstored)
        yield Counter("graphreel_failures_dropped", "Failures never stored.", failures.dropped)

        # Every code from the start, or `increase` would miss the first failure of each.
        by_code = Counter("graphreel_failures", "Failures and refusals.", labels=["code"])
        for code in Code:
            by_code.add_metric([code.name], failures.counts[code.name])
        yield by_code

        devices = engine.scheduler.device_status()
        for kind, name, meaning, of_device in _OF_DEVICES:
            family = kind(f"graphreel_{name}", meaning, labels=["device"])
            for device in devices:
                family.add_metric([f"{device.kind}:{device.index}"], of_device(device))
            yield family

        for kind, name, meaning, of_pipeline in _OF_PIPELINES:
            family = kind(f"graphreel_{name}", meaning, labels=["pipeline"])
            for pipeline in engine.registry.loaded.values():
                family.add_metric([pipeline.name], of_pipeline(pipeline))
            yield family
        yield self._latency()
        yield self._batch_sizes()

    def _latency(self) -> Metric:
        meaning = "From a replay's admission to its result."
        histogram = Histogram("graphreel_replay_seconds", meaning, labels=["pipeline"])
        for pipeline in self._engine.registry.loaded.values():
            stats = pipeline.counters
            below = list(accumulate(stats.latency))
            buckets = [(str(2**bits / 1e9), below[bits]) for bits in _LATENCY_BITS]
            total = stats.total_ns / 1e9
            histogram.add_metric([pipeline.name], [*buckets, ("+Inf", below[-1])], total)
        return histogram

    def _batch_sizes(self) -> Metric:
        meaning = "The requests in each launch of a pipeline with `batch`."
        histogram = Histogram("graphreel_batch_size", meaning, labels=["pipeline"])
        for pipeline in self._engine.registry.loaded.values():
            if batch := pipeline.program.batch:
                below = list(accumulate(pipeline.status.batches))
                bits = range(1, batch.max.bit_length())
                buckets = [*((str(2**n - 1), below[n]) for n in bits), ("+Inf", below[-1])]
                histogram.add_metric([pipeline.name], buckets, pipeline.status.batched_jobs)
        return histogram
