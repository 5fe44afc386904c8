import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from gpu.errors import Code, Failure
from gpu.pipeline.document import check_name, digest_of, json_schema, parse
from tests.harness import AXPY
from tests.pipeline.kernels import EVERYTHING

pytestmark = pytest.mark.host

BLOB = "sha256:" + "0" * 64


def errors(document, **options):
    with pytest.raises(Failure) as raised:
        parse(document, **options)
    assert raised.value.code is Code.Validation
    return [(error["pointer"], error["detail"]) for error in raised.value.members["errors"]]


def test_all_problems_are_reported_at_once_with_suggestions():
    found = errors(
        {
            "sorce": "",
            "inputs": {"image": "flaot32[width]"},
            "outputs": {"y": "float32[widht]"},
            "steps": [
                {"kernal": "k"},
                {"kernel": "k", "threads": "width", "blok": 32, "args": ["imgae"]},
            ],
        }
    )
    assert {pointer: detail.split("did you mean ")[1] for pointer, detail in found} == {
        "/sorce": "'source'?",
        "/inputs/image": "'float32'?",
        "/outputs/y": "'width'?",
        "/steps/0": "'kernel'?",
        "/steps/1/blok": "'block'?",
        "/steps/1/args/0": "'image'?",
    }


def step(**members):
    return {"steps": [members]}


def launch(argument):
    return step(kernel="k", grid=1, args=[argument])


def constant(**members):
    return {"constants": {"c": members}}


@pytest.mark.parametrize(
    ("change", "pointer", "words"),
    [
        ({"name": "a/b"}, "/name", "letters"),
        ({"source": {"file": "k.cu"}}, "/source", "send the contents"),
        ({"source": ["a", "b\0"]}, "/source/1", "NUL"),
        ({"options": ["-I/"]}, "/options/0", "headers"),
        ({"headers": {"/k.h": ""}}, "/headers/~1k.h", "relative path"),
        ({"defines": {"A": "1\n2"}}, "/defines/A", "one line"),
        ({"symbols": {"v": "y"}}, "/symbols/v", "not a constant or an input"),
        ({"buffers": {"x": "int8"}}, "/buffers/x", "already declared in inputs"),
        ({"buffers": {"n": "int8"}}, "/buffers/n", "is a dim"),
        ({"buffers": {"a b": "int8"}}, "/buffers/a b", "not a name"),
        ({"buffers": {"b": "int8[-1]"}}, "/buffers/b", "negative"),
        ({"buffers": {"b": "int8[a]"}}, "/buffers/b", "'a' is a float scalar"),
        ({"buffers": {"b": "int8[in, 2]"}}, "/buffers/b", "'in' is a keyword"),
        ({"buffers": {"b": "int8[m]"}}, "/buffers/b", "a bare name in an input's shape"),
        ({"outputs": {"y": "float32[n]", "x": "int8"}}, "/outputs/x", "copy it to an output"),
        ({"inputs": {"x": "float32(n)", "a": "float32"}}, "/inputs/x", "must be a type"),
        ({"defines": {"T": 8}} | step(kernel="k", grid="T"), "/steps/0/grid", "is a macro"),
        ({"defines": {"T": 8}} | launch("T"), "/steps/0/args/0", "is a macro"),
        (launch("a // 2"), "/steps/0/args/0", "is a float scalar"),
        (launch("n << 0.5"), "/steps/0/args/0", "an integer is needed"),
        (launch("x + 1"), "/steps/0/args/0", "a slice for a part of it"),
        (launch("len(x)"), "/steps/0/args/0", "as in the tensor's type"),
        (launch("x.shape[0]"), "/steps/0/args/0", "as in the tensor's type"),
        (launch("ceil(n / 2)"), "/steps/0/args/0", "cdiv(a, b)"),
        (launch("n * sizeof(float)"), "/steps/0/args/0", "number of bytes"),
        (launch({"a": 1, "b": 2}), "/steps/0/args/0", '{"struct": […]}'),
        ({"steps": [{"while": "y < 5", "steps": []}]}, "/steps/0/while", "with a compute step"),
        ({"steps": [{"if": "a", "steps": []}]}, "/steps/0/if", "with a compute step"),
        ({"buffers": {"b": "float[4]"}}, "/buffers/b", "'float32'"),
        ({"buffers": {"b": "int8[4][4]"}}, "/buffers/b", "not a shape"),
        ({"state": {"s": "int8[n]"}}, "/state/s", "fixed shape"),
        ({"warm": [{}]}, "/warm/0", "'n' is missing"),
        ({"warm": [{"n": -1}]}, "/warm/0/n", "from 0"),
        (constant(type="int8"), "/constants/c", "exactly one"),
        (constant(type="int8", fill=300), "/constants/c/fill", "-128 to 127"),
        (constant(type="int8[2, 3]", data=[[1, 2]] * 3), "/constants/c/data", "shape [3, 2]"),
        (constant(type="int8", blob=BLOB), "/constants/c/blob", "upload it"),
        (step(copy="x[::2]", to="y"), "/steps/0/copy", "no stride"),
        (step(copy="x[0, 1]", to="y"), "/steps/0/copy", "first axis"),
        (step(copy="a", to="y"), "/steps/0/copy", "is a scalar"),
        (step(copy="x"), "/steps/0", "'to' is missing"),
        (step(fill="y", value="x"), "/steps/0/value", "must be a number"),
        (step(kernel="k", grid=1, threads=1), "/steps/0", "exactly one of 'grid'"),
        (step(kernel="k", grid=[1, 1, 1, 1]), "/steps/0/grid", "one to three"),
        (step(kernel="k", grid="n / 2"), "/steps/0/grid", "use // or cdiv"),
        (step(kernel="k", grid=1, args=[{"bytes": "!"}]), "/steps/0/args/0/bytes", "base64"),
        (step(kernel="k", grid=1, args=["x"], reads=["y"]), "/steps/0/reads/0", "not a tensor"),
        (step(repeat=2, steps=[], **{"as": "n"}), "/steps/0/as", "already in use"),
        (
            {"steps": [{"repeat": 2, "as": "i", "steps": []}, {"fill": "y[i]", "value": 0}]},
            "/steps/1/fill",
            "'i' is not a dim",
        ),
    ],
)
def test_one_problem(change, pointer, words):
    [(found, detail)] = errors(AXPY | change)
    assert found == pointer
    assert words in detail


