"""A data directory that each release wrote must open whole. See data/README.md."""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from tests.harness import AXPY, Server, problem
from tests.store.traffic import COUNTER

DATA = Path(__file__).parent / "data"
RELEASES = ["0.1.0", "0.2.0"]
WEIGHTS = np.float32([1, 2, 3])


def write_data_directory(destination):
    with TemporaryDirectory() as folder:
        with Server(folder) as server:
            digest = server.upload(WEIGHTS.tobytes())
            weighted = {
                "name": "weighted",
                "inputs": {"a": "float32"},
                "constants": {"x": {"type": "float32[3]", "blob": digest}},
                "outputs": {"y": "float32[3]"},
                "steps": [{"kernel": "axpy", "threads": 3, "args": ["a", "x", "y", 3]}],
            }
            server.submit(AXPY | weighted | {"description": "an earlier version"})
            server.http.put("/v1/pipelines/weighted", json=AXPY | weighted).raise_for_status()
            server.submit(COUNTER)
            server.submit(COUNTER | {"name": "fleeting", "checkpoint": False})
            for session in ("default", "default", "other", "ended"):
                server.replay("counter", session=session)
            server.http.delete("/v1/pipelines/counter/state", params={"session": "ended"})
            server.replay("fleeting")
            problem(server.post("weighted"), "InvalidParameter")
        shutil.copytree(
            Path(folder, "data"), destination, ignore=shutil.ignore_patterns("lock", "reserve")
        )


@pytest.mark.parametrize("release", RELEASES)
def test_it_opens_whole(release, tmp_path):
    shutil.copytree(DATA / release, tmp_path / "data")
    with Server(tmp_path) as server:
        names = [pipeline["name"] for pipeline in server.get("/v1/pipelines")["pipelines"]]
        assert names == ["counter", "fleeting", "weighted"]
        (failure,) = server.get("/v1/failures")["failures"]
        assert (failure["code"], failure["pipeline"]) == ("InvalidParameter", "weighted")
        (blob,) = server.get("/v1/blobs")["blobs"]
        problem(server.http.delete(f"/v1/blobs/{blob['digest']}"), "Conflict")
        assert server.replay("weighted", {"a": 2})["outputs"]["y"] == list(2 * WEIGHTS + 1)
        versions = server.get("/v1/pipelines/weighted/versions")["versions"]
        assert len(versions) == (1 if release == "0.1.0" else 2)

        for session, count, version in (("default", 3, 3), ("other", 2, 2), ("ended", 1, 3)):
            reply = server.replay("counter", session=session)
            assert (reply["outputs"]["now"], reply["state_version"]) == ([count], version)
        problem(server.post("fleeting"), "StateLost")
        assert server.http.post("/v1/pipelines", json=COUNTER).status_code == 200


@pytest.mark.parametrize("release", RELEASES)
def test_its_state_outlasts_a_replace_that_comes_first(release, tmp_path):
    shutil.copytree(DATA / release, tmp_path / "data")
    with Server(tmp_path) as server:
        url = "/v1/pipelines/counter"
        problem(server.http.put(url, json=COUNTER | {"state": {"count": "int64[2]"}}), "Conflict")
        respelt = COUNTER | {"state": {"added": "int8[3]", "count": "int64[1]"}}
        server.http.put(url, json=respelt).raise_for_status()
        assert server.replay("counter")["outputs"]["now"] == [3]


if __name__ == "__main__":
    write_data_directory(DATA / sys.argv[1])
