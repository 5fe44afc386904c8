"""With `batch`, a statement is accepted only if each row's result is the same in any company."""

import numpy as np
import pytest

from gpu.errors import Code, Failure
from tests.compute.checking import lower_document, pipeline
from tests.compute.reference import evaluate

pytestmark = pytest.mark.host

INPUTS = {"x": "float64[b, s, 4]", "w": "float64[4, 4]", "ids": "int32[b]", "v": "float64[m]"}


def lowered(text):
    steps = "y = x", {"name": "culprit", "compute": text}
    return lower_document(
        pipeline(INPUTS, {"y": "float64[b, s, 4]"}, *steps, batch={"dim": "b", "max": 8})
    )


ALLOWED = [
    "y = softmax(x @ w) + mean(x, (1, 2), keepdims=True) * s",
    "y = softmax(x @ x.mT) @ x",
    "y = cumsum(x, 1)[:, ::-1] + roll(x, 1, 2) + tril(x)",
    "y = (x.reshape(b * s, 4) @ w).reshape(b, -1, 4)",
    "t = x.reshape(-1, 2); y = (t - max(t, 1, keepdims=True)).reshape(b, -1).reshape(x.shape)",
    "t = x.transpose(1, 0, 2).reshape(s * b, 4) * 2; y = t.reshape(s, b, 4).transpose(1, 0, 2)",
    "t = ravel(x.transpose(1, 0, 2)) + 1; y = t.reshape(s, b, 4).transpose(1, 0, 2)",
    "y = (w @ x.T.transpose(1, 0, 2)).transpose(2, 0, 1)",
    "y = w[ids][:, None] + x[arange(b), 0, ids][:, None, None]",
    "y = x[arange(b)[:, None], 0, ids[:, None] * arange(4) % 4][:, None] + x",
    "rows = len(x); y = zeros((rows, s, 4)) + sum(w @ w)",
    "y = sum(stack([x, 2 * x]), 0) + concatenate([x[..., 2:], x[..., :2]], -1)",
    "y = x; y[:, 0] = w[0]; y[:, 1:] = y[:, :-1]",
]


@pytest.mark.parametrize("text", ALLOWED)
def test_work_that_keeps_rows_apart(text):
    assert lowered(text).generated
    rng = np.random.default_rng(0)
    x, w, ids = rng.random((3, 5, 4)), rng.random((4, 4)), np.array([3, 0, 1])

    def numpys(rows):
        given = {"x": x[rows], "ids": ids[rows], "w": w, "b": len(rows), "s": 5}
        return evaluate([text], given | {"y": np.zeros_like(x[rows])})["y"]

    np.testing.assert_allclose(numpys([2, 0, 1])[:1], numpys([2]))


REFUSED = {
    "y = x - mean(x)": "combines",
    "y = cumsum(x, 0)": "combines",
    "y = softmax(x.reshape(b * s, 4), 0).reshape(b, s, 4)": "combines",
    "t = x[:, 0]; y = x @ (t.T @ t)": "combines",
    "y = x + sum(ones((b, 4)), 0)": "combines",
    "y = x / b": "number of rows",
    "y = x / b ** 4": "number of rows",
    "y = x * x.size": "number of rows",
    "y = x + w[b % 4]": "number of rows",
    "y = x + arange(b)[:, None, None]": "position of a row",
    "y = tril(x[:, 0])[:, None] + x": "position of a row",
    "y = x[::-1]": "picks rows",
    "y = x - x[0]": "picks rows",
    "y = x[ids]": "picks rows",
    "y = x[(arange(b) + 1) % b]": "picks rows",
    "y = roll(x, 1, 0)": "picks rows",
    "y[0] = 1": "picks rows",
    "y[:2] = 1": "not the same part",
    "y = x + v[:, None, None]": "matches an axis",
    "y = x + v[:b, None, None]": "axis of",
    "y = concatenate([x, x])[:b]": "matches an axis",
    "t = x[:, 0]; y = sum(t @ t.T, 1)[:, None, None] + x": "pairs each row",
    "y = x.reshape(s, b, 4).transpose(1, 0, 2)": "cuts across",
    "y = x.T.reshape(b, s, 4)": "cuts across",
    "y = (x.reshape(-1, 4) + x.transpose(1, 0, 2).reshape(-1, 4)).reshape(b, s, 4)": "pairs",
    "y = x + sum(x.reshape(-1, 3), 1)[0]": "not the same part",
    "w = x[:, 0]": "matches an axis",
}


@pytest.mark.parametrize(("text", "reason"), REFUSED.items())
def test_work_that_mixes_rows(text, reason):
    with pytest.raises(Failure, match=f"cannot share a launch along 'b': .*{reason}") as caught:
        lowered(text)
    assert (caught.value.code, caught.value.step) == (Code.CodeGen, "culprit")
