"""The `--input` flag: values from the command line and from files, as a pipeline declares them."""

from __future__ import annotations

import os
import re
import zipfile
from argparse import ArgumentParser
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from app.wire.files import unreadable_as_failure
from app.wire.pipeline_file import SUFFIXES, UnreadableFile, parse_json, read_values, reading
from app.wire.safetensors import read_tensors
from gpu.errors import Code, Failure
from gpu.pipeline.program import Program
from gpu.pipeline.types import Array, DType, to_array

_ARCHIVES = (".npz", ".safetensors")


def add_input_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]VALUE",
        help="An input as JSON (a=3, x=[1,2]) or from a file (x=x.npy). With no name, all those "
        "in a .npz, .safetensors, .json or .yaml file. Repeatable; a later one wins.",
    )


def read_inputs(specs: Iterable[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    with unreadable_as_failure():
        for spec in specs:
            name, equals, text = spec.partition("=")
            if equals and (name.isidentifier() or not os.path.isfile(os.path.expanduser(spec))):
                values[name] = _read_one(name, text)
            else:
                values |= _read_many(Path(spec).expanduser())
    return values


def as_declared(values: Mapping[str, Any], program: Program) -> dict[str, Any]:
    """Scalars and unknown names are left for the engine to check."""
    missing = [
        name for name, d in program.inputs.items() if d.default is None and name not in values
    ]
    if missing and values.keys() <= program.inputs.keys():
        hint = "Add " + " ".join(f"--input {name}=..." for name in missing)
        raise Failure(
            Code.InvalidParameter, f"'{missing[0]}' is missing", hint=hint, field=missing[0]
        )
    tensors = {name: d.dtype for name, d in program.inputs.items() if d.shape is not None}
    return {
        name: _convert(value, tensors[name], name) if name in tensors else value
        for name, value in values.items()
    }


def _convert(value: object, dtype: DType, name: str) -> Array:
    if not isinstance(value, np.ndarray):
        return to_array(value, dtype, name)
    if value.dtype == dtype or value.dtype.kind == dtype.kind == "f":
        with suppress(FloatingPointError), np.errstate(over="raise"):
            return value.astype(dtype, order="C", copy=False)
    return to_array(value.tolist(), dtype, name).reshape(value.shape)


def _read_one(name: str, text: str) -> Any:
    path = Path(text).expanduser()
    suffix = path.suffix.lower()
    if suffix == ".npy":
        with reading(path):
            return np.load(path)
    if suffix in _ARCHIVES:
        arrays = _read_many(path)
        if name not in arrays and len(arrays) != 1:
            raise UnreadableFile(f"{path}: it holds no '{name}', only {', '.join(arrays)}")
        return arrays.get(name, next(iter(arrays.values())))
    if suffix in SUFFIXES:
        return read_values(path)
    with suppress(ValueError):
        return parse_json(text)
    if re.fullmatch(
        r"[-+]?(\d+\.|\.\d+)([eE][-+]?\d{1,2})?", text
    ):  # Such as .5, which JSON lacks.
        return float(text)
    hint = "Give JSON, such as 0.5, true or [1,2], or a .npy, .npz, .safetensors or .json file."
    detail = f"--input {name}={text} is neither JSON nor a known kind of file"
    raise Failure(Code.InvalidParameter, detail, hint=hint, field=name)


def _read_many(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    with reading(path):
        if suffix == ".npz":
            try:
                with path.open("rb") as file:
                    return dict(np.lib.npyio.NpzFile(file))
            except zipfile.BadZipFile as error:
                raise ValueError(error) from error
        if suffix == ".safetensors":
            try:
                return read_tensors(path.read_bytes())
            except Failure as failure:
                raise ValueError(failure.detail) from failure
    if suffix in SUFFIXES and isinstance(values := read_values(path), dict):
        if not isinstance(values.get("inputs"), dict):
            return values
        if others := ", ".join(name for name in values if name != "inputs"):
            raise UnreadableFile(f"{path}: --input reads only `inputs`; take out {others}")
        return dict(values["inputs"])
    raise UnreadableFile(f"{path}: say which input this is, as in --input x={path}")
