"""The command as users run it. Each run starts a compiler and a worker, so each checks much."""

import json
import os
import re
import signal
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from safetensors.numpy import save_file

from app.cli.flags import FLAGS, default_of, flag_of
from app.cli.inputs import read_inputs
from app.settings import Settings
from gpu.errors import Failure
from tests.harness import AXPY, DEVICE, IMPORT_PATH, ROOT, eventually

REVERSE = """\
source: |
  __global__ void reverse(const float* x, float* y) {
      __shared__ float tile[64];
      tile[threadIdx.x] = x[threadIdx.x];
      __syncthreads();
      y[threadIdx.x] = tile[63 - threadIdx.x];
  }
inputs:
  x: float32[64]
outputs:
  y: float32[64]
steps:
  - name: flip
    kernel: reverse
    grid: 1
    block: 64
    args: [x, y]
"""


def start(*words, **env):
    return subprocess.Popen(
        [sys.executable, "-m", "app", *words],
        env=os.environ | {"PYTHONPATH": IMPORT_PATH, "GRAPHREEL_DEVICE": DEVICE} | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def graphreel(*words, status=0, **env):
    process = start(*words, **env)
    out, err = process.communicate()
    assert (process.returncode, "Traceback" in err) == (status, False), err
    return out, err


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "axpy.json").write_text(json.dumps(AXPY))


def test_run_prints_the_reply_and_leaves_a_running_server_alone(server):
    before = server.get("/v1/failures/summary"), server.get("/v1/pipelines")["pipelines"]
    np.save("x.npy", np.arange(3, dtype=">f8"))
    words = "run", "axpy.json", "--input", "x=x.npy", "--input", "a=3"
    out, _ = graphreel(*words, GRAPHREEL_DATA_DIR=str(server.folder / "data"), GRAPHREEL_LOAD="no")
    assert json.loads(out)["outputs"] == {"y": [1, 4, 7]}
    assert (server.get("/v1/failures/summary"), server.get("/v1/pipelines")["pipelines"]) == before


def test_run_takes_blobs_and_writes_npy_files(tmp_path):
    save_file({"w": np.int64([[2**60 + 1, -1]])}, "weights.safetensors")
    (tmp_path / "p.yaml").write_text("""
        constants: {w: {blob: {file: weights.safetensors}, key: w}}
        inputs: {x: "bfloat16[n]"}
        outputs: {big: "int64[1, 2]", half: "bfloat16[n]"}
        steps: [{copy: w, to: big}, {copy: x, to: half}]
    """)
    out, _ = graphreel("run", "p.yaml", "-i", "x=[1.5, Infinity]", "--output", "out/new")
    paths = json.loads(out)["outputs"]
    assert paths == {"big": "out/new/big.npy", "half": "out/new/half.npy"}
    assert np.load(paths["big"]).tolist() == [[2**60 + 1, -1]]
    assert np.load(paths["half"]).tolist() == [1.5, np.inf]


def test_run_refuses_an_input_that_would_change():
    np.save("x.npy", [1, 1e39])
    out, err = graphreel("run", "axpy.json", "-i", "x=x.npy", status=1)
    assert json.loads(out)["code"] == "InvalidParameter"
    assert "'x[1]' must be within the range of float32" in err


def test_check_points_at_the_line_of_each_mistake(tmp_path):
    folder = tmp_path / "all"
    folder.mkdir()
    undefined = AXPY["source"].replace("a * x", "b * x")
    (folder / "k.cu").write_text(undefined)
    documents = {
        "good": AXPY,
        "in-file": AXPY | {"source": {"file": "k.cu"}},
        "in-list": AXPY | {"source": undefined.split("\n")},
        "in-string": AXPY | {"source": undefined},
    }
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document, indent="\t"))
    (folder / "in-block.yaml").write_text(REVERSE.replace("63 -", "last -"))
    (folder / "misspelt.yaml").write_text(REVERSE.replace("block:", "blok:"))
    (folder / "short.yaml").write_text(REVERSE.replace("[x, y]", "[x]"))
    (folder / "unreadable.yaml").write_text("steps: [\n")

    _, err = graphreel("check", "all", status=1)
    for expected in [
        r"all/good\.json: ok",
        r'all/k\.cu:4: error: identifier "b" is undefined\n +4 \| .* = b \* x',
        r'all/in-list\.json:6: error: identifier "b"',
        r'all/in-string\.json#/source:4: error: identifier "b"',
        r'all/in-block\.yaml:6: error: identifier "last"',
        r"all/misspelt\.yaml:16:5: error: Validation: .*did you mean 'block'",
        r"all/short\.yaml:13:5: error: InvalidParameter",
        r"all/unreadable\.yaml:2:1",
    ]:
        assert re.search(expected, err), err
    quoted, caret = re.search(r"'block'.*\n(.*)\n(.*)\n", err).groups()
    assert quoted[caret.index("^") :].startswith("blok")


def test_check_with_inputs_finds_races_and_overruns(tmp_path):
    np.savez("inputs.npz", x=np.arange(64))
    (tmp_path / "race.yaml").write_text(REVERSE.replace("__syncthreads();", ""))
    (tmp_path / "overrun.yaml").write_text(REVERSE.replace("y[threadIdx.x]", "y[threadIdx.x + 1]"))
    (tmp_path / "clean.yaml").write_text(REVERSE)
    (tmp_path / "needy.yaml").write_text(REVERSE.replace("inputs:", "inputs:\n  k: int32"))
    files = "race.yaml", "overrun.yaml", "clean.yaml", "needy.yaml"
    _, err = graphreel("check", *files, "--input", "inputs.npz", status=1)
    assert "'k' is missing\nhint: Add --input k=..." in err
    assert re.search(r"race\.yaml:[46]: error: SharedMemoryRace", err), err
    assert re.search(r"overrun\.yaml:6: error: .*\n.*\noverrun\.yaml:13:5: note: in step flip", err)
    assert "clean.yaml: ok" in err


