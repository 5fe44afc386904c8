"""Lowering alone: what it refuses, and how it grows."""

import re

import pytest

from gpu.compute.evaluate import ALIASES
from gpu.compute.functions import FUNCTIONS
from gpu.compute.operations import OPERATIONS
from gpu.errors import Code, Failure
from gpu.pipeline.model import spell
from tests.compute.checking import lower_document, pipeline
from tests.harness import ROOT

pytestmark = pytest.mark.host

INPUTS = {"x": "float32[n, 4]", "w": "float32[3, 4, 4]", "i": "int8[4]", "k": "int32"}


def lowered(*lines):
    return lower_document(pipeline(INPUTS, {"y": "float32[n, 4]"}, *lines))


REFUSED = {
    "y = x +": "invalid syntax",
    "y = in * 2": "'in' is a keyword",
    "y = x +  # as is": "invalid syntax",
    "x + 1": "expected an assignment",
    "": "expected an assignment",
    "import os": "expected an assignment",
    "y, t = x": "must be a tensor or a slice",
    "y = __import__('os')": "no function '__import__'",
    "y = x.__class__": "no .__class__",
    "y = [v for v in x]": "only numbers",
    "y = tahn(x)": "did you mean 'tan",
    "y = relu(x)": r"write `maximum\(x, 0\)`",
    "y = np.linalg.norm(x)": "no module np.linalg; write `sqrt",
    "y = torch.exp(x)": "no module torch; did you mean 'exp'",
    "y = max(x, 0)": r"maximum\(a, b\) to compare",
    "y = min(x, x)": r"minimum\(a, b\) to compare",
    "y = median(x)": "NumPy's 'median' is not supported; write",
    "y = np.interp(x, x, x)": "NumPy's 'interp' is not supported$",
    "y = 'text'": "expected a tensor",
    "y, t, u = topk(x, 2)": "not 3 tensors",
    "y = topk(x, 5)[0]": "must be from 0 to 4, but is 5",
    "y = einsum('ij,jk', x)": "an operand for each",
    "y = einsum('ijk', x)": "do not fit 2 axes",
    "y = einsum('ij->ik', x)": "must be an operand's",
    "y = conv2d(w, x)": "expected 4 axes",
    "y = conv1d(w, w, stride=0)": "at least 1",
    "y = conv1d(w, w, groups=2)": "modulo the groups",
    "y = conv1d(w, w, dilation=2)": "with its padding, must be at least 7, but is 4",
    "y = max_pool1d(w, (2, 2))": "one number, or 1",
    "y = pad(x, -1)": "a width of pad must be at least 0",
    "y = pad(x, 1, 'mean')": "mode of pad is one of",
    "y = pad(x, ((1, 1), 2))": "a pair for each axis",
    "y = interpolate(w)": "a size or a scale_factor",
    "y = bincount(i)": "`minlength` for the bins",
    "y = scatter(x, 1, x, x)": "must be an integer",
    "y = uniform(size=4)": "missing a required argument: 'seed'",
    "y = exp(x, 2)": "exp takes one argument",
    "y = sum(x, axes=1)": "unexpected keyword argument 'axes'",
    "y = sum(x, k)": "'axis' of sum: expected a fixed integer",
    "y = sum(x, 2)": "axis 2 is out of range",
    "y = sum(x, (0, 0))": "axis is repeated",
    "y = x if k else x": "use `where",
    "y = 0 < x < 1": "combine conditions",
    "y = x + i[:3]": r"axis 0 of 'i' \[3\] must be 4, but is 3",
    "y = x @ w[:, 1:]": "must be 4, but is 3",
    "y = w": "must be 1, but is 3",
    "y = x[:, 4]": "must be from -4 to 3, but is 4",
    "y = x[0, 0, 0]": "too many indices",
    "y = x[x > 0]": "use `where`",
    "y = x[::0]": "step of a slice must be at least 1",
    "y = x[: i[0]]": "expected an integer made of",
    "y = i.reshape(3)": "must be 3, but is 4",
    "y = x << 1": "left_shift does not take float32",
    "y = i + 300": "from -128 to 127, but is 300",
    "y = i ** -1": "negative power",
    "y = 1 / 0": "division by zero",
    "y = 9 ** 9 ** 9": "more than 256 bits",
    "y = x[None" + ", None" * 20 + "]": "at most 16 axes",
    "y = " + "-" * 100 + "x": "nest at most",
    "y = " + "x + " * 50_000 + "x": "too long",
    "t = x" + "; t = t[::2]" * 500 + "; y = sum(t)": "too complex",
    "y[i] = 1": "one id at most",
    "k = 1; y = x": "cannot change",
    "t[0] = 1; y = t": "declare 't'",
}


