"""The Open Inference Protocol, with NVIDIA's own client."""

import json

import numpy as np
import orjson
import pytest

from app.wire.inference import DATATYPES
from gpu.pipeline.types import DTYPES
from tests.http.kit import WAYS

pytestmark = pytest.mark.host
triton = pytest.importorskip("tritonclient.http")

INFER = WAYS["infer"].path
X = WAYS["infer"].document["inputs"][0]


@pytest.fixture(scope="module")
def client(stock):
    with triton.InferenceServerClient(f"127.0.0.1:{stock.port}") as connected:
        yield connected


def tensor(name, array, binary=True):
    made = triton.InferInput(name, list(array.shape), DATATYPES[array.dtype])
    return made.set_data_from_numpy(array, binary_data=binary)


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("http-axpy") and client.is_model_ready("http-axpy", "1")
    assert not client.is_model_ready("http-axpy", "2") and not client.is_model_ready("no such")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("http-axpy", "1")["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [-1]},
        {"name": "a", "datatype": "FP32", "shape": [1]},
    ]
    config = client.get_model_config("http-matrix")
    assert config["max_batch_size"] == 0
    assert config["output"] == [{"name": "y", "data_type": "TYPE_INT16", "dims": [-1, 3]}]
    entry = {"name": "http-axpy", "version": "1", "state": "READY", "reason": ""}
    assert entry in client.get_model_repository_index()


def test_statistics_rise_with_each_request(client):
    def read():
        return client.get_inference_statistics("http-axpy")["model_stats"][0]

    before = read()["inference_stats"]
    client.infer("http-axpy", [tensor("x", np.float32([1]))])
    after = read()
    for part in "success", "queue", "compute_input", "compute_infer", "compute_output":
        assert after["inference_stats"][part]["count"] == before[part]["count"] + 1
    assert all(type(n) is int for part in after["inference_stats"].values() for n in part.values())
    assert after in client.get_inference_statistics()["model_stats"]


@pytest.mark.parametrize(
    ("name", "binary"),
    [(name, b) for name in DTYPES for b in (True, False) if b or name != "bfloat16"],
)
def test_every_datatype(client, name, binary):
    dtype = DTYPES[name]
    if dtype.kind in "iu":
        array = np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
    else:
        array = np.array([0, -0.1, np.nan, np.inf, -np.inf]).astype(dtype)
    wanted = [triton.InferRequestedOutput(f"{name}_out", binary_data=binary)]
    result = client.infer("http-echo", [tensor(f"{name}_in", array, binary)], outputs=wanted)
    assert len(result.get_response()["outputs"]) == 1
    assert result.as_numpy(f"{name}_out").tobytes() == array.tobytes()


def test_forms_mix_in_one_request(client):
    inputs = [
        tensor("int8_in", np.int8([1, 2, 3])),
        tensor("float32_in", np.float32([0.5]), binary=False),
        tensor("int64_in", np.int64([2**62])),
        tensor("uint8_in", np.uint8([])),
    ]
    wanted = [
        triton.InferRequestedOutput("int8_out", binary_data=False),
        *map(triton.InferRequestedOutput, ("uint8_out", "float32_out", "int64_out")),
    ]
    result = client.infer("http-echo", inputs, outputs=wanted, request_id='é"1', priority=1)
    assert result.get_response()["id"] == 'é"1'
    assert "parameters" not in result.get_output("int8_out")
    got = [result.as_numpy(output.name()).tolist() for output in wanted]
    assert got == [[1, 2, 3], [], [0.5], [2**62]]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("coding", [None, "gzip", "deflate"])
def test_large_tensors_with_a_scalar(client, coding, binary):
    x = np.arange(100_000, dtype=np.float32)
    result = client.infer(
        "http-axpy",
        [tensor("x", x, binary), tensor("a", np.float32([3]))],
        outputs=[triton.InferRequestedOutput("y", binary_data=binary)],
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    )
    np.testing.assert_array_equal(result.as_numpy("y"), 3 * x + 1)


def test_data_may_be_nested_and_comes_back_flat(stock):
    x = {"name": "x", "datatype": "INT16", "shape": [2, 3], "data": [[1, 2, 3], [4, 5, 6]]}
    reply = stock.http.post("/v2/models/http-matrix/versions/1/infer", json={"inputs": [x]})
    assert reply.headers["content-encoding"] == "gzip"
    assert reply.json()["outputs"] == [{**x, "name": "y", "data": [1, 2, 3, 4, 5, 6]}]


