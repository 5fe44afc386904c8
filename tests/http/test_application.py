"""The ASGI application inside another, and under a server that it does not control."""

import json
import signal

import httpx
import pytest
from fastapi import FastAPI

from app.main import create_app
from app.settings import Settings
from gpu.errors import Failure
from tests.harness import AXPY, DEVICE, PlainUvicorn, problem
from tests.http.kit import Socket, head, stocked

pytestmark = [pytest.mark.host, pytest.mark.anyio]

TOKEN = "a-token-for-tests"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def client_of(app, base_url="http://localhost:8000", **options):
    """It calls the application in this process, and opens no socket."""
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=base_url, **options)


async def test_a_mounted_service_is_whole_and_guards_only_its_own_routes(tmp_path):
    settings = Settings(data_dir=tmp_path, device=[DEVICE], token=TOKEN, allow_unconfined=True)
    graphreel = create_app(settings)
    outer = FastAPI(lifespan=graphreel.router.lifespan_context)
    outer.mount("/gpu", graphreel)
    outer.get("/mine")(lambda: "open")

    async with client_of(outer) as http:
        assert "lifespan" in problem(await http.get("/gpu/v1/devices"), "WorkerLost")["hint"]
        async with outer.router.lifespan_context(outer):
            assert (await http.get("/mine")).json() == "open"
            assert (await http.get("/gpu/readyz")).status_code == 200
            problem(await http.post("/gpu/v1/pipelines", json=AXPY), "Unauthorized")
            problem(await http.post("/gpu/v1/pipelines/a/replay"), "Unauthorized")

            http.headers["Authorization"] = f"Bearer {TOKEN}"
            created = await http.put("/gpu/v1/pipelines/a", json=AXPY)
            assert created.headers["location"] == "/gpu/v1/pipelines/a"
            reply = await http.post("/gpu/v1/pipelines/a/replay", json={"inputs": {"x": [1]}})
            assert reply.json()["outputs"] == {"y": [3]}
            assert (await http.post("/gpu/v2/models/b/infer")).json()["error"][:8] == "NotFound"
            assert (await http.get("/gpu/openapi.json")).json()["servers"] == [{"url": "/gpu"}]


async def test_with_no_token_only_loopback_is_answered_wherever_the_server_listens(tmp_path):
    app = create_app(Settings(data_dir=tmp_path, device=[DEVICE]))
    async with app.router.lifespan_context(app):
        async with client_of(app) as local:
            assert (await local.get("/v1/pipelines")).status_code == 200
        async with client_of(app, "http://gpu.example.test:8000") as remote:
            refusal = await remote.get("/v1/pipelines", headers={"Host": "localhost"})
            assert "loopback" in problem(refusal, "Forbidden")["detail"]


def test_settings_that_are_open_to_strangers_make_no_application():
    with pytest.raises(Failure, match="needs a token"):
        create_app(Settings(host="0.0.0.0"))


def test_plain_uvicorn_loads_files_and_saves_state_though_a_stream_is_open(tmp_path):
    (tmp_path / "axpy.json").write_text(json.dumps(AXPY))
    with PlainUvicorn(tmp_path, "--load", tmp_path / "axpy.json") as server:
        assert server.replay("axpy", {"x": [1]})["outputs"] == {"y": [3]}
        assert stocked(server, "http-counter").replay("http-counter")["outputs"] == {"y": [1]}
        with Socket(server, head("GET", "/v1/failures/stream")) as watcher:
            assert watcher.reply().status_code == 200
            assert server.stop() == -signal.SIGTERM
        assert server.start().replay("http-counter")["outputs"] == {"y": [2]}
