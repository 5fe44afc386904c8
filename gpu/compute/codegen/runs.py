"""A run is the several elements that a thread takes at once. This is what stays alike along one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from gpu.compute.kernels import Store
from gpu.compute.sizes import is_multiple
from gpu.compute.stages import roots_of
from gpu.compute.terms import (
    Atom,
    Digit,
    Element,
    Fold,
    Given,
    Index,
    Operand,
    Term,
    Variable,
    reachable,
)
from gpu.compute.trace import Catalogue
from gpu.pipeline.expressions import ONE, Expression

_HEAVY = 64
"""With more terms than this, arithmetic sets the pace, and runs would only slow the compiler."""


class Run(NamedTuple):
    variable: str = ""
    """What counts along it. A run starts at a multiple of its length, unless it is spaced."""
    length: int = 1
    spacing: str = ""
    """The C++ for the distance between its elements, if they are not neighbours."""


SINGLE = Run()


class Change(Enum):
    """From one element of a run to the next."""

    NONE = auto()
    BY_ONE = auto()
    OTHER = auto()


class Changes:
    """How each of `terms` changes along a run. Every term comes after those that it uses."""

    def __init__(self, run: Run, terms: Iterable[Term]) -> None:
        self.run = run
        self._known: dict[Term, Change] = {}
        for term in terms:
            self._known[term] = self._find(term) if run.length > 1 else Change.NONE

    def of(self, operand: Term | Index) -> Change:
        if isinstance(operand, Term):
            return self._known[operand]
        moving = [(self._known[t], scale) for t, scale in operand.parts if self._moves(t)]
        if moving == [(Change.BY_ONE, ONE)]:
            return Change.BY_ONE
        return Change.OTHER if moving else Change.NONE

    def is_run(self, term: Term) -> bool:
        """Whether it is a load of neighbouring elements."""
        return type(term) is Element and self.of(term.address) is Change.BY_ONE

    def is_aligned(self, address: Index) -> bool:
        """Whether neighbouring elements are known to start at a multiple of the run's length."""
        return all(is_multiple(step, self.run.length) for step in self._steps(address))

    def may_be_aligned(self, address: Index) -> bool:
        fixed = (step for step in self._steps(address) if step.constant is not None)
        return all(is_multiple(step, self.run.length) for step in fixed)

    def _steps(self, address: Index) -> list[Expression]:
        return [address.offset, *(scale for t, scale in address.parts if not self._moves(t))]

    def _moves(self, term: Term) -> bool:
        return self._known[term] is not Change.NONE

    def _find(self, term: Term) -> Change:
        match term:
            case Variable() if term.template == self.run.variable:
                return Change.OTHER if self.run.spacing else Change.BY_ONE
            case Given():
                return Change.OTHER
            case Fold():  # It has one value for each row.
                return Change.NONE if self.run.variable == "col" else Change.OTHER
            case Digit(operands=(Index() as flat, Expression() as stride, Expression() as size)):
                if self.of(flat) is Change.BY_ONE and self.is_aligned(flat):
                    if is_multiple(stride, self.run.length):
                        return Change.NONE
                    if stride == ONE and is_multiple(size, self.run.length):
                        return Change.BY_ONE
        return Change.OTHER if any(map(self._moves, term.uses())) else Change.NONE


def is_light(roots: Iterable[Operand]) -> bool:
    return sum(not isinstance(term, Atom) for term in reachable(roots)) <= _HEAVY


def best_run(
    variable: str,
    stores: Mapping[str, Store],
    catalogue: Catalogue,
    others: Sequence[Operand] = (),
    most: int = 8,
) -> Run:
    """The longest run that moves most tensors up to 16 bytes at a time."""
    roots = [*roots_of(stores.values()), *others]
    terms = reachable(roots)
    accesses = [(term.tensor, term.address) for term in terms if isinstance(term, Element)]
    accesses += [(tensor, store.address) for tensor, store in stores.items()]
    for length in (n for n in (8, 4, 2) if n <= most and is_light(roots)):
        changes = Changes(Run(variable, length), terms)
        moving = [access for access in accesses if changes.of(access[1]) is not Change.NONE]
        sizes = [
            catalogue.tensors[tensor].dtype.itemsize * length
            for tensor, address in moving
            if changes.of(address) is Change.BY_ONE and changes.may_be_aligned(address)
        ]
        if sizes and 2 * len(sizes) >= len(moving) and min(sizes) <= 16 and max(sizes) <= 32:
            return changes.run
    return SINGLE