def test_a_sequence_is_a_session(client):
    def step(**options):
        return client.infer("http-counter", [], **options).as_numpy("y").item()

    assert [step(sequence_id=7, sequence_start=True), step(sequence_id=7)] == [1, 2]
    assert step(sequence_id="eight", sequence_start=True) == 1
    assert step(parameters={"session": "7"}) == 3
    with pytest.raises(triton.InferenceServerException, match="Conflict"):
        step(sequence_id=7, sequence_start=True, parameters={"if_version": 0})
    assert [step(sequence_id=7), step(sequence_id=7, sequence_start=True)] == [4, 1]


def test_an_error_keeps_its_code_and_id_through_the_client(client, stock):
    with pytest.raises(triton.InferenceServerException) as caught:
        client.infer("http-axpy", [tensor("x", np.float64([1]))])
    [failure] = stock.get("/v1/failures", pipeline="http-axpy", limit=1)["failures"]
    for part in "InvalidParameter", "FP32", failure["failure_id"]:
        assert part in str(caught.value)


def binary(size):
    return {"name": "x", "datatype": "FP32", "shape": [2], "parameters": {"binary_data_size": size}}


@pytest.mark.parametrize(
    ("request_", "tail", "code"),
    [
        ({"inputs": [{**X, "shape": [3]}]}, 0, "InvalidParameter"),
        ({"inputs": [{**X, "shape": [-1]}]}, 0, "Validation"),
        ({"inputs": [{**X, "datatype": "BYTES"}]}, 0, "InvalidParameter"),
        ({"inputs": [X, X]}, 0, "InvalidParameter"),
        ({"inputs": [X, {**X, "name": "a"}]}, 0, "InvalidParameter"),
        ({"inputs": [X], "outputs": [{"name": "z"}]}, 0, "InvalidParameter"),
        (
            {"inputs": [X], "outputs": [{"name": "y", "parameters": {"classification": 1}}]},
            0,
            "NotSupported",
        ),
        ({"inputs": [{**X, "parameters": {"shared_memory_region": "r"}}]}, 0, "NotSupported"),
        ({"inputs": [binary(None)]}, 0, "Validation"),
        ({"inputs": [{**X, **binary(8)}]}, 8, "Validation"),
        ({"inputs": [binary(4)]}, 4, "Validation"),
        ({"inputs": [binary(8)]}, 7, "Validation"),
        ({"inputs": [binary(8)]}, 9, "Validation"),
    ],
)
def test_requests_that_are_refused(stock, request_, tail, code):
    text = json.dumps(request_).encode()
    headers = {"Inference-Header-Content-Length": str(len(text))}
    reply = stock.http.post(INFER, content=text + bytes(tail), headers=headers)
    assert 400 <= reply.status_code < 500
    assert reply.json()["error"].startswith(code)


@pytest.mark.parametrize("size", ["0", "-1", "x", "99"])
def test_a_wrong_header_length(stock, size):
    reply = stock.http.post(INFER, content=b"{}", headers={"Inference-Header-Content-Length": size})
    assert reply.status_code == 400


def test_unknown_routes_answer_in_the_protocol(stock):
    reply = stock.http.post("/v2/repository/models/http-axpy/load")
    assert (reply.status_code, type(reply.json()["error"])) == (404, str)


def test_a_raw_request_is_the_one_input(stock):
    def raw(model, array):
        headers = {"Inference-Header-Content-Length": "0", "Accept-Encoding": "identity"}
        return stock.http.post(
            f"/v2/models/{model}/infer", content=array.tobytes(), headers=headers
        )

    matrix = np.arange(6, dtype=np.int16)
    reply = raw("http-matrix", matrix)
    size = int(reply.headers["Inference-Header-Content-Length"])
    assert json.loads(reply.content[:size])["outputs"][0]["shape"] == [2, 3]
    assert reply.content[size:] == matrix.tobytes()
    assert raw("http-axpy", np.float32([1, 2])).content.endswith(np.float32([3, 5]).tobytes())
    for model, array in ("http-matrix", matrix[:4]), ("http-echo", matrix):
        assert raw(model, array).json()["code"] == "Validation"


def test_a_strict_parser_reads_values_that_are_not_finite(stock):
    """KServe's client has one, and hands the list to NumPy."""
    body = json.dumps({"inputs": [{**X, "data": [float("nan"), -float("inf")]}]})
    [y] = orjson.loads(stock.http.post(INFER, content=body).content)["outputs"]
    np.testing.assert_array_equal(np.array(y["data"], np.float32), [np.nan, -np.inf])
