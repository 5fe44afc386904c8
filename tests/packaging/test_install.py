"""Both distributions, installed away from the checkout and used from a user's own project."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.harness import AXPY, ROOT, eventually

pytestmark = [pytest.mark.host, pytest.mark.timeout(300)]

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
SOURCES = ["app", "gpu", "client", "pyproject.toml", "README.md"]
USERS_PROGRAM = """
import sys, graphreel
with graphreel.Client(sys.argv[1]) as client:
    print(client.submit("axpy.json")(x=[1, 2])["y"].tolist())
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that building leaves nothing in ours."""
    folder = tmp_path_factory.mktemp("repository")
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info", "build")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=leftovers)
        else:
            shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    run("git", *author, "commit", "--no-verify", "--message", "Snapshot", cwd=folder)
    return folder


def built_wheel(repository, subdirectory, folder):
    """`build` makes it from the source archive, which is thereby tested too."""
    command = sys.executable, "-m", "build", "--no-isolation", "--outdir", folder
    run(*command, cwd=repository / subdirectory)
    return next(folder.glob("*.whl"))


def git_url(repository, subdirectory, folder):
    return f"git+{repository.as_uri()}" + (f"#subdirectory={subdirectory}" if subdirectory else "")


def install(requirement, folder):
    """A new environment that borrows our libraries, though not our editable installs."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    offline = (
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        "--no-compile",
    )
    run(folder / "bin/python", "-m", "pip", "install", *offline, requirement, cwd=folder)
    return packages


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder): path.read_bytes() for path in paths}


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_the_main_job_runs_from_an_install(source, repository, tmp_path):
    for side, subdirectory, packages in [
        ("server", "", {"app", "gpu"}),
        ("client", "client", {"graphreel"}),
    ]:
        requirement = source(repository, subdirectory, tmp_path / f"{side}-dist")
        installed = install(requirement, tmp_path / side)
        assert {path.parent.name for path in installed.glob("*/*.py")} == packages
        for package in packages:  # The dashboard, the migrations and the headers among them.
            wanted = files_under(repository / subdirectory / package)
            assert files_under(installed / package) == wanted
        # NVRTC is looked for in site-packages itself, and not along the path.
        (installed / "nvidia").symlink_to(Path(sysconfig.get_path("purelib"), "nvidia"))

    project = tmp_path / "project"
    project.mkdir()
    (project / "axpy.json").write_text(json.dumps(AXPY))
    (project / "app.py").write_text(USERS_PROGRAM)
    (project / "gpu.py").write_text("raise SystemExit('imported from the working directory')")
    log = tmp_path / "server.log"
    command = [tmp_path / "server/bin/graphreel", "serve", "--port=0", "--device=software"]
    command += ["--data-dir", "data", "--cache-dir", "cache"]
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=project, env=ENVIRONMENT, stdout=output, stderr=output
        )
    try:
        eventually(lambda: "serving on" in log.read_text() or server.poll() is not None, 90)
        assert server.poll() is None, log.read_text()
        url = re.search(r"serving on (\S+)", log.read_text())[1]
        assert run(tmp_path / "client/bin/python", "app.py", url, cwd=project) == "[3.0, 5.0]\n"
    finally:
        server.terminate()
        server.wait(60)
