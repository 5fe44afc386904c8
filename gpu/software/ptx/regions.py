"""Wraps each region in a loop over the block's threads, which LLVM can then vectorize.

A thread leaves a region by storing its next state, and the registers that it will need there.
The region returns the lowest state in the block.
"""

from __future__ import annotations

from gpu.software.ir import POINTER, U32, U64, Value
from gpu.software.native.abi import EXITED, MAX_SAVED, MAX_THREADS, READY, ROW, WARP
from gpu.software.ptx.emitter import INDEPENDENT, Emitter, in_memory, storage_type
from gpu.software.ptx.flow import BasicBlock, Liveness, Recipe, in_order, split_into_regions
from gpu.software.ptx.image import SiteInfo, Wait
from gpu.software.ptx.syntax import Register, malformed

# A region that asks where its thread is goes row by row, so that `%x` steps by one. Any other
# treats the block as one row of whole warps, so that its vector loop needs no remainder.
_THREAD_LOOP = """
  br label %row
row:
  %start = phi i64 [0, %entry], [%next.start, %row.end]
  %y = phi i32 [0, %entry], [%next.y, %row.end]
  %z = phi i32 [0, %entry], [%next.z, %row.end]
  %left = sub i64 {total}, %start
  %count = call i64 @llvm.umin.i64(i64 %left, i64 {width})
  br label %column
exit:
  store i32 {exited}, ptr %state
  br label %next
next:
  %new = load i32, ptr %state
  store i32 %new, ptr %thread.state, align 4, !llvm.access.group !0
  %before = load i32, ptr %lowest
  %after = call i32 @llvm.smin.i32(i32 %before, i32 %new)
  store i32 %after, ptr %lowest
  %next.column = add nuw nsw i64 %column.index, 1
  %next.x = add nuw nsw i32 %x, 1
  %in.row = icmp ne i64 %next.column, %count
  br i1 %in.row, label %column, label %row.end, !llvm.loop !{loop}
row.end:
  %next.start = add nuw nsw i64 %start, {width}
  %y.1 = add i32 %y, 1
  %wraps = icmp eq i32 %y.1, {height}
  %next.y = select i1 %wraps, i32 0, i32 %y.1
  %z.step = zext i1 %wraps to i32
  %next.z = add i32 %z, %z.step
  %in.block = icmp ult i64 %next.start, {total}
  br i1 %in.block, label %row, label %done
done:
  %result = sext i32 %after to i64
  ret i64 %result
column:
  %column.index = phi i64 [0, %row], [%next.column, %next]
  %x = phi i32 [0, %row], [%next.x, %next]
  %thread = add nuw nsw i64 %start, %column.index
  %thread.state = getelementptr i32, ptr {states}, i64 %thread
"""
DECLARATIONS = {
    "llvm.umin.i64": "declare i64 @llvm.umin.i64(i64, i64)",
    "llvm.smin.i32": "declare i32 @llvm.smin.i32(i32, i32)",
}
PRELUDE = """
!0 = distinct !{}
!1 = !{!"llvm.loop.parallel_accesses", !0}
!2 = !{!"llvm.loop.unroll.disable"}
!3 = !{!"llvm.loop.interleave.count", i32 1}
!4 = !{!"llvm.loop.vectorize.enable", i1 false}
!5 = distinct !{!5, !2, !3, !4}
!6 = distinct !{!6, !1, !2, !3}
"""
_SCALAR_LOOP, _VECTOR_LOOP = 5, 6
_SMALL_FRAME = 256
_LONGEST_VECTOR_LOOP = 4000
"""In lines of IR. LLVM's time for one grows with the square of its length."""


