"""What the operating system refuses gets a message that names the limit."""

import os
import resource
import subprocess
import sys

import pytest

from tests.harness import AXPY, ROOT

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
    pid = server.process.pid
    server.replay(name, {"x": [1]})
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    lowest_free = min(set(range(999)) - set(map(int, os.listdir(f"/proc/{pid}/fd"))))
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    requests = [
        lambda: server.post(name, {"x": [1]}, mode="eager"),
        lambda: server.post(name, {"x": [1] * 200_000}),
        lambda: server.http.post("/v1/blobs", content=b"weights"),
        lambda: server.http.post("/v1/pipelines", json={**AXPY, "steps": [{"compute": "y = -x"}]}),
        lambda: server.http.get("/"),
    ]
    for request in requests:
        failure = request().json()
        assert "ulimit -n" in failure["hint"], failure
    assert server.replay(name, {"x": [1]})["outputs"] == {"y": [3]}
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert all(request().is_success for request in requests)
    assert "Traceback" not in server.log.read_text()
