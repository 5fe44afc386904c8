"""Starts a module of ours in a child Python that has no secrets and does not outlive its parent.

The child runs this file as a script, which finds the package around it and then runs the module.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import runpy
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

_PR_SET_PDEATHSIG = 1

_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
_KEPT = {"HOME", "LANG", "LD_PRELOAD", "TMPDIR", "TZ"}
_KEPT_PREFIXES = ("CUDA_", "LC_")
_KEPT_OF_PYTHON = {
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONFAULTHANDLER",
    "PYTHONHOME",
    "PYTHONNOUSERSITE",
    "PYTHONPYCACHEPREFIX",
    "PYTHONUSERBASE",
}
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

# The kernel signals a child when the *thread* that started it ends. This one lasts until exit.
_parent_thread = ThreadPoolExecutor(1, "parent")


def spawn(
    module: str, *args: str, fds: Sequence[int] = (), env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Runs `module` as `__main__`, with `args` as `sys.argv[1:]`. The caller reaps it.

    The child has `fds` under the same numbers, our standard error, and `env` on top of a
    scrubbed environment. It has its own session, so Ctrl-C at a terminal reaches only us.
    """
    return _parent_thread.submit(
        lambda: subprocess.Popen(
            [sys.executable, "-P", os.path.abspath(__file__), str(os.getpid()), module, *args],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=fds,
            cwd="/",
            env={**_scrubbed_environment(), **_ONE_THREAD, **(env or {})},
            start_new_session=True,
        )
    ).result()


def die_with(parent: int) -> None:
    """Has this process killed when `parent` ends. A fork does not inherit it."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:  # It ended before we asked.
        os._exit(1)


def _scrubbed_environment() -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT or name in _KEPT_OF_PYTHON or name.startswith(_KEPT_PREFIXES)
    }
    for name in _SEARCH_PATHS:
        if folders := list(filter(os.path.isabs, os.environ.get(name, "").split(os.pathsep))):
            kept[name] = os.pathsep.join(folders)
    return kept


def _import_own_package() -> None:
    """By location, since another `gpu` may come first on the path."""
    location = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
    spec = importlib.util.spec_from_file_location("gpu", location)
    assert spec and spec.loader
    sys.modules["gpu"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["gpu"])


if __name__ == "__main__":
    die_with(int(sys.argv.pop(1)))
    _import_own_package()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
