"""What the forms of /docs start with. The examples fit one another, so each succeeds as it is."""

from __future__ import annotations

import hashlib
from typing import Any

from app.wire.documents import JSON
from gpu.pipeline.document import digest_of

INTRODUCTION = (
    "The examples use the pipeline `tally`, so send **POST /v1/pipelines** first. "
    "If the server has a token, give it under **Authorize**."
)

_PIPELINE = {
    "inputs": {"x": "float32[n]"},
    "state": {"total": "float32[1]"},
    "outputs": {"y": "float32[n]"},
    "steps": [{"compute": "y = 2 * x"}, {"compute": "total = total + sum(y)"}],
}
_BODIES = {
    "submit_pipeline": {"name": "tally", **_PIPELINE},
    "put_pipeline": _PIPELINE,
    "replay": {"inputs": {"x": [1, 2, 3]}},
    "infer": {"inputs": [{"name": "x", "datatype": "FP32", "shape": [3], "data": [1, 2, 3]}]},
    "set_state": {"state": {"total": [10]}},
    "roll_back": {"digest": digest_of(_PIPELINE)},
    "inject_fault": {"stage": "instantiate"},
}
_PARAMETERS = {
    "name": "tally",
    "dims": {"n": 3},
    "digest": digest_of(_PIPELINE),
    "code": "GraphLaunch",
}
_EMPTY_BLOB = {"digest": f"sha256:{hashlib.sha256().hexdigest()}"}  # An upload with no file.
_INSTEAD: dict[str, dict[str, Any]] = {
    "find_blob": _EMPTY_BLOB,
    "delete_blob": _EMPTY_BLOB,
    "restore_state": {},  # It needs a session that is lost.
}


def add_examples(operation: dict[str, Any]) -> None:
    name = operation["operationId"]
    if name in _BODIES:
        operation["requestBody"]["content"][JSON]["example"] = _BODIES[name]
    examples = _INSTEAD.get(name, _PARAMETERS)
    for parameter in operation.get("parameters", ()):
        is_needed = parameter["in"] == "path" or parameter["name"] == "dims"
        if is_needed and parameter["name"] in examples:
            parameter["example"] = examples[parameter["name"]]
