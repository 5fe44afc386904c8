"""The client against a real server."""

import asyncio
import hashlib
import inspect
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import accumulate, count, islice

import numpy as np
import pytest

import graphreel
from gpu.pipeline.types import DTYPES, INTEGER_RANGES
from tests.client.peers import Relay
from tests.harness import AXPY, ROOT

COUNTER = {
    "source": "__global__ void add(long long* n, long long by, long long* y) { *y = *n += by; }",
    "inputs": {"by": {"type": "int64", "default": 1}},
    "state": {"n": "int64[1]"},
    "outputs": {"y": "int64[1]"},
    "steps": [{"kernel": "add", "grid": 1, "block": 1, "args": ["n", "by", "y"]}],
}


@pytest.fixture
def client(server):
    with graphreel.Client(server.url) as client:
        yield client


@pytest.fixture
def wire(server):
    with Relay(server) as relay:
        yield relay


@pytest.fixture
def axpy(client):
    return client.submit(AXPY, name="client-axpy")


def test_a_pipeline_is_called_like_a_function(axpy):
    result = axpy(x=np.arange(4), a=3)
    np.testing.assert_array_equal(result["y"], np.float32([1, 4, 7, 10]), strict=True)
    assert (result.mode, result.state_version) == ("graph", None)
    assert result.timing["run_us"] >= 0
    assert axpy(x=[1, 2, 3, 4])["y"].tolist() == [3, 5, 7, 9]
    assert axpy(x=[])["y"].shape == (0,)


def test_a_wrong_call_says_how_to_call(axpy):
    with pytest.raises(graphreel.InvalidParameter, match=r"by name: .*\(x=\.\.\., a=\.\.\.\)"):
        axpy([1, 2])
    with pytest.raises(graphreel.InvalidParameter, match="leave an input out"):
        axpy(x=[1], a=None)


def test_uploading_again_restores_a_blob_whose_file_was_lost(client, server):
    digest = client.upload(b"restored without its blobs")
    file = server.folder / "data" / "blobs" / digest.replace(":", "-")
    file.unlink()
    assert client.upload(b"restored without its blobs") == digest
    assert file.read_bytes() == b"restored without its blobs"


def test_results_are_writable_aligned_and_outlive_later_calls(axpy):
    x = np.random.default_rng(0).integers(0, 100, 1 << 20).astype(np.float32)
    first = axpy(x=x)["y"]
    axpy(x=-x)
    first -= 1
    assert first.flags.aligned
    np.testing.assert_array_equal(first, 2 * x)


def test_every_type_and_memory_layout_round_trips(client):
    echo = client.submit(
        {
            "inputs": {f"in_{name}": f"{name}[n, m]" for name in DTYPES},
            "outputs": {f"out_{name}": f"{name}[n, m]" for name in DTYPES},
            "steps": [{"copy": f"in_{name}", "to": f"out_{name}"} for name in DTYPES],
        }
    )
    sent = {}
    for name, dtype in DTYPES.items():
        low, high = INTEGER_RANGES.get(dtype, (-np.inf, np.nan))
        sent[name] = np.array([[low, 0, 1], [1, high, 0], [0, 0, high]], dtype)
    forms = [
        lambda array: array,
        np.asfortranarray,
        lambda array: array.repeat(2, axis=1)[:, ::2],
        lambda array: array.tolist(),
        lambda array: (
            array.astype(array.dtype.newbyteorder()) if array.dtype.kind != "V" else array
        ),
    ]
    for form in forms:
        result = echo(**{f"in_{name}": form(array) for name, array in sent.items()})
        for name, array in sent.items():
            got = result[f"out_{name}"]
            assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, (3, 3), array.tobytes())


def test_options(axpy):
    result = axpy.replay({"x": [1]}, mode="eager", outputs=["y"], launches=2)
    assert (result.mode, result.stdout, result["y"].tolist()) == ("eager", "", [3])
    assert axpy.replay({"x": [1]}, mode="check").findings == []


def test_a_name_is_replaced_only_on_request(client):
    first = client.submit(AXPY, name="client-replaced")
    other = AXPY | {"inputs": {"x": "float32[n]", "a": {"type": "float32", "default": np.int8(5)}}}
    with pytest.raises(graphreel.Conflict):
        client.submit(other, name=first.name)
    client.submit(other, name=first.name, replace=True)
    assert client.pipeline(first.name)(x=[1])["y"].tolist() == [6]
    assert first.describe()["digest"] != first.digest
    assert "kernel" in {node["kind"] for node in first.graph(n=8)["nodes"]}
    assert first.name in [pipeline["name"] for pipeline in client.pipelines()]
    first.delete()
    with pytest.raises(graphreel.NotFound):
        first(x=[1])


