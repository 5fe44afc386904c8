"""Loopback without a token, and the token."""

import subprocess
import sys

import pytest

from app.api.access import Access
from app.settings import Settings
from gpu.errors import Failure
from tests.harness import ROOT, problem
from tests.http.kit import Socket, exchange, head, stocked

TOKEN = "a-token-for-tests"


@pytest.fixture(scope="module")
def guarded(server_kind, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "token").write_text(f"\ufeff{TOKEN}\r\n")
    with server_kind(folder, "--token-file", folder / "token", "--allow-unconfined") as server:
        server.http.headers["Authorization"] = f"Bearer {TOKEN}"
        yield stocked(server, "http-axpy", "http-counter")


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "elsewhere.test"},
        {"Host": "127.0.0.1.elsewhere.test:8000"},
        {"Host": "localhost:80@elsewhere.test"},
        {"Host": "localhost", "host": "elsewhere.test"},
        {"Origin": "http://elsewhere.test"},
        {"Origin": "null"},
        {"Host": "localhost:8000", "Origin": "http://localhost:3000"},
    ],
)
def test_other_sites_are_refused(stock, way, headers):
    way.refused(exchange(stock, way.request(headers)), 403, "Forbidden")


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.2:8000", "[::1]:8000"])
def test_our_own_pages_are_let_in(stock, way, host):
    way.check(exchange(stock, way.request({"Host": host, "Origin": f"http://{host}"})))


def test_every_request_of_a_connection_needs_the_token(guarded, way):
    right = way.request({"Authorization": f"bearer {TOKEN}", "Host": "gpu.example.test"})
    wrong = [f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer", "Bearer é"]
    with Socket(guarded) as client:
        for request in way.request(), *(way.request({"Authorization": each}) for each in wrong):
            client.send(right + request)
            way.check(client.reply())
            refusal = client.reply()
            assert way.refused(refusal, 401, "Unauthorized")["failure_id"] is None
            assert refusal.headers["www-authenticate"] == "Bearer"
    assert TOKEN not in guarded.log.read_text()


def test_a_stranger_is_not_asked_for_the_body(guarded, way):
    request = way.head({"Content-Length": 1000, "Expect": "100-continue"})
    way.refused(exchange(guarded, request), 401, "Unauthorized")


def test_only_probes_and_fixed_pages_are_open(guarded):
    for path in (
        "/",
        "/static/style.css",
        "/healthz",
        "/readyz",
        "/v2/health/ready",
        "/docs",
        "/openapi.json",
        "/v1/errors",
    ):
        assert exchange(guarded, head("GET", path)).status_code == 200
    for path in "/metrics", "/v1/pipelines", "/v1/failures", "/v2", "/nowhere":
        assert exchange(guarded, head("GET", path)).status_code == 401
    assert exchange(guarded, head("GET", "/static/../metrics")).status_code == 404


def test_faults_are_off_by_default(guarded):
    problem(guarded.http.post("/v1/faults", json={"stage": "launch"}), "Forbidden")


@pytest.mark.host
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "gpu.example.test"])
def test_only_loopback_is_served_without_a_token(host):
    with pytest.raises(Failure, match="needs a token"):
        Access(Settings(host=host))


@pytest.mark.host
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--token-file", "/dev/null"], "one word"),
        (["--port", "{port}"], "another --port"),
    ],
)
def test_starts_that_are_refused(server, tmp_path, flags, words):
    command = [sys.executable, "-m", "app", "serve", "--port=0", f"--data-dir={tmp_path}"]
    command += [flag.format(port=server.port) for flag in flags]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, words in ended.stderr) == (1, True), ended.stderr
