"""Faults under steady traffic. The tests run a short form and the benchmark a long one."""

import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.client import HTTPConnection

import orjson

from tests.engine.pipelines import ASSERT, COUNTER, ENDLESS, SINNER, WILD, named
from tests.harness import AXPY, eventually, problem

KILL = 0
KINDS = {WILD: "wild pointer", ASSERT: "device assert", ENDLESS: "endless kernel", KILL: "kill -9"}


@dataclass
class Outcome:
    answered: int = 0
    counted: int = 0
    longest_waits: dict = field(default_factory=lambda: {kind: [] for kind in KINDS.values()})
    """For each fault, the seconds that the slowest healthy request around it took."""


class Traffic:
    """Clients that check every answer. The first steps a counter; the others are stateless."""

    def __init__(self, server):
        self.port = server.port
        self.stopping = threading.Event()
        self.answers = {}
        self.slowest = 0.0

    def client(self, number):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=90)
        try:
            for turn in itertools.count(1):
                if self.stopping.is_set():
                    return turn - 1
                started = time.monotonic()
                (self._scale if number else self._count)(connection, number, turn)
                self.slowest = max(self.slowest, time.monotonic() - started)
                self.answers[number] = turn
        finally:
            connection.close()

    def _scale(self, connection, number, turn):
        x = [turn % 1000 + i for i in range(1 + number % 3)]
        reply = _post(connection, "healthy", {"inputs": {"x": x, "a": number}})
        assert reply["outputs"]["y"] == [number * value + 1 for value in x]

    def _count(self, connection, _, turn):
        reply = _post(connection, "counter", {})
        assert (reply["outputs"]["seen"], reply["state_version"]) == ([turn], turn)

    def wait_for_everyone(self, clients):
        """Until each client has had an answer to a request that it sent after this call."""
        before = dict(self.answers)

        def moved_on():
            for client in clients:
                if client.done():
                    client.result()
            return all(self.answers.get(n, 0) > before.get(n, 0) + 1 for n in range(len(clients)))

        eventually(moved_on, timeout=90)


def _post(connection, name, body):
    connection.request("POST", f"/v1/pipelines/{name}/replay", orjson.dumps(body))
    response = connection.getresponse()
    reply = orjson.loads(response.read())
    assert response.status == 200, reply
    return reply


def run(server, faults, clients=32, seed=0):
    """Raises unless every healthy request got its answer and every guilty one its step."""
    server.submit(named(AXPY, "healthy"))
    server.submit(named(COUNTER, "counter"))
    kinds = list(itertools.islice(itertools.cycle(KINDS), faults))
    random.Random(seed).shuffle(kinds)
    traffic, outcome = Traffic(server), Outcome()
    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(traffic.client, number) for number in range(clients)]
        try:
            traffic.wait_for_everyone(running)
            for number, kind in enumerate(kinds):
                # A new name each time: an isolated pipeline would no longer hit the main worker.
                name = server.submit(named(SINNER, f"sinner-{number}"))
                restarts = server.device()["worker"]["restarts"]
                traffic.slowest = 0.0
                _commit(server, name, kind)
                eventually(lambda n=restarts: server.device()["worker"]["restarts"] > n)
                traffic.wait_for_everyone(running)
                outcome.longest_waits[KINDS[kind]].append(traffic.slowest)
                server.http.delete(f"/v1/pipelines/{name}")
        finally:
            traffic.stopping.set()
        answers = [client.result() for client in running]
    outcome.answered, outcome.counted = sum(answers), answers[0]
    assert server.get("/v1/pipelines/counter/state")["state"] == {"count": [outcome.counted]}
    return outcome


def _commit(server, name, kind):
    if kind == KILL:
        os.kill(server.device()["worker"]["pid"], signal.SIGKILL)
        return
    response = server.post(name, {"x": [1], "sin": kind})
    failure = problem(response, "Timeout" if kind == ENDLESS else "GraphLaunch")
    assert (failure["step"], failure["kernel"]) == ("guilty", "misbehave"), failure
