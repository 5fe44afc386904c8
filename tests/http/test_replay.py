"""The native replay and state routes, in both forms."""

import json

import numpy as np
import pytest
import safetensors.numpy

from app.wire.safetensors import read_tensors, write_tensors
from gpu.pipeline.types import DTYPES
from tests.harness import problem
from tests.http.kit import SAFETENSORS

AXPY = "/v1/pipelines/http-axpy/replay"
STATE = "/v1/pipelines/http-counter/state"


def metadata(body):
    header = json.loads(body[8 : 8 + int.from_bytes(body[:8], "little")])
    return json.loads(header["__metadata__"]["reply"])


def test_a_reply_has_the_documented_members(stock):
    reply = stock.replay("http-axpy", {"x": [1, 2, 3], "a": 3})
    assert list(reply) == ["outputs", "device", "mode", "captured", "timing", "digest"]
    assert (reply["outputs"], reply["mode"]) == ({"y": [4.0, 7.0, 10.0]}, "graph")
    assert all(type(reply["timing"][name]) is int for name in ("queue_us", "run_us"))
    assert stock.replay("http-axpy", {"x": [4, 5, 6]})["captured"] is False


@pytest.mark.parametrize("media_type", ["application/x-www-form-urlencoded", "text/plain", None])
def test_json_is_read_whatever_the_content_type(stock, media_type):
    headers = {"Content-Type": media_type} if media_type else {}
    body = b'\xef\xbb\xbf{\r\n "inputs": {"x": [1]}\r\n}\r\n'
    assert stock.http.post(AXPY, content=body, headers=headers).json()["outputs"] == {"y": [3.0]}


def test_extremes_round_trip(stock):
    values = {
        "bool": [True, False],
        "int8": [-128, 127],
        "int64": [-(2**63), 2**53 + 1, 2**63 - 1],
        "uint64": [0, 2**64 - 1],
        "float16": [65504.0, "-Infinity"],
        "bfloat16": [-1.5, "NaN"],
        "float32": [0.1, 3.4028235e38, 1e-45, "Infinity"],
        "float64": [0.1, 5e-324, 1.7976931348623157e308, -0.0],
    }
    outputs = stock.replay("http-echo", {f"{name}_in": v for name, v in values.items()})["outputs"]
    assert json.dumps([outputs[f"{name}_out"] for name in values]) == json.dumps([*values.values()])


def test_non_finite_values_may_come_bare(stock):
    body = '{"inputs": {"x": [NaN, Infinity, -Infinity, 1], "a": Infinity}}'
    y = stock.http.post(AXPY, content=body).json()["outputs"]["y"]
    assert y == ["NaN", "Infinity", "-Infinity", "Infinity"]


def test_every_type_round_trips_as_safetensors(stock):
    bits = np.random.default_rng(0).bytes(40_000)
    sent = {f"{name}_in": np.frombuffer(bits, dtype) for name, dtype in DTYPES.items()}
    sent["bool_in"] = sent["uint8_in"] > 127
    body = b"".join(write_tensors(sent, {}))
    reply = stock.http.post("/v1/pipelines/http-echo/replay", content=body, headers=SAFETENSORS)
    got = read_tensors(reply.content)
    for name, dtype in DTYPES.items():
        assert got[f"{name}_out"].dtype == dtype
        assert got[f"{name}_out"].tobytes() == sent[f"{name}_in"].tobytes()


def test_accept_chooses_the_form_of_the_reply(stock):
    body = safetensors.numpy.save({"x": np.float32([1, 2]), "a": np.array(10)})
    binary = stock.http.post(AXPY, content=body, headers=SAFETENSORS)
    assert binary.headers["content-type"] == SAFETENSORS["Content-Type"]
    assert safetensors.numpy.load(binary.content)["y"].tolist() == [11, 21]
    assert list(metadata(binary.content)) == ["device", "mode", "captured", "timing", "digest"]

    text = stock.http.post(
        AXPY, content=body, headers={**SAFETENSORS, "Accept": "application/json"}
    )
    assert text.json()["outputs"] == {"y": [11, 21]}
    accept = {"Accept": "application/json;q=0.5, application/x-safetensors"}
    binary = stock.http.post(AXPY, json={"inputs": {"x": [1]}}, headers=accept)
    assert safetensors.numpy.load(binary.content)["y"].tolist() == [3]