def test_versions_are_listed_read_and_rolled_back(client):
    first = client.submit(AXPY, name="client-versions")
    other = AXPY | {"inputs": {"x": "float32[n]", "a": {"type": "float32", "default": 5}}}
    second = client.submit(other, name=first.name, replace=True, if_match=first.digest)
    assert first(x=[1]).digest == second.digest
    listed = [(version["digest"], version["current"]) for version in first.versions()]
    assert listed == [(second.digest, True), (first.digest, False)]
    assert second.version(first.digest)["document"] == first.document

    for change in (
        partial(client.submit, AXPY, name=first.name, replace=True),
        partial(second.rollback, first.digest),
        second.delete,
    ):
        with pytest.raises(graphreel.PreconditionFailed):
            change(if_match=first.digest)
    again = second.rollback(first.digest, if_match=second.digest)
    assert (again.digest, again(x=[1])["y"][0]) == (first.digest, 3)


def test_live_state_is_dropped_only_on_request(client):
    stateless = client.submit(AXPY, name="client-dropped")
    counter = client.submit(COUNTER, name=stateless.name, replace=True)
    for change in (
        partial(client.submit, AXPY, name=counter.name, replace=True),
        partial(counter.rollback, stateless.digest),
    ):
        assert counter.rollback(counter.digest)()["y"][0] == 1
        with pytest.raises(graphreel.Conflict):
            change()
        assert change(reset_state=True).digest == stateless.digest


def test_a_profile_times_each_step_and_changes_no_state(client):
    counter = client.submit(COUNTER, name="client-profiled")
    [step] = [entry for entry in counter.profile({"by": 5}) if entry["kernel"]]
    assert (step["step"], step["kernel"], step["us"] >= 0) == ("/steps/0", "add", True)
    assert counter()["y"][0] == 1


def test_sessions_keep_their_own_state(client):
    counter = client.submit(COUNTER, name="client-sessions")
    one, other = counter.session("one"), counter.session("other")
    assert [one()["y"][0], one(by=2**60)["y"][0], other()["y"][0]] == [1, 2**60 + 1, 1]
    state = one.state()
    assert state["n"].tolist() == [2**60 + 1]
    version = one.set_state({"n": [41]}, if_version=state.version)
    with pytest.raises(graphreel.Conflict):
        one.replay(if_version=state.version)
    assert one.replay(if_version=version)["y"][0] == 42
    listed = {session["name"]: session["state_version"] for session in counter.sessions()}
    assert listed == {"one": version + 1, "other": 1}
    with pytest.raises(graphreel.Conflict, match="'one' is not lost"):
        one.restore()
    one.reset()
    assert [one()["y"][0], other()["y"][0]] == [1, 2]


def test_a_lost_reply_never_steps_state_twice(wire):
    client = graphreel.Client(wire.url)
    axpy = client.submit(AXPY, name="client-axpy")
    wire.lose_next_reply = True
    assert axpy(x=[1])["y"].tolist() == [3]

    counter = client.submit(COUNTER, name="client-lost-reply")
    wire.lose_next_reply = True
    with pytest.raises(graphreel.ConnectionFailed):
        counter()
    state = counter.state()
    assert state["n"].tolist() == [1]

    wire.lose_next_reply = True
    with pytest.raises(graphreel.Conflict):
        counter.replay(if_version=state.version)
    assert counter.state()["n"].tolist() == [2]


def test_upload_reports_progress_and_skips_what_the_server_has(wire):
    client = graphreel.Client(wire.url)
    blob = np.random.default_rng(1).random(300_000)
    reports = []
    digest = client.upload(blob, progress=lambda *report: reports.append(report))
    assert digest == "sha256:" + hashlib.sha256(blob).hexdigest()
    assert reports == [(sent, blob.nbytes) for sent in (1 << 20, 2 << 20, blob.nbytes)]
    assert client.upload(blob.tobytes()) == digest
    assert wire.lines().count("POST /v1/blobs") == 1
    client.delete_blob(digest)
    client.upload(blob)
    assert wire.lines().count("POST /v1/blobs") == 2


def test_a_file_is_submitted_with_its_blobs(client, tmp_path):
    np.float32([1.5, 2.5, 73]).tofile(tmp_path / "table.bin")
    document = {
        "constants": {"table": {"type": "float32[3]", "blob": {"file": "table.bin"}}},
        "outputs": {"y": "float32[3]"},
        "steps": [{"copy": "table", "to": "y"}],
    }
    (tmp_path / "table.json").write_text(json.dumps(document))
    assert client.submit(tmp_path / "table.json")()["y"].tolist() == [1.5, 2.5, 73]


