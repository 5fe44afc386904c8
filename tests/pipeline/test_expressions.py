import pickle
import random

import pytest

from gpu.pipeline.expressions import ExpressionError, parse

pytestmark = pytest.mark.host


def random_expression(rng, values, depth):
    """Its text, and its value by Python's own arithmetic."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([*values, *range(-3, 6)])
        return f"({leaf})", values.get(leaf, leaf)
    (left, a), (right, b) = (random_expression(rng, values, depth - 1) for _ in range(2))
    choices = {
        f"({left} + {right})": a + b,
        f"({left} - {right})": a - b,
        f"({left} * {right})": a * b,
        f"min({left}, {right})": min(a, b),
        f"max({left}, {right})": max(a, b),
        f"(-{left})": -a,
    }
    if b:
        choices[f"({left} // {right})"] = a // b
        choices[f"({left} % {right})"] = a % b
        choices[f"cdiv({left}, {right})"] = a // b + (a % b != 0)
    if 0 <= b < 8:
        choices |= {f"({left} << {right})": a << b, f"({left} >> {right})": a >> b}
    if a >= 0:
        choices[f"clog2({left})"] = next(k for k in range(200) if 1 << k >= a)
    return rng.choice(list(choices.items()))


def test_normalising_keeps_pythons_value_and_printing_keeps_the_expression():
    rng = random.Random(0)
    for _ in range(1000):
        values = {name: rng.randint(-9, 9) for name in "ijn"}
        text, value = random_expression(rng, values, 4)
        expression = parse(text)
        assert expression.evaluate(values) == value, text
        assert parse(str(expression)).evaluate(values) == value, text


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("n + 1", "1 + n"),
        ("(i + 1) * k - i * k", "k"),
        ("n * 8 // 4", "n << 1"),
        ("min(n, m)", "min(m, n, m)"),
        ("max(n + 2, n)", "n + 2"),
        ("(4 * n) % 4", "0"),
    ],
)
def test_equal_expressions_compare_equal(one, other):
    assert {pickle.loads(pickle.dumps(parse(one)))} == {parse(other)}


@pytest.mark.parametrize(
    "text",
    [
        *("1 << 1000000000", "10 ** 9", "n / 2", "1.5", "True", "'n'", "n.real", "abs(n)", "n if"),
        *("1 // 0", "1 << -1", "clog2(-1)", "min(n)", "cdiv(n)", "", "n\0"),
        "(" * 400 + "n" + ")" * 400,
        "-" * 900 + "n",
        "n + " * 1000 + "n",
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_anything_else_is_refused(text):
    with pytest.raises(ExpressionError):
        parse(text)


def test_a_huge_value_is_refused_when_it_is_evaluated():
    with pytest.raises(ExpressionError, match="bits"):
        parse("1 << n").evaluate({"n": 10**18})


def test_a_product_of_many_sums_is_not_multiplied_out():
    sums = [f"(a{k} + b{k})" for k in range(40)]
    ones = {f"{letter}{k}": 1 for letter in "ab" for k in range(40)}
    assert parse(" * ".join(sums[:12])).evaluate(ones) == 2**12
    with pytest.raises(ExpressionError, match="too complex"):
        parse(" * ".join(sums))
