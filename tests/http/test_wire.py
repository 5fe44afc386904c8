"""The codecs alone, against the standard library, the safetensors package and the exact path."""

import json
from functools import partial
from unittest.mock import patch

import msgspec
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from app.fastpath.framing import Chunked
from app.wire import inference, lists, native
from app.wire.documents import read_document, write_document
from app.wire.dot import to_dot
from app.wire.safetensors import read_tensors, write_tensors
from app.wire.skeleton import SkeletonDecoder
from gpu.errors import Code, Failure
from gpu.pipeline.model import Input
from gpu.pipeline.types import DTYPES, to_array
from gpu.process import json_text
from tests.http.kit import chunks

pytestmark = pytest.mark.host

NUMBERS = st.one_of(
    st.integers(-300, 300),
    st.sampled_from([2**31, 2**53 + 1, 2**63, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 65520]),
    st.floats(),
    st.sampled_from([True, None, "NaN", "7", "[", {}]),
)
NESTED = st.one_of(
    st.recursive(NUMBERS, lambda inner: st.lists(inner, max_size=3), max_leaves=8),
    st.recursive(st.integers(0, 9), lambda inner: st.lists(inner, max_size=2), max_leaves=8),
    hnp.arrays("uint8", hnp.array_shapes(min_side=0, max_side=3)).map(np.ndarray.tolist),
)


def outcome(convert, *args):
    try:
        array = convert(*args)
    except Failure as failure:
        return failure.code
    return array.dtype, array.shape, array.tobytes()


@settings(max_examples=600)
@given(NESTED, st.sampled_from(list(DTYPES.values())), st.sampled_from([None, 1]))
def test_the_quick_reader_agrees_with_the_exact_one(value, dtype, indent):
    text = json.dumps(value, indent=indent).encode()
    exact = outcome(to_array, json.loads(text), dtype, "x")
    assert outcome(lists.read_tensor, text, dtype, "x", text) == exact


@pytest.mark.parametrize("text", ["[[1,2],[]]", "[1,[2]]", "[[1],2]", "[[1,2],[3],[4,5,6]]"])
def test_ragged_lists_are_refused_even_where_the_count_is_right(text):
    with pytest.raises(Failure) as caught:
        lists.read_tensor(text.encode(), DTYPES["float32"], "x", text.encode())
    assert caught.value.code is Code.InvalidParameter


LONG = list(range(600))
MEMBERS = st.recursive(
    st.sampled_from([LONG, [LONG, LONG], [*LONG, "NaN"], [LONG, {}], f":{LONG}", f'":{LONG}', 1]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(":]}a"), inner, max_size=2),
    max_leaves=3,
)


@given(st.lists(st.dictionaries(st.text(':"]}a', max_size=2), MEMBERS, max_size=3), max_size=3))
def test_cutting_out_lists_changes_no_member(documents):
    decoder = SkeletonDecoder(dict[str, msgspec.Raw], b'":', dict.values)
    for document in documents * 2:
        members, texts = decoder.decode(json.dumps(document).encode())
        assert dict(zip(members, map(json.loads, texts), strict=True)) == document


SPEC = dict.fromkeys("xy", Input(DTYPES["float32"], ())) | {"a": Input(DTYPES["float32"], None)}
read_native = partial(native.read_json, {}, native.NativeForm.JSON, SPEC)
read_infer = partial(inference.read_infer, "m", None, SPEC)
TENSOR = '{"name": "%s", "datatype": "FP32", "shape": [2], "data": %s}'


def inputs_of(read, body):
    return {name: np.array(x).tolist() for name, x in read(body.encode()).inputs.items()}


def test_a_remembered_skeleton_takes_nothing_but_numbers_from_the_last_request():
    one = '{"inputs": [%s]}' % (TENSOR % ("x", "%s"))
    for n in range(40):
        assert inputs_of(read_infer, one % [n, 2]) == {"x": [n, 2]}
    assert inputs_of(read_infer, one % '[5, "Infinity"]') == {"x": [5, np.inf]}
    second = "[6, 7]}, " + (TENSOR % ("y", "[8, 9]")).removesuffix("}")
    assert inputs_of(read_infer, one % second) == {"x": [6, 7], "y": [8, 9]}
    with pytest.raises(Failure, match="duplicate key"):
        inputs_of(read_infer, one % '[1, 2], "data": [3, 4]')


def test_a_list_that_is_no_tensor_stays_where_it_is():
    body = f'{{"parameters": {{"data": {LONG}}}, "inputs": [{TENSOR % ("x", "[1, 2]")}]}}'
    assert inputs_of(read_infer, body) == {"x": [1, 2]}
    body = b'{"session": "a\\":[1],", "launches": 3, "inputs": {"a": 4, "x": [1]}, "outputs": []}'
    request = read_native(body.ljust(4000))
    assert (request.options.session, request.options.launches) == ('a":[1],', 3)
    assert (request.inputs["a"], request.outputs) == (4, ())


@pytest.mark.parametrize("row", [[1], LONG], ids=["short", "long"])
def test_a_repeated_skeleton_is_decoded_once(row):
    decoder = SkeletonDecoder(native.ReplayBody, b'":', lambda body: body.inputs.values())
    bodies = (f'{{"inputs": {{"x": {[row] * n}}}, "session": "u:1"}}'.encode() for n in (1, 2))
    (first, _), (second, texts) = map(decoder.decode, bodies)
    assert second is first
    assert list(map(json.loads, texts)) == [[row, row]]


def test_a_tensor_is_not_mistaken_for_a_member_with_the_same_text():
    decoder = SkeletonDecoder(native.ReplayBody, b'":', lambda body: body.inputs.values())
    for launches in 1, 2:
        request, texts = decoder.decode(b'{"launches": %d, "inputs": {"a": 1}}' % launches)
        assert (request.launches, texts) == (launches, [b"1"])


