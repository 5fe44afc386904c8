"""The forwarder against a scripted owner. tests/deploy has it between real servers."""

import asyncio

import pytest

from app.api.forward import MARK, Forwarder
from app.settings import Settings
from app.store.ownership import Elsewhere
from tests.deploy.programs import free_ports
from tests.store.replica import fails, until

pytestmark = [pytest.mark.host, pytest.mark.anyio]
pytest.importorskip("aiohttp")


class Owner:
    """Treats each request as the next word of its script says, and then answers them all."""

    def __init__(self):
        self.script = []
        self.heads = []
        self.bodies = []

    async def serve(self, reader, writer):
        try:
            act = self.script.pop(0) if self.script else "answer"
            self.heads.append((await reader.readuntil(b"\r\n\r\n")).decode().lower())
            if act == "hang up":
                return
            if act != "sleep":
                writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                self.bodies.append(await reader.readuntil(b"0\r\n\r\n"))
            if act in ("sleep", "take and sleep"):
                await reader.read()
            elif act != "take and hang up":
                status = 421 if act == "disown" else 409
                head = f"HTTP/1.1 {status} X\r\nContent-Type: a/b\r\nConnection: close\r\n"
                writer.write(head.encode() + b"Content-Length: 2\r\n\r\nok")
        finally:
            writer.close()

    def forward(self, method="POST", body=b"step", **headers):
        return self.forwarder.forward(self.address, method, "/v1/a%2Fb?x=%20", headers, body)


@pytest.fixture
async def owner():
    owner = Owner()
    owner.forwarder = Forwarder(Settings(lease=0.1, drain_timeout=30))
    async with await asyncio.start_server(owner.serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        owner.address = Elsewhere("p", url, asyncio.Event())
        yield owner
        await owner.forwarder.close()


async def test_the_reply_is_the_owners(owner):
    reply = await owner.forward(authorization="Bearer t", origin="http://localhost", cookie="c=1")
    assert reply == (409, [("content-type", "a/b")], b"ok")
    (head,) = owner.heads
    assert head.startswith("post /v1/a%2fb?x=%20 ")
    assert "authorization: bearer t" in head
    assert MARK in head
    assert not any(word in head for word in ("origin", "cookie", "accept", "content-type"))


async def test_a_forwarded_request_goes_no_further(owner):
    assert (await owner.forward(**{MARK: "1"})).status == 421
    assert owner.heads == []


async def test_what_cannot_have_run_is_sent_again(owner):
    owner.script = ["hang up", "disown"]
    assert (await owner.forward()).status == 409
    owner.script = ["take and hang up"] * 2
    assert (await owner.forward("GET", b"")).status == 409


@pytest.mark.parametrize(("method", "body"), [("POST", b""), ("PUT", b"x"), ("DELETE", b"")])
async def test_what_may_have_run_is_not(owner, method, body):
    owner.script = ["take and hang up"]
    with fails("WorkerLost") as caught:
        await owner.forward(method, body)
    assert "if_version" in caught.value.hint
    assert len(owner.heads) == 1


async def test_a_paused_owner_is_left_when_it_is_deposed(owner):
    owner.script = ["take and sleep", "sleep"]
    taken = asyncio.create_task(owner.forward())
    await until(lambda: owner.bodies)
    untaken = asyncio.create_task(owner.forward())
    await until(lambda: len(owner.heads) == 2)
    owner.address.gone.set()
    assert await untaken is None
    with fails("WorkerLost"):
        await taken


async def test_an_owner_that_cannot_be_reached_is_named():
    url = f"http://127.0.0.1:{free_ports(1)[0]}"
    forwarder = Forwarder(Settings(lease=0.01, drain_timeout=0.01))
    with fails("WorkerLost") as caught:
        await forwarder.forward(Elsewhere("p", url, asyncio.Event()), "POST", "/", {}, b"")
    await forwarder.close()
    assert url in caught.value.detail
