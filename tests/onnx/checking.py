"""Sends models to a real server, and compares what comes back with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose

from tests.compute.checking import replay


def model_of(graph, opset=20, functions=""):
    """From ONNX's text form."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    return onnx.parser.parse_model(f"{header}\n{graph}\n{functions}")


def upload(server, model):
    content = model if isinstance(model, bytes) else model.SerializeToString()
    return server.upload(content)


def alone(server, model, **members):
    """The document that is nothing but the model."""
    return {"steps": [{"onnx": upload(server, model)}], **members}


def answers(model, inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, map(np.atleast_1d, session.run(None, inputs)), strict=True))


def check(server, model, *requests, tolerance=1e-5, **members):
    """Returns the pipeline's name."""
    name = server.submit(alone(server, model, **members))
    for inputs in requests:
        got = replay(server, name, inputs)
        for output, expected in answers(model, inputs).items():
            assert (got[output].dtype, got[output].shape) == (expected.dtype, expected.shape), (
                output
            )
            assert_allclose(got[output], expected, tolerance, tolerance, err_msg=output)
    return name


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
