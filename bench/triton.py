"""The peer of the serving benchmark: Triton Inference Server computing y = 2x + 1 in Python.

`python -m bench.triton` installs it, from the nvidia-pytriton wheel, into its own environment.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
HOME = CACHE / "graphreel-bench" / "triton"
SITE = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(HOME)}))
SERVER = SITE / "pytriton" / "tritonserver"

# The backend's stub was built against NumPy 1, and misreads the arrays of NumPy 2.
REQUIREMENTS = ("nvidia-pytriton==0.7.0", "numpy<2")

PLAIN, BATCHED = "plain", "batched"
"""The two models. The batched one takes the shape [1, n]."""
SCHEDULING = {PLAIN: "max_batch_size: 0", BATCHED: "max_batch_size: 64\ndynamic_batching {}"}

CONFIG = """\
backend: "python"
instance_group [{{ count: 1 kind: KIND_CPU }}]
input [{{ name: "x" dims: [-1] data_type: TYPE_FP32 }}]
output [{{ name: "y" dims: [-1] data_type: TYPE_FP32 }}]
{scheduling}
"""

MODEL = """\
import triton_python_backend_utils as backend


def answer(request):
    x = backend.get_input_tensor_by_name(request, "x").as_numpy()
    return backend.InferenceResponse([backend.Tensor("y", 2 * x + 1)])


class TritonPythonModel:
    def execute(self, requests):
        return list(map(answer, requests))
"""


def install() -> None:
    stub = SERVER / "backends" / "python" / "triton_python_backend_stub"
    installed = HOME / "installed"
    if not installed.exists():
        print(f"Installing Triton in {HOME}", file=sys.stderr)
        venv.create(HOME, with_pip=True, symlinks=True)
        subprocess.run([HOME / "bin" / "pip", "install", "--quiet", *REQUIREMENTS], check=True)
        stubs = SERVER / "python_backend_stubs" / sysconfig.get_python_version()
        shutil.copy(stubs / stub.name, stub)
        installed.touch()
    for name, scheduling in SCHEDULING.items():
        version = HOME / "models" / name / "1"
        version.mkdir(parents=True, exist_ok=True)
        (version / "model.py").write_text(MODEL)
        (version.parent / "config.pbtxt").write_text(CONFIG.format(scheduling=scheduling))


def launch(port: int) -> subprocess.Popen[bytes]:
    """Starts the installed server on loopback, and returns without waiting for it."""
    options = {
        "model-repository": HOME / "models",
        "backend-directory": SERVER / "backends",
        "http-address": "127.0.0.1",
        "http-port": port,
        "allow-grpc": "false",
        "allow-metrics": "false",
    }
    libraries = (sysconfig.get_config_var("LIBDIR"), str(SITE / "nvidia_pytriton.libs"))
    return subprocess.Popen(
        [SERVER / "bin" / "tritonserver", *(f"--{key}={value}" for key, value in options.items())],
        env=os.environ
        | {
            "PATH": f"{HOME / 'bin'}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": ":".join(libraries),
        },
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


if __name__ == "__main__":
    install()
