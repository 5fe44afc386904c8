"""Two real replicas on one PostgreSQL, behind nginx as deploy/nginx.conf sets it up.

GRAPHREEL_TEST_ROUNDS=10 repeats each disturbance ten times.
"""

import signal
import struct
from contextlib import ExitStack, contextmanager

import pytest

from tests.deploy.programs import Postgres, free_ports, listening, run, running
from tests.harness import AXPY, ROOT, Server, eventually, problem
from tests.store.traffic import COUNTER, ROUNDS, TOKEN, Stateless, Stepper, Submitter, Traffic

LEASE = 2


class Cluster:
    def __init__(self, folder, stack):
        self.postgres = stack.enter_context(Postgres())
        self.database = self.postgres.new_database()
        front, *ports = free_ports(3)
        self.url = f"https://127.0.0.1:{front}"
        stack.enter_context(nginx(folder, front, ports))
        secrets = {"GRAPHREEL_DATABASE": self.database, "GRAPHREEL_TOKEN": TOKEN}
        flags = ["--allow-unconfined", "--blob-dir", folder / "blobs", "--lease", LEASE]
        self.replicas = [
            stack.enter_context(Server(folder / str(port), "--port", port, *flags, env=secrets))
            for port in ports
        ]
        self.replicas[0].submit(AXPY | {"name": "axpy"})
        self.replicas[1].submit(COUNTER)

    def owner_and_other(self):
        query = "SELECT url FROM owners WHERE pipeline = 'counter'"
        url = run("psql", "-XAtc", query, self.database).strip()
        assert url in [replica.url for replica in self.replicas]
        return sorted(self.replicas, key=lambda replica: replica.url != url)


