import random

import pytest

from gpu.pipeline.order import Order

pytestmark = pytest.mark.host


def infer(accesses):
    order = Order()
    return [order.add(set(reads), set(writes)) for reads, writes in accesses]


@pytest.mark.parametrize(
    ("accesses", "edges"),
    [
        pytest.param([("", "a"), ("a", "")], [(), (0,)], id="read after write"),
        pytest.param([("a", ""), ("", "a")], [(), (0,)], id="write after read"),
        pytest.param([("", "a"), ("", "a")], [(), (0,)], id="write after write"),
        pytest.param([("a", "b"), ("a", "c")], [(), ()], id="read beside read"),
        pytest.param(
            [("", "a"), ("a", "b"), ("a", "c"), ("abc", "d")],
            [(), (0,), (0,), (1, 2)],
            id="diamond",
        ),
    ],
)
def test_hazards(accesses, edges):
    assert infer(accesses) == edges


def test_a_long_chain_that_keeps_reading_one_input_stays_a_chain():
    accesses = [("", "x"), *[("x", "y"), ("", "y")] * 2000, ("", "x")]
    assert infer(accesses)[1:-1] == [(node,) for node in range(4000)]


@pytest.mark.parametrize(("nodes", "tensors"), [(40, 4), (300, 12), (1500, 600)])
def test_two_nodes_are_ordered_exactly_when_a_chain_of_hazards_joins_them(nodes, tensors):
    rng = random.Random(nodes)
    names = [str(number) for number in range(tensors)]
    accesses = [
        (set(rng.sample(names, rng.randint(0, 3))), set(rng.sample(names, rng.randint(0, 1))))
        for _ in range(nodes)
    ]
    inferred, required = [], []
    for (reads, writes), after in zip(accesses, infer(accesses), strict=True):
        needs, touched = 0, reads | writes
        for earlier, (its_reads, its_writes) in enumerate(accesses[: len(required)]):
            if not (touched.isdisjoint(its_writes) and writes.isdisjoint(its_reads)):
                needs |= 1 << earlier | required[earlier]
        required.append(needs)
        implied = 0
        for earlier in after:
            implied |= inferred[earlier]
        inferred.append(implied | sum(1 << earlier for earlier in after))
        if nodes <= 300:
            assert not any(implied >> earlier & 1 for earlier in after)
    assert inferred == required
