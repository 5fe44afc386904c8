"""Clients that check every answer while a test does its worst to the servers."""

import itertools
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.harness import AXPY, eventually

ROUNDS = int(os.environ.get("GRAPHREEL_TEST_ROUNDS", "1"))
"""Multiplies the number of restarts and kills, for a long run."""

EXPECTED = {"Unanswered", "Io", "WorkerLost", "Conflict", "StateLost"}
TOKEN = "a-token-that-the-replicas-share"

COUNTER = {
    "name": "counter",
    "source": "__global__ void step(long long* count, long long* now) { *now = ++*count; }",
    "state": {"count": "int64"},
    "outputs": {"now": "int64"},
    "steps": [{"kernel": "step", "grid": 1, "block": 1, "args": ["count", "now"]}],
}


class Client:
    pause = 0.02 if ROUNDS == 1 else 0.002
    """Seconds between requests, which leave a starting server some CPU."""

    def __init__(self, url):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=90, verify=False)
        self.successes = 0
        self.errors = Counter()

    def send(self, method, path, **options):
        """The reply's JSON, which has a `code` if the request failed."""
        try:
            response = self.http.request(method, path, **options)
        except httpx.TransportError:
            reply = {"code": "Unanswered"}
        else:
            reply = {"code": "Unanswered"} if response.status_code == 502 else response.json()
        if "code" in reply:
            assert reply["code"] in {"Unanswered", "Io", "WorkerLost", "Conflict", "StateLost"}, (
                reply
            )
            self.errors[reply["code"]] += 1
        else:
            self.successes += 1
        return reply


class Stateless(Client):
    """Replays the pipeline "axpy"."""

    def step(self):
        inputs = {"x": [id(self) % 1000, self.successes], "a": 3}
        reply = self.send("POST", "/v1/pipelines/axpy/replay", json={"inputs": inputs})
        if "code" not in reply:
            assert reply["outputs"]["y"] == [3 * x + 1 for x in inputs["x"]]


class Submitter(Client):
    pause = 0.05

    def __init__(self, url):
        super().__init__(url)
        self.accepted = set()
        self._numbers = itertools.count()

    def step(self):
        reply = self.send("POST", "/v1/pipelines", json=AXPY | {"name": f"n{next(self._numbers)}"})
        if "code" not in reply:
            self.accepted.add(reply["name"])

    def check_nothing_is_lost(self, server):
        names, cursor = set(), {}
        while cursor is not None:
            page = server.get("/v1/pipelines", **cursor)
            names.update(pipeline["name"] for pipeline in page["pipelines"])
            cursor = page["next"] and {"cursor": page["next"]}
        assert self.accepted
        assert self.accepted <= names


class Stepper(Client):
    """Steps its own session of the counter, which must go up by one or be reported lost."""

    def __init__(self, url, session):
        super().__init__(url)
        self.session = session
        self.count = self.version = 0
        self.lost = False
        self._in_doubt = False

    def step(self):
        if self.lost:
            return self._reset()
        options = {"session": self.session, "if_version": self.version}
        reply = self.send("POST", "/v1/pipelines/counter/replay", json=options)
        match reply.get("code"):
            case None:
                assert reply["outputs"]["now"] == [self.count + 1]
                self._advance(reply)
            case "Conflict":
                assert self._in_doubt, reply
                self._advance(reply)
            case "StateLost":
                self.lost = True
            case _:
                self._in_doubt = True
        return None

    def _advance(self, reply):
        assert reply["state_version"] == self.version + 1
        self.count, self.version, self._in_doubt = self.count + 1, self.version + 1, False

    def _reset(self):
        reply = self.send("DELETE", "/v1/pipelines/counter/state", params={"session": self.session})
        if "code" not in reply:
            assert reply["state_version"] > self.version
            self.count, self.version, self.lost = 0, reply["state_version"], False
            self._in_doubt = False


class Traffic:
    """Runs each client in a thread. A wrong answer is raised by the next call, or at the end."""

    def __init__(self, *clients):
        self.clients = clients
        self._stop = threading.Event()
        self._threads = ThreadPoolExecutor(len(clients))

    def __enter__(self):
        self._runs = [self._threads.submit(self._run, client) for client in self.clients]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._threads.shutdown()
        for run in self._runs:
            run.result()

    def _run(self, client):
        with client.http:
            while not self._stop.wait(client.pause):
                client.step()

    def flow(self, clients=None):
        """Waits until each client has succeeded a few more times."""
        goals = {client: client.successes + 5 for client in clients or self.clients}

        def reached():
            for run in self._runs:
                if run.done():
                    run.result()
            return all(client.successes >= goal for client, goal in goals.items())

        eventually(reached, timeout=60)

    def take_errors(self):
        """The errors since the last call, by code."""
        total = Counter()
        for client in self.clients:
            errors, client.errors = client.errors, Counter()
            total += errors
        return total
