"""The control routes."""

import hashlib
import json

import pytest

from gpu.errors import Code
from tests.harness import AXPY, problem
from tests.http.kit import PIPELINES


def test_a_pipeline_from_submit_to_delete(server):
    url, document = "/v1/pipelines/http-life", {"name": "http-life", **AXPY}
    created = server.http.post("/v1/pipelines", json=document)
    assert (created.status_code, created.headers["location"]) == (201, url)
    members = {"name", "digest", "document", "dims", "onnx_inputs", "isolated", "stats"}
    assert created.json().keys() == members
    assert server.http.post("/v1/pipelines", json=document).status_code == 200

    other = {"name": "http-life", **PIPELINES["http-matrix"]}
    problem(server.http.post("/v1/pipelines", json=other), "Conflict")
    problem(server.http.put(url, json={"steps": 3}), "Validation")
    assert server.get(url)["document"] == document
    assert server.http.put(url, json=other).status_code == 200
    assert server.replay("http-life", {"x": [[1, 2, 3]]})["outputs"] == {"y": [[1, 2, 3]]}

    assert server.http.delete(url).status_code == 204
    for response in server.http.get(url), server.http.delete(url), server.post("http-life"):
        assert problem(response, "NotFound")["failure_id"] is None


def test_pages_cover_the_list_once(stock):
    names, cursor = [], None
    while (page := stock.get("/v1/pipelines", limit=2, cursor=cursor or ""))["next"]:
        names += [each["name"] for each in page["pipelines"]]
        cursor = page["next"]
    names += [each["name"] for each in page["pipelines"]]
    assert len(names) == len(set(names))
    assert PIPELINES.keys() <= set(names)
    problem(stock.http.get("/v1/pipelines?limit=0"), "InvalidParameter")


@pytest.mark.parametrize(("body", "status"), [("", 400), ("{", 400), ("[]", 422), ("{}", 422)])
def test_documents_that_are_not_pipelines(server, body, status):
    failure = problem(server.http.post("/v1/pipelines", content=body), "Validation")
    assert (failure["status"], bool(failure["errors"])) == (status, True)


def test_a_document_keeps_its_non_finite_constants(server):
    document = {
        "constants": {"c": {"type": "float32[2]", "data": [float("nan"), float("-inf")]}},
        "outputs": {"y": "float32[2]"},
        "steps": [{"copy": "c", "to": "y"}],
    }
    described = server.http.post("/v1/pipelines", content=json.dumps(document)).json()
    assert described["document"]["constants"]["c"]["data"] == ["NaN", "-Infinity"]
    assert server.replay(described["name"])["outputs"] == {"y": ["NaN", "-Infinity"]}


def test_the_graph_in_each_format(stock):
    url = "/v1/pipelines/http-axpy/graph"
    graph = stock.get(url, n=8)
    assert [node["step"] for node in graph["nodes"] if node["kind"] == "kernel"] == ["/steps/0"]
    dot = stock.http.get(url, params={"n": 8, "format": "dot"}).text
    assert all(f"{first} -> {then};" in dot for first, then in graph["edges"])
    assert r'label="axpy\n/steps/0"' in dot
    assert 'label="upload x"' in dot
    for query in "n=x", "n=-1", "n=1.5", "n=[1]", "m=1", "format=png":
        problem(stock.http.get(f"{url}?{query}"), "InvalidParameter")

    problem(stock.http.get(url, params={"format": "source"}), "NotFound")
    name = stock.submit({**AXPY, "steps": [{"compute": "y = a * x"}]})
    assert "__global__" in stock.http.get(f"/v1/pipelines/{name}/graph?format=source").text


@pytest.mark.parametrize("chunked", [False, True])
def test_a_blob_from_upload_to_delete(server, chunked):
    data = bytes([chunked]) + bytes(range(256)) * 20_000
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    for status in 201, 200:
        body = iter([data[:9], data[9:]]) if chunked else data
        response = server.http.post("/v1/blobs", content=body)
        assert response.status_code == status
        assert response.json() == {"digest": digest, "size": len(data)}
    assert response.json() in server.get("/v1/blobs", limit=1000)["blobs"]
    assert server.http.head(f"/v1/blobs/{digest}").headers["content-length"] == str(len(data))
    assert server.http.delete(f"/v1/blobs/{digest}").status_code == 204
    assert server.http.head(f"/v1/blobs/{digest}").status_code == 404