@contextmanager
def nginx(folder, front, ports):
    subject = ["-x509", "-subj", "/CN=127.0.0.1", "-keyout", "tls.key", "-out", "tls.crt"]
    run("openssl", "req", "-newkey", "ed25519", "-nodes", *subject, cwd=folder)
    site = (ROOT / "deploy/nginx.conf").read_text().replace("/etc/graphreel", str(folder))
    site = site.replace("listen 443", f"listen 127.0.0.1:{front}")
    for number, port in enumerate(ports, 1):
        site = site.replace(f"10.0.0.{number}:8000", f"127.0.0.1:{port}")
    assert "10.0.0." not in site
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    scratch = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}\n"
        f"http {{ access_log off; {scratch}\n{site} }}"
    )
    options = ["-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    with running("nginx", *options, log=folder / "nginx.log") as process:
        eventually(lambda: listening(front) or process.poll())
        assert process.poll() is None, (folder / "nginx.log").read_text()
        yield


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        cluster = Cluster(tmp_path_factory.mktemp("cluster"), stack)
        yield cluster
        assert [replica.stop() for replica in cluster.replicas] == [0, 0]


@pytest.fixture
def traffic(cluster, request):
    """Checked load through nginx. Afterwards both replicas must know every accepted pipeline."""
    steppers = [Stepper(cluster.url, f"{request.node.name}-{n}") for n in range(4)]
    stateless = [Stateless(cluster.url) for _ in range(3)]
    submitter = Submitter(cluster.url)
    with Traffic(submitter, *stateless, *steppers) as traffic:
        traffic.steppers, traffic.stateless = steppers, stateless
        traffic.flow()
        yield traffic
    for replica in cluster.replicas:
        submitter.check_nothing_is_lost(replica)


def test_replicas_share_pipelines_blobs_and_failures(cluster):
    one, other = cluster.replicas

    def scaled_by(factor):
        blob = one.http.post("/v1/blobs", content=struct.pack("f", factor)).json()
        constants = {"x": {"type": "float32[1]", "blob": blob["digest"]}}
        step = {"kernel": "axpy", "threads": 1, "args": [1, "x", "y", 1]}
        layout = {"inputs": {}, "constants": constants, "outputs": {"y": "float32"}}
        assert one.http.put(
            "/v1/pipelines/shared", json=AXPY | layout | {"steps": [step]}
        ).is_success
        return blob["digest"]

    digest = scaled_by(2)
    assert other.replay("shared")["outputs"] == {"y": [3]}
    problem(other.http.delete(f"/v1/blobs/{digest}"), "Conflict")
    scaled_by(5)
    eventually(lambda: other.replay("shared")["outputs"] == {"y": [6]})

    with one.http.stream("GET", "/v1/failures/stream") as stream:
        failure = problem(other.post("shared", {"nonsense": 1}), "InvalidParameter")
        assert any(failure["failure_id"] in line for line in stream.iter_lines())
    assert one.get("/v1/failures", limit=1)["failures"][0]["failure_id"] == failure["failure_id"]

    assert one.http.delete("/v1/pipelines/shared").status_code == 204
    eventually(lambda: other.post("shared").status_code == 404)


def test_every_route_to_state_reaches_its_owner(cluster):
    owner, other = cluster.replicas
    path = f"/v1/pipelines/{owner.submit(COUNTER | {'name': 'routed'})}/state"
    owner.replay("routed")
    assert other.replay("routed")["outputs"] == {"now": [2]}
    assert other.http.post("/v1/pipelines/routed/replay").json()["outputs"] == {"now": [3]}
    inferred = other.http.post("/v2/models/routed/infer", json={"inputs": []})
    assert inferred.json()["outputs"][0]["data"] == [4]
    assert other.get(path) == owner.get(path) == {"state": {"count": [4]}, "state_version": 4}

    stale = problem(other.post("routed", if_version=1), "Conflict")
    eventually(lambda: other.http.get(f"/v1/failures/{stale['failure_id']}").is_success)
    assert other.get("/v1/failures/summary")["by_pipeline"]["routed"] == 1

    assert other.http.put(path, json={"state": {"count": [40]}}).is_success
    changed = COUNTER | {"name": "routed", "source": COUNTER["source"].replace("= ++", "= -++")}
    assert other.http.put("/v1/pipelines/routed", json=changed).is_success
    eventually(lambda: owner.get("/v1/pipelines/routed")["document"] == changed)
    assert other.replay("routed")["outputs"] == {"now": [-41]}
    assert other.http.delete(path).is_success
    assert owner.replay("routed")["outputs"] == {"now": [-1]}


def test_a_rolling_restart_fails_no_request(cluster, traffic):
    for _ in range(ROUNDS):
        for replica in cluster.owner_and_other():
            assert replica.stop() == 0
            traffic.flow()
            replica.start()
            traffic.flow()
    assert traffic.take_errors() == {}


def test_a_killed_owners_state_is_lost_and_nothing_else(cluster, traffic):
    for _ in range(ROUNDS):
        owner, _ = cluster.owner_and_other()
        owner.stop(signal.SIGKILL)
        traffic.flow()
        assert traffic.take_errors()["StateLost"] == len(traffic.steppers)
        owner.start()
        traffic.flow()


def test_a_paused_owner_cannot_answer_from_its_old_state(cluster, traffic):
    for n in range(ROUNDS):
        owner, other = cluster.owner_and_other()
        session = {"session": f"paused-{n}"}
        owner.replay("counter", **session)
        owner.process.send_signal(signal.SIGSTOP)
        try:
            problem(other.post("counter", **session), "StateLost")
            other.http.put(
                "/v1/pipelines/counter/state", params=session, json={"state": {"count": [100]}}
            )
        finally:
            owner.process.send_signal(signal.SIGCONT)
        assert owner.replay("counter", **session)["outputs"] == {"now": [101]}
        traffic.flow()
        assert traffic.take_errors()["StateLost"] == len(traffic.steppers)


def test_a_database_restart_loses_nothing_and_stops_no_stateless_replay(cluster, traffic):
    for _ in range(ROUNDS):
        with cluster.postgres.down():
            for replica in cluster.replicas:
                refusal = problem(replica.http.post("/v1/pipelines", json=AXPY), "Io")
                assert "database" in refusal["detail"]
                assert replica.http.get("/readyz").status_code == 200
            eventually(lambda: all(stepper.errors["Io"] for stepper in traffic.steppers))
            traffic.flow(traffic.stateless)
        traffic.flow()
        assert not any(client.errors for client in traffic.stateless)
        assert traffic.take_errors().keys() <= {"Io", "WorkerLost"}
    assert not any(Postgres.PASSWORD in replica.log.read_text() for replica in cluster.replicas)