def test_errors_are_typed_and_carry_their_members(client):
    huge = {"outputs": {"y": f"uint8[{1 << 41}]"}, "steps": [{"fill": "y", "value": 1}]}
    with pytest.raises(graphreel.OutOfMemory) as raised:
        client.submit(huge)
    assert raised.value.requested >= 1 << 41 > raised.value.available

    with pytest.raises(graphreel.NvrtcCompilation, match=r'source\.cu:\d+.*"b" is undefined'):
        client.submit(AXPY | {"source": AXPY["source"].replace("a * x", "b * x")})


def test_failures_are_listed_and_watched(server, client, wire):
    name = client.submit(AXPY, name="client-watched").name
    start = datetime.now(UTC) - timedelta(seconds=1)
    wire.on_stream = lambda: [server.post(name, {wrong: [1]}) for wrong in ("p", "q")]
    with closing(graphreel.Client(wire.url).watch(pipeline=name)) as live:
        seen = [next(live), next(live)]
    assert [(type(failure), failure.field) for failure in seen] == [
        (graphreel.InvalidParameter, "p"),
        (graphreel.InvalidParameter, "q"),
    ]
    listed = client.failures(pipeline=name, since=start)
    assert [failure.problem for failure in listed] == [failure.problem for failure in seen[::-1]]
    assert [failure.field for failure in client.failures(search=seen[0].failure_id)] == ["p"]


def test_map_keeps_order_and_reads_its_requests_as_it_needs_them(axpy):
    taken = []

    def requests():
        x = np.zeros(50_000, np.float32)  # Filled again while earlier requests are on their way.
        for number in count():
            taken.append(number)
            x[:] = number
            yield {"x": x}

    with closing(axpy.map(requests(), concurrency=8)) as results:
        for number, result in enumerate(islice(results, 40)):
            assert set(result["y"]) == {2 * number + 1}
            assert axpy(x=[number])["y"][0] == 2 * number + 1
    assert len(taken) == 40 + 7


def test_map_fails_at_the_request_that_is_wrong(axpy):
    requests = [{"x": [1]}, {"z": [1]}, {"x": "text"}, [1], {"x": [2]}]
    first, *errors, last = axpy.map(requests, return_errors=True)
    assert (first["y"][0], last["y"][0]) == (3, 5)
    assert [error.field for error in errors] == ["z", "x", "requests"]
    results = axpy.map(requests)
    assert next(results)["y"][0] == 3
    with pytest.raises(graphreel.InvalidParameter, match="'z'"):
        next(results)


def test_map_steps_state_in_order_and_no_further_than_an_error(client):
    counter = client.submit(COUNTER, name="client-mapped").session("mapped")
    sums = [result["y"][0] for result in counter.map({"by": by} for by in range(50))]
    assert sums == list(accumulate(range(50)))
    with pytest.raises(graphreel.InvalidParameter):
        list(counter.map([{"z": 1}, {"by": 1}]))
    assert counter.state()["n"][0] == sums[-1]


@pytest.mark.parametrize("shape", [(3,), (2, 3), (5000,), (100, 70)], ids=str)
def test_arrays_are_constants_and_first_values_of_state(client, shape):
    array = np.random.default_rng(2).random(shape[::-1]).T
    array.flat[1] = -np.inf
    dims = ", ".join(map(str, shape))
    types = {"a": "float64", "b": "float16", "c": "float32"}
    pipeline = client.submit(
        {
            "constants": {"a": array, "b": {"type": f"float16[{dims}]", "data": array}},
            "state": {"c": array.astype(">f4")},
            "outputs": {f"out_{name}": f"{kind}[{dims}]" for name, kind in types.items()},
            "steps": [{"copy": name, "to": f"out_{name}"} for name in types],
        }
    )
    result = pipeline()
    for name, kind in types.items():
        np.testing.assert_array_equal(result[f"out_{name}"], array.astype(kind), strict=True)
    assert ("blob" in pipeline.document["constants"]["a"]) == (array.size > 4096)


def test_an_array_of_another_shape_than_its_declaration_is_refused(client):
    constants = {"w": {"type": "float32[70, 100]", "data": np.ones((100, 70))}}
    document = {"outputs": {"y": "float32[70, 100]"}, "steps": [{"copy": "w", "to": "y"}]}
    with pytest.raises(graphreel.ServerError, match=r"100, 70"):
        client.submit(document | {"constants": constants})


def test_an_error_in_a_progress_function_reaches_its_caller(client):
    with pytest.raises(ZeroDivisionError):
        client.upload(b"never stored" * 200_000, progress=lambda *_: 1 / 0)


