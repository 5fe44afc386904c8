"""An ONNX model as plain data, with its large tensors left where they lie."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import msgspec

OLDEST_OPSET = 13
"""An older model is converted to this one."""


class ModelFile(msgspec.Struct, frozen=True, tag=True):
    """A model to read."""

    path: str
    operators: frozenset[str]
    """Any other is replaced by the function that defines it, if there is one."""
    max_nodes: int


class Weight(msgspec.Struct, frozen=True, tag=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytes | None = None
    file: str = ""
    """Without `data`: the name of the file that holds it at `offset`; empty for the model's."""
    offset: int = 0


class Port(msgspec.Struct, frozen=True):
    """An input of a graph."""

    name: str
    dtype: str
    """NumPy's name where it has one, or else a word such as `string` or `sequence`."""
    shape: tuple[int | str, ...] | None
    """Each size or its name, which may be empty. None if even the rank is unknown."""


class Node(msgspec.Struct, frozen=True):
    operator: str
    """After its domain and a dot, unless it is a standard one."""
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """An empty name stands for an input or an output that is left out."""
    attributes: dict[str, Attribute]
    """An element type is given by its name."""

    def graphs(self) -> Iterator[Graph]:
        return (each for each in self.attributes.values() if isinstance(each, Graph))


class Graph(msgspec.Struct, frozen=True, tag=True):
    inputs: tuple[Port, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    """Each after those that it reads."""
    weights: dict[str, Weight]
    opset: int

    def walk(self) -> Iterator[Graph]:
        """Itself, and every graph inside its nodes."""
        yield self
        for node in self.nodes:
            for graph in node.graphs():
                yield from graph.walk()


Attribute: TypeAlias = int | float | str | tuple[int | float | str, ...] | Weight | Graph | None
