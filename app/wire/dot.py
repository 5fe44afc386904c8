"""A captured graph in Graphviz's language."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

_SHAPES = {"kernel": "box", "conditional": "diamond"}
_ESCAPES = str.maketrans(
    {**dict.fromkeys(map(chr, range(32)), " "), '"': '\\"', "\\": "\\\\", "&": "&amp;"}
)


def to_dot(name: str, graph: dict[str, Any]) -> str:
    """The body of a conditional node is a cluster."""
    children = defaultdict(list)
    for node in graph["nodes"]:
        children[node.get("parent")].append(node)

    def lines(parent: int | None, indent: str) -> Iterator[str]:
        for node in children[parent]:
            number, shape = node["id"], _SHAPES.get(node["kind"], "ellipse")
            action = f"{node.get('direction', node['kind'])} {node.get('tensor', '')}".strip()
            label = _quoted(node.get("kernel", action), node["step"])
            yield f"{indent}{number} [shape={shape}, label={label}];"
            if body := children.get(number):
                yield f"{indent}subgraph cluster_{number} {{"
                yield from lines(number, indent + "  ")
                yield f"{indent}}}"
                yield f"{indent}{number} -> {body[0]['id']} [style=dashed];"

    edges = (f"  {first} -> {then};" for first, then in graph["edges"])
    return "\n".join([f"digraph {_quoted(name)} {{", *lines(None, "  "), *edges, "}\n"])


def _quoted(*lines: str | None) -> str:
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in lines if line) + '"'
