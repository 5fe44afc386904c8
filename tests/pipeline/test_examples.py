"""Every example, against a reference that shares nothing with it."""

import math
from statistics import NormalDist

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from app.wire.files import load_pipeline
from tests.harness import ROOT, problem


@pytest.fixture
def example(server):
    return lambda path: server.submit(load_pipeline(ROOT / "examples" / path).document)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_scaled_sum(server, example, rng):
    name = example("scaled-sum.json")
    outputs = server.replay(name, {"x": [1, 2, 3], "a": 3})["outputs"]
    assert outputs == {"y": [3, 6, 9], "total": [18]}
    x = rng.random(10_001, np.float32)
    outputs = server.replay(name, {"x": x})["outputs"]
    assert_array_equal(np.float32(outputs["y"]), 2 * x)
    assert_allclose(outputs["total"], 2 * x.sum(dtype=float), rtol=1e-5)


def correlate(image, weights):
    padded = np.pad(image, len(weights) // 2, mode="edge")
    return np.einsum("yxij,ij->yx", sliding_window_view(padded, weights.shape), weights)


@pytest.mark.parametrize("shape", [(1, 1), (67, 130)])
def test_image_filter(server, example, rng, shape):
    image = rng.integers(0, 256, shape, np.uint8)
    outputs = server.replay(example("image-filter.yaml"), {"image": image})["outputs"]
    blurred = correlate(image, np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256)
    sobel = np.outer([1, 2, 1], [-1, 0, 1])
    edges = np.hypot(correlate(blurred, sobel), correlate(blurred, sobel.T))
    assert_allclose(outputs["edges"], edges, rtol=1e-5, atol=1e-3)
    assert_array_equal(outputs["histogram"], np.bincount(image.ravel(), minlength=256))


def test_the_histogram_is_a_parallel_branch(server, example):
    graph = server.get(f"/v1/pipelines/{example('image-filter.yaml')}/graph", width=64, height=64)
    steps = {node["id"]: node["step"] for node in graph["nodes"]}
    follows = {node: set() for node in steps}
    for first, then in sorted(graph["edges"]):
        follows[then] |= follows[first] | {steps[first]}
    waits = {step: follows[node] - {None} for node, step in steps.items() if step}
    assert waits == {"blur": set(), "sobel": {"blur"}, "histogram": set()}


def test_n_body(server, example, rng):
    bodies, velocities = rng.random((300, 4), np.float32), rng.random((300, 3), np.float32)
    inputs = {"bodies": bodies, "velocities": velocities, "dt": 0.001, "steps": 5}
    outputs = server.replay(example("n-body.yaml"), inputs)["outputs"]
    places, masses, speeds = bodies[:, :3].astype(float), bodies[:, 3:], velocities.astype(float)
    for _ in range(5):
        apart = places - places[:, None]
        softened = (apart**2).sum(axis=2, keepdims=True) + 0.1**2
        speeds += 0.001 * (masses * apart / softened**1.5).sum(axis=1)
        places += 0.001 * speeds
    assert_allclose(outputs["moved"], np.hstack([places, masses]), atol=1e-5)
    assert_allclose(outputs["speeds"], speeds, atol=1e-4)


def test_conjugate_gradient(server, example, rng):
    name = example("conjugate-gradient/pipeline.yaml")
    line = 2 * np.eye(20) - np.eye(20, k=1) - np.eye(20, k=-1)
    laplacian = np.kron(line, np.eye(20)) + np.kron(np.eye(20), line)
    rows, columns = laplacian.nonzero()
    inputs = {
        "starts": np.searchsorted(rows, np.arange(401)),
        "columns": columns,
        "values": laplacian[rows, columns],
        "b": rng.standard_normal(400),
    }
    solved = server.replay(name, inputs)["outputs"]
    assert_allclose(solved["x"], np.linalg.solve(laplacian, inputs["b"]), atol=1e-8)
    assert solved["residual"][0] <= 1e-10 * np.linalg.norm(inputs["b"])

    rough = server.replay(name, inputs | {"tolerance": 1e-2})
    assert not rough["captured"]
    assert 0 < rough["outputs"]["rounds"][0] < solved["rounds"][0] < 400
    assert server.replay(name, inputs | {"b": np.zeros(400)})["outputs"]["rounds"] == [0]
    assert problem(server.post(name, inputs | {"max_rounds": 3}), "LoopLimit")["step"] == "iterate"


def test_heat_in_two_sessions(server, example, rng):
    name = example("heat/pipeline.yaml")
    plates = {"left": np.zeros((64, 64)), "right": np.zeros((64, 64))}
    for session in ("left", "right", "right", "left", "right"):
        plate, (x, y) = plates[session], rng.integers(1, 63, 2)
        reply = server.replay(name, {"x": x, "y": y, "heat": 100}, session=session)
        plate[y, x] += 100
        for _ in range(20):
            spread = correlate(plate, np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]]))
            plate[1:-1, 1:-1] += 0.2 * spread[1:-1, 1:-1]
        assert_allclose(reply["outputs"]["temperature"], plate, atol=1e-4)
        assert not reply["captured"]


def black_scholes(spot, strike, rate, volatility, years):
    spread = volatility * math.sqrt(years)
    d = (math.log(spot / strike) + rate * years) / spread + spread / 2
    return spot * NormalDist().cdf(d) - strike * math.exp(-rate * years) * NormalDist().cdf(
        d - spread
    )


def test_monte_carlo(server, example):
    name = example("monte-carlo/pipeline.yaml")
    option = {"spot": 105, "strike": 100, "rate": 0.03, "volatility": 0.25, "years": 2}
    prices = []
    for seed in (1, 2**64 - 1, 1):
        reply = server.replay(name, option | {"seed": seed})
        [price], [error] = reply["outputs"]["price"], reply["outputs"]["standard_error"]
        assert abs(price - black_scholes(**option)) < 4 * error < 0.3
        assert not reply["captured"]
        prices.append(price)
    assert prices[0] == pytest.approx(prices[2], rel=1e-9) != prices[1]


@pytest.mark.parametrize("n", [0, 1, 2, 3, 64, 65, 1000])
def test_bitonic_sort(server, example, rng, n):
    x = rng.choice(np.float32([*rng.integers(-99, 99, 30), np.nan, np.inf, -np.inf]), n)
    spelt = [
        {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}.get(str(v), v.item()) for v in x
    ]
    outputs = server.replay(example("bitonic-sort/pipeline.yaml"), {"x": spelt})["outputs"]
    assert_array_equal([float(value) for value in outputs["sorted"]], np.sort(x))