class Regions:
    """A kernel's native functions, in `text`, and the sites that lead to them."""

    def __init__(self, emitter: Emitter, prefix: str) -> None:
        self.emitter = emitter
        blocks = in_order(emitter.entries[emitter.layout.kernel])
        self.first = blocks[0]
        self.liveness = Liveness(blocks)
        regions = split_into_regions(blocks)
        self.numbers = {head: number for number, head in enumerate(regions)}
        self.rows: dict[Register, int] = {}
        self.saved_size = 0
        # Threads that never stop can take turns with one local memory, which then stays in cache.
        local_size = emitter.layout.local_size
        self.takes_turns = len(regions) == 1 and local_size > _SMALL_FRAME
        self.local_stride = 0 if self.takes_turns else local_size
        self.sites = tuple(
            SiteInfo(f"{prefix}.region{number}", head.wait or Wait(), head.source)
            for head, number in self.numbers.items()
        )
        self.culprit_symbol = f"{prefix}.culprit"
        self.text: list[str] = []
        with emitter.into(self.text):
            for site, region in zip(self.sites, regions.values(), strict=True):
                self._function(site.symbol, region)
            self._culprit_function()

    def _culprit_function(self) -> None:
        """Gives the address that a thread failed a check with, unless the region kept it."""
        emitter = self.emitter
        formals = "ptr %block, i64 %thread, i64 %check, i64 %kept"
        emitter.do(f"define i64 @{self.culprit_symbol}({formals}) #0 {{")
        rest = Value(emitter, U64, "%thread").to(U32)
        for axis, name in enumerate("xyz"):
            size = emitter.context.field("shape").item(axis).load()
            emitter.do(f"%{name} = urem {rest}, {size.name}")
            rest /= size
        needs = [recipe for recipe, _ in emitter.culprits.values()]
        emitter.lines += [line for recipe in _with_needs(needs) for line in recipe.lines]
        address, check = Value(emitter, U64, "%kept"), Value(emitter, U64, "%check")
        for number, (_, culprit) in emitter.culprits.items():
            address = address.where(check.eq(number), culprit)
        emitter.do(f"ret {address}")
        emitter.do("}")

    def _function(self, symbol: str, region: list[BasicBlock]) -> None:
        emitter, head = self.emitter, region[0]
        written = {
            register: None
            for block in region
            for register in block.writes
            if self.liveness.after(block, register)
        }
        read = sorted({each for block in region for each in block.reads}, key=lambda r: r.name)
        registers = {**written, **dict.fromkeys(read)}
        recipes = _with_needs([need for block in region for need in block.needs])

        emitter.do(f"define i64 @{symbol}(ptr %block) #0 {{")
        emitter.label("entry")
        emitter.lines += ["%state = alloca i32", "%culprit = alloca i64", "%lowest = alloca i32"]
        emitter.lines += [f"{emitter.cell(r).name} = alloca {storage_type(r)}" for r in registers]
        emitter.do(f"store i32 {EXITED}, ptr %lowest")
        emitter.lines += [line for each in recipes if not each.by_thread for line in each.lines]
        self._thread_loop(region, recipes)
        emitter.lines += [line for each in recipes if each.by_thread for line in each.lines]
        for register in registers:
            type = storage_type(register)
            if head is not self.first and self.liveness.at(head, register):
                value = self._saved(register).load(in_memory(type), INDEPENDENT).to(type)
            else:
                value = emitter.constant(type, 0)
            emitter.cell(register).store(value)
        emitter.jump(head.label)

        for block in region:
            emitter.label(block.label)
            emitter.lines += block.lines
            for register, value in block.writes.items():
                if register in written:
                    emitter.cell(register).store(value)
            emitter.do(block.terminator)
        inside = set(region)
        for target in dict.fromkeys(each for block in region for each in block.successors):
            if target.wait or target not in inside:
                self._door(target, [each for each in written if self.liveness.at(target, each)])
        emitter.label("fault")
        culprit = Value(emitter, POINTER, "%culprit").load(U64)
        for row, word in enumerate(culprit.split(U32)):  # a 64-bit store would halve the vectors
            emitter.mine("culprit", row).address.store(word, INDEPENDENT)
        emitter.jump("next")
        emitter.do("}")

    def _thread_loop(self, region: list[BasicBlock], recipes: list[Recipe]) -> None:
        """Ends where one thread that belongs in this region starts to run it."""
        emitter, head = self.emitter, region[0]
        by_rows = head is self.first or any(each.positional for each in recipes)
        too_long = sum(len(block.lines) for block in region) > _LONGEST_VECTOR_LOOP
        shape = emitter.context.field("shape")
        live = emitter.context.field("live").load()
        total = live if by_rows else (live + (WARP - 1)) & -WARP
        # The bound on the width tells LLVM that arithmetic on `%x` does not wrap.
        emitter.do(
            _THREAD_LOOP.format(
                width=(shape.item(0).load().to(U64).min(MAX_THREADS) if by_rows else total).name,
                height=shape.item(1).load().name,
                total=total.name,
                states=emitter.context.field("state").address.name,
                exited=EXITED,
                loop=_SCALAR_LOOP if self.takes_turns or too_long else _VECTOR_LOOP,
            )
        )
        if head is not self.first:
            state = Value(emitter, POINTER, "%thread.state").load(U32, INDEPENDENT)
            emitter.do(f"store {state}, ptr %state")
            emitter.branch(state.eq(2 * self.numbers[head] + READY), "resume", "next")
            emitter.label("resume")

    def _door(self, target: BasicBlock, registers: list[Register]) -> None:
        emitter = self.emitter
        emitter.label(target.door)
        for register in registers:
            type = storage_type(register)
            value = emitter.cell(register).load(type).to(in_memory(type))
            self._saved(register).store(value, INDEPENDENT)
        blocked = target.wait and target.wait.release
        emitter.do(f"store i32 {2 * self.numbers[target] + (0 if blocked else READY)}, ptr %state")
        emitter.jump("next")

    def _saved(self, register: Register) -> Value:
        size = storage_type(register).size
        if register not in self.rows:
            self.rows[register] = self.saved_size
            self.saved_size += ROW * size
            if self.saved_size > MAX_SAVED:
                raise malformed(self.emitter.layout.kernel.line, "too many live registers")
        row = self.emitter.context.field("saved").address + self.rows[register]
        return row + self.emitter.thread * size


def _with_needs(pending: list[Recipe]) -> list[Recipe]:
    found: set[Recipe] = set()
    while pending:
        recipe = pending.pop()
        if recipe not in found:
            found.add(recipe)
            pending += recipe.needs
    return sorted(found, key=lambda recipe: recipe.number)
