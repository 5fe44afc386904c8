"""Each file of deploy/ goes to the program that will read it."""

import json
import os
import re
import sys
from pathlib import Path

import httpx
import pytest
from ruamel.yaml import YAML

from app.settings import Settings
from tests.deploy.programs import free_ports, listening, run, running
from tests.harness import ROOT, eventually

pytestmark = pytest.mark.host

DEPLOY = ROOT / "deploy"


@pytest.fixture
def kubernetes(tmp_path):
    """A client of a private API server. With no nodes, nothing that it accepts runs."""
    api, store, peer = free_ports(3)
    key = tmp_path / "key.pem"
    run("openssl", "ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out", key)
    (tmp_path / "tokens").write_text("admin,admin,admin,system:masters\n")
    etcd = [
        f"--data-dir={tmp_path}/etcd",
        f"--listen-client-urls=http://127.0.0.1:{store}",
        f"--advertise-client-urls=http://127.0.0.1:{store}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    ]
    apiserver = [
        f"--etcd-servers=http://127.0.0.1:{store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={api}",
        f"--cert-dir={tmp_path}",
        f"--token-auth-file={tmp_path}/tokens",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=test",
        "--service-cluster-ip-range=10.96.0.0/24",
    ]
    log = tmp_path / "apiserver.log"
    with (
        running("etcd", *etcd, log=tmp_path / "etcd.log"),
        running("kube-apiserver", *apiserver, log=log) as process,
        httpx.Client(
            base_url=f"https://127.0.0.1:{api}",
            headers={"Authorization": "Bearer admin"},
            verify=False,
            timeout=60,
        ) as client,
    ):

        def ready():
            assert process.poll() is None, log.read_text()
            return listening(api) and client.get("/readyz").is_success

        eventually(ready, timeout=100)
        yield client


def test_a_real_api_server_accepts_the_manifests_without_a_warning(kubernetes):
    def create(manifest):
        version = manifest["apiVersion"]
        root = f"/apis/{version}" if "/" in version else f"/api/{version}"
        resources = kubernetes.get(root).json()["resources"]
        plural = next(r["name"] for r in resources if r["kind"] == manifest["kind"])
        if namespace := manifest["metadata"].get("namespace"):
            root += f"/namespaces/{namespace}"
        return kubernetes.post(f"{root}/{plural}?fieldValidation=Strict", json=manifest)

    built = run("kustomize", "build", DEPLOY / "kubernetes")
    manifests = {manifest["kind"]: manifest for manifest in YAML(typ="safe").load_all(built)}
    assert {"Deployment", "PodDisruptionBudget", "HorizontalPodAutoscaler"} <= manifests.keys()
    for manifest in manifests.values():
        response = create(manifest)
        assert response.status_code == 201, response.text
        assert "warning" not in response.headers, response.headers["warning"]

    misspelt = manifests["Deployment"]
    misspelt["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    assert "readynessProbe" in create(misspelt).json()["message"]


def test_promtool_accepts_the_alerts_and_they_fire_when_they_should():
    run("promtool", "check", "rules", "alerts.yaml", cwd=DEPLOY / "prometheus")
    run("promtool", "test", "rules", "alerts.test.yaml", cwd=DEPLOY / "prometheus")


def test_compose_accepts_its_file():
    secrets = {"GRAPHREEL_TOKEN": "t", "POSTGRES_PASSWORD": "p"}
    arguments = ["--file", DEPLOY / "compose.yaml", "config", "--format=json"]
    service = json.loads(run("docker-compose", *arguments, env=os.environ | secrets))
    service = service["services"]["graphreel"]
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert (Path(service["build"]["context"]) / service["build"]["dockerfile"]).is_file()


def test_systemd_accepts_the_unit(tmp_path):
    unit = (DEPLOY / "graphreel.service").read_text()
    copy = tmp_path / "graphreel.service"
    copy.write_text(unit.replace("/opt/graphreel/bin/graphreel", sys.executable))
    run("systemd-analyze", "verify", "--recursive-errors=no", copy)


@pytest.mark.parametrize(
    "name", ["Dockerfile", "compose.yaml", "graphreel.service", "kubernetes/deployment.yaml"]
)
def test_production_files_insist_on_cuda_and_name_real_settings(name):
    text = (DEPLOY / name).read_text()
    assert re.search(r"serve\W+--device\W+cuda", text)
    variables = {variable.lower() for variable in re.findall(r"GRAPHREEL_([A-Z_]+)", text)}
    assert variables <= Settings.model_fields.keys()