@pytest.mark.parametrize("length", [2, 2000])
@pytest.mark.parametrize(
    ("read", "around"),
    [
        (read_native, '{"inputs": {"x": %s}}'),
        (read_infer, f'{{"inputs": [{TENSOR % ("x", "%s")}]}}'),
    ],
    ids=["native", "infer"],
)
def test_a_slip_in_a_list_is_placed_in_the_whole_body(read, around, length):
    with pytest.raises(Failure, match="line 3 column 3"):
        inputs_of(read, "\n" + around % f"[{'1,' * length}\n1 2]")


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_any_bits_survive_text_and_stay_within_the_bound(dtype):
    array = np.frombuffer(np.random.default_rng(1).bytes(1 << 16), dtype).reshape(-1, 4)
    if dtype.kind == "b":
        array = array.view(np.uint8) > 127
    text = lists.write_tensor(array)
    back = to_array(json.loads(text, parse_constant=pytest.fail), dtype, "x")
    with np.errstate(invalid="ignore"):
        numbers = ~np.isnan(array)
        assert np.array_equal(~np.isnan(back), numbers)
    assert back[numbers].tobytes() == array[numbers].tobytes()
    longest = max(text.translate(None, b"[]").split(b","), key=len)
    assert len(longest) + len("[],") < lists.longest_text(dtype, (1,))


@pytest.mark.parametrize("shape", [(0,), (5, 0), (2, 0, 3), (3, 1, 1), (2, 2)])
def test_the_bound_counts_brackets(shape):
    array = np.zeros(shape, bool)
    assert len(lists.write_tensor(array)) <= lists.longest_text(array.dtype, shape)


def test_a_float32_survives_being_read_as_a_float64():
    awkward = np.array([0x15AE43FD, 0x95AE43FD], np.uint32).view(np.float32)
    assert np.float32(json.loads(lists.write_tensor(awkward))).tobytes() == awkward.tobytes()


def test_any_nonzero_byte_is_true():
    assert lists.write_tensor(np.array([0, 1, 2], np.uint8).view(bool)) == b"[false,true,true]"


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b'{"a":1,"a":2}', b"[1e999]", b'"\\ud800"', b"\xff", b"[" * 300 + b"]" * 300],
    ids=["empty", "cut", "twice", "overflow", "surrogate", "not-utf8", "deep"],
)
def test_unreadable_documents(body):
    with pytest.raises(Failure) as caught:
        read_document(body)
    assert (caught.value.code, caught.value.status) == (Code.Validation, 400)


def test_documents_lose_nothing():
    value = read_document('\ufeff{"é": [NaN, -Infinity, 18446744073709551617]}\r\n'.encode())
    assert value == {"é": ["NaN", "-Infinity", 2**64 + 1]}
    assert write_document([np.int8(1), float("inf"), "é"]) == '[1,"Infinity","é"]'.encode()


def test_safetensors_agree_with_the_reference_package():
    tensors = {
        "odd": np.arange(3, dtype=np.uint8),
        "wide": np.arange(6.0).reshape(2, 3),
        "none": np.zeros((0, 2), np.float16),
        "one": np.array(5, np.int32),
    }
    ours = b"".join(write_tensors(tensors, {"note": "é"}))
    for read in (safetensors.numpy.load(ours), read_tensors(safetensors.numpy.save(tensors))):
        assert read.keys() == tensors.keys()
        for name, array in tensors.items():
            np.testing.assert_array_equal(read[name], array, strict=True)
    assert all(array.flags.aligned for array in read_tensors(ours).values())


@pytest.mark.parametrize(
    ("entry", "data"),
    [
        ({"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}, 4),
        ({"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}, 12),
        ({"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}, 8),
        ({"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}, 8),
        ({"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}, 4),
        ({"dtype": "F32", "shape": [0, 2**62, 2**62], "data_offsets": [0, 0]}, 0),
        ({"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}, 1),
        ("text", 0),
    ],
)
def test_broken_safetensors(entry, data):
    header = json.dumps({"x": entry}).encode()
    with pytest.raises(Failure) as caught:
        read_tensors(len(header).to_bytes(8, "little") + header + bytes(data))
    assert caught.value.status == 400


def test_a_chunked_body_ends_in_the_right_place_wherever_it_is_cut():
    body, following = b"a\r\n\r\nb0\r\n\r\n", b"GET / HTTP/1.1\r\n\r\n"
    data = chunks(body[:5], body[5:]) + following
    for cut in range(len(data) - len(following)):
        framing = Chunked()
        first, rest = framing.feed(data[:cut])
        assert rest is None
        second, rest = framing.feed(data[cut:])
        assert (first + second, rest) == (body, following)


def test_names_stay_text_in_dot():
    nodes = [
        {"id": 0, "kind": "conditional", "step": 'a"]; b\\'},
        {"id": 1, "kind": "kernel", "step": "x\n&lt;", "kernel": "k<int>", "parent": 0},
    ]
    assert to_dot("p", {"nodes": nodes, "edges": []}).splitlines() == [
        'digraph "p" {',
        r'  0 [shape=diamond, label="conditional\na\"]; b\\"];',
        "  subgraph cluster_0 {",
        r'    1 [shape=box, label="k<int>\nx &amp;lt;"];',
        "  }",
        "  0 -> 1 [style=dashed];",
        "}",
    ]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@given(JSON_VALUES, st.booleans())
def test_json_written_in_slices_is_the_standard_librarys(value, sort_keys):
    with patch.object(json_text, "_SLICE", 3):
        text = json_text.dump_json(value, sort_keys=sort_keys)
    assert text == json.dumps(value, sort_keys=sort_keys, separators=(",", ":"))
