"""Sends `compute` steps through a real server, and compares what comes back with NumPy."""

import re
import warnings

import ml_dtypes
import numpy as np

from app.wire.safetensors import read_tensors, write_tensors
from gpu.compute import lower
from gpu.devices import select_devices
from gpu.pipeline.document import parse
from gpu.pipeline.types import DTYPES, is_float
from tests.compute.reference import evaluate


def pipeline(inputs, outputs, *lines, **sections):
    steps = [{"compute": line} if isinstance(line, str) else line for line in lines]
    return {"inputs": inputs, "outputs": outputs, "steps": steps, **sections}


def lower_document(document, shown=()):
    parsed = parse(document, blob_path=lambda digest: None, max_depth=8)
    return lower(
        parsed, select_devices(["software"])[0], frozenset(parsed.constants), frozenset(shown)
    )


def kernels(server, name, **dims):
    """The kind of each kernel in the graph, such as `rows`, or `cublas`."""
    nodes = server.get(f"/v1/pipelines/{name}/graph", **dims)["nodes"]
    names = (node["kernel"] for node in nodes if node.get("kernel"))
    return ["cublas" if "cublas" in name else re.sub(r"_\d+$", "", name) for name in names]


def replay(server, name, inputs, **options):
    """The outputs as arrays, by way of safetensors, which keeps every bit."""
    tensors = {key: np.asarray(value, order="C") for key, value in inputs.items()}
    response = server.http.post(
        f"/v1/pipelines/{name}/replay",
        content=b"".join(write_tensors(tensors, {})),
        headers={"Content-Type": "application/x-safetensors"},
        params=options,
    )
    assert response.status_code == 200, response.text
    return read_tensors(response.content)


def sample(rng, dtype, shape, wild=False):
    """Small values. Wild ones include each type's edges: NaN, infinities, the extreme integers."""
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if is_float(dtype):
        values = rng.normal(0, 2, shape).astype(dtype)
        edges = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2.5, ml_dtypes.finfo(dtype).max / 2]
    else:
        values = rng.integers(0 if dtype.kind == "u" else -9, 10, shape).astype(dtype)
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max // 3, 0, 1]
    picked = np.array(edges, dtype)[rng.integers(len(edges), size=shape)]
    return np.where(rng.random(shape) < 0.25, picked, values) if wild else values


def request(rng, inputs, given, wild=False, whole=False):
    """Values for every input. `given` has the dims, and any inputs that are not to be random."""
    values = dict(given)
    for name, declaration in inputs.items():
        dtype, sizes = re.fullmatch(r"(\w+)(?:\[(.*)\])?", declaration).groups()
        if name in given:
            values[name] = np.array(given[name], DTYPES[dtype])
        else:
            shape = eval(f"({sizes},)", {}, given) if sizes else ()
            values[name] = np.asarray(sample(rng, DTYPES[dtype], shape, wild))
            if whole:
                values[name] = np.asarray(rng.integers(-2, 3, shape), DTYPES[dtype])
        if not sizes:
            values[name] = values[name][()]
    return values


def assert_same(got, expected, exact, label):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), label
    if not is_float(got.dtype):
        np.testing.assert_array_equal(got, expected, label)
        return
    got, wide = got.astype(float), expected.astype(float)
    slack = 0 if exact else float(ml_dtypes.finfo(expected.dtype).eps)
    slack *= 2 if expected.dtype.itemsize == 2 else 64
    # A sum that cancels is off by a share of its terms, which are about as large as its neighbours.
    scale = np.clip(np.abs(wide[np.isfinite(wide)]).max(initial=0), 1, 16)
    np.testing.assert_allclose(got, wide, slack, slack * scale, err_msg=label)


def check(
    server,
    inputs,
    lines,
    requests,
    *,
    exact=True,
    wild=False,
    whole=False,
    seed=0,
    constants=None,
    **sections,
):
    """Runs `lines` for each entry of `requests`, and returns the pipeline's name.

    A line with no target gets one. Those and all others named like `r0` are compared: their
    values from the graph, and their inferred types and shapes from the buffers of an eager run.
    `whole` draws small whole numbers, whose sums are exact in any order.
    """
    lines = [
        line if re.match(r"[\w\[\]:, .+-]+ [-+*]?= ", line) else f"r{place}_ = {line}"
        for place, line in enumerate(lines)
    ]
    results = {m[1]: line for line in lines if (m := re.match(r"(r\d+_?) = ", line))}
    rng, name = np.random.default_rng(seed), None
    stored = request(rng, constants or {}, {}, wild, whole)
    sections["constants"] = {
        key: {"type": constants[key], "blob": server.upload(value.tobytes())}
        for key, value in stored.items()
    }
    for given in requests:
        values = request(rng, inputs, given, wild, whole) | stored
        with warnings.catch_warnings(action="ignore"):  # Such as for the mean of nothing.
            found = evaluate(lines, values)
        expected = {result: np.atleast_1d(found[result]) for result in results}
        name = name or server.submit(
            pipeline(
                inputs | {f"{result}size": "int64" for result in results},
                {f"{r}flat": f"{expected[r].dtype.name}[{r}size]" for r in results},
                *lines,
                *({"copy": result, "to": f"{result}flat"} for result in results),
                **sections,
            )
        )
        sent = {key: values[key] for key in inputs}
        sent |= {f"{result}size": expected[result].size for result in results}
        graph = replay(server, name, sent)
        eager = replay(server, name, sent, mode="eager", outputs=",".join(results))
        for result, line in results.items():
            label = f"{line} at {given}"
            assert_same(eager[result], expected[result], exact, label)
            assert graph[f"{result}flat"].tobytes() == eager[result].tobytes(), label
    return name
