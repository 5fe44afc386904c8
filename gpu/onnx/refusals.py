"""What a model may hold that cannot run here."""

from __future__ import annotations

from collections.abc import Sequence

from gpu.compiler.graph import Node
from gpu.errors import Code, Failure

_MAX_LISTED = 100
_MAX_NAME = 120


class Unsupported(Exception):
    """A valid use of an operator that is not lowered. Its text follows "with", as a noun."""


def printable(name: str) -> str:
    """A name from a model, as messages and graphs show it."""
    return "".join(c if c.isprintable() else "?" for c in name[-_MAX_NAME:])


def not_supported(refused: Sequence[tuple[Node, str]], step: str) -> Failure:
    """One failure for all the nodes, each with its reason, or with none if it is unknown."""
    groups: dict[str, list[str]] = {}
    for node, reason in refused:
        what = printable(node.operator) + (f" with {reason}" if reason else "")
        groups.setdefault(what, []).append(printable(node.name))
    listed = list(groups.items())[:_MAX_LISTED]
    parts = (
        f"{what} (node '{names[0]}'{f' and {len(names) - 1} more' * (len(names) > 1)})"
        for what, names in listed
    )
    return Failure(
        Code.NotSupported,
        f"the model has what cannot run here: {'; '.join(parts)}",
        hint="Export the model without those nodes, and do their work in a step of your own.",
        step=step,
        feature=listed[0][0],
        operators=[{"operator": what, "nodes": names[:_MAX_LISTED]} for what, names in listed],
    )
