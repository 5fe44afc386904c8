"""The steps that only lowering makes: cuBLAS products, choices between forms, and marked stores."""

from dataclasses import replace

import pytest

import gpu.build
from gpu.errors import Code, Failure
from gpu.pipeline.document import parse
from gpu.pipeline.expressions import ONE, ZERO, integer, minimum, symbol
from gpu.pipeline.model import ChoiceStep, Matrix, ProductStep, Reference, RepeatStep, marks_of
from gpu.pipeline.plan import WORKSPACE, Address, Fill, Home, Operand, Product

pytestmark = pytest.mark.host

DOCUMENT = {
    "inputs": {"x": "float16[m, 8]", "layer": "int32"},
    "constants": {"w": {"type": "float16[3, 4, 8]", "fill": 1}},
    "outputs": {"y": "float32[m, 4]"},
    "steps": [{"fill": "y", "value": 1}],
}
PLACE = {"pointer": "/steps/0", "label": "dense"}
PRODUCT = ProductStep(
    **PLACE,
    target=Matrix("y", ZERO, integer(4), ZERO),
    left=Matrix("x", ZERO, integer(8), ZERO),
    right=Matrix("w", symbol("layer") * 32, integer(8), ZERO, transposed=True),
    m=symbol("m"),
    n=integer(4),
    k=integer(8),
    batch=ONE,
    overwrites=frozenset("y"),
)


@pytest.fixture
def lowered(build, monkeypatch):
    def lowered(*steps, document=DOCUMENT, **options):
        parsed = replace(parse(document), steps=steps)
        monkeypatch.setattr(gpu.build, "parse", lambda *_, **__: parsed)
        return build(DOCUMENT, **options)

    return lowered


def ops(program, **values):
    nodes = program.plan(values, program.layout(values)).nodes
    assert not any(node.rebind for node in nodes)
    return [node.op for node in nodes if isinstance(node.op, Product | Fill)]


def test_a_product_is_captured_for_its_sizes_and_offsets(lowered):
    program = lowered(PRODUCT)
    target = Operand(Address(Home.LANE, "y"), 4, 0, False)
    left = Operand(Address(Home.LANE, "x"), 8, 0, False)
    right = Operand(Address(Home.CONSTANT, "w", 128), 8, 0, True)
    expected = Product(target, left, right, 5, 4, 8, 1, "float16", "float32", False)
    assert ops(program, m=5, layer=2) == [expected]
    assert ops(program, m=0, layer=2) == []
    assert len({program.layout({"m": 5, "layer": layer}).key for layer in range(3)}) == 3


def test_only_the_chosen_option_counts(lowered):
    small = parse(DOCUMENT).steps
    large = (RepeatStep(**PLACE, count=symbol("m"), variable=None, steps=(PRODUCT,)),)
    choice = ChoiceStep(**PLACE, selector=minimum(symbol("layer"), 1), options=(small, large))
    program = lowered(choice, max_nodes=10)
    assert [type(op) for op in ops(program, m=20, layer=0)] == [Fill]
    assert [type(op) for op in ops(program, m=2, layer=1)] == [Product, Product]
    sizes = [program.layout({"m": 2, "layer": layer}).device_size for layer in (0, 1)]
    assert sizes == [64, 64 + WORKSPACE]
    with pytest.raises(Failure) as raised:
        program.layout({"m": 20, "layer": 1})
    assert raised.value.code is Code.TooLarge


def test_precision_is_one_of_two():
    assert (parse(DOCUMENT).tf32, parse(DOCUMENT | {"precision": "tf32"}).tf32) == (False, True)
    with pytest.raises(Failure, match="/precision: must be 'full' or 'tf32'"):
        parse(DOCUMENT | {"precision": "half"})


def test_state_is_marked_only_if_every_writer_marks_it(lowered):
    document = {
        "source": "__global__ void put(int* state, unsigned char* marks) {}",
        "state": dict.fromkeys(("marked", "mixed", "idle"), "int32[100]"),
        "steps": [{"kernel": "put", "grid": 1}, {"fill": "mixed", "value": 1}],
    }
    put, fill = parse(document).steps
    marking = [
        replace(put, args=(Reference(n), Reference(marks_of(n)))) for n in ("marked", "mixed")
    ]
    program = lowered(*marking, fill, document=document)
    assert (program.state_written, program.state_marked) == ({"marked", "mixed"}, {"marked"})
    op = program.plan({}, program.layout({})).nodes[0].op
    assert (op.args[1], op.read_only) == (Address(Home.MARKS, "marked"), ())
