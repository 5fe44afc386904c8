"""The client against a real server."""

import asyncio
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import httpx
import numpy as np
import pytest

import graphreel
from gpu.pipeline.types import DTYPES, INTEGER_RANGES
from tests.harness import AXPY

COUNTER = {
    "source": "__global__ void add(long long* n, long long by, long long* y) { *y = *n += by; }",
    "inputs": {"by": {"type": "int64", "default": 1}},
    "state": {"n": "int64[1]"},
    "outputs": {"y": "int64[1]"},
    "steps": [{"kernel": "add", "grid": 1, "block": 1, "args": ["n", "by", "y"]}],
}


class Recorder(httpx.HTTPTransport):
    """Notes each request, and can lose a reply after the server has acted."""

    def __init__(self):
        super().__init__(verify=False)
        self.requests = []
        self.lose_next_reply = False
        self.on_stream = None

    def handle_request(self, request):
        self.requests.append(f"{request.method} {request.url.path}")
        response = super().handle_request(request)
        if self.lose_next_reply:
            self.lose_next_reply = False
            response.close()
            raise httpx.ReadError("connection reset")
        if request.url.path.endswith("/stream"):
            self.on_stream()
        return response


@pytest.fixture
def wire():
    return Recorder()


@pytest.fixture
def client(server, wire):
    with graphreel.Client(server.url, transport=wire) as client:
        yield client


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
    with pytest.raises(TypeError, match=r"by name: .*\(x=\.\.\., a=\.\.\.\)"):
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
    one.reset()
    assert [one()["y"][0], other()["y"][0]] == [1, 2]


def test_a_lost_reply_never_steps_state_twice(client, wire, axpy):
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


def test_upload_reports_progress_and_skips_what_the_server_has(client, wire):
    blob = np.random.default_rng(1).random(300_000)
    reports = []
    digest = client.upload(blob, progress=lambda *report: reports.append(report))
    assert digest == "sha256:" + hashlib.sha256(blob).hexdigest()
    assert reports == [(sent, blob.nbytes) for sent in (1 << 20, 2 << 20, blob.nbytes)]
    assert client.upload(blob.tobytes()) == digest
    assert wire.requests.count("POST /v1/blobs") == 1
    client.delete_blob(digest)
    client.upload(blob)
    assert wire.requests.count("POST /v1/blobs") == 2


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
    with closing(client.watch(pipeline=name)) as live:
        seen = [next(live), next(live)]
    assert [(type(failure), failure.field) for failure in seen] == [
        (graphreel.InvalidParameter, "p"),
        (graphreel.InvalidParameter, "q"),
    ]
    listed = client.failures(pipeline=name, since=start)
    assert [failure.problem for failure in listed] == [failure.problem for failure in seen[::-1]]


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
