"""A lane's cuBLAS products share its one workspace, so no two of them may overlap."""

from __future__ import annotations

from gpu.pipeline.plan import Block, Conditional, Node, Product
from gpu.runtime.binding import walk


def one_at_a_time(block: Block) -> Block:
    """Orders each node that multiplies after the last such, unless other edges already do."""
    nodes: list[Node] = []
    last = -1
    follows: list[int] = []  # For each node, the last that multiplies among it and its ancestors.
    for index, node in enumerate(block):
        latest = max((follows[earlier] for earlier in node.after), default=-1)
        if any(isinstance(inner.op, Product) for inner in walk((node,))):
            if isinstance(node.op, Conditional):
                bodies = tuple(map(one_at_a_time, node.op.bodies))
                node = node._replace(op=node.op._replace(bodies=bodies))
            if latest < last:
                node = node._replace(after=tuple(sorted((*node.after, last))))
            latest = last = index
        nodes.append(node)
        follows.append(latest)
    return tuple(nodes)
