"""Plain numbers are Python's and `squeeze` is NumPy's, or else the request is refused."""

import numpy as np
import pytest

from tests.compute.checking import check, pipeline
from tests.harness import problem


def test_integers_of_any_size_meet_floats(server):
    lines = ["x / n ** 4", "x * (n * n * n * n * n)", "x / (+n | 1) ** 5", "x / (~n) ** 5"]
    lines += ["x / int(n) ** 4", "x + (n << 50)", "x * (n ** 9 % 1000)", "x * (n ** 4 / n ** 3)"]
    check(server, {"x": "float32[n]"}, lines, [{"n": 3}, {"n": 60_000}])
    powers = [
        "x / 2 ** n",
        "x / 10 ** n",
        "x * (-3) ** n",
        "x * ((2 ** n ^ n) & 255)",
        "x > n ** n % 3",
    ]
    check(server, {"x": "float64[n]"}, powers, [{"n": n} for n in (0, 19, 20, 40)])
    check(server, {"x": "float64[n]"}, powers[:3], [{"n": n} for n in (63, 64, 70)])


def test_powers_of_a_loop_variable(server):
    body = {"compute": "y[i] = 1 / 10 ** i; z[i] = 3 ** i % 1000"}
    outputs = {"y": "float64[30]", "z": "int32[30]"}
    name = server.submit(pipeline({}, outputs, {"repeat": 30, "as": "i", "steps": [body]}))
    found = server.replay(name)["outputs"]
    np.testing.assert_allclose(found["y"], [1 / 10**i for i in range(30)], 1e-15)
    assert found["z"] == [3**i % 1000 for i in range(30)]


def test_true_and_false_count_as_integers(server):
    lines = [
        "(n > 2) + (n > 1)",
        "True + True",
        "x * -(n > 2)",
        "x * ((n > 2) * 0.5)",
        "(n > 2) - 1",
    ]
    lines += ["((n > 2) & (n / 2 > 1)) + (n == 3)", "(n > 2) | (n > 1)", "(x > 0) + (n > 2)"]
    lines += ["t = n > 1", "t + t + t", "(t << 3) ** 2", "add(t, t)"]
    check(server, {"x": "float32[n]"}, lines, [{"n": n} for n in (1, 2, 3)])


@pytest.mark.parametrize(
    ("line", "fits", "too_large"),
    [
        ("y = x + n ** 12", 38, 39),
        ("y = x + 2 ** n", 62, 63),
        ("y = x / 10 ** n", 77, 78),
        ("y = x + (n + (n > 0)) ** 12", 37, 38),
        ("y = x + ((n > 0) << n)", 62, 63),
        ("y = x + 2 ** (40 - n)", 40, 41),
        ("y = sum(x[: k + n])", 27, 28),
        ("y = x[k + n - 127]", 27, 28),
    ],
)
def test_what_does_not_fit_is_refused(server, line, fits, too_large):
    name = server.submit(pipeline({"x": "int64[n]", "k": "int8"}, {"y": "float64[n]"}, line))
    names = {"x": np.ones(fits, np.int64), "k": np.int8(100), "n": fits, "sum": np.sum}
    expected = np.broadcast_to(eval(line.removeprefix("y = "), names), fits).astype(float)
    assert server.replay(name, {"x": [1] * fits, "k": 100})["outputs"]["y"] == expected.tolist()
    problem(server.post(name, {"x": [1] * too_large, "k": 100}), "InvalidParameter")


INPUTS = {"a": "int32[n, 1, m]", "b": "int32[n, m]"}


@pytest.mark.parametrize(
    ("lines", "refused"),
    [
        (["y = sum(sum(squeeze(a), axis=0))"], "nm"),
        (["t = abs(squeeze(a)) * 2", "y = sum(t[0])"], "nm"),
        (["t = squeeze(a)", {"copy": "t", "to": "b"}, "y = len(t)"], "nm"),
        (["y = sum(squeeze(a[:, :, :1]).T)"], "nm2"),
        (["y = sum(squeeze(a) + b)"], "m"),
        (["y = sum(max(squeeze(a), axis=-1))"], "m"),
        (["y = sum(squeeze(a) @ b.T)"], "m"),
        (["y = sum(-squeeze(a))"], ""),
        (["y = ravel(squeeze(a))[0]"], ""),
        (["y = sum(sum(squeeze(a, 1), axis=0))"], ""),
    ],
)
def test_squeeze_refuses_a_dim_of_1_only_where_numpy_would_differ(server, lines, refused):
    name = server.submit(pipeline(INPUTS, {"y": "int32"}, *lines))
    for case, (n, m) in {"n": (1, 3), "m": (2, 1), "2": (2, 2)}.items():
        a = np.arange(n * m, dtype=np.int32).reshape(n, 1, m)
        response = server.post(name, {"a": a, "b": a[:, 0]})
        if case in refused:
            assert "squeeze needs `axis`" in problem(response, "InvalidParameter")["detail"]
        else:
            names = vars(np) | {"a": a, "b": a[:, 0]}
            exec("\n".join(line for line in lines if isinstance(line, str)), names)
            assert response.json()["outputs"] == {"y": [names["y"]]}
