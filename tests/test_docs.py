"""Runs the manual's examples: each page from top to bottom, in a folder with a copy of examples/.

- A json or yaml block must parse, and is submitted if it has `steps`.
- The python blocks of a page share one namespace.
- Of an sh block, the commands that start with curl or `graphreel run|check|devices` must succeed.

A comment on the line before a block changes that: `<!-- skip -->`, `<!-- fails: Code -->`, or
`<!-- file: NAME -->`, which saves the block for later ones.
"""

import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from textwrap import dedent

import pytest

import graphreel
from app.wire.pipeline_file import read_values
from tests.harness import DEVICE, IMPORT_PATH, ROOT, Server

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"(?:<!-- (?P<directive>skip|fails|file):? ?(?P<argument>\S*) -->\n+)?"
    r"^ *```(?P<language>\w*)\n(?P<text>.*?)^ *```$",
    re.M | re.S,
)
RUNNABLE = re.compile(r"curl |graphreel (run|check|devices)\b")
PRELUDE = f"""
set -o pipefail
curl() {{ command curl --silent --show-error --fail-with-body --noproxy '*' --max-time 60 "$@"; }}
export PYTHONPATH='{IMPORT_PATH}' GRAPHREEL_DEVICE={DEVICE}
graphreel() {{ '{sys.executable}' -m app "$@"; }}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--load", ROOT / "examples", "--allow-faults"
    with Server(tmp_path_factory.mktemp("docs"), *flags) as running:
        yield running


def commands_of(script):
    """Each runs on to the line where its quotes, backslashes and here-documents have ended."""
    command = ""
    for line in script.splitlines(keepends=True):
        if command or RUNNABLE.match(line):
            command += line
            parsed = subprocess.run(["bash", "-n"], input=command, capture_output=True, text=True)
            if not parsed.stderr and not line.endswith("\\\n"):
                yield command
                command = ""
    assert not command, "this command never ends"


def run_commands(script, failure):
    for command in commands_of(script):
        done = subprocess.run(["bash", "-c", PRELUDE + command], capture_output=True, text=True)
        output = command + done.stdout + done.stderr
        if failure and done.returncode:
            assert failure in done.stdout + done.stderr, output
            return
        assert done.returncode == 0, output
    assert not failure, f"nothing failed with {failure}"


def run_block(block, server, namespace):
    text = re.sub(r"(127\.0\.0\.1|localhost):8000", f"127.0.0.1:{server.port}", block["text"])
    text, language = dedent(text), block["language"]
    failure = block["argument"] if block["directive"] == "fails" else None
    if block["directive"] == "file":
        Path(block["argument"]).write_text(text)
    elif language in ("sh", "bash"):
        run_commands(text, failure)
    else:
        with pytest.raises(getattr(graphreel, failure)) if failure else nullcontext():
            if language == "python":
                exec(text, namespace)
            elif language in ("json", "yaml"):
                (file := Path(f"block.{language}")).write_text(text)
                if isinstance(values := read_values(file), dict) and is_pipeline(values):
                    with graphreel.Client() as client:
                        client.submit(file, replace=True)


def is_pipeline(values):
    return "steps" in values and not values.keys() & {"repeat", "while", "if"}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, server, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHREEL_URL", server.url)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    try:
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start()) + 1
            print(f"running {page.name}:{line}")
            if block["directive"] != "skip":
                run_block(block, server, namespace)
    finally:
        server.http.delete("/v1/faults")
        for value in namespace.values():
            if type(value).__name__.endswith("Client") and type(value) is not graphreel.AsyncClient:
                value.close()


@pytest.mark.host
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
