"""What each instruction means. A module a family; importing one registers its handlers."""

from __future__ import annotations

import contextlib

from gpu.software.ir import BOOL
from gpu.software.ptx.instructions import (  # noqa: F401
    atomics,
    bits,
    compare,
    control,
    convert,
    floats,
    integers,
    matrix,
    movement,
    sync,
)
from gpu.software.ptx.step import FLOAT_HANDLERS, FLOATS, HANDLERS, Step

_LEFT_OUT = {
    opcode: feature
    for feature, opcodes in {
        "textures": "tex tld4 txq istypep",
        "surfaces": "suld sust sured suq",
        "clusters": "mapa getctarank clusterlaunchcontrol",
        "wgmma": "wgmma setmaxnreg",
        "TMA": "tensormap",
        "tcgen05": "tcgen05",
        "multimem": "multimem",
        "alloca": "alloca stacksave stackrestore",
        "scalar video instructions": "vadd vsub vabsdiff vmin vmax vshl vshr vmad vset",
    }.items()
    for opcode in opcodes.split()
}


def translate(step: Step) -> None:
    emitter, instruction = step.emitter, step.instruction
    is_float = any(modifier in FLOATS for modifier in instruction.modifiers)
    handler = (is_float and FLOAT_HANDLERS.get(step.opcode)) or HANDLERS.get(step.opcode)
    if not handler:
        if step.opcode in _LEFT_OUT:
            raise step.unsupported(_LEFT_OUT[step.opcode])
        raise step.malformed("no such instruction")
    with contextlib.ExitStack() as scope:
        if instruction in emitter.origins[emitter.function].fixed:
            scope.enter_context(emitter.recipe())
        elif instruction.guard is not None:
            scope.enter_context(emitter.only_if(step.value(instruction.guard, BOOL)))
        handler(step)
    step.finish()
