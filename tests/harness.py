"""Real servers for tests and benchmarks."""

import os
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

ROOT = Path(__file__).parent.parent
DEVICE = os.environ.get("GRAPHREEL_TEST_DEVICE", "software")
IMPORT_PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
"""For a command that runs in another folder. The libraries may be on the caller's path too."""

AXPY = {
    "source": """
        __global__ void axpy(float a, const float* x, float* y, int n) {
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i < n) y[i] = a * x[i] + 1;
        }""",
    "inputs": {"x": "float32[n]", "a": {"type": "float32", "default": 2}},
    "outputs": {"y": "float32[n]"},
    "steps": [{"kernel": "axpy", "threads": "n", "args": ["a", "x", "y", "n"]}],
}


def eventually(condition, timeout=30):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not true within {timeout} s"
        time.sleep(0.02)
    return value


@contextmanager
def limited(pid, which, limit):
    """Lowers one of a running process's resource limits for a while."""
    before = resource.prlimit(pid, which)
    resource.prlimit(pid, which, (limit, before[1]))
    yield
    resource.prlimit(pid, which, before)


def problem(response, code):
    """The problem document of a response that must have failed with `code`."""
    assert response.headers["content-type"] == "application/problem+json", response.text
    document = response.json()
    assert document["code"] == code, document
    assert document["status"] == response.status_code
    return document


class Server:
    """`graphreel serve` in a process of its own, on a free loopback port.

    Its data and its log are in `folder`; `stop` then `start` is a restart on the same data.
    """

    def __init__(self, folder, *flags, env=None):
        self.folder = Path(folder)
        self.flags = [str(flag) for flag in flags]
        self.env = env or {}
        self.log = self.folder / "server.log"
        self.process = None

    def _command(self, flags):
        """The arguments of Python, and the variables that stand for flags."""
        return ["-m", "app", "serve", *flags], {}

    def start(self):
        defaults = {"--port": 0, "--device": DEVICE, "--data-dir": self.folder / "data"}
        unset = [f"{flag}={value}" for flag, value in defaults.items() if flag not in self.flags]
        arguments, variables = self._command(self.flags + unset)
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=os.environ | variables | self.env,
                stdout=log,
                stderr=log,
            )
        self.url = eventually(self._announced, timeout=60)[1]
        self.port = httpx.URL(self.url).port
        token = self.env.get("GRAPHREEL_TOKEN")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        # A bounded pool can close a spare connection just as another thread takes it.
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=90, verify=False, limits=httpx.Limits()
        )
        return self

    def _announced(self):
        assert self.process.poll() is None, self.log.read_text()
        return re.search(r"(?:serving|running) on (http://\S+)\s", self.log.read_text())

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        self.http.close()
        self.process.send_signal(how)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def submit(self, document):
        """Submits a pipeline that must be accepted, and returns its name."""
        response = self.http.post("/v1/pipelines", json=document)
        assert response.status_code in (200, 201), response.text
        return response.json()["name"]

    def upload(self, content):
        """Stores a blob that must be accepted, and returns its digest."""
        response = self.http.post("/v1/blobs", content=content)
        assert response.status_code in (200, 201), response.text
        return response.json()["digest"]

    def inject(self, stage, cuda="CUDA_ERROR_INVALID_VALUE", times=1):
        """Makes a stage's next driver calls fail. It needs --allow-faults."""
        fault = {"stage": stage, "cuda": cuda, "times": times}
        self.http.post("/v1/faults", json=fault).raise_for_status()

    def post(self, name, inputs=None, **options):
        """A replay's response, good or bad. Inputs may be NumPy arrays."""
        plain = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in (inputs or {}).items()}
        return self.http.post(f"/v1/pipelines/{name}/replay", json={"inputs": plain, **options})

    def replay(self, name, inputs=None, **options):
        """The reply of a replay that must succeed."""
        response = self.post(name, inputs, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def get(self, path, **params):
        response = self.http.get(path, params=params)
        assert response.status_code == 200, response.text
        return response.json()

    def device(self):
        return self.get("/v1/devices")["devices"][0]


class PlainUvicorn(Server):
    """The application alone, on uvicorn's own HTTP, with its settings in variables."""

    application = ("--factory", "app.main:create_app")

    def _command(self, flags):
        variables = {}
        for flag in " ".join(flags).removeprefix("--").split(" --"):
            name, value = [*re.split("[ =]", flag, maxsplit=1), "true"][:2]
            variables[f"GRAPHREEL_{name.upper().replace('-', '_')}"] = value
        port = f"--port={variables.pop('GRAPHREEL_PORT')}"
        options = [port, "--no-access-log", "--timeout-keep-alive=600"]
        return ["-m", "uvicorn", *self.application, *options], variables
