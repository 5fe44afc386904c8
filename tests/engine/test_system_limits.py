"""What the operating system refuses gets a message that names the limit."""

import resource
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import httpx
import pytest

from tests.harness import AXPY, ROOT, limited

pytestmark = pytest.mark.software


@pytest.mark.parametrize("limit", ["-v 8000000", "-f 100000"])
def test_a_start_under_a_tight_limit_says_which(limit, tmp_path):
    serve = f"{sys.executable} -m app serve --port=0 --device=software --data-dir={tmp_path}"
    command = ["bash", "-c", f"ulimit {limit}; exec {serve}"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1
    assert f"ulimit {limit[:2]}" in ended.stderr
    assert "Traceback" not in ended.stderr


def test_with_no_descriptor_left_requests_are_refused_clearly_and_then_served(serve):
    server = serve()
    name = server.submit(AXPY)
    server.replay(name, {"x": [1]})
    route = f"/v1/pipelines/{name}/replay"
    requests = [
        lambda http: http.post(route, json={"inputs": {"x": [1]}, "mode": "eager"}),
        lambda http: http.post(route, json={"inputs": {"x": [1] * 200_000}}),
        lambda http: http.post("/v1/blobs", content=b"weights"),
        lambda http: http.post("/v1/pipelines", json={**AXPY, "steps": [{"compute": "y = -x"}]}),
        lambda http: http.get("/"),
    ]
    with ExitStack() as stack:
        # A refusal before the body's end closes its connection, and no new one could be accepted.
        lasting = httpx.Limits(keepalive_expiry=None)
        connect = partial(httpx.Client, base_url=server.url, verify=False, limits=lasting)
        connections = [stack.enter_context(connect(timeout=90)) for _ in requests]
        assert all(http.get("/v1/devices").is_success for http in connections)
        with limited(server.process.pid, resource.RLIMIT_NOFILE, 3):
            for request, http in zip(requests, connections, strict=True):
                failure = request(http).json()
                assert "ulimit -n" in failure["hint"], failure
            warm = connections[0].post(route, json={"inputs": {"x": [1]}})
            assert warm.json()["outputs"] == {"y": [3]}
    assert all(request(server.http).is_success for request in requests)
    assert "Traceback" not in server.log.read_text()