def test_large_json_takes_another_path_to_the_same_answers(stock):
    x = np.random.default_rng(0).integers(-999, 999, (40_000, 3)).tolist()
    assert stock.replay("http-matrix", {"x": x})["outputs"]["y"] == x
    x[-1][-1] = 40_000
    failure = problem(stock.post("http-matrix", {"x": x}), "InvalidParameter")
    assert "x[39999][2]" in failure["detail"]
    assert failure["pipeline"] == "http-matrix"
    y = stock.replay("http-echo", {"bfloat16_in": [1.5, "NaN"] * 30_000})["outputs"]["bfloat16_out"]
    assert y == [1.5, "NaN"] * 30_000


def test_an_empty_list_is_a_matrix_of_no_rows(stock):
    assert stock.replay("http-matrix", {"x": []})["outputs"] == {"y": []}


@pytest.mark.parametrize(
    ("inputs", "field"),
    [
        ({"x": [[1, 2, 32768]]}, "x"),
        ({"x": [[1, 2, 2.5]]}, "x"),
        ({"x": [[1, 2, None]]}, "x"),
        ({"x": [[1, 2, True]]}, "x"),
        ({"x": [[1, 2, 3, 4], [5, 6]]}, "x"),
        ({"x": [[1, 2]]}, "x"),
        ({"x": 3}, "x"),
        ({"x": {"a": 1}}, "x"),
        ({"x": [[1, 2, 3]], "z": 1}, "z"),
        ({}, "x"),
    ],
)
def test_inputs_that_do_not_fit(stock, inputs, field):
    failure = problem(stock.post("http-matrix", inputs), "InvalidParameter")
    assert (failure["field"], failure["pipeline"]) == (field, "http-matrix")
    assert stock.get(f"/v1/failures/{failure['failure_id']}")["detail"] == failure["detail"]


@pytest.mark.parametrize("inputs", [{"x": [1e39]}, *({"x": [1], "a": a} for a in ([1], None, "2"))])
def test_floats_that_do_not_fit(stock, inputs):
    problem(stock.post("http-axpy", inputs), "InvalidParameter")


def test_a_binary_tensor_is_never_cast(stock):
    body = safetensors.numpy.save({"x": np.float64([1])})
    failure = problem(stock.http.post(AXPY, content=body, headers=SAFETENSORS), "InvalidParameter")
    assert (failure["expected"], failure["got"]) == ("float32", "float64")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ('{"inputs": {"x": [1,]}}', 400, "line 1 column"),
        ('{"input": {"x": [1]}}', 422, "did you mean 'inputs'"),
        ('{"inputs": {"x": [1]}, "mode": "fast"}', 422, "/mode: must be graph, eager, check or"),
        ('{"inputs": {"x": [1]}, "launches": 0}', 422, "/launches"),
        ("[1]", 422, "object"),
        ('{"x": [1]}', 422, "unknown member 'x'"),
        (b"8\0\0\0\0\0\0\0{}", 400, "cannot be read as JSON"),
    ],
)
def test_bodies_that_are_not_replays(stock, body, status, words):
    failure = problem(stock.http.post(AXPY, content=body), "Validation")
    assert failure["status"] == status
    assert words in failure["detail"]
    assert '{"inputs": {"x": ..., "a": ...}}' in failure["hint"]


def test_options_in_the_query(stock):
    url = "/v1/pipelines/http-echo/replay?mode=eager&outputs=int8_out,bool_out&outputs=uint8_out"
    reply = stock.http.post(url).json()
    assert (reply["mode"], list(reply["outputs"])) == (
        "eager",
        ["int8_out", "bool_out", "uint8_out"],
    )
    for query, field in ("launches=x", "launches"), ("sesion=a", "sesion"), ("session=", "session"):
        assert problem(stock.http.post(f"{AXPY}?{query}"), "InvalidParameter")["field"] == field


