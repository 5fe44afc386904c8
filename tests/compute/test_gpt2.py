"""The GPT-2 example, with small random weights."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from examples.gpt2 import decode, reference
from graphreel import Client, errors

WIDTH, WORDS = 48, 211
CONFIG = {"n_layer": 2, "n_head": 3, "n_embd": WIDTH}
LAYER = {
    "ln_1": (WIDTH,),
    "attn.c_attn": (WIDTH, 3 * WIDTH),
    "attn.c_proj": (WIDTH, WIDTH),
    "ln_2": (WIDTH,),
    "mlp.c_fc": (WIDTH, 4 * WIDTH),
    "mlp.c_proj": (4 * WIDTH, WIDTH),
}


@pytest.fixture(scope="module")
def weights():
    parts = {f"h.{n}.{key}": shape for n in range(2) for key, shape in LAYER.items()}
    parts["ln_f"] = (WIDTH,)
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (1024, WIDTH)}
    for key, shape in parts.items():
        shapes |= {f"{key}.weight": shape, f"{key}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {
        f"transformer.{key}": np.float32(rng.normal(0, 0.3 if "bias" in key else 1, shape))
        for key, shape in shapes.items()
    }


@pytest.fixture(scope="module")
def step(server, weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("gpt2") / "model.safetensors"
    save_file(weights, path)
    with Client(server.url) as client:
        yield client.submit(decode.document(client.upload(path), CONFIG))


def test_one_graph_decodes_what_numpy_does(step, weights):
    for prompt in ([5, 99, 210], [17]):
        expected = reference.generate(weights, CONFIG, prompt, 20)
        assert len(set(expected)) > 5
        assert decode.generate(step, prompt, 20) == expected
    assert step.describe()["stats"]["captures"] == 1


def test_a_full_context_is_an_error_that_keeps_the_cache(step):
    session = step.session("long")
    decode.generate(session, [1], decode.CONTEXT)
    keys = session.state()["keys"]
    with pytest.raises(errors.InvalidParameter, match="ids from -128 to 127"):
        session(token=1)
    np.testing.assert_array_equal(session.state()["keys"], keys)
