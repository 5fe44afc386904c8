"""The JSON Schema of a pipeline document. The reader takes its member names from here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from gpu.pipeline.types import DTYPES

Schema: TypeAlias = dict[str, Any]
Members: TypeAlias = Mapping[str, Schema]

PIPELINE_NAME = "[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
IDENTIFIER = "[A-Za-z_][A-Za-z0-9_]{0,127}"
DIGEST = "sha256:[0-9a-f]{64}"
MAX_WARM = 256
MAX_BATCH = 65_536
MAX_MODULES = 256
ALIGNMENTS = [1 << bits for bits in range(8)]
DEFAULT_STACK, STACKS = 8192, range(1024, 524_288 + 1)
PRECISIONS = ["full", "tf32", "float16"]


def _of(kinds: str, description: str = "", **rest: Any) -> Schema:
    names = kinds.split()
    described = {"description": description} if description else {}
    return {"type": names[0] if len(names) == 1 else names, **described, **rest}


def _object(members: Members, *required: str) -> Schema:
    return _of(
        "object", properties=dict(members), required=list(required), additionalProperties=False
    )


def _ref(name: str, description: str = "") -> Schema:
    return {"$ref": f"#/$defs/{name}", **({"description": description} if description else {})}


def _or_file(description: str, *choices: Schema) -> Schema:
    return {"description": description, "anyOf": [*choices, _ref("file")]}


def _section(description: str, members: Members, *required: str) -> Schema:
    declaration = {"anyOf": [_ref("type"), _object(members, *required)]}
    names = {"pattern": f"^{IDENTIFIER}$"}
    return _of("object", description, propertyNames=names, additionalProperties=declaration)


_NOTE = {"description": _of("string", "A note for readers.")}
_LINES = _of("string array", items=_of("string"))
_BLOB = _of("string", pattern=f"^{DIGEST}$")
_NAME = _of("string", pattern=f"^{IDENTIFIER}$")
_CHECKPOINT = _of("boolean", "False saves the copy of state to the host; a failure then loses it.")

TENSOR: Members = {"type": _ref("type"), **_NOTE}
INPUT: Members = {
    **TENSOR,
    "default": _of("number boolean string array", "Used where a request leaves the input out."),
    "min": _of("number", "The least value of a scalar."),
    "max": _of("number", "The greatest value of a scalar."),
}
CONSTANT: Members = {
    **TENSOR,
    "data": _or_file("The values, as nested lists.", _of("array number boolean string")),
    "fill": _of("number boolean string", "The value of every element."),
    "blob": _or_file("The digest of an uploaded blob.", _BLOB),
    "key": _of("string", "A tensor of the blob, which is a safetensors file."),
    "stack": _of("integer", "Stacks this many tensors, with 0, 1, ... for {} in key.", minimum=1),
    "cast": _of("string", "The element type that the blob is converted to.", enum=list(DTYPES)),
}
STATE: Members = {**CONSTANT, "checkpoint": _CHECKPOINT}

_STEP = {"name": _of("string", "What errors and graphs call the step."), **_NOTE}
STEPS: Mapping[str, Members] = {
    "kernel": {
        "kernel": _of("string", "The C++ name, such as ns::reduce<float, 256>."),
        "module": _of("string", "One of modules, where several have the kernel."),
        "signature": {**_LINES, "description": "Its C types, such as const float*, int."},
        "args": _of("array", "One for each parameter.", items=_ref("argument")),
        "grid": _ref("sizes", "Blocks to launch."),
        "threads": _ref("sizes", "In place of grid: enough blocks to cover this many threads."),
        "block": _ref("sizes", "Threads of a block: if left out, its .reqntid, or 256 in all."),
        "shared": _ref("size", "Bytes of dynamic shared memory."),
        "cluster": _ref("sizes", "Blocks of a cluster."),
        "cooperative": _of("boolean", "Whether all blocks run at once; by default, if they sync."),
        "reads": _of("array", "Tensors that it only reads.", items=_of("string")),
        "writes": _of("array", "Tensors that it writes, const or not.", items=_of("string")),
        **_STEP,
    },
    "compute": {"compute": {**_LINES, "description": "NumPy assignments."}, **_STEP},
    "onnx": {
        "onnx": _or_file("The digest of an ONNX model.", _BLOB),
        "files": _of(
            "object",
            "The digest of each external weight file, by the model's name for it.",
            additionalProperties=_or_file("A digest.", _BLOB),
        ),
        "inputs": _of(
            "object", "The tensor for each input of the model.", additionalProperties=_NAME
        ),
        "outputs": _of("object", "The tensor for each output wanted.", additionalProperties=_NAME),
        **_STEP,
    },
    "copy": {
        "copy": _of("string", "A tensor or a slice."),
        "to": _of("string", "A tensor or a slice of the same type and size."),
        **_STEP,
    },
    "fill": {
        "fill": _of("string", "A tensor or a slice."),
        "value": _of("number boolean string", "A number, a scalar or an integer expression."),
        **_STEP,
    },
    "repeat": {
        "repeat": _ref("size", "How many times to unroll the steps."),
        "as": _of("string", "A name for the round, from 0.", pattern=f"^{IDENTIFIER}$"),
        "steps": _ref("steps"),
        **_STEP,
    },
    "while": {
        "while": _of("string", "A one-element integer or bool tensor, tested before each round."),
        "max": _ref("size", "More rounds than this is LoopLimit: 1,000,000 if left out."),
        "steps": _ref("steps"),
        **_STEP,
    },
    "if": {
        "if": _of("string", "A one-element integer or bool tensor."),
        "steps": _ref("steps"),
        "else": _ref("steps"),
        **_STEP,
    },
}
STEP_NEEDS: Mapping[str, tuple[str, ...]] = {
    "copy": ("to",),
    "fill": ("value",),
    **dict.fromkeys(("repeat", "while", "if"), ("steps",)),
}

_CODE: Members = {
    "source": _ref("text", "CUDA C++."),
    "headers": _of("object", "What source may #include.", additionalProperties=_ref("text")),
    "defines": _of("object", "Macros.", additionalProperties=_of("string number boolean")),
    "options": _of("array", "Compiler options, such as --use_fast_math.", items=_of("string")),
    "ptx": _ref("text", "PTX, in place of source or beside it."),
    "cubin": _or_file("The digest of a cubin or a fatbin.", _BLOB),
    "symbols": _of(
        "object",
        "The constant or input that fills each __constant__ or __device__ variable.",
        additionalProperties=_of("string"),
    ),
}
MODULE: Members = {**_CODE, **_NOTE}

BATCH: Members = {
    "dim": _of("string", "The dim whose rows are independent."),
    "max": _of("integer", "The most rows of one launch.", minimum=1, maximum=MAX_BATCH),
}

DOCUMENT: Members = {
    "$schema": _of("string", "Where editors find this schema."),
    "name": _of("string", "Its name in URLs.", pattern=f"^{PIPELINE_NAME}$"),
    **_NOTE,
    "device": _of("string integer", "Pins it to a device, spelt as for --device."),
    **_CODE,
    "modules": _of(
        "object",
        "More code, in modules that are compiled apart.",
        propertyNames={"pattern": f"^{IDENTIFIER}$"},
        additionalProperties=_object(MODULE),
        maxProperties=MAX_MODULES,
    ),
    "inputs": _section("Sent with each replay. With no brackets, a scalar.", INPUT, "type"),
    "outputs": _section("Returned by each replay. They start as zeros.", TENSOR, "type"),
    "buffers": _section("Scratch. They start as zeros.", TENSOR, "type"),
    "constants": _section("Fixed values, such as weights.", CONSTANT),
    "state": _section("Kept between the replays of a session.", STATE),
    "checkpoint": _CHECKPOINT,
    "batch": {**_object(BATCH, *BATCH), "description": "Lets requests share a launch."},
    "precision": _of(
        "string",
        "tf32 lets float32 products use tensor cores; float16 converts those of ONNX models.",
        enum=PRECISIONS,
    ),
    "stack": _of(
        "integer",
        "The bytes of stack that each thread of a recursive kernel has for its calls.",
        minimum=STACKS[0],
        maximum=STACKS[-1],
    ),
    "steps": _ref("steps"),
    "warm": _of(
        "array",
        "Dims and scalars to capture a graph for at submit.",
        items=_of("object", additionalProperties=_of("number boolean")),
        maxItems=MAX_WARM,
    ),
}


def json_schema() -> Schema:
    steps = [_object(members, kind, *STEP_NEEDS.get(kind, ())) for kind, members in STEPS.items()]
    struct = {
        "struct": _of("array", "Its members, laid out by C's rules.", items=_ref("argument")),
        "align": _of("integer", "Its alignment, if more than its members'.", enum=ALIGNMENTS),
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "graphreel pipeline",
        **_object(DOCUMENT, "steps"),
        "$defs": {
            "type": _of(
                "string",
                "An element type and a shape, such as float32[n, 3].",
                pattern=rf"^\s*({'|'.join(DTYPES)})\s*(\[.*\])?\s*$",
                examples=["float32[n]", "int32"],
            ),
            "size": _of("integer string", "An integer, or an expression such as cdiv(n, 256)."),
            "sizes": {
                "anyOf": [_ref("size"), _of("array", items=_ref("size"), minItems=1, maxItems=3)]
            },
            "argument": {
                "anyOf": [
                    _of("string number boolean null"),
                    _of("array", "A vector.", items=_of("string number boolean")),
                    _of(
                        "object",
                        "Numbers of one type.",
                        propertyNames={"enum": list(DTYPES)},
                        additionalProperties=_of("string number boolean array"),
                        minProperties=1,
                        maxProperties=1,
                    ),
                    _object(struct, "struct"),
                    _object({"bytes": _of("string", "A struct, in base64.")}, "bytes"),
                ]
            },
            "file": _object({"file": _of("string", "A path. Only in pipeline files.")}, "file"),
            "text": _or_file("A string or a list of lines.", _LINES),
            "steps": _of("array", "Run as if one after another.", items={"anyOf": steps}),
        },
    }
