"""Where things went wrong: the first NaN, the round of a repeat, and a graph's captions."""

import pytest

from tests.harness import problem

SOURCE = """
    __global__ void root(const float* x, float shift, float* y) {
        y[threadIdx.x] = sqrtf(x[threadIdx.x]) + shift;
    }
    __global__ void store(int at, float* y) { y[at] = 1; }"""


def root(name, x, shift, y):
    return {"kernel": "root", "name": name, "grid": 1, "block": 2, "args": [x, shift, y]}


ROOTS = {
    "source": SOURCE,
    "inputs": {"x": "float32[2]", "shift": "float32"},
    "buffers": {"a": "float32[2]"},
    "outputs": {"y": "float32[2]", "z": "float16[2]"},
    "steps": [
        {"copy": "x", "to": "y"},
        {"repeat": 3, "steps": [root("first", "y", "shift", "a"), root("second", "a", 0, "y")]},
        {"compute": "z = float16(y - y)", "name": "difference"},
    ],
}


@pytest.mark.parametrize(
    ("x", "shift", "expected"),
    [
        ([4, 9], 0, None),
        ([-1, 9], 0, ("first", [0], "wrote 1 in 'a'")),
        ([1.2, 1.2], -1, ("second", [1], "wrote 2 in 'y'")),
        (["Infinity", 9], 0, ("difference", None, "from infinities in 'y'")),
        (["NaN", 9], 0, None),
        ([4, 9], "NaN", None),
    ],
    ids=str,
)
def test_check_mode_names_the_step_that_first_makes_a_nan(server, x, shift, expected):
    name = server.submit(ROOTS)
    findings = server.replay(name, {"x": x, "shift": shift}, mode="check")["findings"]
    assert [(each["code"], each["step"], each.get("round")) for each in findings] == (
        [("NotANumber", *expected[:2])] if expected else []
    )
    assert not expected or expected[2] in findings[0]["detail"]


def test_check_mode_leaves_out_the_bank_conflicts_of_generated_kernels(server):
    shapes = {"inputs": {"x": "int32[100]"}, "outputs": {"y": "int32[100]"}}
    name = server.submit(shapes | {"steps": [{"compute": "y = sort(x)"}]})
    reply = server.replay(name, {"x": list(range(100))[::-1]}, mode="check")
    assert (reply["outputs"]["y"], reply["findings"]) == (list(range(100)), [])


@pytest.mark.software
@pytest.mark.parametrize(("mode", "code"), [("graph", "GraphLaunch"), ("eager", "KernelLaunch")])
def test_a_fault_names_its_round(server, mode, code):
    store = {"kernel": "store", "name": "store", "grid": 1, "block": 1, "args": ["3 * i + j", "y"]}
    steps = [{"repeat": 3, "as": "i", "steps": [{"repeat": 3, "as": "j", "steps": [store]}]}]
    name = server.submit({"source": SOURCE, "outputs": {"y": "float32[5]"}, "steps": steps})
    failure = problem(server.post(name, mode=mode), code)
    assert (failure["step"], failure["round"]) == ("store", [1, 2])


def test_a_graph_tells_rounds_and_branches_apart(server):
    def store(name):
        return {"kernel": "store", "name": name, "grid": 1, "block": 1, "args": [0, "y"]}

    choice = {"if": "flag", "steps": [store("then")], "else": [store("else")]}
    steps = [
        {"repeat": 2, "name": "twice", "steps": [choice]},
        {"while": "flag", "max": 1, "steps": [store("body")]},
    ]
    tensors = {"inputs": {"flag": "int32[1]"}, "outputs": {"y": "float32[1]"}}
    name = server.submit({"source": SOURCE, **tensors, "steps": steps})
    nodes = server.get(f"/v1/pipelines/{name}/graph")["nodes"]
    assert [
        (
            node["step"],
            nodes[node["parent"]]["control"],
            node["branch"],
            node.get("repeat"),
            node.get("round"),
        )
        for node in nodes
        if node.get("kernel") == "store"
    ] == [
        *(
            (step, "if", at, ["twice"], [turn])
            for turn in (0, 1)
            for at, step in enumerate(["then", "else"])
        ),
        ("body", "while", 0, None, None),
    ]
