"""The benchmark's models: what their replays are made of, and the encoder's answers."""

import textwrap

import numpy as np
import pytest

from bench.models import workloads
from bench.models.inspection import facts_of, program_of
from bench.models.race import WrongAnswer, check, drawn
from gpu.devices import select_devices
from tests.compute.checking import replay
from tests.compute.reference import evaluate


def facts(compiler, model, inputs, card="software"):
    program = program_of(model, compiler, select_devices([card])[0])
    return facts_of(program, workloads.Row(model, "", inputs))


@pytest.mark.host
def test_the_encoder_has_few_kernels_no_spills_and_one_layers_memory(compiler):
    _, inputs = workloads.tokens(1, 128)
    found = facts(compiler, workloads.encoder(), inputs)
    assert (found.kernels, found.library_calls, found.spills) == (32, 0, 0)
    assert facts(compiler, workloads.encoder(24), inputs).memory == found.memory


@pytest.mark.host
def test_a_card_with_less_shared_memory_gets_fewer_stages(compiler):
    _, inputs = workloads.tokens(1, 128)
    found = facts(compiler, workloads.encoder(1), inputs, "software:sm_86")
    assert (found.library_calls, found.spills) == (0, 0)


def test_the_race_takes_no_wrong_answer():
    right = np.array([3.0, 4.0])
    check("ours", right + 0.01, right, 1e-2)
    for wrong in right + 0.1, right * np.nan, right[:1]:
        with pytest.raises(WrongAnswer, match="ours"):
            check("ours", wrong, right, 1e-2)


@pytest.mark.host
def test_a_decoder_layer_is_six_kernels(compiler):
    [row] = [row for row in workloads.rows() if "GPT-2" in row.name and row.goal]
    found = facts(compiler, row.model, row.inputs)
    assert (found.kernels, found.library_calls, found.spills) == (6 * 12 + 4, 0, 0)


def test_the_encoder_gives_numpys_answers(server):
    model = workloads.encoder(layers=2, width=128, heads=4, words=1000)
    weights = drawn(model.constants, 0)
    constants = {
        name: {"type": each.type, "blob": server.upload(weights[name].tobytes())}
        for name, each in model.constants.items()
    }
    name = server.submit(model.document | {"constants": constants})
    lines = [textwrap.dedent(step["compute"]) for step in model.document["steps"]]
    for b, s in (1, 9), (3, 70):
        inputs = drawn(workloads.tokens(b, s)[1], 1)
        found = replay(server, name, inputs)["y"]
        expected = evaluate(lines, weights | {"ids": inputs["ids"][-1:], "b": 1, "s": s})["y"]
        np.testing.assert_allclose(found[-1:], expected, atol=1e-2)
        assert replay(server, name, inputs)["y"].tobytes() == found.tobytes()
