"""What a kernel may do before `griddepcontrol.wait`, behind a programmatic edge.

There it runs beside the kernels that it depends on. So it may read only constants, and write no
global memory. Nor may it end: the kernels after it count on its wait to order them too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpu.software.ptx.syntax import Function, Instruction, Label


def is_wait(instruction: Instruction) -> bool:
    return instruction.opcode == "griddepcontrol" and "wait" in instruction.modifiers


class Early:
    """The instructions that some path reaches with no wait. Only they need a check."""

    def __init__(
        self, functions: Sequence[Function], targets: Callable[[Instruction], list[Label]]
    ) -> None:
        """`functions` are a kernel, then all that it calls."""
        self.waits = any(is_wait(each) for function in functions for each in function.body)
        self.instructions: set[Instruction] = set()
        self.may_end = False
        body = functions[0].body
        pending = [0] if self.waits else []
        while pending:
            position = pending.pop()
            if position == len(body):
                self.may_end = True
            elif (instruction := body[position]) not in self.instructions:
                self.instructions.add(instruction)
                pending += [label.position for label in targets(instruction)]
                if instruction.opcode in ("ret", "exit"):
                    pending.append(len(body))
                stops = instruction.opcode in ("ret", "exit", "bra", "brx") or is_wait(instruction)
                if instruction.guard is not None or not stops:
                    pending.append(position + 1)
        if any(each.opcode == "call" for each in self.instructions):
            self.instructions.update(each for callee in functions[1:] for each in callee.body)
            self.may_end = True
