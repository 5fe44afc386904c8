"""Parses, checks and normalises an ONNX model. It runs confined, like a compile."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from mmap import ACCESS_READ, mmap
from typing import Any, BinaryIO

import msgspec
import onnx
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    checker,
    helper,
    inliner,
    numpy_helper,
    shape_inference,
    version_converter,
)

from gpu.compiler.graph import OLDEST_OPSET, Attribute, Graph, ModelFile, Node, Port, Weight
from gpu.compiler.onnx_wire import without_weights
from gpu.errors import Code, Failure

_STANDARD = ("", "ai.onnx")
_UNKNOWN = "unknown"
_NOT_A_PATH = "#"
"""The checker does not look for external data whose location starts with this."""
_MAX_EXPANSIONS = 4
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "stash_type", "precision")
_LFS_POINTER = b"version https://git-lfs"


def read_model(file: BinaryIO, request: ModelFile) -> Graph:
    """Raises Validation, TooLarge or NotSupported."""
    try:
        with mmap(file.fileno(), 0, access=ACCESS_READ) as contents:
            if contents[: len(_LFS_POINTER)] == _LFS_POINTER:
                raise ValueError("it is a Git LFS pointer; fetch the model with `git lfs pull`")
            model = ModelProto.FromString(without_weights(contents))
        _check(model, request.max_nodes)
        model = _converted(inliner.inline_local_functions(model, convert_version=True))
        model = _expanded(model, request.operators)
        graph = _graph(model.graph, _opset(model))
        # Protocol Buffers hands over a name that is not UTF-8 as bytes, which this refuses.
        return msgspec.msgpack.decode(msgspec.msgpack.encode(graph), type=Graph)
    except (Failure, MemoryError):
        raise
    except Exception as error:  # The package has many ways to say so.
        reason = " ".join(str(error).split())[:500]
        raise Failure(Code.Validation, f"this is not a valid ONNX model: {reason}") from None


def _opset(model: ModelProto) -> int:
    versions = (each.version for each in model.opset_import if each.domain in _STANDARD)
    return max(versions, default=OLDEST_OPSET)


def _nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Those of nested graphs too."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g.node)


def _check(model: ModelProto, max_nodes: int) -> None:
    if not model.HasField("graph"):
        raise ValueError("it has no graph")
    if (opset := _opset(model)) > (newest := onnx.defs.onnx_opset_version()):
        detail = f"the model's opset is {opset}, and the newest known here is {newest}"
        hint = "Export it with an older `opset_version`."
        raise Failure(Code.NotSupported, detail, hint=hint, feature=f"opset {opset}")
    if _inlined_size(model) > max_nodes:
        detail = f"the model has more than {max_nodes} nodes"
        raise Failure(Code.TooLarge, detail, hint="Raise --max-nodes.", limit=max_nodes)
    tensors = list(model.graph.initializer)
    for node in _nodes([*model.graph.node, *(n for f in model.functions for n in f.node)]):
        if node.domain in _STANDARD:
            node.domain = "" if onnx.defs.has(node.op_type, opset) else _UNKNOWN
        for attribute in node.attribute:
            tensors += [attribute.t, *attribute.tensors, *attribute.g.initializer]
    for entry in (entry for tensor in tensors for entry in tensor.external_data):
        entry.value = (
            _NOT_A_PATH + entry.value.encode().hex() if entry.key == "location" else entry.value
        )
    model.opset_import.append(helper.make_opsetid(_UNKNOWN, 1))
    for output in model.graph.output:  # Their shapes are worked out here, and need not be given.
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.shape.SetInParent()
    checker.check_model(model)
    for output in model.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")


def _inlined_size(model: ModelProto) -> int:
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    @cache
    def size(key: tuple[str, str, str]) -> int:
        return total(functions[key].node) if key in functions else 1

    def total(nodes: Iterable[NodeProto]) -> int:
        return sum(size((node.domain, node.op_type, node.overload)) for node in _nodes(nodes))

    try:
        return total(model.graph.node)
    except RecursionError:
        raise ValueError("its functions call themselves, or nest too deep") from None


def _converted(model: ModelProto) -> ModelProto:
    if (opset := _opset(model)) >= OLDEST_OPSET:
        return model
    try:
        if opset < 9 and any(node.op_type == "Scan" for node in _nodes(model.graph.node)):
            raise RuntimeError("its Scan would lose the batch axis")
        return version_converter.convert_version(model, OLDEST_OPSET)
    except (version_converter.ConvertError, RuntimeError) as error:
        reason = str(error).rpartition(": ")[2][:300]
        detail = f"the model cannot be converted from opset {opset} to {OLDEST_OPSET}: {reason}"
        hint = f"Export it with `opset_version={OLDEST_OPSET}` or later."
        raise Failure(Code.NotSupported, detail, hint=hint, feature=f"opset {opset}") from None


def _expanded(model: ModelProto, operators: frozenset[str]) -> ModelProto:
    """Replaces other operators by the functions that the standard defines them with."""
    for _ in range(_MAX_EXPANSIONS):
        nodes = (node for node in _nodes(model.graph.node) if _operator(node) not in operators)
        wanted = [key for key in {(n.domain, n.op_type) for n in nodes} if _is_function(*key)]
        if not wanted:
            break
        with suppress(Exception):  # Then they stay, and are refused by name.
            typed = shape_inference.infer_shapes(model)  # A function may depend on its types.
            typed.graph.value_info.extend(
                helper.make_tensor_value_info(each.name, each.data_type, each.dims)
                for each in typed.graph.initializer
            )
            model = inliner.inline_selected_functions(typed, wanted, inline_schema_functions=True)
    return model


def _is_function(domain: str, name: str) -> bool:
    if not onnx.defs.has(name, domain):
        return False
    schema: Any = onnx.defs.get_schema(name, domain)
    return bool(schema.has_function or schema.has_context_dependent_function)


def _operator(node: NodeProto) -> str:
    return (
        node.op_type if node.domain in (*_STANDARD, _UNKNOWN) else f"{node.domain}.{node.op_type}"
    )


def _graph(graph: GraphProto, opset: int) -> Graph:
    if graph.sparse_initializer:
        detail = "the model has sparse weights"
        raise Failure(Code.NotSupported, detail, hint="Store them dense.", feature="sparse tensors")
    return Graph(
        tuple(map(_port, graph.input)),
        tuple(output.name for output in graph.output),
        tuple(_node(node, opset) for node in graph.node),
        {tensor.name: _weight(tensor) for tensor in graph.initializer},
        opset,
    )


def _node(node: NodeProto, opset: int) -> Node:
    name = node.name or next(filter(None, node.output), "")
    attributes = {each.name: _attribute(each, opset) for each in node.attribute}
    return Node(_operator(node), name, tuple(node.input), tuple(node.output), attributes)


def _attribute(attribute: AttributeProto, opset: int) -> Attribute:
    match helper.get_attribute_value(attribute):
        case int(code) if attribute.name in _TYPE_ATTRIBUTES:
            return _type_name(code) if code else None
        case int(number) | float(number):
            return number
        case bytes(text):
            return text.decode(errors="replace")
        case TensorProto() as tensor:
            return _weight(tensor)
        case GraphProto() as graph:
            return _graph(graph, opset)
    return (
        *attribute.ints,
        *attribute.floats,
        *(s.decode(errors="replace") for s in attribute.strings),
    )


def _type_name(code: int) -> str:
    name = TensorProto.DataType.Name(code).lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


def _port(info: ValueInfoProto) -> Port:
    if not info.type.HasField("tensor_type"):
        return Port(info.name, (info.type.WhichOneof("value") or "").removesuffix("_type"), None)
    tensor = info.type.tensor_type
    sizes = (
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param
        for size in tensor.shape.dim
    )
    shape = tuple(sizes) if tensor.HasField("shape") else None
    return Port(info.name, _type_name(tensor.elem_type), shape)


def _weight(tensor: TensorProto) -> Weight:
    dtype, shape = _type_name(tensor.data_type), tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise ValueError(f"the tensor {tensor.name!r} has a negative size")
    if tensor.data_location != TensorProto.EXTERNAL:
        return Weight(
            dtype, shape, b"" if dtype == "string" else numpy_helper.to_array(tensor).tobytes()
        )
    place = {entry.key: entry.value for entry in tensor.external_data}
    size = math.prod(shape) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    offset, length = int(place.get("offset", 0)), int(place.get("length", size))
    is_packed = any(bits in dtype for bits in ("int2", "int4", "float4", "float6"))
    if not 0 <= offset < 1 << 63 or (length != size and not is_packed):
        raise ValueError(f"{tensor.name!r} needs {size:,} bytes, and has {length:,} at {offset:,}")
    file = bytes.fromhex(place["location"].removeprefix(_NOT_A_PATH)).decode()
    return Weight(dtype, shape, None, file, offset)
