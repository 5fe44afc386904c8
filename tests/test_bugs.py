"""What a bug of our own looks like from outside. One is planted as the server starts."""

import pytest

from tests.harness import AXPY, IMPORT_PATH, eventually, problem

pytestmark = pytest.mark.host


def test_a_bug_is_an_internal_failure_whose_traceback_stays_in_the_log(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import app.wire.dot\napp.wire.dot.to_dot = lambda *_: 1 / 0\n"
    )
    server = serve(env={"PYTHONPATH": f"{tmp_path}:{IMPORT_PATH}"})
    name = server.submit(AXPY)
    response = server.http.get(f"/v1/pipelines/{name}/graph?n=1&format=dot")
    failure_id = problem(response, "Internal")["failure_id"]
    listed = server.http.get(f"/v1/failures/{failure_id}")
    assert listed.json()["code"] == "Internal"
    assert "Traceback" not in response.text + listed.text
    eventually(lambda: "ZeroDivisionError: division by zero" in server.log.read_text())
    assert server.replay(name, {"x": [1]})["outputs"] == {"y": [3]}
