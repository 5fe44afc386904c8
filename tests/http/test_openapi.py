"""Requests generated from our own description, valid and not, against a real server."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings

from tests.harness import Server
from tests.http.kit import stocked

pytestmark = pytest.mark.host
schemathesis = pytest.importorskip("schemathesis")

from schemathesis.specs.openapi import checks  # noqa: E402

CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
EXAMPLES = 8


def test_no_request_breaks_the_server_or_the_description(tmp_path):
    with Server(tmp_path) as server:
        stocked(server, "http-counter")
        api = server.get("/openapi.json")
        del api["paths"]["/v1/failures/stream"]  # It never ends.
        schema = schemathesis.openapi.from_dict(api)
        operations = [result.ok() for result in schema.get_all_operations()]
        assert {"POST /v1/pipelines/{name}/replay", "POST /v2/models/{name}/infer"} <= {
            operation.label for operation in operations
        }
        for operation in sorted(operations, key=lambda each: each.method.upper() == "DELETE"):
            exercise(server, operation)
        assert server.get("/v1/failures", code="Internal")["failures"] == []
        assert server.device()["worker"]["restarts"] == 0


def exercise(server, operation):
    modes = schemathesis.GenerationMode
    cases = operation.as_strategy(modes.POSITIVE) | operation.as_strategy(modes.NEGATIVE)

    @settings(
        max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
    )
    @given(cases)
    def send(case):
        case.call_and_validate(base_url=server.url, checks=CHECKS)
        if "name" in (case.path_parameters or {}) and operation.label != "PUT /v1/pipelines/{name}":
            case.path_parameters["name"] = "http-counter"
            case.call_and_validate(base_url=server.url, checks=CHECKS)

    send()
