"""How a plan's node is described to clients: in a graph, a profile, a finding or a failure."""

from __future__ import annotations

from typing import Any

from gpu.driver.interface import GEMM_CALL
from gpu.pipeline.plan import Address, Conditional, Copy, Fill, Home, Launch, Node, Product
from gpu.runtime.messages import Site


def _kernel_of(op: Launch | Product) -> str:
    return op.kernel if isinstance(op, Launch) else GEMM_CALL


def site_of(node: Node) -> Site | None:
    """None for a node that runs no kernel."""
    if not isinstance(node.op, Launch | Product):
        return None
    return Site(node.step, _kernel_of(node.op), tuple(turn for _, turn in node.rounds))


def place_of(node: Node) -> dict[str, Any]:
    """Its `step`, and inside a `repeat` its `round`."""
    return {"step": node.step} | (
        {"round": [turn for _, turn in node.rounds]} if node.rounds else {}
    )


def caption(node: Node) -> dict[str, Any]:
    """A copy or a fill keeps its kind where a kernel does it, so a graph looks alike anywhere."""
    members = place_of(node)
    if node.rounds:
        members["repeat"] = [step for step, _ in node.rounds]
    match op := node.op:
        case Launch() | Product():
            members |= {"kind": "kernel", "kernel": _kernel_of(op)}
            return members | ({"statement": op.statement} if op.statement else {})
        case Copy(target, Address(Home.STAGING)):
            return members | {"kind": "memcpy", "tensor": target.name, "direction": "upload"}
        case Copy(Address(Home.STAGING), source):
            return members | {"kind": "memcpy", "tensor": source.name, "direction": "download"}
        case Copy(target):
            return members | {"kind": "memcpy", "tensor": target.name}
        case Fill(target):
            return members | {"kind": "memset", "tensor": target.name}
        case Conditional():
            return members | {"kind": "conditional", "control": "while" if op.loop else "if"}
