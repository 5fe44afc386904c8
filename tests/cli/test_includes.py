"""What a pipeline file brings along for its code."""

import json
import subprocess
import sys

import pytest

from app.wire.pipeline_file import digest_of_file, read_pipeline
from tests.harness import ROOT


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_local_headers_come_along(tmp_path, server):
    step = {"kernel": "k", "grid": 1, "block": 1, "args": ["y"]}
    module = {"source": {"file": "src/k.cu"}, "options": ["-Ilib", "--fmad=false"]}
    document = {"modules": {"m": module}, "outputs": {"y": "int32"}, "steps": [step]}
    files = {
        "p.json": json.dumps(document),
        "src/k.cu": '#include "own.h"\n#include "../common/a.h"\n#include <deep/c.h>\n'
        "#include <stdio.h>\n__global__ void k(int* y) { *y = own() + A + B + C; }",
        "src/own.h": "#pragma once\n__device__ int own() { return 1; }",
        "common/a.h": '#include "b.h"\n#include "../src/own.h"\n#define A 20',
        "common/b.h": "\ufeff#define B 300\r\n",
        "lib/deep/c.h": '#include "d.h"',
        "lib/deep/d.h": "#define C 4000",
        "src/unused.h": "",
    }
    write(tmp_path, files)
    file = read_pipeline(tmp_path / "p.json")
    assert "unused.h" not in file.document["modules"]["m"]["headers"]
    assert file.origins["/modules/m/headers/deep~1d.h"] == tmp_path / "lib/deep/d.h"
    assert server.replay(server.submit(file.document))["outputs"] == {"y": [4321]}


@pytest.mark.host
def test_a_cubin_becomes_a_blob(tmp_path):
    write(tmp_path, {"p.yaml": "modules: {c: {cubin: {file: k.cubin}}}", "k.cubin": "bytes"})
    file, digest = read_pipeline(tmp_path / "p.yaml"), digest_of_file(tmp_path / "k.cubin")
    assert file.document["modules"]["c"] == {"cubin": digest}
    assert file.blobs == {digest: tmp_path / "k.cubin"}


@pytest.mark.host
def test_a_macro_keeps_the_spelling_that_gives_its_type(tmp_path):
    text = (
        "defines: {A: &a 0x9E37_79B9, B: 0o17, C: 16}\nn: *a\nmodules: {m: {defines: {D: -0xFF}}}"
    )
    write(tmp_path, {"p.yaml": text})
    assert read_pipeline(tmp_path / "p.yaml").document == {
        "defines": {"A": "0x9E3779B9", "B": "017", "C": 16},
        "n": 0x9E3779B9,
        "modules": {"m": {"defines": {"D": "-0xFF"}}},
    }


@pytest.mark.software
def test_check_points_into_a_modules_own_header(tmp_path):
    step = {"kernel": "k", "module": "b", "grid": 1}
    modules = {name: {"source": {"file": f"{name}/k.cu"}} for name in "ab"}
    source = '#include "f.h"\n__global__ void k() { f(); }'
    files = {"a/k.cu": source, "b/k.cu": source, "a/f.h": "__device__ void f() {}"}
    files["b/f.h"] = "\n__device__ void f() { oops; }"
    write(tmp_path, files | {"p.json": json.dumps({"modules": modules, "steps": [step]})})
    command = [sys.executable, "-m", "app", "check", tmp_path / "p.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert f'{tmp_path}/b/f.h:2: error: identifier "oops" is undefined' in done.stderr
