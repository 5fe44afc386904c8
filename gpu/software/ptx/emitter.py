"""Writes what one thread does, as basic blocks of LLVM IR: registers, jumps, checks and waits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar, cast

from gpu.software.ir import F32, F64, POINTER, S64, U32, U64, Builder, Term, Type, Value
from gpu.software.memory import SHARED_SLOT
from gpu.software.native.abi import WARP, Block
from gpu.software.native.translate import Place
from gpu.software.ptx.early import Early
from gpu.software.ptx.flow import BasicBlock, Recipe
from gpu.software.ptx.image import CheckInfo, SourceLine, Wait
from gpu.software.ptx.layout import Layout
from gpu.software.ptx.origins import Origins
from gpu.software.ptx.syntax import TYPE_BITS, Function, Label, Register

T = TypeVar("T")

INDEPENDENT = ", !llvm.access.group !0"
"""Marks a load or store as one that LLVM may reorder between threads."""


def storage_type(register: Register) -> Type:
    return {"f32": F32, "f64": F64}.get(register.type) or Type("u", TYPE_BITS[register.type])


class Emitter(Builder):
    """For one kernel and all that it calls. Calls are jumps, so they use no native stack."""

    def __init__(self, layout: Layout, early: Early, checking: bool, paged: bool) -> None:
        super().__init__()
        self.layout = layout
        self.early = early
        self.checking = checking
        self.paged = paged
        self.function = layout.kernel
        self.source = SourceLine(None, layout.kernel.line)
        self.checks: list[CheckInfo] = []
        self.culprits: dict[int, tuple[Recipe, Value]] = {}
        """By the number of their check, the addresses that can be computed again."""
        self.bounded = True
        self.origins = {
            function: Origins(function, frame.recursive)
            for function, frame in layout.frames.items()
        }
        self.labels: dict[Label, BasicBlock] = {}
        self.entries = {function: self.new_block() for function in layout.functions}
        self.exits = {function: self.new_block() for function in layout.functions}
        self.returns: dict[Function, list[BasicBlock]] = {each: [] for each in layout.functions}
        """For each function, where its callers go on."""
        self.carry = Register("carry", "pred")
        self.waited = Register("waited", "pred")
        self.stack_used = Register("stack used", "u64")
        """By recursion, in the sizes of a GPU's frames."""
        self.stack_top = Register("stack", "u64")
        self.cells: dict[Register, Value] = {}
        self.context = Place(Value(self, POINTER, "%block"), Block)
        self._recipes: dict[Hashable, tuple[Recipe, object]] = {}
        self._made_by: dict[object, Recipe] = {}
        self._recipe: Recipe | None = None
        self.enter(self.entries[layout.kernel])

    # Control flow

    def new_block(self, wait: Wait | None = None) -> BasicBlock:
        return BasicBlock(self.fresh("block"), self.source, wait)

    def enter(self, block: BasicBlock) -> None:
        self.block = block
        self.lines = block.lines
        self._known: dict[Register, Value] = {}

    def leave(self, terminator: str, *successors: BasicBlock) -> None:
        """Ends the block. What is written next is unreachable until another is entered."""
        self.block.terminator = terminator
        self.block.successors = list(dict.fromkeys(successors))
        self.enter(self.new_block())

    def go_to(self, block: BasicBlock) -> None:
        self.leave(f"br label %{block.door}", block)

    def go_on_in(self, block: BasicBlock) -> None:
        self.go_to(block)
        self.enter(block)

    def switch(self, value: Value, cases: dict[int, BasicBlock], otherwise: CheckInfo) -> None:
        failure = self.new_block()
        arms = " ".join(f"{value.like(case)}, label %{each.door}" for case, each in cases.items())
        self.leave(f"switch {value}, label %{failure.door} [{arms}]", failure, *cases.values())
        self.enter(failure)
        self.fail(otherwise)

    @contextlib.contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        inside, after = self.new_block(), self.new_block()
        self.leave(f"br {condition}, label %{inside.door}, label %{after.door}", inside, after)
        self.enter(inside)
        yield
        self.go_on_in(after)

    def wait(self, wait: Wait) -> None:
        """Lets other threads run. Values do not survive this; registers do."""
        self.go_on_in(self.new_block(wait))

    def require(self, condition: Value, check: CheckInfo, culprit: Value | None = None) -> None:
        """The culprit is the address to report. Keeping one slows a vector loop, so one that was
        hoisted is computed again after the fault instead."""
        passed, failed = self.fresh("passed"), self.fresh("failed")
        self.do(f"br {condition}, label %{passed}, label %{failed}")
        self.label(failed)
        self.do(f"store i32 {~len(self.checks)}, ptr %state")
        if culprit and culprit in self._made_by:
            self.culprits[len(self.checks)] = self._made_by[culprit], culprit
        elif culprit:
            self.do(f"store {culprit}, ptr %culprit")
        self.jump("fault" if culprit and culprit not in self._made_by else "next")
        self.label(passed)
        self.checks.append(check)

    def fail(self, check: CheckInfo, culprit: Value | None = None) -> None:
        self.require(self.constant(Type("u", 1), False), check, culprit)
        self.leave("br label %exit")

    # Values that are computed where a region starts

    def hoisted(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._recipes:
            with self.recipe() as recipe:
                made = make()
            self._recipes[key], self._made_by[made] = (recipe, made), recipe
        return cast(T, self._recall(key))

    @contextlib.contextmanager
    def recipe(self) -> Iterator[Recipe]:
        """A register that is set in here is fixed: reading it means needing the recipe."""
        outer = self._recipe
        recipe = self._recipe = Recipe()
        with self.into(recipe.lines):
            yield recipe
        self._recipe = outer
        recipe.number = next(self._numbers)
        recipe.by_thread = any(need.by_thread for need in recipe.needs)

    def _recall(self, key: Hashable) -> object:
        recipe, made = self._recipes[key]
        (self._recipe or self.block).needs.add(recipe)
        return made

    def given(self, name: str, type: Type) -> Value:
        """One of the values that the loop over threads defines."""
        if name not in self._recipes:
            recipe = Recipe(by_thread=True, positional=name != "%thread")
            self._recipes[name] = recipe, Value(self, type, name)
        return cast(Value, self._recall(name))

    @property
    def thread(self) -> Value:
        return self.given("%thread", U64)

    @property
    def lane(self) -> Value:
        return self.thread.to(U32) & WARP - 1

    @property
    def launch(self) -> Place:
        return self.hoisted("launch", lambda: self.context.field("launch").follow())

    @property
    def starts_late(self) -> Value:
        """Whether the launch is behind no programmatic edge."""
        return self.hoisted("late", lambda: self.launch.field("programmatic").load().eq(0))

    @property
    def shared_size(self) -> Value:
        def load() -> Value:
            return self.context.field("windows").item(SHARED_SLOT).field("size").load().bits

        return self.hoisted("shared", load)

    def program(self, field: str) -> Value:
        return self.hoisted(
            ("program", field), lambda: self.context.field("program").follow().field(field).load()
        )

    def call_program(self, routine: str, *arguments: Value) -> Value:
        """Calls one of the functions that the `Program` points to."""
        operands = ", ".join(map(str, arguments))
        return self.let(S64, f"call i64 {self.program(routine).name}({operands})")

    def mine(self, field: str, row: int | None = None) -> Place:
        """This thread's entry in one of the block's arrays."""
        array = self.context.field(field)
        return (array if row is None else array.item(row)).item(self.thread)

    def give(self, word: int, value: Value) -> None:
        self.mine("given", word).address.store(value.bits.to(U32), INDEPENDENT)

    def taken(self, word: int) -> Value:
        return self.mine("taken", word).load(INDEPENDENT)

    # Local memory and registers

    @property
    def local_offset(self) -> Value:
        """Where this thread's local memory starts in the block's."""
        return self.hoisted("local", lambda: self.thread * self.program("local_stride").bits)

    def local(self, offset: Term) -> Value:
        return self.context.field("local").address + self.local_offset + offset

    def frame_base(self) -> Value:
        """What the running function's offsets in local memory count from."""
        frame = self.layout.frames[self.function]
        if not frame.recursive:
            return self.constant(U64, 0)
        # A kernel that overwrites its own stack can unbalance it, but not leave it.
        return (self.get(self.stack_top) - frame.size).min(self.layout.local_size - frame.size)

    def is_fixed(self, register: Register) -> bool:
        return register in self._recipes

    def get(self, register: Register) -> Value:
        type = storage_type(register)
        if self.is_fixed(register):
            return cast(Value, self._recall(register))
        if register in self.layout.offsets:
            slot = self.local(self.frame_base() + self.layout.offsets[register])
            return slot.load(in_memory(type)).to(type)
        if register not in self._known:
            self.block.reads.add(register)
            self._known[register] = self.cell(register).load(type)
        return self._known[register]

    def set(self, register: Register, value: Value) -> None:
        value = value.view(storage_type(register))
        if self._recipe:
            self._recipes[register] = self._recipe, value
        elif register in self.layout.offsets:
            slot = self.local(self.frame_base() + self.layout.offsets[register])
            slot.store(value.to(in_memory(value.type)))
        else:
            self._known[register] = self.block.writes[register] = value

    def cell(self, register: Register) -> Value:
        if register not in self.cells:
            self.cells[register] = Value(self, POINTER, self.fresh("%register"))
        return self.cells[register]


def in_memory(type: Type) -> Type:
    """A predicate takes a whole byte."""
    return type if type.bits > 1 else Type("u", 8)
