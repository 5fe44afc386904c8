"""What the client decides on its own: exceptions, conversions, and what it sends again."""

import asyncio
import inspect
import pickle
import signal
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, aclosing

import numpy as np
import pytest

import graphreel
from app.wire.safetensors import write_tensors
from gpu.errors import Code, Failure
from graphreel import tensors
from graphreel.waiting import BlockingIO
from tests.client.peers import HANG_UP, SILENCE, Reply, Scripted
from tests.deploy.programs import program

pytestmark = pytest.mark.host


def test_exceptions_match_the_catalogue():
    exceptions = {kind.__name__: kind for kind in graphreel.ServerError.__subclasses__()}
    assert exceptions.keys() == Code.__members__.keys()
    for code in Code:
        kind = getattr(graphreel, code.name)
        assert set(inspect.get_annotations(kind)) == set(code.value.members), code.name
    common = Failure(Code.Internal, "").problem().keys() - {"type"}
    assert common <= inspect.get_annotations(graphreel.ServerError).keys()


def test_an_exception_survives_pickling():
    problem = Failure(Code.OutOfMemory, "too big", requested=5).problem()
    error = pickle.loads(pickle.dumps(graphreel.OutOfMemory(problem)))
    assert (error.requested, error.available) == (5, None)
    assert str(error) == f"too big\nhint: {Code.OutOfMemory.value.hint}"


@pytest.mark.parametrize(
    ("blocking", "asynchronous"),
    [(graphreel.Client, graphreel.AsyncClient), (graphreel.Pipeline, graphreel.AsyncPipeline)],
)
def test_both_clients_have_the_same_methods(blocking, asynchronous):
    def methods(kind):
        return {
            name: list(inspect.signature(member).parameters)
            for name, member in vars(kind).items()
            if inspect.isfunction(member) and not name.startswith("_")
        }

    assert methods(blocking) == methods(asynchronous) != {}


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.array([256]), "uint8"),
        (np.array([-1]), "uint64"),
        (np.array([2**63], np.uint64), "int64"),
        (np.array([2.0**63]), "int64"),
        ([2**64], "uint64"),
        ([1.5], "int32"),
        (np.array([np.nan]), "int32"),
        (np.array([2]), "bool"),
        (np.array([1e39]), "float32"),
        (70000, "float16"),
        ([1e39], "bfloat16"),
        ([[1, 2], [3]], "float32"),
        ([1j], "float32"),
        (["1"], "float32"),
        ([1, None], "float32"),
        (None, "int32"),
    ],
)
def test_a_value_that_would_change_is_refused(value, dtype):
    with pytest.raises(graphreel.InvalidParameter) as raised:
        tensors.encode({"x": value}, {"x": dtype})
    assert (raised.value.field, raised.value.expected) == ("x", dtype)


def refusal(code, **headers):
    headers["Content-Type"] = "application/problem+json"
    return Reply(code.value.status, Failure(code, "no").problem(), headers)


def described(**document):
    return Reply(200, {"name": "p", "digest": "", "document": document})


SUCCESS = Reply(200, b"".join(write_tensors({}, {"reply": "{}"})))
NO_DEVICES = Reply(200, {"devices": []})


@pytest.fixture
def pauses(monkeypatch):
    async def note(_, seconds):
        pauses.append(seconds)

    pauses = []
    monkeypatch.setattr(BlockingIO, "sleep", note)
    return pauses


@pytest.fixture
def scripted():
    """Starts servers that give these replies, in turn."""
    with ExitStack() as stack:
        yield lambda *script, tls=None: stack.enter_context(Scripted(script, tls))


@pytest.mark.parametrize("size", [1, 100_000], ids=["copied", "streamed"])
@pytest.mark.parametrize(
    ("first", "if_stateless", "if_stateful"),
    [
        pytest.param(refusal(Code.Overloaded), True, True, id="overloaded"),
        pytest.param(Reply(408, b""), True, True, id="sent too slowly"),
        pytest.param(HANG_UP, True, False, id="closed"),
        pytest.param(Reply(200, [b"half"], {"Content-Length": 9}), True, False, id="cut short"),
        pytest.param(refusal(Code.WorkerLost), True, False, id="worker lost"),
        pytest.param(Reply(502, b"<h1>Bad Gateway</h1>"), True, False, id="bad gateway"),
        pytest.param(SILENCE, False, False, id="silent"),
        pytest.param(refusal(Code.Timeout), False, False, id="timeout"),
        pytest.param(refusal(Code.GraphLaunch), False, False, id="fault"),
        pytest.param(refusal(Code.OutOfMemory), False, False, id="out of memory"),
    ],
)
def test_only_what_is_safe_is_sent_again(scripted, pauses, size, first, if_stateless, if_stateful):
    def is_retried(document, **options):
        peer = scripted(described(**document), first, SUCCESS)
        client = graphreel.Client(f"{peer.url}/prefix/", timeout=0.3 if first is SILENCE else 60)
        try:
            client.pipeline("p").replay({"x": np.ones(size)}, **options)
        except graphreel.Error:
            assert len(peer.requests) <= 2
            return False
        assert peer.requests[1].body == peer.requests[2].body != b""
        assert peer.lines()[2] == "POST /prefix/v1/pipelines/p/replay"
        return True

    stateful = {"state": {"n": "int32"}}
    assert is_retried({}) == is_retried(stateful, if_version=0) == if_stateless
    assert is_retried(stateful) == if_stateful