def test_a_form_is_not_taken_for_a_blob(server):
    assert problem(server.http.post("/v1/blobs", files={"f": b"x"}), "Validation")["status"] == 415


def test_failures_are_listed_counted_and_streamed(server):
    name = server.submit({"name": "http-watched", **PIPELINES["http-matrix"]})
    only = {"pipeline": name}
    with server.http.stream("GET", "/v1/failures/stream", params=only) as stream:
        lines = stream.iter_lines()
        opening = next(lines).removeprefix("id: ")
        first = problem(server.post(name), "InvalidParameter")
        event = next(line for line in lines if line.startswith("data: "))
    assert json.loads(event.removeprefix("data: "))["failure_id"] == first["failure_id"]

    second = problem(server.post(name, mode=1), "Validation")
    for last, following in (opening, first), (first["failure_id"], second):
        resume = {"Last-Event-ID": last}
        with server.http.stream(
            "GET", "/v1/failures/stream", params=only, headers=resume
        ) as stream:
            event = next(line for line in stream.iter_lines() if line.startswith("data: "))
        assert following["failure_id"] in event

    listed = server.get("/v1/failures", **only)["failures"]
    assert [each["failure_id"] for each in listed] == [second["failure_id"], first["failure_id"]]
    assert server.get("/v1/failures", **only, code="Validation")["failures"] == listed[:1]
    assert server.get("/v1/failures", **only, since=listed[0]["time"])["failures"] == listed[:1]
    assert server.get("/v1/failures/summary", **only)["by_pipeline"] == {name: 2}
    for query in "code=Validaton", "since=yesterday", "stage=lunch", "cursor=junk":
        problem(server.http.get(f"/v1/failures?{query}"), "InvalidParameter")
    misspelt = problem(server.http.get("/v1/failures?pipline=a"), "InvalidParameter")
    assert "did you mean 'pipeline'" in misspelt["detail"]
    unescaped = f"pipeline={name}&since={listed[0]['time'].replace('Z', '+00:00')}"
    assert server.http.get(f"/v1/failures?{unescaped}").json()["failures"] == listed[:1]


def test_the_catalogue(server):
    assert [each["code"] for each in server.get("/v1/errors")["errors"]] == list(Code.__members__)
    assert server.get("/v1/errors/GpuAlloc") == server.get("/v1/errors/MemoryAllocation")
    assert "OutOfMemory" in problem(server.http.get("/v1/errors/OutOfMemry"), "NotFound")["detail"]


@pytest.mark.parametrize(
    "fault", [{"stage": "lunch"}, *({"stage": "launch", "cuda": c} for c in ("x", "CUDA_SUCCESS"))]
)
def test_faults_must_be_real(server, fault):
    problem(server.http.post("/v1/faults", json=fault), "InvalidParameter")


@pytest.mark.parametrize(
    "path", ["/nowhere", "/v1/pipelines/", "/static/../settings.py", "/static/%00"]
)
def test_unknown_routes(server, path):
    problem(server.http.get(path.replace("..", "%2e%2e")), "NotFound")


@pytest.mark.parametrize(
    ("path", "allowed"),
    [("/v1/pipelines/a", "DELETE, GET, PUT"), ("/v1/pipelines/a/replay", "POST")],
)
def test_wrong_methods(server, path, allowed):
    response = server.http.patch(path)
    problem(response, "MethodNotAllowed")
    assert response.headers["allow"] == allowed


def test_pages_need_nothing_from_elsewhere(server):
    for path in "/", "/docs":
        page = server.http.get(path)
        assert page.headers["content-type"].startswith("text/html")
        assert "https://" not in page.text
    assert "SwaggerUIBundle" in server.http.get("/docs/static/swagger-ui-bundle.js").text
    assert "steps" in server.get("/v1/schema")["properties"]
    assert server.http.head("/readyz").status_code == 200