@pytest.mark.parametrize(("text", "reason"), REFUSED.items(), ids=[text[:30] for text in REFUSED])
def test_refusals_say_why_and_where(text, reason):
    with pytest.raises(Failure, match=reason) as caught:
        lowered("y = x", {"name": "culprit", "compute": text})
    assert (caught.value.code, caught.value.step) == (Code.CodeGen, "culprit")
    assert len(caught.value.detail) < 300


@pytest.mark.parametrize(
    ("lines", "detail"),
    [
        (["total = x", "y = totl + total"], "'totl' is not declared.*did you mean 'total'"),
        (["y = x", "yy = x"], "'yy' is not declared, and no step reads it; did you mean 'y'"),
        (["y = x", "t = t + 1; y = t"], "no earlier step assigns it"),
    ],
)
def test_misspelt_names(lines, detail):
    with pytest.raises(Failure, match=detail) as caught:
        lowered(*lines)
    assert caught.value.members["errors"][0]["pointer"] == "/steps/1/compute"


def test_a_buffer_keeps_its_first_type():
    loop = {"repeat": 2, "steps": [{"compute": "t = t + x[0, 0]"}]}
    with pytest.raises(Failure, match=r"became a int64\[1\] buffer.*declare it"):
        lowered("t = 0", loop, "y = t")


def test_text_from_the_user_cannot_leave_its_comment():
    plain = lowered("y = (x +\n  1)").generated
    odd = lowered("\ufeff  é = (x +  # é */ ??/\\\r\n  1)\r\n  y = é").generated
    assert odd.isascii()
    assert re.sub(r"//.*\n", "", odd) == re.sub(r"//.*\n", "", plain)
    assert not re.search(r"(\\|\?\?/)$", odd, re.MULTILINE)


def test_equal_kernels_are_generated_once_and_temporaries_reuse_memory():
    layers = [f"h = tanh(h @ w[{layer % 2 + 1}].T[::-1]) * 2" for layer in range(300)]
    parsed = lowered("h = x", *layers, "y = h")
    assert len(parsed.steps) >= 300
    assert parsed.generated.count("__global__") <= 4
    assert len(parsed.buffers) <= 8


@pytest.mark.parametrize(
    "line",
    ["t = t * t + t", "t = t.T.reshape(n, 4)", "t = t[::-1]", "t = t[:, i]", "t = softmax(t)"],
)
def test_long_chains_neither_recurse_nor_blow_up(line):
    short, long = (lowered("t = x", *[line] * count, "y = t") for count in (150, 600))
    assert len(long.steps) <= 5 * len(short.steps)
    assert len(long.generated) <= 5 * len(short.generated)


def test_a_kernel_quotes_its_statements():
    [step] = lowered("t = x * 2", "y = t + 1").steps
    assert step.statement == "t = x * 2; y = t + 1"


def test_temporaries_that_are_shown_become_buffers():
    lines = "t = x[0]; t = int8(x.T); t[0] = 1; c = 2.5", "y = t.T * c"
    assert lowered(*lines).temporaries == {"t", "c"}
    parsed = lower_document(pipeline(INPUTS, {"y": "float32[n, 4]"}, *lines), shown="tc")
    assert {name: spell(*parsed.buffers[name]) for name in "tc"} == {
        "t": "int8[4, n]",
        "c": "float64[1]",
    }


def test_a_long_sum_is_one_expression():
    assert len(lowered("y = " + " + ".join(["x"] * 300)).steps) == 1


def test_the_manual_lists_every_function():
    words = set(re.findall(r"`(\w+)", (ROOT / "docs" / "compute.md").read_text()))
    assert {*FUNCTIONS, *OPERATIONS, *ALIASES} <= words
