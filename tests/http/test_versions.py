"""Which document ran, which came before, and going back to one."""

import json

import pytest

from tests.harness import AXPY, Server, problem


def adding(number):
    return {**AXPY, "steps": [{"compute": f"y = x + {number}"}]}


def copying(size):
    """It needs no compile."""
    steps = [{"fill": "y", "value": size}]
    return {"outputs": {"y": f"int32[{size}]"}, "steps": steps}


def test_a_rollback_serves_an_earlier_version_again(server):
    url = "/v1/pipelines/versioned"
    first, second = (server.http.put(url, json=adding(n)).json()["digest"] for n in (1, 2))
    assert server.replay("versioned", {"x": [1]})["digest"] == second
    assert problem(server.post("versioned"), "InvalidParameter")["digest"] == second
    refused = problem(server.http.put(url, json=adding("nothing")), "Validation")["digest"]
    assert refused not in (first, second, None)

    listed = server.get(f"{url}/versions")["versions"]
    assert [(each["digest"], each["current"]) for each in listed] == [
        (second, True),
        (first, False),
    ]
    assert server.get(f"{url}/versions/{first}")["document"] == {"name": "versioned", **adding(1)}
    assert "1" in server.http.get(f"{url}/versions/{first}/graph?format=source").text
    assert server.get(f"{url}/versions/{first}/graph", n=2)["nodes"]
    problem(server.http.post(f"{url}/rollback", json={"digest": refused}), "NotFound")

    assert server.http.post(f"{url}/rollback", json={"digest": first}).json()["digest"] == first
    reply = server.replay("versioned", {"x": [1]})
    assert (reply["outputs"], reply["digest"]) == ({"y": [2]}, first)
    assert [each["digest"] for each in server.get(f"{url}/versions")["versions"]] == [first, second]
    server.http.delete(url)
    problem(server.http.get(f"{url}/versions"), "NotFound")


def test_the_last_twenty_are_kept(server):
    url = "/v1/pipelines/many-versions"
    digests = [server.http.put(url, json=copying(n)).json()["digest"] for n in range(1, 24)]
    assert [each["digest"] for each in server.get(f"{url}/versions")["versions"]] == digests[:2:-1]
    problem(server.http.get(f"{url}/versions/{digests[2]}"), "NotFound")


def test_if_match_guards_every_change(server):
    url = "/v1/pipelines/guarded"
    problem(server.http.put(url, json=copying(1), headers={"If-Match": "*"}), "PreconditionFailed")
    old = server.http.put(url, json=copying(1)).headers["etag"]
    new = server.http.put(url, json=copying(2), headers={"If-Match": f'"other", {old}'}).headers[
        "etag"
    ]
    assert server.http.get(url).headers["etag"] == new != old
    for stale in old, f"W/{new}":
        for method, path, body in [
            ("PUT", url, copying(3)),
            ("POST", f"{url}/rollback", {"digest": old.strip('"')}),
            ("DELETE", url, None),
        ]:
            reply = server.http.request(method, path, json=body, headers={"If-Match": stale})
            assert problem(reply, "PreconditionFailed")["digest"] == new.strip('"')
    assert server.http.delete(url, headers={"If-Match": new}).status_code == 204


def test_a_file_replaces_a_pipeline_only_when_it_has_changed(tmp_path):
    def sizes_served(file_size, put=None):
        (tmp_path / "p.json").write_text(json.dumps(copying(file_size)))
        with Server(tmp_path, "--load", tmp_path / "p.json") as server:
            served = server.replay("p")["outputs"]["y"][0]
            if put:
                server.http.put("/v1/pipelines/p", json=copying(put)).raise_for_status()
            return served

    assert [sizes_served(1, put=2), sizes_served(1), sizes_served(3)] == [1, 2, 3]


def test_a_file_that_would_drop_state_leaves_the_stored_pipeline_serving(tmp_path):
    for size in 1, 2:
        document = {**copying(size), "state": {"s": f"int32[{size}]"}}
        (tmp_path / "p.json").write_text(json.dumps(document))
        with Server(tmp_path, "--load", tmp_path / "p.json") as server:
            assert server.replay("p")["outputs"] == {"y": [1]}
    assert "reset_state" in server.log.read_text()


@pytest.mark.parametrize("text", ["WORD-é", "100%_"])
def test_failures_can_be_searched(server, text):
    name = server.submit({"name": "searched", **copying(1)})
    failure = problem(server.post(name, {f"a {text} b": 1}), "InvalidParameter")
    problem(server.post(name, {"100 words": 1}), "InvalidParameter")
    for query in text.replace("WORD", "word"), failure["failure_id"]:
        found = server.get("/v1/failures", q=query)["failures"]
        assert [each["failure_id"] for each in found] == [failure["failure_id"]]
    before = server.get("/v1/failures/summary")["total"]
    assert server.http.get(f"/v1/pipelines/{name}/graph?typo=1").json()["failure_id"] is None
    assert server.get("/v1/failures/summary")["total"] == before
