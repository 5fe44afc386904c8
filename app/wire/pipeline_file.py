"""Reads a pipeline file, JSON or YAML 1.2, into the document that the HTTP API takes.

The client and the server are distributions of their own, and each carries this module. So it
imports neither package.
"""

from __future__ import annotations

import hashlib
import json
import math
import mmap
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SUFFIXES = (".json", ".yaml", ".yml")
MODEL_SUFFIX = ".onnx"

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*([<"])([\w.][\w./+-]*)[>"]', re.M | re.ASCII)
_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x1f])")
"""How Protocol Buffers spells an entry whose key is `location`, up to the length of its value."""
_NOT_DECIMAL = re.compile(r"[-+]?0(x[0-9a-fA-F_]+|[ob][0-7_]+)")


class UnreadableFile(ValueError):
    """A file cannot be read. The message starts with its path and, where known, line and column."""


@dataclass
class PipelineFile:
    path: Path
    document: dict[str, Any]
    """Plain JSON values, with each {"file": ...} replaced by what it stands for."""
    blobs: dict[str, Path] = field(default_factory=dict)
    """The files that the blob store must hold, by digest."""
    origins: dict[str, Path] = field(default_factory=dict)
    """The file that each source text came from, by its JSON pointer."""


def read_pipeline(path: Path) -> PipelineFile:
    if path.suffix in (".cu", ".cuh", ".ptx", ".cubin", ".fatbin"):
        raise UnreadableFile(f"{path}: this is code; give the JSON or YAML file that refers to it")
    is_model = path.suffix.lower() == MODEL_SUFFIX
    document = {"steps": [{"onnx": {"file": path.name}}]} if is_model else read_values(path)
    if not isinstance(document, dict):
        raise UnreadableFile(f"{path}: a pipeline file holds one object, with `steps` in it")
    pipeline = PipelineFile(path, document)

    _resolve_code(pipeline, document, "")
    for name, module in _members(document.get("modules")).items():
        _resolve_code(pipeline, _members(module), _pointer("/modules", name))
    for section in ("constants", "state"):
        for declaration in _members(document.get(section)).values():
            for key, file in _references(pipeline, declaration, "data"):
                declaration[key] = read_values(file)
            _resolve_blob(pipeline, declaration, "blob")
    _resolve_models(pipeline, document.get("steps"))
    return pipeline


def _resolve_models(pipeline: PipelineFile, steps: object) -> None:
    for step in map(_members, steps if isinstance(steps, list) else []):
        for _, model in _references(pipeline, step, "onnx"):
            if found := _weight_files(model):
                named = {name: {"file": str(file.absolute())} for name, file in found.items()}
                step["files"] = named | _members(step.get("files"))
        _resolve_blob(pipeline, step, "onnx")
        for name in _members(step.get("files")):
            _resolve_blob(pipeline, step["files"], name)
        _resolve_models(pipeline, step.get("steps"))
        _resolve_models(pipeline, step.get("else"))


def _weight_files(model: Path) -> dict[str, Path]:
    """The external files that a model names. It is not trusted to name any outside its folder."""
    names = set()
    with (
        reading(model),
        model.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        for found in _LOCATION.finditer(data):
            length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[1]))
            names.add(data[found.end() : found.end() + length].decode(errors="replace"))
    # In Hugging Face's cache, a model and its weights are links into one other folder.
    folders = model.parent.resolve(), model.resolve().parent
    files = {name: model.parent / name for name in sorted(names)}
    return {
        name: file
        for name, file in files.items()
        if os.path.isfile(file) and any(map(file.resolve().is_relative_to, folders))
    }


def _references(pipeline: PipelineFile, holder: object, *keys: str) -> Iterator[tuple[str, Path]]:
    """The members, of those named or else of all, that are {"file": ...}."""
    for key, value in list(_members(holder).items()):
        if (key in keys or not keys) and list(_members(value)) == ["file"]:
            if not isinstance(value["file"], str):
                raise UnreadableFile(f"{pipeline.path}: the `file` of `{key}` must be a path")
            yield key, pipeline.path.parent / value["file"]


def _resolve_blob(pipeline: PipelineFile, holder: Any, name: str) -> None:
    for key, file in _references(pipeline, holder, name):
        known = (digest for digest, other in pipeline.blobs.items() if other == file)
        holder[key] = next(known, None) or digest_of_file(file)
        pipeline.blobs[holder[key]] = file


def _resolve_code(pipeline: PipelineFile, code: dict[str, Any], pointer: str) -> None:
    for key, file in _references(pipeline, code, "source", "ptx"):
        code[key] = read_text(file)
        pipeline.origins[f"{pointer}/{key}"] = file
    for name, file in _references(pipeline, code.get("headers")):
        code["headers"][name] = read_text(file)
        pipeline.origins[_pointer(f"{pointer}/headers", name)] = file
    _resolve_blob(pipeline, code, "cubin")
    folders = []
    if isinstance(options := code.get("options"), list):
        folders = [each for each in options if isinstance(each, str) and each.startswith("-I")]
        code["options"] = [each for each in options if each not in folders]
    if "source" in code and isinstance(code.get("headers", {}), dict):
        search_path = [pipeline.path.parent / each[2:].strip() for each in folders]
        _bring_headers(pipeline, code, pointer, search_path)


