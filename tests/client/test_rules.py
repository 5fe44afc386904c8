"""What the client decides on its own: exceptions, conversions, and what it sends again."""

import inspect
import pickle
import socket

import httpx
import numpy as np
import pytest

import graphreel
from app.wire.safetensors import write_tensors
from gpu.errors import Code, Failure
from graphreel import tensors
from graphreel.waiting import BlockingIO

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
    return httpx.Response(code.value.status, json=Failure(code, "no").problem(), headers=headers)


@pytest.fixture
def pauses(monkeypatch):
    async def note(_, seconds):
        pauses.append(seconds)

    pauses = []
    monkeypatch.setattr(BlockingIO, "sleep", note)
    return pauses


def scripted(*script):
    """A client whose requests meet these replies or errors, in turn."""
    steps, requests = iter(script), []

    def answer(request):
        requests.append(request)
        if isinstance(step := next(steps), Exception):
            raise step
        return step

    return graphreel.Client("localhost/prefix/", transport=httpx.MockTransport(answer)), requests


@pytest.mark.parametrize(
    ("first", "if_stateless", "if_stateful"),
    [
        (httpx.ConnectError("refused"), True, True),
        (refusal(Code.Overloaded), True, True),
        (httpx.ReadError("reset"), True, False),
        (httpx.RemoteProtocolError("closed"), True, False),
        (refusal(Code.WorkerLost), True, False),
        (httpx.Response(502, text="<h1>Bad Gateway</h1>"), True, False),
        (httpx.ReadTimeout("slow"), False, False),
        (refusal(Code.Timeout), False, False),
        (refusal(Code.GraphLaunch), False, False),
        (refusal(Code.OutOfMemory), False, False),
    ],
    ids=repr,
)
def test_only_what_is_safe_is_sent_again(pauses, first, if_stateless, if_stateful):
    def is_retried(document, **options):
        description = httpx.Response(200, json={"name": "p", "digest": "", "document": document})
        success = httpx.Response(200, content=b"".join(write_tensors({}, {"reply": "{}"})))
        client, requests = scripted(description, first, success)
        try:
            client.pipeline("p").replay({"x": [1.0]}, **options)
        except graphreel.Error:
            return False
        assert requests[1].content == requests[2].content != b""
        assert requests[2].url.path == "/prefix/v1/pipelines/p/replay"
        return True

    stateful = {"state": {"n": "int32"}}
    assert is_retried({}) == is_retried(stateful, if_version=0) == if_stateless
    assert is_retried(stateful) == if_stateful


def test_retries_honour_retry_after_and_come_to_an_end(pauses):
    client, requests = scripted(*[refusal(Code.Overloaded, **{"Retry-After": "2"})] * 9)
    with pytest.raises(graphreel.Overloaded):
        client.devices()
    assert len(requests) == 5
    assert len(pauses) == 4
    assert all(2 <= pause <= 3 for pause in pauses)


def test_a_closed_port_gives_connection_failed(pauses):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*reserved.getsockname())
        with pytest.raises(graphreel.ConnectionFailed, match=address):
            graphreel.Client(address).devices()


def test_a_broken_stream_resumes_after_its_last_whole_event(pauses):
    def stream(text):
        return httpx.Response(200, content=(bytes([byte]) for byte in text.encode()))

    client, requests = scripted(
        stream('id: 1\ndata: {"code": "Io", "detail": "é"}\n\n: alive\n\nid: 2\ndata: {"co'),
        httpx.ConnectError("restarting"),
        stream('id: 2\r\ndata: {"code": "FromTheFuture", "detail": "b"}\r\n\r\n'),
    )
    live = client.watch()
    seen = [next(live), next(live)]
    assert [(type(error), error.detail) for error in seen] == [
        (graphreel.Io, "é"),
        (graphreel.ServerError, "b"),
    ]
    assert [request.headers.get("Last-Event-ID") for request in requests] == [None, "1", "1"]


def test_lists_follow_their_cursor():
    client, requests = scripted(
        httpx.Response(200, json={"pipelines": [{"name": "a"}], "next": "a&b"}),
        httpx.Response(200, json={"pipelines": [{"name": "b"}], "next": None}),
    )
    assert [pipeline["name"] for pipeline in client.pipelines()] == ["a", "b"]
    assert requests[1].url.params["cursor"] == "a&b"