def test_every_wrong_argument_is_one_of_our_errors(client, server):
    counter = client.submit(COUNTER, name="client-wrong-arguments")
    good = {"pipeline": COUNTER, "blob": b"", "requests": [{}], "state": {"n": [1]}}
    good |= {"name": counter.name, "digest": counter.digest}
    wrong = [object(), None, -1, 1e400, 1 << 70, "", "..", "a\r\nb\0\udc80", b"x", [object()]]
    wrong += [{1: 2}, {"steps": object()}, {"constants": {"c": np.array(["a"])}}, np.array([None])]

    def methods(owner):
        names = (name for name in dir(owner) if not name.startswith("_"))
        return [getattr(owner, name) for name in names if name not in ("watch", "delete")]

    def connect(**options):
        graphreel.Client(**{"url": server.url, "retries": 0} | options).devices()

    calls = [partial(counter, by=value) for value in wrong]
    for name in inspect.signature(graphreel.Client).parameters.keys() - {"url", "proxy"}:
        calls += [partial(connect, **{name: value}) for value in wrong]
    for name in ("url", "proxy", "transport"):  # Only built, since these name other hosts.
        calls += [partial(graphreel.Client, **{name: value}) for value in wrong]
    for method in filter(callable, methods(client) + methods(counter)):
        parameters = inspect.signature(method).parameters
        needed = {
            name: good[name]
            for name, it in parameters.items()
            if it.default is it.empty and name in good
        }
        calls += [method, partial(method, *[None] * 9), partial(method, **needed, unknown=1)]
        calls += [partial(method, **needed | {n: value}) for n in parameters for value in wrong]
    refused = 0
    for call in calls:
        try:
            if inspect.isgenerator(result := call()):
                next(result, None)
        except graphreel.Error:
            refused += 1
    assert refused > len(calls) * 0.7


def test_a_forked_child_has_connections_of_its_own(server):
    program = """if True:
        import os, sys, graphreel
        axpy = graphreel.Client(sys.argv[1]).pipeline(sys.argv[2])
        child = os.fork()
        assert all(axpy(x=[bool(child)])["y"][0] == 2 * bool(child) + 1 for _ in range(300))
        sys.exit(child and os.wait()[1])"""
    command = sys.executable, "-c", program, server.url, server.submit(AXPY)
    subprocess.run(command, cwd=ROOT / "client", check=True, timeout=60)


def test_a_process_with_many_open_files_is_served(server):
    program = """if True:
        import os, resource, sys, graphreel
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        files = [os.dup(1) for _ in range(1020)]  # Some connections get a descriptor past 1,023.
        axpy = graphreel.Client(sys.argv[1]).pipeline(sys.argv[2])
        os.close(files[0])
        results = axpy.map({"x": [n] * 20_000} for n in range(40))
        assert [result["y"][-1] for result in results] == list(range(1, 80, 2))"""
    command = sys.executable, "-c", program, server.url, server.submit(AXPY)
    subprocess.run(command, cwd=ROOT / "client", check=True, timeout=60)


def test_threads_share_a_client(axpy):
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda a: axpy(x=[1, 2], a=a)["y"].tolist(), range(64))
        assert list(answers) == [[a + 1, 2 * a + 1] for a in range(64)]


def test_the_blocking_client_works_inside_an_event_loop(axpy):
    async def as_in_a_notebook():
        return axpy(x=[1])

    assert asyncio.run(as_in_a_notebook())["y"].tolist() == [3]


def test_the_async_client(server):
    async def use():
        async with graphreel.AsyncClient(server.url) as client:
            axpy = await client.submit(AXPY, name="client-async")
            x = np.arange(100_000, dtype=np.float32)
            results = await asyncio.gather(*(axpy(x=x, a=a) for a in range(8)))
            for a, result in enumerate(results):
                np.testing.assert_array_equal(result["y"], a * x + 1)
            many = await asyncio.gather(*(axpy(x=[n]) for n in range(300)))
            mapped = [result async for result in axpy.map({"x": [n]} for n in range(300))]
            for results in (many, mapped):
                assert [result["y"][0] for result in results] == list(range(1, 600, 2))
            assert await client.upload(b"async") == "sha256:" + hashlib.sha256(b"async").hexdigest()
            with pytest.raises(graphreel.InvalidParameter):
                await axpy(z=[1])
            assert [each.field async for each in client.failures(pipeline=axpy.name)] == ["z"]

    asyncio.run(use())


def test_the_url_and_token_come_from_the_environment(serve, monkeypatch):
    token = "a-token-for-the-client"
    monkeypatch.setenv("GRAPHREEL_URL", serve(env={"GRAPHREEL_TOKEN": token}).url)
    with graphreel.Client() as client, pytest.raises(graphreel.Unauthorized):
        client.devices()
    monkeypatch.setenv("GRAPHREEL_TOKEN", token)
    with graphreel.Client() as client:
        assert client.devices()[0]["index"] == 0
