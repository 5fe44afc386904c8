import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import gpu
from gpu.process.child import spawn
from tests.harness import ROOT, eventually

pytestmark = pytest.mark.host

REPORTER = """
import json, os, sys, gpu
report = {"gpu": gpu.__file__, "env": dict(os.environ), "path": sys.path, "session": os.getsid(0)}
os.write(int(sys.argv[1]), json.dumps(report).encode())
"""


def test_a_child_has_our_package_and_no_secrets(tmp_path, monkeypatch):
    for folder in ("library", "working"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "gpu.py").write_text("raise SystemExit('another gpu')")
    (tmp_path / "library/reporter.py").write_text(REPORTER)
    monkeypatch.chdir(tmp_path / "working")
    monkeypatch.setenv("PYTHONPATH", f".::{tmp_path / 'library'}")
    monkeypatch.setenv("GRAPHREEL_TOKEN", "secret")
    monkeypatch.setenv("CUDA_MODULE_LOADING", "EAGER")
    read, write = os.pipe()
    child = spawn("reporter", str(write), fds=[write])
    os.close(write)
    with open(read) as pipe:
        report = json.load(pipe)
    assert child.wait() == 0
    assert report["gpu"] == gpu.__file__
    assert report["session"] == child.pid
    assert report["env"]["CUDA_MODULE_LOADING"] == "EAGER"
    assert "GRAPHREEL_TOKEN" not in report["env"]
    assert not {"", ".", "/", str(tmp_path / "working")} & set(report["path"])


def test_a_child_ends_with_its_parent(tmp_path):
    (tmp_path / "sleeper.py").write_text(
        "import os, time; os.write(2, b'%d\\n' % os.getpid()); time.sleep(100)"
    )
    script = "from gpu.process.child import spawn; spawn('sleeper').wait()"
    env = {**os.environ, "PYTHONPATH": f"{ROOT}:{tmp_path}"}
    with subprocess.Popen(
        [sys.executable, "-c", script], env=env, stderr=subprocess.PIPE
    ) as parent:
        command = Path(f"/proc/{int(parent.stderr.readline())}/cmdline")
        assert b"sleeper" in command.read_bytes()
        parent.kill()

    def ended():
        try:
            return not command.read_bytes()
        except OSError:
            return True

    eventually(ended)
