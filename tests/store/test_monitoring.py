"""Failures and metrics, through a real server."""

import json
import re
from itertools import islice

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.programs import run
from tests.harness import AXPY, ROOT, Server, eventually, problem

KEPT = 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--allow-faults", "--max-failures", KEPT, "--max-graphs", 2]
    with Server(tmp_path_factory.mktemp("monitored"), *flags) as running:
        yield running


def misuse(server, name):
    return problem(server.post(name, {"x": [[1]]}), "InvalidParameter")["failure_id"]


def listed(server, **query):
    return [failure["failure_id"] for failure in server.get("/v1/failures", **query)["failures"]]


def events(response):
    """The id and the data of each server-sent event."""
    fields = {}
    for line in response.iter_lines():
        name, _, value = line.partition(": ")
        fields[name] = value
        if not line and "data" in fields:
            yield fields["id"], json.loads(fields.pop("data"))


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_a_failure_is_listed_filtered_counted_and_logged(server):
    name = server.submit(AXPY | {"name": "listed"})
    first = misuse(server, name)
    server.http.post("/v1/faults", json={"stage": "instantiate"})
    reported = problem(server.post(name, {"x": [1]}), "GraphInstantiate")
    second = reported["failure_id"]
    problem(server.post("missing"), "NotFound")

    assert listed(server, limit=2) == listed(server, pipeline=name) == [second, first]
    assert listed(server, pipeline=name, code="InvalidParameter") == [first]
    assert listed(server, stage="instantiate") == [second]
    kept = server.get(f"/v1/failures/{second}")
    assert kept == reported | {"time": kept["time"]}
    assert listed(server, since=kept["time"]) == [second]
    assert listed(server, limit=1, cursor=server.get("/v1/failures", limit=1)["next"]) == [first]

    summary = server.get("/v1/failures/summary")
    assert (summary["by_code"]["GraphInstantiate"], summary["by_pipeline"][name]) == (1, 2)
    (line,) = [line for line in server.log.read_text().splitlines() if second in line]
    assert json.loads(line) == kept


def test_the_stream_resumes_without_a_gap_or_a_repeat(server):
    name = server.submit(AXPY | {"name": "streamed"})
    misuse(server, name)
    with server.http.stream("GET", "/v1/failures/stream") as response:
        live = misuse(server, name)
        last_id, failure = next(events(response))
    assert failure["failure_id"] == live

    missed = [misuse(server, name) for _ in range(3)]
    resume = {"Last-Event-ID": last_id}
    with server.http.stream("GET", "/v1/failures/stream", headers=resume) as response:
        later = misuse(server, name)
        received = [failure["failure_id"] for _, failure in islice(events(response), 4)]
    assert received == [*missed, later]


def test_old_failures_are_dropped(server):
    name = server.submit(AXPY | {"name": "noisy"})
    ids = [misuse(server, name) for _ in range(2 * KEPT)]
    eventually(lambda: listed(server) == ids[: -KEPT - 1 : -1])
    problem(server.http.get(f"/v1/failures/{ids[0]}"), "NotFound")


def test_metrics_count_what_happened(server):
    name = server.submit(AXPY | {"name": "measured"})
    before = samples(server)
    for size in (1, 2, 3, 3):
        server.replay(name, {"x": [0] * size})
    misuse(server, name)
    server.post("missing")
    after = samples(server)

    def gain(metric, *labels):
        key = (f"graphreel_{metric}", *labels)
        return after[key] - before[key]

    device = "{kind}:{index}".format_map(server.device())
    assert gain("replays_total", name) == gain("replay_seconds_count", name) == 4
    assert gain("captures_total", name) == 3
    assert gain("pipeline_failures_total", name) == 1
    assert gain("failures_total", "InvalidParameter") == gain("failures_total", "NotFound") == 1
    assert gain("evictions_total", device) >= 1
    assert after["graphreel_memory_used_bytes", device] == server.device()["memory"]["used"] > 0
    assert after["graphreel_queue_depth",] == 0

    buckets = {
        float(bound): count
        for (metric, *labels), count in after.items()
        if metric == "graphreel_replay_seconds_bucket" and name in labels
        for bound in set(labels) - {name}
    }
    slowest = min(bound for bound, count in buckets.items() if count == 4)
    assert slowest / 2 <= gain("replay_seconds_sum", name) <= 4 * slowest
    stats = server.get(f"/v1/pipelines/{name}")["stats"]
    assert gain("replay_seconds_sum", name) == stats["total_ns"] / 1e9
    assert stats["total_ns"] > stats["queue_ns"] + stats["run_ns"]


def test_alerts_manifests_and_the_manual_name_metrics_that_exist(server):
    server.submit(AXPY)
    existing = set(
        re.findall(r"^(?:# TYPE )?(graphreel_\w+)", server.http.get("/metrics").text, re.M)
    )
    for page in (
        "deploy/prometheus/alerts.yaml",
        "deploy/kubernetes/scaling.yaml",
        "docs/monitoring.md",
    ):
        named = set(re.findall(r"graphreel_[a-z_]+", (ROOT / page).read_text()))
        assert set() < named <= existing


def test_promtool_finds_no_fault_with_the_metrics(server):
    server.submit(AXPY)
    assert run("promtool", "check", "metrics", input=server.http.get("/metrics").text) == ""
