"""Reads a pipeline file, JSON or YAML 1.2, into the document that the HTTP API takes.

The client and the server are distributions of their own, and each carries this module. So it
imports neither package.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SUFFIXES = (".json", ".yaml", ".yml")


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
    if path.suffix in (".cu", ".cuh", ".ptx"):
        raise UnreadableFile(f"{path}: this is code; give the JSON or YAML file that refers to it")
    document = read_values(path)
    if not isinstance(document, dict):
        raise UnreadableFile(f"{path}: a pipeline file holds one object, with `steps` in it")
    pipeline = PipelineFile(path, document)

    def references(holder: object, *keys: str) -> Iterator[tuple[str, Path]]:
        for key, value in _members(holder).items():
            if (key in keys or not keys) and list(_members(value)) == ["file"]:
                if not isinstance(value["file"], str):
                    raise UnreadableFile(f"{path}: the `file` of `{key}` must be a path")
                yield key, path.parent / value["file"]

    for key, file in references(document, "source", "ptx"):
        document[key] = read_text(file)
        pipeline.origins[f"/{key}"] = file
    for name, file in references(document.get("headers")):
        document["headers"][name] = read_text(file)
        pipeline.origins["/headers/" + name.replace("~", "~0").replace("/", "~1")] = file
    for section in ("constants", "state"):
        for declaration in _members(document.get(section)).values():
            for key, file in references(declaration, "data"):
                declaration[key] = read_values(file)
            for key, file in references(declaration, "blob"):
                known = (digest for digest, other in pipeline.blobs.items() if other == file)
                declaration[key] = next(known, None) or digest_of_file(file)
                pipeline.blobs[declaration[key]] = file
    return pipeline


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

    class WithoutDates(SafeConstructor):
        """YAML 1.2 has no dates: `name: 2025-01-01` is text."""

    WithoutDates.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
    yaml = YAML(typ="safe", pure=True)  # The C parser knows only YAML 1.1.
    yaml.Constructor = WithoutDates
    try:
        return yaml.load(path.read_bytes())
    except MarkedYAMLError as error:
        mark = error.problem_mark
        advice = "; put quotes around a value with brackets in it" * ("got '['" in error.problem)
        where = f"{path}:{mark.line + 1}:{mark.column + 1}"
        raise UnreadableFile(f"{where}: {error.problem}{advice}") from error
    except YAMLError as error:
        raise UnreadableFile(f"{path}: {str(error).splitlines()[0]}; save it as UTF-8") from error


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