@pytest.mark.parametrize(
    ("declaration", "member"),
    [
        ({"type": "int32", "min": 2, "max": 1}, "max"),
        ({"type": "int32", "min": 2, "default": 1}, "default"),
        ({"type": "int32", "default": 1.5}, "default"),
        ({"type": "int32[2]", "default": [1]}, "default"),
        ({"type": "int32[2]", "min": 0}, "min"),
    ],
)
def test_an_inputs_bounds_and_default_must_agree(declaration, member):
    [(pointer, _)] = errors({"inputs": {"k": declaration}, "steps": []})
    assert pointer == f"/inputs/k/{member}"


def test_the_list_of_problems_is_bounded():
    assert len(errors({"steps": [None] * 100_000})) == 100


def test_too_many_steps_are_refused_unread():
    with pytest.raises(Failure) as raised:
        parse({"steps": [None] * 11}, max_nodes=10)
    assert (raised.value.code, raised.value.members["limit"]) == (Code.TooLarge, 10)


def test_nesting_is_limited():
    steps = []
    for _ in range(3):
        steps = [{"repeat": 1, "steps": steps}]
    assert parse({"steps": steps}, max_depth=3).steps
    with pytest.raises(Failure) as raised:
        parse({"steps": steps}, max_depth=2)
    assert (raised.value.code, raised.value.members["limit"]) == (Code.TooLarge, 2)


@pytest.mark.parametrize("name", ["", ".", "..", "a/b", "a b", "a%2F", "é", "a\n", "stats", 1])
def test_a_name_is_safe_in_a_url(name):
    check_name("Net-1.2_b")
    with pytest.raises(Failure):
        check_name(name)


def test_the_digest_ignores_only_the_name_and_the_order_of_members():
    assert digest_of(AXPY) == digest_of({"name": "other", **dict(reversed(AXPY.items()))})
    assert len({digest_of(step(fill="y", value=value)) for value in (1, 1.0, True, "1")}) == 4


@pytest.mark.parametrize(
    ("members", "member", "words"),
    [
        ({"key": "h.0.weigth"}, "key", "did you mean 'h.0.weight'"),
        ({"key": "h.{}.weight", "stack": 10**12}, "key", "cannot stack 'h.2.weight'"),
        ({"key": "h.0.weight", "stack": 2}, "stack", "{}"),
        ({"key": "h.0.weight", "type": "float32[3, 2]"}, "type", "holds float32[2, 3]"),
        ({"type": "float32[2, 3]"}, "blob", "give 'key'"),
    ],
)
def test_a_blob_must_hold_what_is_asked_of_it(tmp_path, members, member, words):
    shapes = {"h.0.weight": (2, 3), "h.1.weight": (2, 3), "h.2.weight": (1,)}
    save_file({key: np.zeros(shape, np.float32) for key, shape in shapes.items()}, tmp_path / "w")
    document = constant(blob=BLOB, **members) | {"steps": []}
    [(pointer, detail)] = errors(document, blob_path=lambda _: tmp_path / "w")
    assert pointer == f"/constants/c/{member}"
    assert words in detail


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]},
        {"dtype": "F32", "shape": [1], "data_offsets": [-4, 0]},
        {"dtype": "F32", "shape": [1], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [-1, -1], "data_offsets": [0, 4]},
        {"dtype": "F8_E4M3", "shape": [8], "data_offsets": [0, 8]},
        None,
    ],
)
def test_a_damaged_safetensors_file_is_refused(tmp_path, entry):
    header = json.dumps({"w": entry}).encode()
    (tmp_path / "w").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    document = constant(blob=BLOB, key="w") | {"steps": []}
    [(_, detail)] = errors(document, blob_path=lambda _: tmp_path / "w")
    assert "malformed" in detail


def test_the_json_schema_takes_good_documents_and_refuses_bad_ones():
    jsonschema = pytest.importorskip("jsonschema_rs")  # It comes with schemathesis.
    jsonschema.meta.validate(json_schema())
    validator = jsonschema.Draft202012Validator(json_schema())
    validator.validate(EVERYTHING)
    validator.validate(AXPY | {"source": {"file": "k.cu"}})
    for change in ({"step": []}, {"outputs": {"y": "float[4]"}}, step(copy="x")):
        assert not validator.is_valid(AXPY | change)
