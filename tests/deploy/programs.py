"""Private instances of the programs that graphreel is deployed with. .ci/services installs them."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

from tests.harness import eventually

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_FOLDERS = [
    _CACHE / "graphreel-tools/kubernetes/bin",
    *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True),
    *os.get_exec_path(),
    "/usr/sbin",
]


def program(name):
    """The program's path. Without it a test is skipped, except in CI."""
    if path := shutil.which(name, path=os.pathsep.join(map(str, _FOLDERS))):
        return path
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return give_up(f"{name} is not installed; .ci/services installs it")


def run(name, *args, **options):
    """The output of a program that must succeed."""
    done = subprocess.run([program(name), *args], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def free_ports(n):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(n)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(name, *args, log, stop=signal.SIGKILL):
    with open(log, "w") as output:
        process = subprocess.Popen([program(name), *args], stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.send_signal(stop)
        process.wait()


class Postgres:
    PASSWORD = "correct-horse-battery"

    def __init__(self):
        program("initdb")
        self._psycopg = pytest.importorskip("psycopg")
        # PostgreSQL refuses to run as root, and another user cannot enter pytest's folders.
        self._as = {"user": "nobody"} if os.geteuid() == 0 else {}
        self._folder = Path(tempfile.mkdtemp(prefix="graphreel-postgres-"))
        self._names = count()
        self._process = None
        (self.port,) = free_ports(1)
        self.url = f"postgresql://reel:{self.PASSWORD}@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        (self._folder / "password").write_text(self.PASSWORD)
        if self._as:
            shutil.chown(self._folder, **self._as)
        options = ["--username=reel", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"]
        run("initdb", *options, "--locale=C", "-EUTF8", "data", cwd=self._folder, **self._as)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [program("postgres"), "-D", "data", "-F", *address],
                cwd=self._folder,
                stderr=log,
                **self._as,
            )
        eventually(self._answers)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    @contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def new_database(self):
        """A schema stands in for one, since a database is hundreds of files to copy and delete."""
        name = f"test{next(self._names)}"
        with self._psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self.url}?options=-csearch_path%3D{name}"

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        try:
            self._psycopg.connect(self.url).close()
        except self._psycopg.OperationalError:
            return False
        return True
