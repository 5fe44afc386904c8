"""Reads a pipeline document, and reports all that is wrong with it at once."""

from __future__ import annotations

import hashlib
import re
from typing import Any

from gpu.pipeline import schema
from gpu.pipeline.code import read_modules
from gpu.pipeline.declarations import Declarations
from gpu.pipeline.imports import ReadModel
from gpu.pipeline.model import Batch, Parsed
from gpu.pipeline.plan import Values
from gpu.pipeline.problems import Problems, did_you_mean, invalid
from gpu.pipeline.reading import Item
from gpu.pipeline.schema import json_schema
from gpu.pipeline.steps import StepReader
from gpu.pipeline.stored import BlobPath
from gpu.pipeline.types import DTYPES, brief, to_scalar
from gpu.process.json_text import dump_json

__all__ = ["check_name", "digest_of", "json_schema", "parse"]

_RESERVED_NAME = "stats"  # /v2/models/stats is a route of its own.


def digest_of(document: dict[str, Any]) -> str:
    """The same for documents that differ only in their name, spacing or order of members."""
    unnamed = {key: value for key, value in document.items() if key != "name"}
    try:
        text = dump_json(unnamed, sort_keys=True, ensure_ascii=False)
        return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
    except (RecursionError, TypeError, ValueError) as error:
        reason = "nests too deep" if isinstance(error, RecursionError) else "is not plain JSON"
        raise invalid("", f"the document {reason}") from None


def check_name(name: object) -> None:
    """Raises Validation unless a pipeline may be called that."""
    problems = Problems()
    _name(Item(name, "/name", problems))
    problems.raise_if_any()


def parse(
    document: object,
    *,
    blob_path: BlobPath = lambda _: None,
    read_model: ReadModel = lambda _: None,
    max_nodes: int = 100_000,
    max_depth: int = 8,
) -> Parsed:
    problems = Problems()
    fields = Item(document, "", problems).fields(schema.DOCUMENT, "steps")
    declared = Declarations(fields, blob_path)
    name = _name(fields["name"]) if "name" in fields else None
    modules = read_modules(fields, declared)
    reader = StepReader(
        declared, modules, read_model=read_model, max_steps=max_nodes, max_depth=max_depth
    )
    steps = reader.steps(fields.get("steps"))  # A model may declare inputs and dims.
    precision = fields["precision"].choice(schema.PRECISIONS) if "precision" in fields else None
    if precision == "float16" and not reader.has_model:
        fields["precision"].report("'float16' converts ONNX models, and no step is one")
    parsed = Parsed(
        name=name,
        device=_device(fields["device"]) if "device" in fields else None,
        modules=modules,
        dims=tuple(declared.dims),
        inputs=declared.inputs,
        outputs=declared.outputs,
        buffers=declared.buffers,
        constants=declared.constants,
        state=declared.state,
        steps=steps,
        warm=_warm(fields["warm"], declared) if "warm" in fields else (),
        checkpoint=declared.checkpoint,
        blobs=frozenset(declared.blobs.digests),
        tf32=precision == "tf32",
        float16=precision == "float16",
        batch=_batch(fields["batch"], declared) if "batch" in fields else None,
        stack=_stack(fields["stack"]) if "stack" in fields else schema.DEFAULT_STACK,
    )
    problems.raise_if_any()
    return parsed


def _name(item: Item) -> str:
    if not isinstance(item.value, str) or not re.fullmatch(schema.PIPELINE_NAME, item.value):
        item.refuse("up to 128 letters, digits, dots, dashes and _, with a letter or digit first")
    elif item.value == _RESERVED_NAME:
        item.report(f"'{_RESERVED_NAME}' is reserved")
    return item.value if isinstance(item.value, str) else ""


def _device(item: Item) -> str | None:
    return brief(item.value) if type(item.value) is int else item.string()


def _batch(item: Item, declared: Declarations) -> Batch | None:
    fields = item.fields(schema.BATCH, *schema.BATCH)
    if not fields.keys() >= schema.BATCH.keys():
        return None
    dim, rows = fields["dim"].string(), fields["max"].value
    if dim is not None and dim not in declared.dims:
        advice = did_you_mean(dim, declared.dims) or "; a dim is a bare name in an input's shape"
        fields["dim"].report(f"{brief(dim)} is not a dim{advice}")
    if type(rows) is not int or not 1 <= rows <= schema.MAX_BATCH:
        fields["max"].refuse(f"a number of rows from 1 to {schema.MAX_BATCH}")
    return Batch(dim or "", rows)


def _stack(item: Item) -> int:
    if type(item.value) is int and item.value in schema.STACKS:
        return item.value
    item.refuse(f"a number of bytes from {schema.STACKS[0]} to {schema.STACKS[-1]}")
    return schema.DEFAULT_STACK


def _warm(item: Item, declared: Declarations) -> tuple[Values, ...]:
    entries = item.elements()
    if len(entries) > schema.MAX_WARM:
        item.report(f"may have at most {schema.MAX_WARM} entries")
        return ()
    dtypes = dict.fromkeys(declared.dims, DTYPES["uint64"])
    dtypes |= {name: each.dtype for name, each in declared.inputs.items() if each.shape is None}
    warm: list[dict[str, int | float]] = []
    for entry in entries:
        warm.append({})
        for name, member in entry.fields(dtypes, *declared.dims).items():
            if name in dtypes:
                with member.converting():
                    warm[-1][name] = to_scalar(member.value, dtypes[name], name)
    return tuple(warm)
