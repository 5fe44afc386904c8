"""Starting with files, and draining."""

import json
import re
import signal
import socket
from contextlib import ExitStack

from tests.harness import AXPY, eventually
from tests.http.kit import WAYS, Socket, head, metric, stocked, worker_paused

REPLAY = WAYS["replay"]


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_a_drain_answers_every_request_that_has_begun(serve, tmp_path):
    (tmp_path / "http-axpy.json").write_text(json.dumps(AXPY))
    server = stocked(serve("--load", tmp_path), "http-counter")
    url, body = re.search(r"curl (\S+) -d '(.*)'", server.log.read_text()).groups()
    assert server.http.post(url, content=body).json()["outputs"] == {"y": [3, 5, 7]}
    server.replay("http-axpy", {"x": [1, 2]})

    with ExitStack() as stack:

        def connect(first):
            return stack.enter_context(Socket(server, first))

        idle = connect(b"")
        watcher = connect(head("GET", "/v1/failures/stream"))
        assert watcher.reply().status_code == 200
        begun = {connect(way.request()[:-1]): way for way in WAYS.values()}
        with worker_paused(server):
            running = connect(REPLAY.request())
            eventually(lambda: metric(server, "graphreel_queue_depth") == 1)
            server.process.send_signal(signal.SIGTERM)
            eventually(lambda: refuses_connections(server))
            assert idle.is_closed()
        REPLAY.check(running.reply())
        for client, way in begun.items():
            client.send(way.request()[-1:])
            reply = client.reply()
            way.check(reply)
            assert reply.headers["connection"] == "close"
        assert watcher.file.read().endswith(b"0\r\n\r\n")
        assert server.process.wait(60) == 0

    server.stop()
    server.flags.append("--drain-timeout=0.5")
    assert server.start().replay("http-counter")["outputs"] == {"y": [6]}
    with Socket(server, REPLAY.head({"Content-Length": 9, "Expect": "100-continue"})) as stuck:
        assert stuck.reply().status_code == 100
        assert server.stop() == 0
    assert "Traceback" not in server.log.read_text()