def test_state_routes_in_both_forms(stock):
    at = {"session": "é/1"}
    version = stock.http.put(STATE, params=at, json={"state": {"count": [40]}}).json()
    reply = stock.replay("http-counter", **at, if_version=version["state_version"], launches=2)
    assert reply["outputs"] == {"y": [42]}
    assert stock.get(STATE, **at) == {
        "state": {"count": [42]},
        "state_version": reply["state_version"],
    }

    saved = stock.http.get(
        STATE, params=at, headers={"Accept": SAFETENSORS["Content-Type"]}
    ).content
    assert metadata(saved) == {"state_version": reply["state_version"]}
    stale = {**at, "if_version": version["state_version"]}
    problem(stock.http.delete(STATE, params=stale), "Conflict")
    assert stock.http.delete(STATE, params=at).status_code == 200
    assert stock.get(STATE, **at)["state"] == {"count": [0]}
    assert stock.http.put(STATE, params=at, content=saved, headers=SAFETENSORS).status_code == 200
    assert stock.replay("http-counter", **at)["outputs"] == {"y": [43]}


def test_a_mistake_leaves_state_alone(stock):
    before = stock.get(STATE)
    problem(stock.http.delete(STATE, params={"sesion": "other"}), "InvalidParameter")
    for state in {"count": [1, 2]}, {"cont": [1]}, {}:
        problem(stock.http.put(STATE, json={"state": state}), "InvalidParameter")
    assert stock.get(STATE) == before
    assert stock.http.put(STATE, json=before).status_code == 200


def test_large_state_as_json(stock):
    steps = [{"copy": "table[0:1]", "to": "y"}]
    name = stock.submit(
        {"state": {"table": "int32[60000]"}, "outputs": {"y": "int32"}, "steps": steps}
    )
    state = {"table": list(range(1000, 61_000))}
    assert stock.http.put(f"/v1/pipelines/{name}/state", json={"state": state}).status_code == 200
    assert stock.get(f"/v1/pipelines/{name}/state")["state"] == state


LONG = json.dumps([1] * 1000)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (AXPY, '{"inputs": {"x": [1], "x": [2]}}'),
        (AXPY, f'{{"inputs": {{"x": {LONG}, "x": {LONG}}}}}'),
        (AXPY, '{"inputs": {"x": [1]}, "inputs": {"x": [2]}}'),
        (AXPY, '{"inputs": {"x": [1]}, "mode": "eager", "mode": "graph"}'),
        (AXPY + "?mode=graph", '{"inputs": {"x": [1], "a": 1, "\\u0061": 2}}'),
        (
            "/v2/models/http-axpy/infer",
            '{"inputs": [{"name":"x", "datatype":"FP32", "shape":[1], "data":[1], "data":[2]}]}',
        ),
    ],
    ids=range(6),
)
def test_a_repeated_key_is_refused(stock, path, body):
    failure = stock.http.post(path, content=body).json()
    assert (failure["code"], "duplicate key" in failure["detail"]) == ("Validation", True)


def test_nothing_that_would_be_ignored_is_accepted(stock):
    stock.http.put(STATE, json={"state": {"count": [7]}}).raise_for_status()
    before = stock.get(STATE)
    replay = "/v1/pipelines/http-counter/replay"
    for method, url, body, field in [
        ("POST", "/v2/models/http-counter/infer?session=bob", {}, "session"),
        ("DELETE", "/v1/pipelines/http-counter?session=a", None, "session"),
        ("DELETE", STATE, {"session": "a"}, "body"),
        ("GET", STATE + "?if_version=1", None, "if_version"),
        ("GET", "/v1/devices?verbose", None, "verbose"),
        ("POST", replay + "?session=a&session=b", None, "session"),
        ("POST", replay + "?session=a", {"session": "default"}, "session"),
        ("POST", replay + "?session=M%FCller", None, "query"),
        ("DELETE", STATE + "?session=M%F6ller", None, "query"),
    ]:
        failure = stock.http.request(method, url, json=body).json()
        assert (failure["code"], failure["field"]) == ("InvalidParameter", field), url
    assert stock.get(STATE) == before
    agreed = stock.http.post(replay + "?session=agreed&launches=2", json={"session": "agreed"})
    assert agreed.json()["outputs"] == {"y": [2]}


@pytest.mark.parametrize("rows", [43_690, 43_691, 300_001])
def test_a_tensor_that_is_copied_in_pieces_arrives_whole(stock, rows):
    x = np.random.default_rng(rows).integers(-30_000, 30_000, (rows, 3), np.int16)
    body = safetensors.numpy.save({"x": x})
    reply = stock.http.post("/v1/pipelines/http-matrix/replay", content=body, headers=SAFETENSORS)
    np.testing.assert_array_equal(safetensors.numpy.load(reply.content)["y"], x)
