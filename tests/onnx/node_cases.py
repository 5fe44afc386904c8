"""Runs the node tests of the `onnx` package through a server, many to a model."""

import copy
import itertools
import tempfile
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from app.wire.safetensors import read_tensors, write_tensors
from gpu.compiler.graph import ModelFile
from gpu.compiler.onnx_reader import read_model
from gpu.devices import select_devices
from gpu.errors import Code, Failure
from gpu.onnx import OPERATORS, lower
from gpu.pipeline.document import parse
from gpu.pipeline.types import DTYPES, is_float

VERDICTS = "passed", "refused", "disputed", "failed", "wrong"
"""A refusal is NotSupported, and a failure any other error. A disputed result is not what the test
expects, but is what ONNX Runtime gives."""
_PACK = 32
_CODES = {helper.np_dtype_to_tensor_dtype(dtype) for dtype in DTYPES.values()}
_ANY_DIGEST = "sha256:" + "0" * 64


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: dict
    outputs: dict
    rtol: float
    atol: float


class Outcome(NamedTuple):
    verdict: str
    """One of `VERDICTS`."""
    detail: str = ""


def plain_cases():
    """Those whose inputs and outputs are all tensors of types that a pipeline has."""
    with warnings.catch_warnings(action="ignore"):
        tests = load_model_tests(kind="node")
    cases = []
    for test in tests:
        graph = test.model.graph
        if all(each.type.tensor_type.elem_type in _CODES for each in (*graph.input, *graph.output)):
            inputs, outputs = (
                {port.name: _array(each) for port, each in zip(ports, arrays, strict=True)}
                for ports, arrays in zip(
                    (graph.input, graph.output), test.data_sets[0], strict=True
                )
            )
            cases.append(Case(test.name, test.model, inputs, outputs, test.rtol, test.atol))
    return cases


def _array(given):
    is_proto = isinstance(given, onnx.TensorProto)
    return numpy_helper.to_array(given) if is_proto else np.asarray(given, order="C")


def run(server, cases):
    """Each case's name and its outcome."""
    packs = defaultdict(list)
    for case in cases:
        bound, refusal = _with_shapes_bound(case)
        if refusal:
            yield (
                case.name,
                Outcome(
                    "refused" if refusal.code is Code.NotSupported else "failed", refusal.detail
                ),
            )
        else:
            packs[
                tuple(sorted((each.domain, each.version) for each in case.model.opset_import))
            ].append(bound)
    for alike in packs.values():
        for start in range(0, len(alike), _PACK):
            yield from _run_pack(server, alike[start : start + _PACK])


def _with_shapes_bound(case):
    """Makes constants of as few inputs as it takes, if the data of some decides a shape."""
    refusal = _refusal(case)
    if not refusal or "that decides" not in refusal.detail:
        return case, refusal
    names = list(case.inputs)
    if refusal := _refusal(_bound(case, names)):
        return case, refusal
    for name in list(names):
        if not _refusal(_bound(case, fewer := [other for other in names if other != name])):
            names = fewer
    return _bound(case, names), None


def _bound(case, names):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.graph.initializer.extend(numpy_helper.from_array(case.inputs[n], n) for n in names)
    ports = [port for port in model.graph.input if port.name not in names]
    del model.graph.input[:]
    model.graph.input.extend(ports)
    return case._replace(model=model, inputs={port.name: case.inputs[port.name] for port in ports})


def _refusal(case):
    return refusal_of(case.model.SerializeToString())


def refusal_of(model):
    """Lowers a model's bytes in this process, which takes no compile."""

    def read(path):
        with path.open("rb") as file:
            return read_model(file, ModelFile(str(path), frozenset(OPERATORS), 100_000))

    with tempfile.NamedTemporaryFile() as file:
        (path := Path(file.name)).write_bytes(model)
        try:
            parsed = parse(
                {"steps": [{"onnx": _ANY_DIGEST}]}, blob_path=lambda _: path, read_model=read
            )
            lower(parsed, select_devices(["software"])[0], frozenset(), frozenset())
        except Failure as failure:
            return failure
    return None


def _prefixed(graph, prefix):
    """`onnx.compose` would miss the outer names that a nested graph reads."""
    for named in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        named.name = prefix + named.name
    for node in graph.node:
        for names in node.input, node.output:
            names[:] = [name and prefix + name for name in names]
        for attribute in node.attribute:
            _prefixed(attribute.g, prefix)
    return graph


def _run_pack(server, cases):
    graphs = [_prefixed(copy.deepcopy(case.model.graph), f"{case.name}__") for case in cases]
    parts = (
        list(itertools.chain.from_iterable(getattr(graph, part) for graph in graphs))
        for part in ("node", "input", "output", "initializer")
    )
    graph = helper.make_graph(next(parts), "pack", *parts)
    model = helper.make_model(graph, opset_imports=cases[0].model.opset_import)
    digest = server.upload(model.SerializeToString())
    response = server.http.post("/v1/pipelines", json={"steps": [{"onnx": digest}]})
    if response.is_success:
        path = f"/v1/pipelines/{response.json()['name']}"
        inputs = {f"{case.name}__{n}": x for case in cases for n, x in case.inputs.items()}
        response = server.http.post(
            f"{path}/replay",
            content=b"".join(write_tensors(inputs, {})),
            headers={"Content-Type": "application/x-safetensors"},
        )
        server.http.delete(path)
    if response.is_success:
        outputs = read_tensors(response.content)
        yield from ((case.name, _compare(case, outputs)) for case in cases)
    elif len(cases) > 1:
        yield from _run_pack(server, cases[::2])
        yield from _run_pack(server, cases[1::2])
    else:
        yield cases[0].name, Outcome("failed", response.json()["detail"])


def _compare(case, outputs):
    got = {name: outputs[f"{case.name}__{name}"] for name in case.outputs}
    if not (difference := _difference(case, got, case.outputs.values())):
        return Outcome("passed")
    with suppress(Exception):  # It lacks the newest opsets.
        session = onnxruntime.InferenceSession(case.model.SerializeToString())
        if not _difference(case, got, session.run(None, case.inputs)):
            return Outcome("disputed", difference)
    return Outcome("wrong", difference)


def _difference(case, outputs, answers):
    """By the rule of the package's own runner. An output with no axes has one here."""
    for (name, got), expected in zip(outputs.items(), map(np.atleast_1d, answers), strict=True):
        if (got.dtype, got.shape) != (expected.dtype, expected.shape):
            return f"{name} is {got.dtype}{got.shape}, not {expected.dtype}{expected.shape}"
        same = got == expected
        if is_float(got.dtype):
            rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
            same = np.isclose(
                got.astype(float), expected.astype(float), rtol, case.atol, equal_nan=True
            )
        if not same.all():
            return f"{name} has {got[~same][:4]} for {expected[~same][:4]}"
    return None
