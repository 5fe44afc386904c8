"""A model that is damaged, too large or ill-meant gets a clear error, and reads no other file."""

import random

import onnx
import pytest
from onnx import TensorProto

from app.wire.files import load_pipeline
from gpu.errors import Failure
from tests.harness import problem
from tests.onnx import node_cases
from tests.onnx.architectures import Builder, encoder
from tests.onnx.checking import alone, model_of, upload


def layer():
    b = Builder()
    return b.model(b.MatMul(b.input("x", TensorProto.FLOAT, "n", 32), b.random(32, 32)))


def external(location, **place):
    model = layer()
    [weight] = model.graph.initializer
    onnx.external_data_helper.set_external_data(weight, str(location))
    weight.ClearField("raw_data")
    for key, value in place.items():
        weight.external_data.add(key=key, value=str(value))
    return model


def with_sizes(*sizes):
    model = layer()
    model.graph.initializer[0].dims[:] = sizes
    return model


def doubling(depth, last="b = Neg(a)"):
    """Each function calls the next twice."""
    head = '<domain: "own", opset_import: ["": 20, "own": 1]>'
    bodies = [f"t = own.F{n + 1}(a) b = own.F{n + 1}(t)" for n in range(depth)]
    functions = (f"{head} F{n} (a) => (b) {{ {body} }}" for n, body in enumerate([*bodies, last]))
    return model_of(
        "g (float[1] x) => (float[1] y) { y = own.F0(x) }", functions="\n".join(functions)
    )


def one_node(node, opset=20):
    return model_of(f"g (float[2] x) => (float[?] y) {{ {node} }}", opset)


BAD = {
    "empty": (b"", "Validation", "not a valid ONNX model"),
    "text": (b"name: not a model\n", "Validation", "not a valid ONNX model"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "Validation", "git lfs pull"),
    "truncated": (layer().SerializeToString()[:2000], "Validation", "cut short"),
    "short weights": (with_sizes(1 << 40, 32), "Validation", "and has 4,096"),
    "negative size": (with_sizes(-32, -32), "Validation", "not a valid ONNX model"),
    "far offset": (external("", offset=1 << 40), "Validation", "the model is cut short"),
    "no weights": (external("w.data"), "Validation", "keeps weights in 'w.data'"),
    "cycle": (one_node("y = Neg(z) z = Neg(y)"), "Validation", "topologically sorted"),
    "recursion": (doubling(1, "b = own.F0(a)"), "Validation", "call themselves"),
    "doubling": (doubling(60), "TooLarge", "more than 100000 nodes"),
    "future": (one_node("y = Neg(x)", 9999), "NotSupported", "opset is 9999"),
    "bad axis": (one_node("y = Softmax<axis = 7>(x)"), "CodeGen", "axis 7 is out of range"),
    "bad window": (one_node("y = MaxPool<kernel_shape = [2]>(x)"), "CodeGen", "MaxPool y"),
    "vast": (
        one_node("s = Constant<value_ints = [1000000000, 1000000000]>() y = ConstantOfShape(s)"),
        "InvalidLaunchConfig",
        "the limit is",
    ),
    "hidden name": (
        model_of('g (float[1] "$status") => (float[1] y) { y = Neg("$status") }'),
        "Validation",
        "cannot be the name",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_model_gets_a_clear_error(server, case):
    model, code, words = BAD[case]
    assert (
        words
        in problem(server.http.post("/v1/pipelines", json=alone(server, model)), code)["detail"]
    )


def test_a_weight_file_that_is_cut_short(server):
    step = {"onnx": upload(server, external("w")), "files": {"w": upload(server, bytes(100))}}
    detail = problem(server.http.post("/v1/pipelines", json={"steps": [step]}), "Validation")[
        "detail"
    ]
    assert "'w' is cut short: it has 100 bytes, and its weights need 4,096" in detail


@pytest.mark.parametrize("location", ["../private", "{folder}/private", "link"])
def test_a_model_cannot_name_a_file_outside_its_folder(server, tmp_path, location):
    (tmp_path / "private").write_bytes(bytes(4096))
    (tmp_path / "model").mkdir()
    (tmp_path / "model/link").symlink_to(tmp_path / "private")
    model = external(location.format(folder=tmp_path))
    (path := tmp_path / "model/m.onnx").write_bytes(model.SerializeToString())
    assert list(load_pipeline(path).blobs.values()) == [path]
    response = server.http.post("/v1/pipelines", json=alone(server, model))
    assert "keeps weights in" in problem(response, "Validation")["detail"]


def test_an_empty_file_is_named(tmp_path):
    (tmp_path / "m.onnx").touch()
    with pytest.raises(Failure, match=r"m\.onnx: .*empty"):
        load_pipeline(tmp_path / "m.onnx")


def test_a_damaged_model_is_lowered_or_refused():
    """Any other exception would be an Internal."""
    data, rng, refused = (
        encoder(layers=1, width=4, heads=2, words=3).SerializeToString(),
        random.Random(0),
        0,
    )
    for _ in range(200):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.choice([0, 1, 2, 7, 127, 255])
        refused += node_cases.refusal_of(bytes(damaged)) is not None
    assert 0 < refused < 200