def _bring_headers(
    pipeline: PipelineFile, code: dict[str, Any], pointer: str, search_path: list[Path]
) -> None:
    """Adds the files that the source includes, each by the name that the server will look for."""
    headers = code.get("headers", {})
    source = pipeline.origins.get(f"{pointer}/source", pipeline.path)
    pending = [("", source, code["source"])]
    for name, text in headers.items():
        origin = pipeline.origins.get(_pointer(f"{pointer}/headers", name))
        pending.append((name, origin or source.parent / name, text))
    names = {os.path.realpath(file): name for name, file, _ in pending[1:]}
    for includer, origin, text in pending:
        lines = text if isinstance(text, list) else [text]
        for quote, included in _INCLUDE.findall("\n".join(map(str, lines))):
            plain = posixpath.normpath(included)
            beside = posixpath.normpath(posixpath.join(posixpath.dirname(includer), included))
            places = [(beside, origin.parent)] if quote == '"' else []
            places += [(plain, folder) for folder in search_path]
            if plain in headers or (quote == '"' and beside in headers):
                continue
            found = [
                (n, folder / included) for n, folder in places if os.path.isfile(folder / included)
            ]
            if not found:
                continue
            name, file = found[0]
            if (first := names.setdefault(os.path.realpath(file), name)) != name:
                headers[name] = f"#include <{first}>"  # For `#pragma once`, which goes by name.
            else:
                headers[name] = read_text(file)
                pipeline.origins[_pointer(f"{pointer}/headers", name)] = file
                pending.append((name, file, headers[name]))
            code["headers"] = headers


def _pointer(parent: str, key: str) -> str:
    return f"{parent}/{key.replace('~', '~0').replace('/', '~1')}"


def read_values(path: Path) -> Any:
    """The contents of a .npy, .json or YAML file, as JSON values."""
    with reading(path):
        if path.suffix.lower() == ".npy":
            import numpy as np

            return _as_json(np.load(path).tolist())
        if path.suffix.lower() == ".json":
            return parse_json(path.read_bytes())
        return _as_json(_read_yaml(path))


def parse_json(text: str | bytes) -> Any:
    return json.loads(text, object_pairs_hook=_unique, parse_float=_finite, parse_constant=str)


def read_text(path: Path) -> str:
    with reading(path):
        return path.read_text(encoding="utf-8-sig")


def digest_of_file(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong while reading `path` into an UnreadableFile."""
    try:
        yield
    except UnreadableFile:
        raise
    except OSError as error:
        raise UnreadableFile(f"{path}: {error.strerror or error}") from error
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0].strip()
        reason = f"{error.msg} (found {repr(found) if found else 'the end of the line'})"
        if found.startswith(("/", "#", "}", "]")):
            reason += "; JSON has no comments or trailing commas, but YAML has both"
        raise UnreadableFile(f"{path}:{error.lineno}:{error.colno}: {reason}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UnreadableFile(f"{path}:{line}: this is not UTF-8; save it as UTF-8") from error
    except RecursionError as error:
        raise UnreadableFile(f"{path}: its values nest too deeply") from error
    except (ValueError, EOFError) as error:
        raise UnreadableFile(f"{path}: {error}") from error


def _read_yaml(path: Path) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import SafeConstructor
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    class Constructor(SafeConstructor):
        def construct_document(self, node: Any) -> Any:
            _keep_macros_as_written(node)
            return super().construct_document(node)

    # YAML 1.2 has no dates: `name: 2025-01-01` is text.
    Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
    yaml = YAML(typ="safe", pure=True)  # The C parser knows only YAML 1.1.
    yaml.Constructor = Constructor
    try:
        return yaml.load(path.read_bytes())
    except MarkedYAMLError as error:
        mark = error.problem_mark
        advice = "; put quotes around a value with brackets in it" * ("got '['" in error.problem)
        where = f"{path}:{mark.line + 1}:{mark.column + 1}"
        raise UnreadableFile(f"{where}: {error.problem}{advice}") from error
    except YAMLError as error:
        raise UnreadableFile(f"{path}: {str(error).splitlines()[0]}; save it as UTF-8") from error


def _keep_macros_as_written(document: Any) -> None:
    """A number's spelling is its C type: 0x9E3779B9 is unsigned, and 2654435769 is long."""

    def members(node: Any, name: str | None = None) -> list[Any]:
        pairs = node.value if node.id == "mapping" else []
        return [value for key, value in pairs if name in (None, key.value)]

    modules = [module for each in members(document, "modules") for module in members(each)]
    for defines in (each for code in (document, *modules) for each in members(code, "defines")):
        for index, (name, value) in enumerate(defines.value if defines.id == "mapping" else ()):
            if value.id == "scalar" and _NOT_DECIMAL.fullmatch(value.value):
                # A new node, since an alias may use this one as a number elsewhere.
                text = re.sub("^0o", "0", value.value).replace("_", "")
                defines.value[index] = name, type(value)("tag:yaml.org,2002:str", text)


def _members(value: object) -> dict[str, Any]:
    """A malformed section is left as it is, for the server to report."""
    return value if isinstance(value, dict) else {}


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text} is past the range of float64")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f'found duplicate key "{key}"')
        members[key] = value
    return members


def _as_json(value: object) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # "NaN", "Infinity" or "-Infinity"
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(f"a value of type {type(value).__name__} has no JSON form")