def test_a_bank_conflict_fails_only_a_strict_check(tmp_path):
    strided = REVERSE.replace("tile[64]", "tile[128]").replace("tile[th", "tile[2 * th")
    (tmp_path / "p.yaml").write_text(strided.replace("tile[63 -", "tile[126 - 2 *"))
    np.savez("inputs.npz", x=np.arange(64))
    words = "check", "p.yaml", "--input", "inputs.npz"
    assert "p.yaml:4: warning: BankConflict" in graphreel(*words)[1]
    assert "p.yaml:4: error: BankConflict" in graphreel(*words, "--strict", status=1)[1]


def test_a_signal_ends_an_endless_run_and_leaves_no_files(tmp_path):
    document = {
        "source": "__global__ void spin(volatile int* y) { while (!*y) {} }",
        "outputs": {"y": "int32"},
        "steps": [{"kernel": "spin", "grid": 1, "block": 1, "args": ["y"]}],
    }
    (tmp_path / "spin.json").write_text(json.dumps(document))
    (scratch := tmp_path / "scratch").mkdir()
    with start("run", "spin.json", "--replay-timeout", "600", TMPDIR=str(scratch)) as process:
        try:
            assert "Replaying ...\n" in iter(process.stderr.readline, "")
            process.terminate()
            assert eventually(process.poll) == 128 + signal.SIGINT
            assert process.stderr.read() == ""
        finally:
            process.kill()
    assert list(scratch.iterdir()) == []


@pytest.mark.host
def test_inputs_come_from_every_kind_of_file(tmp_path):
    np.savez("many.npz", p=[1], q=[2])
    np.savez("one.npz", [3])
    save_file({"r": np.int8([4]), "s": np.int8([5])}, "many.safetensors")
    (tmp_path / "body.json").write_text('{"inputs": {"t": [6], "p": [0]}}')
    (tmp_path / "u.yaml").write_text("- 1e-8")
    specs = ["body.json", "many.npz", "o=one.npz", "s=many.safetensors", "u=u.yaml", "v=-1.5"]
    values = {name: np.asarray(value).tolist() for name, value in read_inputs(specs).items()}
    assert values == {"t": [6], "p": [1], "q": [2], "o": [3], "s": [5], "u": [1e-8], "v": -1.5}
    assert read_inputs(["a=.5", "b=-2.e3"]) == {"a": 0.5, "b": -2000}


@pytest.mark.host
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("x=gone.npy", "gone.npy: No such file"),
        ("x=many.npz", "holds no 'x', only p, q"),
        ("x=objects.npy", "objects.npy: Object arrays cannot be loaded"),
        ("x=junk.npy", "junk.npy: "),
        ("junk.npz", "junk.npz: "),
        ("junk.safetensors", "junk.safetensors: "),
        ("objects.npy", "say which input"),
        ("body.json", "take out mode"),
        ("a=1,5", "neither JSON nor"),
    ],
)
def test_a_bad_input_is_named(tmp_path, spec, message):
    np.savez("many.npz", p=[1], q=[2])
    np.save("objects.npy", np.array([{}]))
    (tmp_path / "body.json").write_text('{"inputs": {}, "mode": "eager"}')
    for suffix in ("npy", "npz", "safetensors"):
        (tmp_path / f"junk.{suffix}").write_text("not what it says")
    with pytest.raises(Failure, match=message):
        read_inputs([spec])


def test_devices_lists_them_or_says_why_not():
    out, _ = graphreel("devices")
    assert out.splitlines()[1].split()[:2] == ["0", DEVICE]
    _, err = graphreel("devices", "--device", "cuda", status=1, CUDA_VISIBLE_DEVICES="")
    assert re.search("error: CudaNotAvailable: .*\nhint: ", err)


@pytest.mark.host
def test_a_bad_setting_is_named_as_it_was_given():
    variables = {"GRAPHREEL_MAX_QUEUE": "0", "GRAPHREEL_MAX_DEPTH": "overridden"}
    _, err = graphreel("serve", "--memory-limit", "lots", "--max-depth", "3", status=2, **variables)
    named = [line.split()[1] for line in err.splitlines()]
    assert named == ["--memory-limit", "GRAPHREEL_MAX_QUEUE"]


@pytest.mark.host
def test_the_version_is_that_of_the_distribution():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert graphreel("--version")[0] == f"graphreel {project['version']}\n"


@pytest.mark.host
def test_help_imports_nothing_heavy():
    out, imported = graphreel("--help", PYTHONPROFILEIMPORTTIME="1")
    assert {"serve", "run", "check", "devices"} <= set(out.split())
    assert "argparse" in imported
    assert not re.search("numpy|pydantic|rich|asyncio", imported)


@pytest.mark.host
def test_the_manual_lists_every_setting_with_its_default():
    manual = (ROOT / "docs/command-line.md").read_text()
    listed = dict(
        re.findall(r"^\| `(--[a-z-]+)` \| ([^|]*?) ?\|", manual.split("## Settings")[1], re.M)
    )
    assert listed.keys() == set(map(flag_of, FLAGS))
    for name in FLAGS:
        if not (setting := Settings.model_fields[name]).default_factory:
            assert listed[flag_of(name)] == (default_of(setting) or ""), name
