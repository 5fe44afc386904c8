"""The `onnx` step among others, and a model alone as a pipeline."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

from app.wire.safetensors import write_tensors
from graphreel import Client
from tests.compute.checking import kernels, replay
from tests.harness import DEVICE, ROOT, problem
from tests.onnx.architectures import Builder, encoder, resnet
from tests.onnx.checking import alone, answers, check, model_of, normal, upload


def ranker():
    b = Builder()
    hidden = b.Relu(b.linear(b.input("input.1", TensorProto.FLOAT, "batch size", 40), 40, 32))
    return b.model(b.Sigmoid(b.linear(hidden, 32, 1), name='/head/"score":0'))


def text(rows, length):
    ids = np.random.default_rng(rows).integers(50, size=(rows, length))
    return {
        "input_ids": ids,
        "attention_mask": np.int64(np.arange(length) < ids[:, :1] % length + 1),
    }


def test_a_model_fuses_with_the_steps_around_it(server):
    model = model_of(
        "g (float[n] x, float gain) => (float[n] y, float[n] z) { y = Mul(x, gain) z = Det(x) }"
    )
    step = {"onnx": upload(server, model), "inputs": {"x": "shifted"}, "outputs": {"y": "scaled"}}
    name = server.submit(
        {
            "inputs": {"a": "float32[k]"},
            "outputs": {"b": "float32[k]"},
            "steps": [{"compute": "shifted = a + 1"}, step, {"compute": "b = scaled - a"}],
        }
    )
    assert server.replay(name, {"a": [1, 2], "gain": 3})["outputs"] == {"b": [5, 7]}
    assert len(kernels(server, name, k=2)) == 1


def test_outputs_may_overwrite_inputs_in_a_repeat(server):
    model = model_of(
        "g (float[1] a, float[1] b) => (float[1] c, float[1] d) { c = Identity(b) d = Add(a, b) }"
    )
    step = {"onnx": upload(server, model), "outputs": {"c": "a", "d": "b"}}
    name = server.submit(
        {
            "state": {"a": {"type": "float32", "fill": 0}, "b": {"type": "float32", "fill": 1}},
            "outputs": {"y": "float32"},
            "steps": [{"repeat": 5, "steps": [step]}, {"copy": "a", "to": "y"}],
        }
    )
    assert [server.replay(name)["outputs"]["y"] for _ in range(2)] == [[5], [55]]


def test_a_model_keeps_its_names_on_both_protocols(server):
    model, x = ranker(), normal(3, 40)
    name = check(server, model, {"input.1": x})
    [(output, expected)] = answers(model, {"input.1": x}).items()
    assert server.get(f"/v1/pipelines/{name}")["dims"] == ["batch_size"]
    assert_allclose(server.replay(name, {"input.1": x})["outputs"][output], expected, 1e-5)
    tensor = {"name": "input.1", "shape": [3, 40], "datatype": "FP32", "data": x.ravel().tolist()}
    [reply] = server.http.post(f"/v2/models/{name}/infer", json={"inputs": [tensor]}).json()[
        "outputs"
    ]
    assert reply["name"] == output
    assert_allclose(reply["data"], expected.ravel(), 1e-5)


def test_a_file_with_external_weights_from_each_way_in(server, serve, tmp_path):
    x, path = normal(2, 40), tmp_path / "models" / "ranker.onnx"
    [(output, expected)] = answers(ranker(), {"input.1": x}).items()
    path.parent.mkdir()
    onnx.save(ranker(), path, save_as_external_data=True, location="größe.data", size_threshold=0)
    with Client(server.url) as client:
        assert_allclose(client.submit(path).replay({"input.1": x})[output], expected, 1e-5)
    assert_allclose(
        replay(serve("--load", path.parent), "ranker", {"input.1": x})[output], expected, 1e-5
    )

    np.save(tmp_path / "x.npy", x)
    command = [
        "run",
        path,
        "-i",
        f"input.1={tmp_path}/x.npy",
        "-o",
        tmp_path / "out",
        "--device",
        DEVICE,
    ]
    done = subprocess.run(
        [sys.executable, "-m", "app", *command], cwd=ROOT, capture_output=True, check=True
    )
    [saved] = (tmp_path / "out").iterdir()
    assert json.loads(done.stdout)["outputs"] == {output: str(saved)}
    assert_allclose(np.load(saved), expected, 1e-5)


def test_weights_are_on_the_device_once(serve):
    server, b = serve(), Builder()
    model = b.model(b.Gather(b.random(4096, 2048), b.input("ids", TensorProto.INT64, "n")))
    for description in "first", "second":
        server.replay(server.submit(alone(server, model, description=description)), {"ids": [1]})
    assert 32 << 20 <= server.device()["memory"]["used"] < 48 << 20


@pytest.mark.parametrize(("precision", "tolerance"), [("full", 2e-5), ("float16", 1e-2)])
def test_an_encoder(server, precision, tolerance):
    model = encoder(layers=2, width=64, heads=2, words=50)
    members = {"precision": precision, "batch": {"dim": "b", "max": 8}}
    name = check(server, model, text(1, 16), text(3, 5), tolerance=tolerance, **members)
    nodes = [
        n for n in server.get(f"/v1/pipelines/{name}/graph", b=1, s=16)["nodes"] if n.get("kernel")
    ]
    assert sum(node["kernel"].startswith("attention") for node in nodes) == 2
    if precision == "float16":  # As by hand: five for a layer, the last norm and the mean.
        assert len(nodes) == 12
        assert all(node["step"].startswith("/MatMul_") for node in nodes[:10])
    with ThreadPoolExecutor(4) as pool:
        requests = [text(rows, 9) for rows in (1, 2, 3, 4)]
        for inputs, got in zip(
            requests, pool.map(lambda r: replay(server, name, r), requests), strict=True
        ):
            assert_allclose(got["y"], answers(model, inputs)["y"], tolerance, tolerance)


def test_float16_keeps_norms_and_sums_in_float32(server):
    b = Builder()
    x = b.MatMul(b.input("x", TensorProto.FLOAT, "n", 64), 1000 * np.eye(64, dtype=np.float32))
    squares = b.ReduceSum(b.Pow(x, 2.0), [1])  # Far past the range of float16.
    model = b.model(
        squares, b.Softmax(b.Add(b.Div(x, b.Sqrt(squares)), np.float32([-3e38] + [0] * 63)))
    )
    check(server, model, {"x": normal(3, 64)}, precision="float16", tolerance=2e-3)
    document = {"precision": "float16", "outputs": {"y": "int32"}, "steps": [{"compute": "y = 1"}]}
    assert (
        "no step is one"
        in problem(server.http.post("/v1/pipelines", json=document), "Validation")["detail"]
    )


def test_a_model_that_mixes_rows_cannot_be_batched(server):
    model = model_of("g (float[n, 2] x) => (float[n, 2] y) { [across] y = Softmax<axis = 0>(x) }")
    response = server.http.post(
        "/v1/pipelines", json=alone(server, model, batch={"dim": "n", "max": 4})
    )
    assert problem(response, "CodeGen")["step"] == "across"


def test_errors_name_the_node(server):
    b = Builder()
    rows = b.Gather(b.random(5, 3), b.input("ids", TensorProto.INT64, "n"), name="/words")
    name = server.submit(
        alone(server, b.model(b.Add(rows, b.input("x", TensorProto.FLOAT, "m", 3), name="/sum")))
    )
    for ids, node in ([7], "/words"), ([1, 2], "/sum"):
        assert (
            problem(server.post(name, {"ids": ids, "x": [[0, 0, 0]]}), "InvalidParameter")["step"]
            == node
        )
    model = model_of("g (float[3] a, float[4] b) => (float[3] c) { [odd] c = Add(a, b) }")
    assert (
        problem(server.http.post("/v1/pipelines", json=alone(server, model)), "CodeGen")["step"]
        == "odd"
    )


@pytest.mark.parametrize(
    ("members", "code", "words"),
    [
        ({"inputs": {"input1": "x"}}, "Validation", "did you mean 'input.1'?"),
        ({"inputs": {"input.1": "nothing"}}, "Validation", "'nothing' is not declared"),
        ({"outputs": {"y": "y"}}, "Validation", "the model has no output 'y'"),
        ({"inputs": {"input.1": "x"}}, "CodeGen", "has 2 axes, but gets float32[n]"),
        ({"inputs": {"input.1": "wide"}}, "CodeGen", "must be 40, but is 41"),
    ],
)
def test_a_step_that_does_not_fit_its_model(server, members, code, words):
    inputs = {"x": "float32[n]", "wide": "float32[n, 41]"}
    document = {"inputs": inputs, "steps": [{"onnx": upload(server, ranker()), **members}]}
    assert words in problem(server.http.post("/v1/pipelines", json=document), code)["detail"]


def test_a_constant_is_cast_at_load(server):
    weights = normal(3, 5)
    blob = upload(server, b"".join(write_tensors({"w": weights}, {})))
    constant = {"blob": blob, "key": "w", "cast": "float16"}
    document = {
        "constants": {"w": constant},
        "outputs": {"y": "float16[3, 5]"},
        "steps": [{"copy": "w", "to": "y"}],
    }
    assert_array_equal(replay(server, server.submit(document), {})["y"], np.float16(weights))
    constant["cast"] = "int8"
    assert (
        "cannot hold"
        in problem(server.http.post("/v1/pipelines", json=document), "Validation")["detail"]
    )


def test_the_image_example(server, tmp_path):
    folder = shutil.copytree(ROOT / "examples/classify", tmp_path / "classify")
    onnx.save(model := resnet(widths=(8, 16), classes=20), folder / "resnet18.onnx")
    photo = np.random.default_rng(0).integers(256, size=(512, 600, 3), dtype=np.uint8)
    photo[:, 300:, 0] //= 4
    with Client(server.url) as client:
        result = client.submit(folder / "pipeline.yaml")(photo=photo)
    boxes = photo[32:480, 76:524].reshape(224, 2, 224, 2, 3).mean((1, 3)) / 255
    image = np.float32((boxes - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)
    powers = np.exp(answers(model, {"image": image[None].copy()})["logits"][0])
    assert_array_equal(result["labels"], np.argsort(-powers)[:5])
    assert_allclose(result["scores"], np.sort(powers / powers.sum())[:-6:-1], 5e-3)
