import hashlib
import json

import numpy as np
import pytest

from app.wire.files import load_pipeline, pipeline_files
from gpu.errors import Code, Failure

pytestmark = pytest.mark.host


def load(folder, name, contents):
    (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return load_pipeline(folder / name)


def test_yaml_is_version_1_2(tmp_path):
    text = "v: [1e-8, y, n, no, on, 010, 1:30, 2025-01-01, true, ~, .nan, -.inf, 0x10]"
    assert load(tmp_path, "p.yaml", text).document["v"] == [
        *(1e-8, "y", "n", "no", "on", 10, "1:30", "2025-01-01"),
        *(True, None, "NaN", "-Infinity", 16),
    ]


def test_references_are_relative_to_the_pipeline_file(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/k.cu").write_text("kernel")
    (tmp_path / "h.cuh").write_text("header")
    (tmp_path / "k.ptx").write_text("ptx")
    (tmp_path / "w.bin").write_bytes(b"\0\r\n")
    (tmp_path / "first.json").write_text("[18446744073709551615, NaN]")
    np.save(tmp_path / "table.npy", np.float32([[0.5, np.inf]]))
    document = {
        "source": {"file": "code/k.cu"},
        "ptx": {"file": "k.ptx"},
        "headers": {"sub/h.cuh": {"file": "h.cuh"}, "file": "inline"},
        "defines": {"file": "kept"},
        "constants": {"t": {"data": {"file": "table.npy"}}, "w": {"blob": {"file": "w.bin"}}},
        "state": {"s": {"data": {"file": "first.json"}}, "plain": "int32"},
    }
    file = load(tmp_path, "p.json", json.dumps(document))
    digest = "sha256:" + hashlib.sha256(b"\0\r\n").hexdigest()
    assert file.document == {
        "source": "kernel",
        "ptx": "ptx",
        "headers": {"sub/h.cuh": "header", "file": "inline"},
        "defines": {"file": "kept"},
        "constants": {"t": {"data": [[0.5, "Infinity"]]}, "w": {"blob": digest}},
        "state": {"s": {"data": [2**64 - 1, "NaN"]}, "plain": "int32"},
    }
    assert file.blobs == {digest: tmp_path / "w.bin"}
    assert file.origins["/headers/sub~1h.cuh"] == tmp_path / "h.cuh"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.json", '{\n\t"source": {"file": "k.cu"},\n\t"name": "größe"\n}\n'),
        ("p.yaml", "# größe\nsource: {file: k.cu}\nname: größe\n"),
    ],
)
def test_files_saved_on_windows_read_like_clean_ones(tmp_path, name, text):
    def from_windows(text):
        return text.replace("\n", "\r\n").encode("utf-8-sig")

    (tmp_path / "k.cu").write_bytes(from_windows("// π\nint x;\n"))
    document = load(tmp_path, name, from_windows(text)).document
    assert document == {"source": "// π\nint x;\n", "name": "größe"}


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("p.json", '{"a": 1,\n "b": }', r"p\.json:2:7: Expecting value"),
        ("p.json", "// mine\n{}", r"found '// mine'\); JSON has no comments"),
        ("p.json", '{"steps": [], "steps": []}', 'duplicate key "steps"'),
        ("p.json", '{"a": 1e999}', "1e999 is past the range"),
        ("p.json", "[" * 5000, "nest too deeply"),
        ("p.yaml", "steps: []\nsteps: []", r'p\.yaml:2:1: found duplicate key "steps"'),
        ("p.yaml", "inputs: {x: float32[n]}", r"p\.yaml:1:20: .* put quotes around"),
        ("p.yaml", "a: !!python/name:os.system", "could not determine a constructor"),
        ("p.yaml", "a: &a [*a]", "nest too deeply"),
        ("p.yaml", "a: 1\n---\nb: 2", "another document"),
        ("k.cu", "int x;", "this is code"),
        ("p.yaml", "", "holds one object"),
        ("p.yaml", "source: {file: gone.cu}", r"gone\.cu: No such file"),
        ("p.yaml", "source: {file: 3}", "must be a path"),
        ("p.yaml", b"# \xe9\nsteps: []", "save it as UTF-8"),
    ],
)
def test_an_unreadable_file_says_where_and_why(tmp_path, name, contents, message):
    with pytest.raises(Failure, match=message) as raised:
        load(tmp_path, name, contents)
    assert raised.value.code is Code.Validation


def test_a_folder_stands_for_its_pipeline_files(tmp_path):
    for name in ("b.yaml", "a.json", "c.YML", "k.cu", "._a.json"):
        (tmp_path / name).touch()
    found = pipeline_files([tmp_path, tmp_path / "other.txt"])
    assert [path.name for path in found] == ["a.json", "b.yaml", "c.YML", "other.txt"]