def test_retries_honour_retry_after_and_come_to_an_end(scripted, pauses):
    peer = scripted(*[refusal(Code.Overloaded, **{"Retry-After": "2"})] * 9)
    with pytest.raises(graphreel.Overloaded):
        graphreel.Client(peer.url).devices()
    assert len(peer.requests) == 5
    assert len(pauses) == 4
    assert all(2 <= pause <= 3 for pause in pauses)


def test_a_closed_port_is_tried_again_even_for_a_change(pauses):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*reserved.getsockname())
        with pytest.raises(graphreel.ConnectionFailed, match=f"http://{address}"):
            graphreel.Client(f"user:secret@{address}").delete_blob("sha256:0")
    assert len(pauses) == 4


def test_map_sends_a_refused_request_again_in_its_place(scripted, pauses):
    peer = scripted(described(), refusal(Code.Overloaded), *[SUCCESS] * 3)
    results = graphreel.Client(peer.url).pipeline("p").map({"x": [n]} for n in range(3))
    assert list(results) == [{}] * 3
    assert [request.body for request in peer.requests].count(peer.requests[1].body) == 2


def test_ctrl_c_ends_a_wait_and_leaves_the_client_usable(scripted):
    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return SILENCE

    client = graphreel.Client(scripted(interrupt, NO_DEVICES).url)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        client.devices()
    signal.signal(signal.SIGINT, usual)
    assert client.devices() == []


def test_an_async_request_ends_by_cancelling_by_silence_or_by_closing(scripted):
    async def use():
        peer = scripted(SILENCE, NO_DEVICES, SILENCE, SILENCE)

        async def waiting(client):
            sent, task = len(peer.requests), asyncio.create_task(client.devices())
            while len(peer.requests) == sent:
                await asyncio.sleep(0.01)
            return task

        async with graphreel.AsyncClient(peer.url, max_connections=1) as client:
            (await waiting(client)).cancel()
            assert await client.devices() == []
            cut_off = await waiting(client)
        with pytest.raises(graphreel.ConnectionFailed, match="client was closed"):
            await cut_off
        async with graphreel.AsyncClient(peer.url, timeout=0.2) as client:
            with pytest.raises(graphreel.ConnectionFailed, match=r"nothing came for 0\.2 s"):
                await client.devices()

    asyncio.run(use())


def test_a_broken_stream_resumes_after_its_last_whole_event(scripted, pauses):
    def stream(text):
        return Reply(200, (bytes([byte]) for byte in text.encode()))

    peer = scripted(
        stream('id: 1\ndata: {"code": "Io", "detail": "é"}\n\n: alive\n\nid: 2\ndata: {"co'),
        HANG_UP,
        stream('id: 2\r\ndata: {"code": "FromTheFuture", "detail": "b"}\r\n\r\n'),
        refusal(Code.Unauthorized),
    )
    live = graphreel.Client(peer.url).watch()
    seen = [next(live), next(live)]
    assert [(type(error), error.detail) for error in seen] == [
        (graphreel.Io, "é"),
        (graphreel.ServerError, "b"),
    ]
    with pytest.raises(graphreel.Unauthorized):
        next(live)
    assert [each.headers["Last-Event-ID"] for each in peer.requests] == [None, "1", "1", "2"]


def test_a_slow_watcher_misses_nothing(scripted):
    events = (b'data: {"code": "Io", "detail": "%4000d"}\n\n' % n for n in range(1000))

    async def watch():
        seen = []
        client = graphreel.AsyncClient(scripted(Reply(200, events)).url, retries=0)
        async with client, aclosing(client.watch()) as live:
            while len(seen) < 1000:
                seen.append(int((await anext(live)).detail))
                await asyncio.sleep(0.2 if len(seen) == 1 else 0)
        return seen

    assert asyncio.run(watch()) == list(range(1000))


def test_lists_follow_their_cursor(scripted):
    peer = scripted(
        Reply(200, {"pipelines": [{"name": "a"}], "next": "a&b"}),
        Reply(200, {"pipelines": [{"name": "b"}], "next": None}),
    )
    assert [pipeline["name"] for pipeline in graphreel.Client(peer.url).pipelines()] == ["a", "b"]
    assert peer.requests[1].target == "/v1/pipelines?cursor=a%26b"


def test_only_the_proxy_that_is_given_is_used(scripted, monkeypatch):
    server, proxy = scripted(NO_DEVICES), scripted(NO_DEVICES)
    monkeypatch.setenv("http_proxy", proxy.url)
    graphreel.Client(server.url).devices()
    monkeypatch.setenv("no_proxy", "*")
    graphreel.Client(server.url, proxy=proxy.url).devices()
    assert [request.target for request in server.requests] == ["/v1/devices"]
    assert [request.target for request in proxy.requests] == [f"{server.url}/v1/devices"]


def test_certificates_are_checked_both_ways(scripted, tmp_path, monkeypatch):
    pair = certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    options = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = program("openssl"), *options.split(), "-out", certificate, "-keyout", key
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.load_cert_chain(*pair)
    tls.verify_mode = ssl.CERT_REQUIRED
    url = scripted(*[NO_DEVICES] * 3, tls=tls).url

    for options in ({"cert": pair}, {"verify": certificate}):
        with pytest.raises(graphreel.ConnectionFailed):
            graphreel.Client(url, retries=0, **options).devices()
    assert graphreel.Client(url, cert=pair, verify=certificate).devices() == []
    assert graphreel.Client(url, cert=pair, verify=False).devices() == []
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert graphreel.Client(url, cert=pair).devices() == []
