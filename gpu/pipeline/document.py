"""Reads a pipeline document, and reports all that is wrong with it at once."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

from gpu.compiler.binary import Source
from gpu.compiler.options import check_cpp_name, check_define, check_file_name, check_option
from gpu.pipeline import schema
from gpu.pipeline.declarations import Declarations
from gpu.pipeline.model import Parsed
from gpu.pipeline.plan import Values
from gpu.pipeline.problems import Problems, did_you_mean, invalid
from gpu.pipeline.reading import Item
from gpu.pipeline.schema import json_schema
from gpu.pipeline.steps import StepReader
from gpu.pipeline.stored import BlobPath, Fields
from gpu.pipeline.types import DTYPES, brief, to_scalar

__all__ = ["check_name", "digest_of", "json_schema", "parse"]

_RESERVED_NAME = "stats"  # /v2/models/stats is a route of its own.


def digest_of(document: dict[str, Any]) -> str:
    """The same for documents that differ only in their name, spacing or order of members."""
    unnamed = {key: value for key, value in document.items() if key != "name"}
    try:
        text = json.dumps(unnamed, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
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
    max_nodes: int = 100_000,
    max_depth: int = 8,
) -> Parsed:
    problems = Problems()
    fields = Item(document, "", problems).fields(schema.DOCUMENT, "steps")
    declared = Declarations(fields, blob_path)
    reader = StepReader(declared, max_steps=max_nodes, max_depth=max_depth, has_ptx="ptx" in fields)
    parsed = Parsed(
        name=_name(fields["name"]) if "name" in fields else None,
        device=_device(fields["device"]) if "device" in fields else None,
        source=_source(fields),
        ptx=fields["ptx"].text() if "ptx" in fields else None,
        dims=tuple(declared.dims),
        inputs=declared.inputs,
        outputs=declared.outputs,
        buffers=declared.buffers,
        constants=declared.constants,
        state=declared.state,
        symbols=_symbols(fields, declared),
        steps=reader.steps(fields.get("steps")),
        warm=_warm(fields["warm"], declared) if "warm" in fields else (),
        checkpoint=declared.checkpoint,
        blobs=frozenset(declared.blobs.digests),
        tf32="precision" in fields and fields["precision"].choice(schema.PRECISIONS) == "tf32",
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


def _stack(item: Item) -> int:
    if type(item.value) is int and item.value in schema.STACKS:
        return item.value
    item.refuse(f"a number of bytes from {schema.STACKS[0]} to {schema.STACKS[-1]}")
    return schema.DEFAULT_STACK


def _source(fields: Fields) -> Source | None:
    if "source" not in fields:
        for key in ("headers", "defines", "options"):
            if key in fields and fields[key].value:
                fields[key].report(f"'{key}' needs 'source'")
        return None
    headers = fields["headers"].members() if "headers" in fields else {}
    defines = fields["defines"].members() if "defines" in fields else {}
    options = fields["options"].elements() if "options" in fields else []
    return Source(
        fields["source"].text(),
        kernels=(),
        headers={
            name: item.text()
            for name, item in headers.items()
            if item.accept(check_file_name(name))
        },
        defines={name: _define(name, item) for name, item in defines.items()},
        options=tuple(map(_option, options)),
    )


def _define(name: str, item: Item) -> str:
    if isinstance(item.value, int | float):
        text = brief(int(item.value) if isinstance(item.value, bool) else item.value)
    else:
        text = item.string() or ""
    item.accept(check_define(name, text))
    return text


def _option(item: Item) -> str:
    option = item.string()
    if option is not None:
        item.accept(check_option(option))
    return option or ""


def _symbols(fields: Fields, declared: Declarations) -> dict[str, str]:
    members = fields["symbols"].members() if "symbols" in fields else {}
    fillers = {n: None for n, kind in declared.sections.items() if kind in ("constants", "inputs")}
    if members and "source" not in fields and "ptx" not in fields:
        fields["symbols"].report("'symbols' needs 'source' or 'ptx'")
    for variable, item in members.items():
        if "ptx" not in fields:
            item.accept(check_cpp_name(variable))
        if (name := item.string()) is not None and name not in fillers:
            item.report(f"{brief(name)} is not a constant or an input{did_you_mean(name, fillers)}")
    return {variable: item.value for variable, item in members.items()}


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
