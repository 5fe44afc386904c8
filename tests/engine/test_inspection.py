"""Looking inside a pipeline: a profile names the slow step, and eager mode shows any value."""

import json
import subprocess
import sys

from tests.engine.pipelines import COUNTER, SINNER, SLOW, WILD, named
from tests.harness import DEVICE, ROOT, problem

DAWDLE = SLOW["steps"][0]
UNEVEN = {
    **SLOW,
    "inputs": {"x": "int32[1]"},
    "steps": [
        {**DAWDLE, "name": "quick", "args": ["x", "y", "scratch", 1]},
        {
            "repeat": 3,
            "as": "i",
            "steps": [{**DAWDLE, "name": "slow", "args": ["x", "y", "scratch", "i % 2 * 5000000"]}],
        },
    ],
}


def test_the_slowest_entry_is_the_slow_round(server):
    reply = server.replay(server.submit(named(UNEVEN, "uneven")), {"x": [1]}, mode="profile")
    slowest = max(reply["profile"], key=lambda entry: entry["us"])
    assert (slowest["step"], slowest["kernel"], slowest["round"]) == ("slow", "dawdle", [1])
    assert reply["outputs"] == {"y": [2]}


def test_it_commits_no_state(server):
    name = server.submit(named(COUNTER, "profiled"))
    modes = ["graph", "profile", "profile", "graph"]
    assert [server.replay(name, mode=mode)["outputs"]["seen"] for mode in modes] == [
        [1],
        [2],
        [2],
        [2],
    ]


def test_a_fault_in_a_profile_names_its_step(server):
    name = server.submit(named(SINNER, "profiled-sinner"))
    failure = problem(server.post(name, {"x": [1], "sin": WILD}, mode="profile"), "GraphLaunch")
    assert failure["step"] == "guilty"


def test_the_command_prints_a_table(tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(UNEVEN))
    words = ["run", tmp_path / "p.json", "-i", "x=[1]", "--mode=profile", f"--device={DEVICE}"]
    done = subprocess.run(
        [sys.executable, "-m", "app", *words], cwd=ROOT, capture_output=True, text=True
    )
    header, first, *_ = done.stderr.splitlines()
    assert (header.split()[-2:], first.split()[-3:]) == (["Step", "Work"], ["3", "slow", "dawdle"])
    assert json.loads(done.stdout)["outputs"] == {"y": [2]}


def test_an_eager_replay_returns_any_temporary(server):
    steps = [
        {"compute": f"{target} = {value}"}
        for target, value in [("t", "x * 2"), ("u", "t + s"), ("y", "u + 1"), ("s", "s + 1")]
    ]
    tensors = {
        "inputs": {"x": "int32[n]"},
        "outputs": {"y": "int32[n]"},
        "state": {"s": "int32[1]"},
    }
    name = server.submit({"name": "temporaries", **tensors, "steps": steps})
    assert server.replay(name, {"x": [1, 2]})["outputs"] == {"y": [3, 5]}
    for mode in "check", "eager":
        reply = server.replay(name, {"x": [1, 2]}, mode=mode, outputs=["t", "u", "y"])
        assert reply["outputs"] == {"t": [2, 4], "u": [3, 5], "y": [4, 6]}
    assert server.replay(name, {"x": [1]}, if_version=2)["outputs"] == {"y": [5]}
    assert (
        "eager" in problem(server.post(name, {"x": [1]}, outputs=["t"]), "InvalidParameter")["hint"]
    )
    problem(server.post(name, {"x": [1]}, mode="eager", outputs=["v"]), "InvalidParameter")
